"""The kernel engine: CUDA C++ written for the problem at hand, and compiled by NVRTC."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core import dtypes
from ...core.problem import Problem, Scaling
from ...core.target import Target
from ...cuda import libraries
from ...cuda.device import Device
from ...cuda.graphs import Node
from ...cuda.nvrtc import Kernel, load_kernel
from ..base import Candidate, Compiled, Declined, DeviceScalar, Engine
from . import general, merged, permute, tile
from .common.launch import Launch
from .common.printing import C_TYPES

_OLDEST_ARCHITECTURE = 80
_MAX_GRID_ROWS = 65535


def propose(problem: Problem, target: Target, search: bool) -> list[Candidate] | Declined:
    for dtype in (problem.dtype, *(tensor.dtype for tensor in problem.tensors)):
        if dtype not in C_TYPES:
            return Declined(f"GPUs have no {dtype}")
    candidates = [] if problem.stages else general.propose(problem, target)
    if target.architecture >= _OLDEST_ARCHITECTURE and 0 not in problem.extents:
        candidates += (permute if problem.is_copy else tile).propose(problem, target, search)
    if problem.indirect:  # The repeats would share the workspace.
        candidates = [candidate for candidate in candidates if not candidate.workspace_bytes]
    return candidates or Declined("the fused steps do not fit shared memory")


def launches(problem: Problem, recipe: Any) -> list[Launch]:
    return recipe.launches(problem)


def pack_scalars(dtype: str, alpha: Any, beta: Any) -> bytes:
    """As numbers.cuh's Scalars."""
    tags = [s.pointer | list(C_TYPES).index(s.dtype) << 56 if isinstance(s, DeviceScalar) else 0 for s in (alpha, beta)]
    values = [0 if tag else scalar for tag, scalar in zip(tags, (alpha, beta))]
    return struct.pack("2Q", *tags) + np.array(values, dtypes.to_numpy(dtype)).tobytes()


def _loaded(launch: Launch, device: Device) -> Kernel:
    return load_kernel(launch.source, launch.name, launch.shared_bytes, device)


def starter(launch: Launch, device: Device) -> Callable[..., None]:
    return _loaded(launch, device).launcher(launch.blocks, launch.threads, struct.Struct(launch.argument_format))


def compile(problem: Problem, recipe: Any, device: Device, workspace_limit: int | None) -> Compiled | Declined:
    if libraries.version("nvrtc") is None:
        return Declined(libraries.missing("nvrtc"), always=True)
    every = launches(problem, recipe)
    starts = [(starter(launch, device), launch.pick, launch.shape) for launch in every]
    loaded = [(_loaded(launch, device), launch, struct.Struct(launch.argument_format).pack) for launch in every]
    is_scaled = problem.scaling != Scaling.NONE

    def run(pointers: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        scalars, addresses = pack_scalars(problem.dtype, alpha, beta) if is_scaled else b"", (*pointers, workspace)
        for start, pick, shape in starts:
            start(stream, (scalars, *pick(addresses), shape))

    first_start, first_pick, first_shape = starts[0]

    def run_one(pointers: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        first_start(stream, (b"", *first_pick((*pointers, workspace)), first_shape))

    def run_indirect(tables: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        *addresses, count = tables
        scalars, ((start, pick, shape),) = pack_scalars(problem.dtype, alpha, beta), starts
        for first in range(0, count, _MAX_GRID_ROWS):
            shifted = [address + 8 * first for address in (*addresses, 0)]
            start(stream, (scalars, *pick(shifted), shape), min(count - first, _MAX_GRID_ROWS))

    def nodes(pointers: Sequence[int], workspace: int) -> list[Node]:
        return [
            Node(kernel, launch.blocks, launch.threads, pack(b"", *launch.pick((*pointers, workspace)), launch.shape))
            for kernel, launch, pack in loaded
        ]

    if problem.indirect:
        return Compiled(run_indirect, recipe.workspace_bytes(problem))
    if is_scaled:
        return Compiled(run, recipe.workspace_bytes(problem))
    return Compiled(run_one if len(starts) == 1 else run, recipe.workspace_bytes(problem), nodes)


ENGINE = Engine(
    name="kernels",
    is_gpu=True,
    propose=propose,
    compile=compile,
    fuses_steps=True,
    offer_to_merge=merged.offer,
    takes_tables=True,
    adds_in_place=True,
    joins_graphs=True,
)
