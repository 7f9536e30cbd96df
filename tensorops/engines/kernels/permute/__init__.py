"""Permutations: the choice of a box whose reads and writes are both long runs."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .... import caches
from ....core.layout import FULL_ALIGNMENT
from ....core.problem import Access, Problem, packed
from ....core.target import Target
from ....core.units import ceil_div
from ...base import Candidate
from ...costs import Terms, predict
from ..common import box_printing, boxes, printing
from ..common.banks import Skew, best_skew, least_wavefronts
from ..common.boxes import SECTOR_BYTES, Box, Digit, Mover, Run
from ..common.spec import OUTPUT, KernelSpec

COMPILE_SECONDS = 0.15
_BOX_BYTES = range(5 * 1024, 40 * 1024)
_FINALISTS = 4
# Neighbouring blocks write stretches this much longer than they read. It was best on an H200, on HPTT's cases.
_WRITE_BIAS = 16
_MAX_BLOCKS = 2**31 - 1


class Permutation(NamedTuple):
    """The config of a permutation, in which each block copies one box."""

    box: Box
    threads: int
    fetch: Mover | None  # None for a direct copy, which skips shared memory
    store: Mover
    skew: Skew = Skew()
    conflicts: float = 1.0  # the clocks that reading shared memory takes, as a multiple of the least

    @property
    def name(self) -> str:
        return f"{'permute' if self.fetch else 'copy'} {boxes.describe(self.box)}, {self.threads} threads"

    def workspace_bytes(self, problem: Problem) -> int:
        return 0

    def shared_bytes(self, problem: Problem) -> int:
        length = boxes.volume(self.box, problem.inputs[0].modes) if self.fetch else 0
        return self.skew.length(length) * problem.inputs[0].itemsize

    def specs(self, problem: Problem) -> list[KernelSpec]:
        source = problem.inputs[0]
        far = ("int", self.skew.expression) if self.fetch else ("Index", "at")
        fetch = box_printing.mover_lines(problem, self.box, 0, self.fetch or Mover((), 1), *far)
        store = box_printing.mover_lines(problem, self.box, 1, self.store, *far)
        text = (
            box_printing.preamble(problem, self.box, _walk(problem, self.box))
            + printing.constants(THREADS=self.threads, IS_DIRECT=self.fetch is None)
            + printing.struct("In", fetch + box_printing.input_lines(problem, 0, Mover((), 1)))
            + printing.struct("Out", store + box_printing.output_lines(problem, source.conj, source.negated))
            + printing.header("permute/permute")
        )
        blocks = math.prod(boxes.box_counts(problem, self.box))
        return [KernelSpec("permute", text, blocks, self.threads, self.shared_bytes(problem), (0, OUTPUT))]


def _prefixes(problem: Problem, tensor: Access) -> list[dict[int, int]]:
    """Sizes for the tensor's fastest modes, giving runs from a sector up to a whole box."""
    found: list[dict[int, int]] = []
    modes, wanted = tensor.modes, max(1, SECTOR_BYTES // tensor.itemsize)
    while wanted * tensor.itemsize < _BOX_BYTES.stop:
        sizes, length = {}, 1
        for mode in modes:
            extent, missing = problem.extents[mode], round(wanted / length)
            if missing < 2:
                break
            if extent > 1.6 * missing:
                to_sector = SECTOR_BYTES // math.gcd(SECTOR_BYTES, length * tensor.itemsize)
                multiple = next((m for m in (4 * to_sector, to_sector, to_sector // 2) if 0 < 2 * m <= missing), 1)
                sizes[mode] = min(extent, boxes.fitted(extent, missing, multiple))
                break
            sizes[mode] = extent
            length *= extent
        if sizes not in found:
            found.append(sizes)
        wanted *= 2
    return found


def _boxes(problem: Problem) -> list[Box]:
    """Each pairing of a run of the input with a run of the output that makes a box of a useful size."""
    itemsize = max(tensor.itemsize for tensor in problem.tensors)
    # A small tensor is cut finer, so that every multiprocessor has a share.
    least = min(_BOX_BYTES.start, problem.volume(problem.kept) * itemsize // 256)
    found: dict[Box, int] = {}
    writes = _prefixes(problem, problem.output)
    for reading in _prefixes(problem, problem.inputs[0]):
        for writing in writes:
            box = [1] * len(problem.extents)
            for mode, size in (*reading.items(), *writing.items()):
                box[mode] = max(box[mode], size)
            nbytes = math.prod(box) * itemsize
            if nbytes >= _BOX_BYTES.stop:
                break
            found[tuple(box)] = nbytes
    least = min(least, max(found.values(), default=0))
    return [
        box
        for box, nbytes in found.items()
        if nbytes >= least and math.prod(boxes.box_counts(problem, box)) <= _MAX_BLOCKS
    ]


@caches.bounded(64)
def _runs(problem: Problem, box: Box) -> list[Run]:
    return [boxes.run_of(problem.extents, box, tensor, tensor.modes) for tensor in problem.tensors]


def _shared_run(problem: Problem, box: Box) -> tuple[int, int]:
    """The length of the run that both tensors have, and the vector that can move it."""
    if not problem.kept or problem.inputs[0].strides[0] != 1 or problem.output.strides[0] != 1:
        return 1, 1
    runs = _runs(problem, box)
    vector = min(boxes.vector_of(run, tensor.itemsize) for run, tensor in zip(runs, problem.tensors))
    others = [stride for tensor in problem.tensors for stride in tensor.strides[1:]]
    return box[0], math.gcd(vector, box[0], problem.extents[0], *others)


def _traffic_terms(problem: Problem, box: Box, target: Target) -> Terms:
    """The terms of the cost model that the box alone decides, which are enough to rank boxes."""
    count, size = math.prod(boxes.box_counts(problem, box)), math.prod(box)
    terms = {"memory.bytes": problem.bytes_moved / target.bytes_per_second, "serial.launch": 2.5e-6}
    for side, tensor, run in zip(("read", "write"), problem.tensors, _runs(problem, box)):
        seconds, run_bytes = (
            problem.size(tensor) * tensor.itemsize / target.bytes_per_second,
            run.length * tensor.itemsize,
        )
        terms[f"memory.short_{side}s"] = seconds * 16 / run_bytes
        terms[f"memory.far_{side}s"] = seconds * 0.5 / math.sqrt(run_bytes)
        terms[f"memory.split_{side}s"] = seconds * (SECTOR_BYTES - run.aligned_bytes) / run_bytes
        terms[f"issue.{side}s"] = (
            count * size / 32 / boxes.vector_of(run, tensor.itemsize) * 2 / target.clocks_per_second
        )
    box_seconds = 2 * size * problem.output.itemsize * target.processors / target.bytes_per_second
    terms["serial.last_box"] = box_seconds
    terms["issue.blocks"] = (
        count * (40 + 8 * sum(b < e for b, e in zip(box, problem.extents))) / target.clocks_per_second
    )
    return terms


def terms_of(problem: Problem, config: Permutation, target: Target) -> Terms:
    terms = _traffic_terms(problem, config.box, target)
    count, clock = math.prod(boxes.box_counts(problem, config.box)), 1 / target.clocks_per_second
    fetch, store, source = config.fetch, config.store, problem.inputs[0]
    gathers = count * store.instructions * store.vector if fetch else 0
    resident = min(32, 2048 // config.threads, target.shared_bytes // (config.shared_bytes(problem) + 1024))
    waves = max(1.0, count / (resident * target.processors))
    terms["issue.reads"] = count * (fetch or store).instructions * 2 * clock
    terms["issue.writes"] = count * store.instructions * 2 * clock
    terms["issue.blocks"] *= config.threads / 256
    terms["issue.gathers"] = gathers * len(store.axes[0].far if store.axes else ()) * 0.5 * clock
    terms["issue.conflicts"] = gathers * config.conflicts * least_wavefronts(source.itemsize) * 0.5 * clock
    # Past box.cuh's limit on unrolling, indices are worked out at run time.
    terms["issue.loops"] = count * store.instructions * store.vector * len(store.axes) * (store.passes > 32) * clock
    if store.axes:  # If a vector spans several modes, each pass must work out the offset of each of its elements.
        decodings = count * ceil_div(store.lanes, 32) * store.axes[0].passes * store.vector
        terms["issue.decoding"] = decodings * (len(store.axes[0].far) - 1) ** 2 * clock
    terms["issue.narrow_reads"] = terms["issue.reads"] * ((fetch or store).vector * source.itemsize < 4)
    terms["issue.lines"] = sum(
        count * math.prod(config.box) * tensor.itemsize / min(128, run.length * tensor.itemsize) * clock
        for tensor, run in zip(problem.tensors, _runs(problem, config.box))
    )
    terms["chain.waves"] = waves * 1e-6
    terms["chain.passes"] = waves * (store.passes * (store.vector if fetch else 1) + (fetch or store).passes) * 1e-8
    if fetch is None:
        run_bytes = _shared_run(problem, config.box)[0] * source.itemsize
        terms["memory.direct_reads"] = terms["memory.bytes"] * 8 / run_bytes
        terms["memory.direct_scalars"] = terms["memory.bytes"] * 0.2 * (store.vector * source.itemsize < FULL_ALIGNMENT)
    terms["memory.split_warps"] = (
        terms["memory.bytes"]
        * 0.02
        * bool(store.axes and store.axes[0].lanes * store.vector * problem.output.itemsize % 64)
    )
    return terms


def _walk(problem: Problem, box: Box) -> list[Digit]:
    """Number the boxes so that neighbouring blocks continue each other's runs, in the two tensors by turns."""
    counts, done = boxes.box_counts(problem, box), [1] * len(box)
    digits: list[Digit] = []
    while done != counts:
        ends = []
        for tensor, bias in zip(problem.tensors, (_WRITE_BIAS, 1)):
            mode = next(m for m in (*tensor.modes, *problem.kept) if done[m] < counts[m])
            ends.append((abs(tensor.strides[mode]) * box[mode] * done[mode] * bias, mode))
        mode = min(ends)[1]
        left = counts[mode] // done[mode]
        factor = next((f for f in range(2, min(left, 64)) if left % f == 0), left)
        if digits and digits[-1].mode == mode:
            digits[-1] = digits[-1]._replace(extent=digits[-1].extent * factor)
        else:
            digits.append(Digit(mode, factor, done[mode]))
        done[mode] *= factor
    return digits


def configs(problem: Problem, box: Box, target: Target, thread_counts: Sequence[int]) -> Iterator[Permutation]:
    source, output = problem.tensors
    reading, writing = _runs(problem, box)
    shared_length, shared_vector = _shared_run(problem, box)
    is_aligned_with_output = not source.modes or source.modes[0] == 0
    # In shared memory the input's run stays whole, and the other modes follow in the output's order.
    far = packed(box, [*reading.modes, *(m for m in output.modes if m in source.modes and m not in reading.modes)])
    skew = None
    for threads in thread_counts:
        shapes = []
        if is_aligned_with_output and (shared_length == 1 or shared_length * source.itemsize >= SECTOR_BYTES):
            store = boxes.mover(problem, output, box, dict(enumerate(source.strides)), shared_vector, threads)
            shapes.append(Permutation(box, threads, None, store))
        if not shapes or shared_length * source.itemsize < 256 or shared_vector * source.itemsize < FULL_ALIGNMENT:
            fetch = boxes.mover(problem, source, box, far, boxes.vector_of(reading, source.itemsize), threads)
            store = boxes.mover(problem, output, box, far, boxes.vector_of(writing, output.itemsize), threads)
            skew = skew or best_skew(
                store.far_offsets(range(min(32, store.lanes))), list(far.values())[1:], fetch.vector, source.itemsize
            )
            shapes.append(Permutation(box, threads, fetch, store, *skew))
        for shape in shapes:
            busy = 32 * ceil_div(max(shape.store.lanes, (shape.fetch or shape.store).lanes), 32)
            if shape.shared_bytes(problem) + 1024 <= target.shared_bytes:
                yield shape._replace(threads=busy)


def ranked_boxes(problem: Problem, target: Target) -> list[Box]:
    return sorted(_boxes(problem), key=lambda box: predict("permute", _traffic_terms(problem, box, target)))


def propose(problem: Problem, target: Target, search: bool) -> list[Candidate]:
    if not search:
        bound = 2.2e-6 + 1.03 * problem.bytes_moved / target.bytes_per_second
        return [Candidate("kernels", "permute", bound, None, setup_seconds=COMPILE_SECONDS)]
    found = {
        config.name: config
        for box in ranked_boxes(problem, target)[:_FINALISTS]
        for config in configs(problem, box, target, (128, 256))
    }
    return [
        Candidate("kernels", name, predict("permute", terms_of(problem, config, target)), config, 0, COMPILE_SECONDS)
        for name, config in found.items()
    ]
