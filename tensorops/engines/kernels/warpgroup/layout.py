"""A tile's shape and moves, with the shared memory and the registers that they take."""

from dataclasses import dataclass

from ....core import dtypes
from ....core.lazy import cached_property
from ....core.problem import Problem
from ....core.units import round_up
from .moves import LINE_BYTES, VECTOR_BYTES, Loader, Move
from .product import Method, Product, pairs_pieces, pieces_of, volume

MOST_SLOTS = 8
# Threads' loads pass through the first-level cache, which has what shared memory leaves. These sizes leave it enough.
SPARING_BYTES = 164 * 1024, 196 * 1024
# Swizzled tiles start at multiples of this, and the block's memory may not.
SWIZZLE_PERIOD = 1024
MAP_BYTES, GATE_BYTES = 128, 8
# Mended sums pass between lanes in 64 rows of 32. Chunks of eight terms of the operands fit there too.
_MENDING_BYTES = 64 * 32 * 4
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
        return pieces_of(self.problem, self.product)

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

    def octet_bytes(self, move: Move) -> int:
        """The bytes from eight real terms to the next eight, in a tile that wgmma reads."""
        if move.swizzle != VECTOR_BYTES:
            return VECTOR_BYTES if move.terms_first else 8 * move.swizzle
        # With no swizzle, a gap puts the octets that neighbouring lanes write in different banks.
        gap = LINE_BYTES // move.across if move.way == Loader.GATHERED else 0
        return move.own * self.parts * VECTOR_BYTES + gap

    def tile_bytes(self, move: Move) -> int:
        if move.swizzle == VECTOR_BYTES:
            return move.terms * self.parts // 8 * self.octet_bytes(move) * self.pieces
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
        nbytes = round_up(lines * self.strip_pitch * dtypes.ITEMSIZE[self.staged_type], MAP_BYTES)
        return max(nbytes, _MENDING_BYTES) if self.product.method == Method.AS_PIECES else nbytes

    @property
    def chunk_pitches(self) -> tuple[int, int]:
        """The elements from term to term in each of the `chunks`. The right one's lines are whole blocks of 32."""
        return 64 * self.row_blocks + 4, (round_up(self.right.own * self.parts, 32) + 4) // self.parts

    @property
    def chunks(self) -> tuple[Move, ...]:
        """The parts of the left and the right tile that a warpgroup reads at a time, when it mends sums of pieces."""
        left_pitch, right_pitch = self.chunk_pitches
        has_room = 16 * (left_pitch + right_pitch * self.parts) * 4 <= self.strip_bytes
        terms = min(16 if has_room else 8, self.left.terms)
        return tuple(
            move._replace(own=own, terms=terms, run=max(map(move.span, move.tensors)), loader=Loader.GATHERED)
            for move, own in ((self.left, 64 * self.row_blocks), (self.right, self.right.own))
        )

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
        method, moves, is_paired = self.product.method, self.loads, pairs_pieces(self.problem, self.product)
        numbers = self.row_blocks * self.right.own * self.parts // (2 if method == Method.AS_HALVES else 1)
        if self.onward and method == Method.AS_HALVES:  # The first sums are rounded, and then take half the room.
            numbers = numbers // 2 + max(numbers, self.row_blocks * self.onward.own // 2)
        elif self.onward:
            numbers += self.row_blocks * self.onward.own * self.parts
        if method == Method.AS_PIECES:
            # Paired pieces are held once for each instruction that takes them.
            copies = self.pieces * (self.pieces + 1) // 2 if is_paired else self.pieces
            numbers += self.row_blocks * self.left.terms * self.parts // 4 * copies
        factors = self.result._replace(tensors=self.result.tensors[1:], loader=Loader.GATHERED).held_registers
        spare = _SPARE_REGISTERS + 32 * (method == Method.AS_DOUBLES) + 24 * bool(self.onward)
        if is_paired:  # The pieces are split in the registers that their copies take later.
            spare -= 8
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
