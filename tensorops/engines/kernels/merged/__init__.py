"""The kernel for runs of tiny steps. Their table travels in its arguments, so one compilation serves them all."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....core.layout import reach
from ....core.lazy import cached_property
from ....core.problem import Problem
from ....core.units import ceil_div, round_up
from ...base import Candidate
from ..common import printing
from ..common.spec import KernelSpec

NAME = "merged"
LAUNCH_SECONDS = 2.5e-6
_THREADS, _IS_ADDRESS = 512, 0x8000
# A strand runs on one multiprocessor, so a step larger than this is quicker in a launch of its own.
_MOST_OUTPUTS, _LONGEST_SUM, _MOST_TERMS = 2048, 64, 8192


class Size(NamedTuple):
    """What a launch needs or has room for. Rows are those of its table."""

    addresses: int
    rows: int
    shared_bytes: int

    def plus(self, other: "Size") -> "Size":
        return Size(*map(sum, zip(self, other)))

    def fits(self, room: "Size") -> bool:
        return all(need <= most for need, most in zip(self, room))


# The kernel comes in two sizes. ROOM fills the 4 KiB that arguments may take, and _SMALL is quicker to launch.
# A copy of the table takes some more shared memory, and every card gives a block 48 KiB.
_SMALL, ROOM = Size(8, 32, 16 * 1024), Size(64, 220, 44 * 1024)
_ROW_BYTES = 16


class Place(NamedTuple):
    """Where a member's tensor lies: at one of the launch's addresses, or in shared memory."""

    is_address: bool
    number: int  # the address's position, or else the offset in bytes


class Member(NamedTuple):
    problem: Problem
    places: tuple[Place, ...]  # the inputs', then the output's


@dataclass(frozen=True)
class Strands(Problem):
    """The problem of a merged launch. Each strand is a list of steps that one block runs in order.

    The inherited fields give the type and the operators, which all the steps share, and the last step's scaling.
    A launch that scales has one strand.
    """

    strands: tuple[tuple[Member, ...], ...] = ()

    @cached_property
    def flops(self) -> int:
        return sum(member.problem.flops for strand in self.strands for member in strand)

    @cached_property
    def bytes_moved(self) -> int:
        members = (member for strand in self.strands for member in strand)
        return sum(
            problem.size(tensor) * tensor.itemsize
            for problem, places in members
            for tensor, place in zip(problem.tensors, places)
            if place.is_address
        )


class Table(NamedTuple):
    """The config of a merged launch. The table itself is packed from the problem's strands."""

    size: Size

    def workspace_bytes(self, problem: Problem) -> int:
        return 0

    def specs(self, problem: Strands) -> list[KernelSpec]:
        room = _SMALL if self.size.fits(_SMALL) else ROOM
        heads: list[bytes] = []
        rows: list[bytes] = []
        for strand in problem.strands:
            fetches, members = _with_fetches(strand, room.shared_bytes)
            own = fetches + [row for member in members for row in _rows(member)]
            heads.append(struct.pack("3I4x", len(problem.strands) + len(rows), len(fetches), len(own)))
            rows += own
        source = (
            printing.prelude(problem, wide_indices=False)
            + printing.constants(ADDRESSES=room.addresses, ROWS=room.rows)
            + f"constexpr Scaling SCALING = Scaling({int(problem.scaling)});\n"
            + printing.header("merged/merged")
        )
        tensors = (*range(self.size.addresses), *[0] * (room.addresses - self.size.addresses))
        shared_bytes = room.rows * _ROW_BYTES + room.shared_bytes
        return [KernelSpec(NAME, source, len(heads), _THREADS, shared_bytes, tensors, b"".join(heads + rows))]


def _with_fetches(strand: Sequence[Member], room_bytes: int) -> tuple[list[bytes], list[Member]]:
    """Rows that fetch inputs to the shared memory that is left, and the steps that then read them there."""
    results = ((places[-1], problem.volume(problem.kept) * problem.output.itemsize) for problem, places in strand)
    end = max((round_up(place.number + nbytes, 16) for place, nbytes in results if not place.is_address), default=0)
    fetches, members = [], []
    for problem, places in strand:
        own = list(places)
        for n, tensor in enumerate(problem.inputs):
            low, elements = reach(problem.extents, tensor.strides, 1)
            nbytes = elements * tensor.itemsize
            # A view with gaps is left where it is.
            if places[n].is_address and not low and elements <= problem.size(tensor) and end + nbytes <= room_bytes:
                fetches.append(struct.pack("3I4x", places[n].number, end // 16, elements))
                own[n], end = Place(False, end), round_up(end + nbytes, 16)
        members.append(Member(problem, tuple(own)))
    return fetches, members


def _axes(problem: Problem, modes: Sequence[int]) -> list[bytes]:
    """Pack a row for each mode, from which the kernel finds offsets without taking remainders.

    A digit is its own quotient minus its extent times the next quotient. So each stride is stored minus the
    previous mode's stride times that mode's extent, and an offset becomes a sum of quotients times strides.
    """
    rows, divisor, passed = [], 1, [0, 0, 0]
    for mode in modes:
        strides = [tensor.strides[mode] for tensor in (problem.inputs[0], problem.inputs[-1], problem.output)]
        rows.append(struct.pack("4I", ceil_div(2**31, divisor), *((s - p) % 2**32 for s, p in zip(strides, passed))))
        divisor, passed = divisor * problem.extents[mode], [stride * problem.extents[mode] for stride in strides]
    return rows


def _rows(member: Member) -> list[bytes]:
    problem, places = member
    kept, summed, inputs = problem.kept, problem.summed, problem.inputs
    step = struct.pack(
        "4H6B2x",
        problem.volume(kept),
        *(_IS_ADDRESS + p.number if p.is_address else p.number // 16 for p in (places[0], places[-2], places[-1])),
        *(problem.volume(summed), len(kept), len(summed), len(inputs), inputs[0].conj, inputs[-1].conj),
    )
    return [step, *_axes(problem, kept), *_axes(problem, summed)]


def rows_of(problem: Problem) -> int:
    """With one to fetch each input."""
    return 1 + len(problem.extents) + len(problem.inputs)


def offer(problem: Problem) -> Candidate | None:
    """Offer to run one tiny step within a strand. planner/merging.py gathers such offers into launches."""
    outputs, terms = problem.volume(problem.kept), problem.volume(problem.summed)
    is_tiny = 0 < outputs * terms <= _MOST_TERMS and outputs <= _MOST_OUTPUTS and terms <= _LONGEST_SUM
    if not is_tiny or problem.indirect or problem.dtype not in printing.C_TYPES:
        return None
    if any(t.dtype != problem.dtype for t in problem.tensors) or printing.needs_wide_indices(problem, problem.extents):
        return None
    return Candidate("kernels", NAME, 2e-7 + 7e-8 * ceil_div(outputs, _THREADS) * ceil_div(terms, 4), NAME)
