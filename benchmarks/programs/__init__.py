"""Programs that take einsum as an argument, so that whole_programs.py can swap it."""

from collections.abc import Callable

import torch

Einsum = Callable[..., torch.Tensor]
