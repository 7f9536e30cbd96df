"""How each operand's tile reaches shared memory, and how the result's tile leaves it."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from ....core import dtypes
from ....core.problem import Access, Problem
from ....core.units import ceil_div
from .product import Method, Order, Steps, steps, volume

VECTOR_BYTES, LINE_BYTES = 16, 128
MAP_AXES = 5
# The copy engine is slow on boxes of fewer lines.
_LEAST_STRIP = 16


class Loader(IntEnum):
    """The way in which a tile reaches shared memory. The kernel has the same names."""

    COPIED = 0  # by cp.async
    GATHERED = 1  # through registers, where it is converted, multiplied or split
    PACKED = 2  # gathered into the workspace by a kernel of its own, and copied from there in bulk
    MAPPED = 3  # by the copy engine, through a tensor map


class Indices(NamedTuple):
    """The three indices of one operand. For the result, `own` counts rows and `terms` columns."""

    batch: Order
    own: Order
    terms: Order


class Axis(NamedTuple):
    """An axis of a tensor map. It is digit `position` of one of the `Indices`, as the tensor has them."""

    role: str
    position: int
    extent: int
    stride: int
    box: int = 1


class Move(NamedTuple):
    tensors: tuple[Access, ...]
    indices: Indices
    own: int  # the tile's extents, in elements
    terms: int
    terms_first: bool  # whether terms lie side by side in shared memory, and lanes run along them
    run: int  # the elements that a thread moves at once
    loader: Loader = Loader.COPIED  # for a mapped tile, the loader to use if the compiler cannot make maps
    swizzle: int = 0  # the bytes of a line that wgmma reads, where 16 is no swizzle; 0 if threads read the tile
    axes: tuple[Axis, ...] = ()
    threads: int = 128

    @property
    def along(self) -> Order:
        return self.indices.terms if self.terms_first else self.indices.own

    @property
    def length(self) -> int:
        return self.terms if self.terms_first else self.own

    @property
    def lines(self) -> int:
        return self.own if self.terms_first else self.terms

    @property
    def across(self) -> int:
        """The lanes that share a line."""
        return min(32, 1 << (self.length // self.run - 1).bit_length())

    @property
    def runs_per_thread(self) -> int:
        return ceil_div(self.length // self.run, self.across) * ceil_div(self.lines, self.threads // self.across)

    @property
    def counts(self) -> tuple[int, int, int]:
        """The numbers of distinct matrices, of tiles along `own` in each, and of steps in a whole sum."""
        batch, own, terms = self.indices
        is_shared = not any(tensor.strides[digit.mode] for tensor in self.tensors for digit in batch)
        return 1 if is_shared else volume(batch), ceil_div(volume(own), self.own), ceil_div(volume(terms), self.terms)

    @property
    def way(self) -> Loader:
        return Loader.MAPPED if self.axes else self.loader

    @property
    def strip(self) -> int:
        """How much of `own` one box of the map covers."""
        return self.axes[self.terms_first].box

    def span(self, tensor: Access) -> int:
        return span(tensor, self.indices, self.terms_first, self.run)

    def is_constant(self, tensor: Access) -> bool:
        return not tensor.strides[self.along[0].mode]

    @property
    def held_registers(self) -> int:
        """The registers that hold a thread's share of the tile, or its addresses if it is copied."""
        if self.way == Loader.COPIED:
            is_matrix = all(len(steps(self.tensors[0], order)) == 1 for order in self.indices[1:])
            return self.runs_per_thread * (1 if is_matrix else 2)
        loads = ((self.span(t), 1 if self.is_constant(t) else self.span(t), t.itemsize) for t in self.tensors)
        return self.runs_per_thread * sum(self.run // span * ceil_div(width * size, 4) for span, width, size in loads)


def span(tensor: Access, indices: Indices, terms_first: bool, most: int) -> int:
    """How many neighbouring elements one aligned access serves. They lie side by side, or are all the same one."""
    along, down = (indices.terms, indices.own) if terms_first else (indices.own, indices.terms)
    (extent, stride), *later = steps(tensor, along)
    if stride != 1:
        return 1 if stride else math.gcd(most, extent)
    others = (stride for _, stride in (*later, *steps(tensor, down), *steps(tensor, indices.batch)))
    return math.gcd(most, extent, max(1, min(tensor.alignment, VECTOR_BYTES) // tensor.itemsize), *others)


def _terms_come_first(tensor: Access, indices: Indices) -> bool:
    own, terms = (min(abs(tensor.strides[d.mode]) or math.inf for d in order) for order in indices[1:])
    return terms < own


def loads(
    problem: Problem, method: Method, inputs: Sequence[int], indices: Indices, own: int, terms: int, is_left: bool
) -> list[Move]:
    """The ways to load a tile of the elementwise product of these inputs."""
    tensors = tuple(problem.inputs[n] for n in inputs)
    lead, parts = tensors[0], 1 + dtypes.is_complex(problem.dtype)
    terms_first = _terms_come_first(lead, indices)
    move = Move(tensors, indices, own, terms, terms_first, 1)
    if method == Method.AS_DOUBLES or (method == Method.AS_PIECES and is_left):
        run = 1 if move.is_constant(lead) else span(lead, indices, terms_first, VECTOR_BYTES // lead.itemsize)
        move = move._replace(run=math.gcd(run, VECTOR_BYTES // dtypes.ITEMSIZE[problem.dtype]))
        is_plain = len(tensors) == 1 and lead.dtype == problem.dtype
        return [move._replace(loader=way) for way in (Loader.COPIED if is_plain else Loader.GATHERED, Loader.PACKED)]
    swizzle = math.gcd(LINE_BYTES, 2 * parts * move.length)
    if swizzle < 32:
        return []
    move = move._replace(run=8 // parts, swizzle=swizzle, loader=Loader.GATHERED)
    found = [move, move._replace(loader=Loader.PACKED)]
    if method == Method.AS_PIECES or len(tensors) > 1:
        return found
    if (run := move.span(lead)) > 1 and not move.is_constant(lead):
        move = move._replace(run=run, loader=Loader.COPIED)
        found = [move, *found[1:] * (run < 8)]
    mapped = _mapped(move)
    return [mapped] if mapped else found


def unswizzled(move: Move) -> Move:
    """The same tile, in a form of which one instruction can read any two octets of terms."""
    return move._replace(swizzle=VECTOR_BYTES) if move.terms_first else move


def _whole_boxes(digits: Steps, size: int) -> int:
    """The largest part of a tile's extent that never straddles the end of the first digit."""
    return size if len(digits) == 1 else math.gcd(size, digits[0][0])


def _mapped(move: Move) -> Move | None:
    tensor = move.tensors[0]
    batch, own, terms = (steps(tensor, order) for order in move.indices)
    strip = _whole_boxes(own, move.own if move.terms_first else move.swizzle // 2)
    if strip < _LEAST_STRIP or strip % 8 or _whole_boxes(terms, move.terms) < move.terms:
        return None
    firsts = [Axis("term", 0, *terms[0], move.terms), Axis("own", 0, *own[0], strip)]
    first, *others = (
        *(firsts if move.terms_first else firsts[::-1]),
        *(Axis(role, n, *digit) for role, ds in (("term", terms), ("own", own)) for n, digit in enumerate(ds) if n),
        *(Axis("batch", n, *digit) for n, digit in enumerate(batch) if digit[1]),
    )
    if first.stride != 1 or tensor.alignment < VECTOR_BYTES or len(others) >= MAP_AXES:
        return None
    if any(not 0 < axis.stride < 2**39 or axis.stride * tensor.itemsize % VECTOR_BYTES for axis in others):
        return None
    return move._replace(axes=(first, *others), swizzle=move.swizzle if move.terms_first else 2 * strip)


def store(problem: Problem, factors: Sequence[int], indices: Indices, columns: int) -> Move:
    """The result's move, whose tile is one strip of columns. Its tensors are the result, and then the factors."""
    output, parts = problem.output, 1 + dtypes.is_complex(problem.dtype)
    columns_first = _terms_come_first(output, indices)
    strip = min(max(LINE_BYTES // output.itemsize, 8), 64 // parts, 1 << (columns - 1).bit_length())
    run = span(output, indices, columns_first, math.gcd(VECTOR_BYTES // output.itemsize, columns))
    tensors = (output, *(problem.inputs[n] for n in factors))
    if columns_first:
        return Move(tensors, indices, 16, strip, True, run, threads=32)
    return Move(tensors, indices, 64, strip, False, run)
