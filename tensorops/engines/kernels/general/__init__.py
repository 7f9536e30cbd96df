"""The general kernel, which runs any unfused problem and takes its shape at run time."""

from dataclasses import replace
from typing import NamedTuple

from ....core import dtypes
from ....core.formulas import pack, reciprocal
from ....core.problem import Access, Problem, Scaling, packed
from ....core.target import Target
from ....core.units import ceil_div
from ...base import Candidate, uncached_share
from ...costs import Terms, predict
from ..common import printing
from ..common.spec import OUTPUT, WORKSPACE, KernelSpec

_THREADS = 256
_RANKS = (8, 64)
_MAX_BLOCKS = 2**20
_TERMS_PER_THREAD = 4


class General(NamedTuple):
    lanes: int  # threads of a block that share one sum
    lanes_are_neighbours: bool
    splits: int  # blocks that share one sum
    finish: "General | None" = None  # adds up their shares

    def workspace_bytes(self, problem: Problem) -> int:
        return shares_bytes(problem, self.splits)

    def specs(self, problem: Problem) -> list[KernelSpec]:
        second = min(1, len(problem.inputs) - 1)
        if self.finish is None:
            return [self.spec(problem, (0, second, OUTPUT))]
        shares, total = split_sum(problem, self.splits)
        return [self.spec(shares, (0, second, WORKSPACE)), self.finish.spec(total, (WORKSPACE, WORKSPACE, OUTPUT))]

    def spec(self, problem: Problem, tensors: tuple[int, ...]) -> KernelSpec:
        a, b, out = problem.inputs[0], problem.inputs[-1], problem.output
        outputs, terms = problem.volume(problem.kept), problem.volume(problem.summed)
        modes = problem.kept + _sum_order(problem)
        rank, tiles = next(rank for rank in _RANKS if len(modes) <= rank), ceil_div(outputs, _THREADS // self.lanes)
        is_plain_copy = problem.is_copy and not (problem.scaling or a.conj or a.negated)
        words = [outputs, terms, tiles, outputs, len(problem.kept), len(problem.summed), self.lanes.bit_length() - 1]
        words += self.lanes_are_neighbours, self.splits, problem.scaling, a.conj, b.conj, a.negated, is_plain_copy
        for mode in modes:
            extent = max(problem.extents[mode], 1)
            words += extent, *reciprocal(extent), a.strides[mode], b.strides[mode], out.strides[mode]
        shape = pack("4q10i" + "q2I3q" * len(modes), words)
        wide = max(outputs, terms) >= 2**30 or printing.needs_wide_indices(problem, problem.extents)
        source = (
            printing.prelude(problem, wide)
            + "".join(
                f"using {name} = {printing.C_TYPES[t.dtype]};\n" for name, t in (("A", a), ("B", b), ("Out", out))
            )
            + printing.constants("constexpr int", INPUTS=len(problem.inputs), RANK=rank)
            + printing.header("general/general")
        )
        blocks = min(tiles, _MAX_BLOCKS) * self.splits
        return KernelSpec(
            "general", source, blocks, _THREADS, _THREADS * dtypes.ITEMSIZE[problem.dtype], tensors, shape
        )


def _sum_order(problem: Problem) -> list[int]:
    largest = max(problem.inputs, key=problem.size)
    return sorted(problem.summed, key=lambda mode: (not largest.strides[mode], abs(largest.strides[mode])))


def shares_bytes(problem: Problem, splits: int) -> int:
    return (splits > 1) * splits * problem.volume(problem.kept) * dtypes.ITEMSIZE[problem.dtype]


def split_sum(problem: Problem, splits: int) -> tuple[Problem, Problem]:
    """The problem that writes one share of the sum to the workspace, and the one that adds up all the shares."""
    dense, kept = packed(problem.extents, problem.kept), problem.kept
    share = Access(tuple(dense.get(mode, 0) for mode in range(len(problem.extents))), problem.dtype)
    if problem.volume(kept) * share.itemsize % share.alignment:
        share = share._replace(alignment=share.itemsize)
    # Without the inputs, more modes merge. Each has an extent, and a stride in a share and in the output.
    modes: list[list[int]] = []
    for mode in kept:
        if modes and modes[-1][0] * modes[-1][2] == problem.output.strides[mode]:
            modes[-1][0] *= problem.extents[mode]
        else:
            modes.append([problem.extents[mode], dense[mode], problem.output.strides[mode]])
    extents, in_share, in_output = zip(*modes, [splits, problem.volume(kept), 0])
    total = Problem(
        extents,
        (share._replace(strides=in_share),),
        problem.output._replace(strides=in_output),
        problem.dtype,
        scaling=problem.scaling,
        reduce=problem.reduce,
    )
    return replace(problem, output=share, scaling=Scaling.NONE), total


def choose(problem: Problem, target: Target, may_split: bool = True) -> General:
    outputs, terms = problem.volume(problem.kept), problem.volume(problem.summed)
    largest = max(problem.inputs, key=problem.size)
    reads_along_sum = not largest.modes or largest.modes[0] in problem.summed
    # Share a sum among threads to fill the GPU, or so that a warp reads neighbouring elements.
    wanted = min(target.processors * 1024 // outputs, terms // _TERMS_PER_THREAD)
    if reads_along_sum and problem.size(largest) > outputs:
        wanted = max(wanted, min(32, terms // _TERMS_PER_THREAD))
    most = _THREADS if reads_along_sum else _THREADS // min(8, 1 << (outputs - 1).bit_length())
    lanes = min(most, 1 << max(wanted, 1).bit_length() - 1)
    splits = min(wanted // lanes, terms // (lanes * 8 * _TERMS_PER_THREAD))
    if not may_split or splits < 2:
        return General(lanes, reads_along_sum, 1)
    return General(lanes, reads_along_sum, splits, choose(split_sum(problem, splits)[1], target, may_split=False))


def _sectors(problem: Problem, tensor: Access, warp: dict[int, float]) -> float:
    """The 32-byte sectors that a warp touches, given how far it spreads along each mode."""
    elements = run = 1.0
    for mode in tensor.modes:
        elements *= warp.get(mode, 1)
        if abs(tensor.strides[mode]) <= run:
            run *= warp.get(mode, 1)
    return elements / run * max(1, run * tensor.itemsize / 32)


def terms_of(problem: Problem, config: General, target: Target) -> Terms:
    outputs, terms = problem.volume(problem.kept), max(problem.volume(problem.summed), 1)
    along_sum = min(32, config.lanes) if config.lanes_are_neighbours else max(1, 32 * config.lanes // _THREADS)
    warp: dict[int, float] = {}
    for modes, room in ((_sum_order(problem), float(along_sum)), (problem.kept, 32 / along_sum)):
        for mode in modes:
            warp[mode] = min(room, max(problem.extents[mode], 1))
            room /= warp[mode]
    sectors = [_sectors(problem, tensor, warp) for tensor in problem.inputs]
    missing = sum(count for count, t in zip(sectors, problem.inputs) if problem.size(t) * t.itemsize > 2**17)
    sharing = config.lanes * config.splits
    batches = ceil_div(terms, sharing * _TERMS_PER_THREAD) if problem.summed else 0
    warps, loads, clock = outputs * sharing / 32, outputs * terms / 32, 1 / target.clocks_per_second
    waves = max(1.0, warps / (48 * target.processors))
    words = max(1, dtypes.ITEMSIZE[problem.dtype] // 4)
    return {
        "memory.bytes": problem.bytes_moved * uncached_share(problem, target) / target.bytes_per_second,
        "cache.sectors": loads * missing * 32 / target.bytes_per_second,
        "cache.lines": loads * sum(sectors) * clock,
        "issue.threads": warps * (30 + 4 * len(problem.kept)) * clock,
        "issue.batches": warps * batches * (10 + 10 * len(problem.summed)) * clock,
        "issue.arithmetic": warps * batches * words * 128 / target.lanes(problem.dtype) * clock,
        "chain.batches": waves * (batches + 1) * 3e-7,
        "chain.digits": waves * (batches * len(problem.summed) + len(problem.kept) + config.lanes.bit_length()) * 4e-8,
        "serial.launches": 2.5e-6 * (1 + (config.splits > 1)),
    }


def propose(problem: Problem, target: Target) -> list[Candidate]:
    configs = {"general": choose(problem, target)}
    if configs["general"].splits > 1:
        configs["general, no workspace"] = choose(problem, target, may_split=False)
    return [
        Candidate("kernels", name, predict("general", terms_of(problem, r, target)), r, r.workspace_bytes(problem))
        for name, r in configs.items()
    ]
