"""The kernel engine: CUDA C++ written for the problem at hand, and compiled by NVRTC."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import dtypes
from ...cuda import libraries
from ...cuda.compiler import load_kernel
from ...cuda.device import Device
from ...problem import Problem, Scaling
from ...target import Target
from ..base import Candidate, Compiled, Declined
from . import general, permute, tiling
from .launch import Launch
from .printing import C_TYPES

_OLDEST_ARCHITECTURE = 80


def propose(problem: Problem, target: Target, search: bool) -> list[Candidate] | Declined:
    for dtype in (problem.dtype, *(tensor.dtype for tensor in problem.tensors)):
        if dtype not in C_TYPES:
            return Declined(f"GPUs have no {dtype}")
    candidates = [] if problem.stages else general.propose(problem, target)
    if target.architecture >= _OLDEST_ARCHITECTURE and 0 not in problem.extents:
        candidates += (permute if problem.is_copy else tiling).propose(problem, target, search)
    return candidates or Declined("the fused steps do not fit shared memory")


def launches(problem: Problem, recipe: Any) -> list[Launch]:
    return recipe.launches(problem)


def _starter(launch: Launch, device: Device) -> Callable[..., None]:
    kernel = load_kernel(launch.source, launch.name, launch.shared_bytes, device)
    return kernel.launcher(launch.blocks, launch.threads, struct.Struct(launch.argument_format))


def compile(problem: Problem, recipe: Any, device: Device, workspace_limit: int | None) -> Compiled | Declined:
    if libraries.version("nvrtc") is None:
        return Declined(libraries.missing("nvrtc"), always=True)
    starts = [(_starter(launch, device), launch.pick, launch.shape) for launch in launches(problem, recipe)]
    scalar_type, is_scaled = dtypes.to_numpy(problem.dtype), problem.scaling != Scaling.NONE

    def run(pointers: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        scalars = np.array((alpha, beta), scalar_type).tobytes() if is_scaled else b""
        addresses = (*pointers, workspace)
        for start, pick, shape in starts:
            start(stream, scalars, *pick(addresses), shape)

    return Compiled(run, recipe.workspace_bytes(problem))
