"""The CPU engine: prepared NumPy calls on views of raw memory."""

import sys
from typing import Any

from ...core.problem import Problem
from ...core.target import Target
from ..base import Candidate, Compiled, Declined, Engine
from . import arithmetic, copying

_LEAST_BLOCK, _BYTES_FOR_AN_ELEMENT = 2**11, 64


def propose(problem: Problem, target: Target, search: bool) -> list[Candidate] | Declined:
    return [copying.propose(problem, target)] if problem.is_copy else arithmetic.propose(problem, target)


def compile(problem: Problem, recipe: Any, device: None, workspace_limit: int | None) -> Compiled | Declined:
    # Elements in each of the temporaries that NumPy makes, which no workspace counts.
    room = sys.maxsize if workspace_limit is None else max(_LEAST_BLOCK, workspace_limit // _BYTES_FOR_AN_ELEMENT)
    return Compiled(((copying if problem.is_copy else arithmetic).prepare(problem, recipe, room),))


ENGINE = Engine(name="cpu", is_gpu=False, propose=propose, compile=compile, wants_matrices=True, adds_in_place=True)
