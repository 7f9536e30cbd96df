"""The CPU engine: prepared NumPy calls on views of raw memory."""

from typing import Any

from ...problem import Problem
from ...target import Target
from ..base import Candidate, Compiled, Declined
from . import arithmetic, copying

LEAST_SETUP_SECONDS = 0.0


def propose(problem: Problem, target: Target, search: bool) -> list[Candidate] | Declined:
    return [copying.propose(problem, target)] if problem.is_copy else arithmetic.propose(problem, target)


def compile(problem: Problem, recipe: Any, device: None, workspace_limit: int | None) -> Compiled | Declined:
    return Compiled((copying if problem.is_copy else arithmetic).prepare(problem, recipe))
