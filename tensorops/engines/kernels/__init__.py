"""The kernel engine: CUDA C++ written for the problem at hand, and compiled by NVRTC."""

from typing import Any

from ...core import needs
from ...core.problem import Problem
from ...core.target import Target
from ...cuda import libraries
from ...cuda.device import Device
from ...cuda.kernels import is_loaded
from ..base import Candidate, Compiled, Declined, Engine
from . import general, merged, permute, tile, warpgroup
from .common.launch import KernelLaunch
from .common.printing import C_TYPES
from .common.spec import KernelSpec

# A search for tiles seldom beats its bound by more than this.
_LUCKIEST_TILES = 1.75


def _outclass_tiles(offers: list[Candidate], problem: Problem, target: Target) -> bool:
    """Whether the search for tiles, which takes far the longest, is in vain, even under a limit on memory."""
    frugal = [offer for offer in offers if warpgroup.is_frugal(offer.workspace_bytes, problem)]
    if not frugal or not (bounds := tile.propose(problem, target, False)):
        return False
    best, best_frugal = (min(offer.seconds for offer in own) for own in (offers, frugal))
    return max(best * _LUCKIEST_TILES, best_frugal) < bounds[0].seconds


def propose(problem: Problem, target: Target, search: bool) -> list[Candidate] | Declined:
    for dtype in (problem.dtype, *(tensor.dtype for tensor in problem.tensors)):
        if dtype not in C_TYPES:
            return Declined(f"GPUs have no {dtype}")
    candidates = [] if problem.stages else general.propose(problem, target)
    if not needs.unmet("tiled kernels", target) and 0 not in problem.extents:
        on_hopper = warpgroup.propose(problem, target, search)
        if not (search and _outclass_tiles(on_hopper, problem, target)):
            candidates += (permute if problem.is_copy else tile).propose(problem, target, search)
        candidates += on_hopper
    if problem.indirect:  # The repeats would share the workspace.
        candidates = [candidate for candidate in candidates if not candidate.workspace_bytes]
    return candidates or Declined(needs.unmet("tiled kernels", target) or "the fused steps do not fit shared memory")


def specs(problem: Problem, config: Any) -> list[KernelSpec]:
    return config.specs(problem)


def compile(problem: Problem, config: Any, device: Device, workspace_limit: int | None) -> Compiled | Declined:
    printed = specs(problem, config)
    # Asking loads NVRTC, which a process never needs if the background compiles for it.
    needs_compiler = not all(is_loaded(spec.source, spec.name, spec.shared_bytes, device) for spec in printed)
    if needs_compiler and (reason := libraries.unmet("kernels", device.target)):
        return Declined(reason, always=True)
    scalar_type = problem.dtype if problem.scaling else None
    launches = (KernelLaunch.of(spec, device, scalar_type, problem.indirect) for spec in printed)
    return Compiled(tuple(launches), config.workspace_bytes(problem))


ENGINE = Engine(
    name="kernels",
    is_gpu=True,
    propose=propose,
    compile=compile,
    fuses_steps=True,
    offer_to_merge=merged.offer,
    takes_tables=True,
    adds_in_place=True,
    runs_passes=True,
    joins_graphs=True,
)
