"""A tile's shape and moves, with the shared memory and the registers that they take."""

from dataclasses import dataclass

from ....core import dtypes
from ....core.lazy import cached_property
from ....core.problem import Problem
from ....core.units import round_up
from .moves import Loader, Move
from .product import Method, Product, volume

MOST_SLOTS = 8
# Threads' loads pass through the first-level cache, which has what shared memory leaves. These sizes leave it enough.
SPARING_BYTES = 164 * 1024, 196 * 1024
# Swizzled tiles start at multiples of this, and the block's memory may not.
SWIZZLE_PERIOD = 1024
MAP_BYTES, GATE_BYTES = 128, 8
_PIECES = {"full": 3, "tf32": 2, "fp16": 2, "bf16": 1}
# Registers for addresses and counters, beside those that hold numbers.
_SPARE_REGISTERS = 32
_LOADER_REGISTERS = {Loader.COPIED: 56, Loader.GATHERED: 48, Loader.PACKED: 24, Loader.MAPPED: 40}


@dataclass(frozen=True)
class TileLayout:
    """The tile has 64 rows for each of a multiplying warpgroup's `row_blocks`, for each of `groups` of those."""

    problem: Problem
    product: Product  # its first side gives the rows
    groups: int
    row_blocks: int
    left: Move
    right: Move
    result: Move
    onward: Move | None = None  # the operand of a second product, whose tiles take the right operand's place in a slot

    @property
    def loads(self) -> tuple[Move, ...]:
        return (self.left, self.right, self.onward) if self.onward else (self.left, self.right)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.groups, *(move.own for move in self.loads)

    @cached_property
    def parts(self) -> int:
        return 1 + dtypes.is_complex(self.problem.dtype)

    @property
    def pieces(self) -> int:
        return _PIECES[self.problem.precision] if self.product.method == Method.AS_PIECES else 1

    @property
    def blocks_per_processor(self) -> int:
        """A processor has two multiplying warpgroups, in one block or in two."""
        return 3 - self.groups

    @cached_property
    def counts(self) -> tuple[int, int, int, int]:
        """The numbers of matrices, of tiles down and across each, and of steps in a whole sum."""
        _, rows, steps = self.left.counts
        return volume(self.left.indices.batch), rows, self.right.counts[1], steps

    @property
    def tiles(self) -> int:
        return self.counts[0] * self.counts[1] * self.counts[2]

    def pitch(self, move: Move) -> int:
        """The elements from line to line of a tile that threads read. The gap puts their reads in different banks."""
        if self.product.method == Method.AS_DOUBLES:
            # Eight terms fill half of the banks, so the next line must start in the other half.
            return move.length + ((move.length * self.parts + 8) % 16 // self.parts if move.terms_first else 2)
        return move.length + (8 // self.parts if move.terms_first else 4)

    def tile_bytes(self, move: Move) -> int:
        if move.swizzle:
            return move.own * move.terms * self.parts**2 * 2 * self.pieces
        return move.lines * self.pitch(move) * dtypes.ITEMSIZE[self.problem.dtype]

    @cached_property
    def staged_type(self) -> str:
        """Sums are rounded before they pass through shared memory, unless that would round them twice."""
        problem, output = self.problem, self.problem.output.dtype
        may_round = not problem.scaling and (not self.product.factors or problem.held == output)
        return output if output in dtypes.HALVES and problem.dtype == "float32" and may_round else problem.dtype

    @property
    def strip_pitch(self) -> int:
        gap = 8 // self.parts if self.result.terms_first else 16 * self.parts // dtypes.ITEMSIZE[self.staged_type]
        return self.result.length + gap

    @cached_property
    def strip_bytes(self) -> int:
        lines = 64 if self.result.terms_first else self.result.terms
        return round_up(lines * self.strip_pitch * dtypes.ITEMSIZE[self.staged_type], MAP_BYTES)

    @property
    def right_offset(self) -> int:
        return round_up(self.tile_bytes(self.left), SWIZZLE_PERIOD)

    @cached_property
    def slot_bytes(self) -> int:
        return round_up(self.right_offset + max(map(self.tile_bytes, self.loads[1:])), SWIZZLE_PERIOD)

    def shared_bytes(self, slots: int) -> int:
        fixed = SWIZZLE_PERIOD + self.groups * self.strip_bytes + 2 * MOST_SLOTS * GATE_BYTES
        return fixed + len(self.loads) * MAP_BYTES + slots * self.slot_bytes

    @cached_property
    def registers(self) -> tuple[int, int] | None:
        """The registers of each thread that loads, and of each that multiplies. None if they do not fit."""
        method, moves = self.product.method, self.loads
        numbers = self.row_blocks * self.right.own * self.parts // (2 if method == Method.AS_HALVES else 1)
        if self.onward and method == Method.AS_HALVES:  # The first sums are rounded, and then take half the room.
            numbers = numbers // 2 + max(numbers, self.row_blocks * self.onward.own // 2)
        elif self.onward:
            numbers += self.row_blocks * self.onward.own * self.parts
        if method == Method.AS_PIECES:
            numbers += self.row_blocks * self.left.terms * self.parts // 4 * self.pieces
        factors = self.result._replace(tensors=self.result.tensors[1:], loader=Loader.GATHERED).held_registers
        spare = _SPARE_REGISTERS + 32 * (method == Method.AS_DOUBLES) + 24 * bool(self.onward)
        multiplying = round_up(numbers + factors + spare, 8)
        held = sum(move.held_registers for move in moves if move.way in (Loader.COPIED, Loader.GATHERED))
        loading = round_up(max(_LOADER_REGISTERS[move.way] for move in moves) + held, 8)
        even = 65536 // (128 * (1 + self.groups) * self.blocks_per_processor) // 8 * 8
        # The compiler wants one instruction's sums to fit even before the registers have changed hands.
        if method != Method.AS_DOUBLES and max(m.own for m in moves[1:]) * self.parts // 2 + _SPARE_REGISTERS > even:
            return None
        if multiplying + 16 <= even and loading <= even:
            return even, even
        total = even * (1 + self.groups)
        # What is left over goes to the multiplying threads first, since they can least afford to spill.
        possible, generous = ((total - loading - kept) // self.groups // 8 * 8 for kept in (0, 32))
        most = min(possible, max(multiplying + 16, generous), 232)
        return (total - most * self.groups, most) if most >= max(multiplying, even) else None
