"""Running one program on each slice of its operands: kept modes in the outer loop, summed modes in the inner."""

import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..arrays.adapter import host_viewer
from ..arrays.pipes import Index, Pipe, open_pipe
from ..core.cascade import Cascade
from ..core.exponents import EXPONENT_BYTES
from ..core.units import ceil_div
from ..cuda import streams
from ..cuda.device import Device
from ..engines.base import Launch
from ..program.slices import Sliced
from ..progress import progress_bar
from .linking import Executable

WATCHED_SECONDS = 0.5
Starts = dict[int, int]  # of one slice, for each mode that is cut


class Piece(NamedTuple):
    """The programs for slices of one shape. With sums over slices, `compute` writes a partial result."""

    compute: Executable
    add: Executable | None = None
    finish: Executable | None = None


class Levellers(NamedTuple):
    """With `strip_exponent`: the programs that bring a partial result, and the whole one, to a greater exponent."""

    partial: Executable
    result: Executable
    offset: int  # of three exponents in the workspace


class _Scale:
    """All that a loop has computed shares one exponent: the greatest of any slice so far."""

    def __init__(self, levellers: Levellers, workspace: int, result: int, stream: int) -> None:
        self._levellers, self._result, self._stream, self._is_first = levellers, result, stream, True
        self.arriving, self._shared, self._next = (workspace + levellers.offset + n * EXPONENT_BYTES for n in range(3))

    def _level(self, leveller: Executable, tensor: int, own: int, other: int, greater: int) -> None:
        leveller.run([tensor, own, other, greater], 0, self._stream, 1, 0)

    def take_in(self, partial: int, held: Iterable[int], has_results: bool) -> None:
        """A slice has written `partial`, and its exponent to `arriving`."""
        self._level(
            self._levellers.partial,
            partial,
            self.arriving,
            self.arriving if self._is_first else self._shared,
            self._next,
        )
        for earlier in held:
            self._level(self._levellers.partial, earlier, self._shared, self.arriving, self._next)
        if has_results:
            self._level(self._levellers.result, self._result, self._shared, self.arriving, self._next)
        self._shared, self._next, self._is_first = self._next, self._shared, False

    def report(self, exponent: int) -> None:
        self._level(self._levellers.result, self._result, self._shared, self._shared, exponent)


class _Total:
    """The partial results of one slice of the result. They are added as a tree, in a few buffers that take turns."""

    def __init__(self, piece: Piece, buffers: list[int], scratch: int, stream: int) -> None:
        def add(earlier: int, later: int) -> int:
            assert piece.add is not None
            piece.add.run([earlier, later, earlier], scratch, stream, 1, 0)
            buffers.append(later)
            return earlier

        self._piece, self._scratch, self._stream = piece, scratch, stream
        self._cascade = Cascade(add)
        self.vacant, self.push, self.held = buffers.pop, self._cascade.push, self._cascade.subtotals

    def finish(self, destination: int, alpha: Any, beta: Any) -> None:
        assert self._piece.finish is not None
        self._piece.finish.run([self._cascade.total(), destination], self._scratch, self._stream, alpha, beta)


class _Cursor:
    """Finds each slice of a tensor that lies where the program runs."""

    def __init__(self, tensor: Sliced, source: Any, sizes: Sequence[int]) -> None:
        self._tensor, self._source, self._sizes = tensor, source, sizes
        axes = zip(tensor.term, tensor.layout.shape, tensor.layout.byte_strides)
        self._cuts = [(mode, stride) for mode, extent, stride in axes if 0 < sizes[mode] < extent]

    def read(self, starts: Starts) -> int:
        return self._source + sum(starts[mode] * stride for mode, stride in self._cuts)

    def claim(self, starts: Starts, is_read: bool) -> int:
        return self.read(starts)

    def written(self, starts: Starts) -> None:
        pass

    def flush(self) -> None:
        pass


class _MovingCursor(_Cursor):
    """Moves the slices through its slots by turns, so that a GPU works in one while the other is filled or emptied."""

    def __init__(self, tensor: Sliced, source: Any, sizes: Sequence[int], workspace: int, pipe: Pipe) -> None:
        super().__init__(tensor, host_viewer(tensor.layout)(source) if isinstance(source, int) else source, sizes)
        self._slots, self._pipe = [workspace + slot for slot in tensor.slots], pipe
        self._held: Index | None = None
        self._vacated = pipe.mark()
        self._unsent: tuple[Any, ...] | None = None

    def _index(self, starts: Starts) -> Index:
        axes = zip(self._tensor.term, self._tensor.layout.shape)
        firsts = ((starts[mode] if 0 < self._sizes[mode] < extent else 0, mode, extent) for mode, extent in axes)
        return tuple(slice(first, min(first + self._sizes[mode], extent)) for first, mode, extent in firsts)

    def read(self, starts: Starts) -> int:
        return self._slots[0] if self._index(starts) == self._held else self.claim(starts, is_read=True)

    def claim(self, starts: Starts, is_read: bool) -> int:
        self._held = self._index(starts)
        self._slots.reverse()
        if len(self._slots) == 1:
            self.flush()
        free, self._vacated = self._vacated, self._pipe.mark()
        if is_read:
            self._pipe.fill(self._slots[0], self._source, self._held, self._tensor.layout, free)
        return self._slots[0]

    def written(self, starts: Starts) -> None:
        """Send the previous slice back now, so that its transfer overlaps the computing of this one."""
        self.flush()
        self._unsent = self._slots[0], self._source, self._held, self._tensor.layout, self._pipe.mark()

    def flush(self) -> None:
        if self._unsent:
            self._pipe.drain(*self._unsent)
            self._unsent = None


@dataclass(frozen=True, eq=False)
class SliceLoop(Launch):
    extents: Sequence[int]
    sizes: Sequence[int]
    tensors: Sequence[Sliced]
    pieces: Mapping[tuple[int, ...], Piece]
    sums: Sequence[int]  # where partial results may lie, if there are sums over slices
    scratch_offset: int
    device: Device | None
    seconds: float
    levellers: Levellers | None = None

    def _counts(self, is_kept: bool) -> dict[int, int]:
        return {
            mode: ceil_div(extent, size)
            for mode, (extent, size) in enumerate(zip(self.extents, self.sizes))
            if size < extent and (mode in self.tensors[-1].term) == is_kept
        }

    def _starts(self, counts: dict[int, int]) -> Iterator[Starts]:
        for number in range(math.prod(counts.values())):
            starts = {}
            for mode, count in reversed(counts.items()):
                number, place = divmod(number, count)
                starts[mode] = place * self.sizes[mode]
            yield starts

    def _piece(self, starts: Starts) -> Piece:
        lengths = list(self.sizes)
        for mode, start in starts.items():
            lengths[mode] = min(lengths[mode], self.extents[mode] - start)
        return self.pieces[tuple(lengths)]

    def start(self, addresses: Sequence[Any], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        """An array that has no address, such as an HDF5 dataset, stands in `addresses` itself."""
        kept, summed, scratch = self._counts(True), self._counts(False), workspace + self.scratch_offset
        with ExitStack() as stack:
            pipe = stack.enter_context(open_pipe(self.device, stream)) if any(t.slots for t in self.tensors) else None
            *operands, _ = addresses[: len(self.tensors)]
            inputs = {
                n: _MovingCursor(tensor, addresses[n], self.sizes, workspace, pipe)
                if pipe and tensor.slots
                else _Cursor(tensor, addresses[n], self.sizes)
                for n, tensor in enumerate(self.tensors)
                # Most of a network's operands are the same in every slice.
                if n == len(operands) or tensor.slots or any(mode in kept or mode in summed for mode in tensor.term)
            }
            result = inputs.pop(len(operands))
            count = math.prod([*kept.values(), *summed.values()])
            progress = watched(count, "slices", self.seconds, stream if self.device else None)
            stack.callback(progress.close)
            scale = self.levellers and _Scale(self.levellers, workspace, addresses[-2], stream)
            exponent = [scale.arriving] if scale else []
            for number, outer in enumerate(self._starts(kept)):
                destination = result.claim(outer, is_read=beta != 0)
                total = _Total(self._piece(outer), [workspace + offset for offset in self.sums], scratch, stream)
                for inner in self._starts(summed):
                    starts = outer | inner
                    for position, cursor in inputs.items():
                        operands[position] = cursor.read(starts)
                    target = total.vacant() if self.sums else destination
                    self._piece(starts).compute.run([*operands, target, *exponent], scratch, stream, alpha, beta)
                    if scale:
                        scale.take_in(target, total.held, has_results=number > 0)
                    if self.sums:
                        total.push(target)
                    next(progress, None)
                if self.sums:
                    total.finish(destination, alpha, beta)
                result.written(outer)
            result.flush()
            if scale:
                scale.report(addresses[-1])


def watched(count: int, unit: str, seconds: float, stream: int | None) -> Generator[None, None, None]:
    """Advanced after each part. It keeps a GPU at most two parts behind, so that Ctrl-C leaves little to finish."""
    if seconds <= WATCHED_SECONDS or (stream is not None and streams.is_capturing(stream)):
        return
    earlier = None
    with progress_bar("contracting", unit, count) as bar:
        while True:
            latest = None if stream is None else streams.Event(stream)
            if earlier:
                earlier.synchronize()
            earlier = latest
            bar.update()
            yield
