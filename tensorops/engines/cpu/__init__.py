"""The CPU engine: our compiled loops where they are built, and prepared NumPy calls on views of raw memory."""

import sys
from dataclasses import replace
from typing import Any

from ... import native
from ...core.problem import Problem
from ...core.target import Target
from ..base import Candidate, Compiled, Declined, Engine, multiply_adds
from ..matrices import Product
from . import arithmetic, compiled, copying
from .blas_threads import MOST_WORK_ON_ONE_THREAD, WithinThreadLimit
from .prices import page_seconds

_LEAST_BLOCK, _BYTES_FOR_AN_ELEMENT = 2**11, 64


def _offers(problem: Problem, target: Target, search: bool) -> list[Candidate] | Declined:
    own = compiled.propose(problem, target, search)
    if problem.stages:
        return own
    in_numpy = [copying.propose(problem, target)] if problem.is_copy else arithmetic.propose(problem, target)
    if isinstance(own, Declined):
        return in_numpy
    return own if isinstance(in_numpy, Declined) else own + in_numpy


def propose(problem: Problem, target: Target, search: bool) -> list[Candidate] | Declined:
    offers, extra = (
        _offers(problem, target, search),
        page_seconds(problem.size(problem.output) * problem.output.itemsize),
    )
    if isinstance(offers, Declined) or not extra or problem.scaling.reads_out:
        return offers
    return [replace(offer, seconds=offer.seconds + extra) for offer in offers]


def compile(problem: Problem, config: Any, device: None, workspace_limit: int | None) -> Compiled:
    if isinstance(config, compiled.Passes):
        return compiled.compile(problem, config)
    if hasattr(config, "compile"):  # The config of a problem of another kind knows how.
        return config.compile(problem)
    # Elements in each of the temporaries that NumPy makes, which no workspace counts.
    room = sys.maxsize if workspace_limit is None else max(_LEAST_BLOCK, workspace_limit // _BYTES_FOR_AN_ELEMENT)
    launch = (copying if problem.is_copy else arithmetic).prepare(problem, config, room)
    wakes_blas = isinstance(config, Product) and multiply_adds(problem) > MOST_WORK_ON_ONE_THREAD
    return Compiled((WithinThreadLimit(launch) if wakes_blas else launch,))


ENGINE = Engine(
    name="cpu",
    is_gpu=False,
    propose=propose,
    compile=compile,
    fuses_steps=native.cpu_loops is not None,
    wants_matrices=True,
    adds_in_place=True,
    runs_passes=True,
)
