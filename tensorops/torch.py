"""A drop-in for torch.einsum. Importing this imports PyTorch."""

from .api.torch import einsum
from .api.torch.patching import patch

__all__ = ["einsum", "patch"]
