"""From a box to whole tilings: threads, stages, shared memory, pipelining and splits, each with its cost."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ....core.problem import Problem, packed
from ....core.units import ceil_div, round_up
from ...base import soft_max, uncached_share
from ...costs import Terms, predict
from .. import general
from ..common import boxes
from ..common.boxes import SECTOR_BYTES, Box, volume
from . import shared_memory
from .config import Slot, Tiling
from .shared_memory import Placement, Traffic
from .stages import PART, LaneStage, Mapped, MatrixStage, Work, lane_stages, matrix_stages
from .values import Structure

_THREAD_LIMITS = (128, 256, 512)
_REGISTER_FILE, _MAX_REGISTERS, _BASE_REGISTERS = 65536, 255, 40
_MAX_RESIDENT_THREADS, _FEW_ROUNDS = 1024, 32
_PHASES = {
    "arithmetic": ("pipe.lanes", "pipe.matrices", "shared.wavefronts"),
    "reads": ("cache.reads", "shared.reads"),
    "writes": ("cache.writes", "shared.write_lines"),
}


class Priced(NamedTuple):
    seconds: float
    tiling: Tiling


class _Option(NamedTuple):
    """One way to run a stage on a box."""

    mapped: Mapped
    items: int
    work: Work
    instructions: float
    busy_clocks: float


class BoxPlan:
    """The tilings of one box, and their costs. It holds what they all share."""

    def __init__(self, structure: Structure, box: Box) -> None:
        self.structure, self.box = structure, box
        self._problem, self._target = problem, _ = structure.problem, structure.target
        counts = boxes.box_counts(problem, box)
        self._results = math.prod(counts[mode] for mode in problem.kept)
        self._sum_boxes = math.prod(counts[mode] for mode in problem.summed)
        self._kept_order, self._sum_order = (self._walk(modes, counts) for modes in (problem.kept, problem.summed))
        self._runs = [boxes.run_of(problem.extents, box, tensor, tensor.modes) for tensor in problem.tensors]
        self._vectors = [boxes.vector_of(run, tensor.itemsize) for run, tensor in zip(self._runs, problem.tensors)]
        self._resident = [structure.is_resident(n, box) for n in range(len(problem.inputs))]
        for n, tensor in enumerate(problem.inputs):
            # A small resident input is fetched only once, so vectors gain nothing, and they would restrict its padding.
            if self._resident[n] and tensor.itemsize >= 4 and problem.size(tensor) <= 2048:
                self._vectors[n] = 1
        if self._sum_boxes > 1:
            self._vectors[-1] = math.gcd(self._vectors[-1], self._share_vector())
        self._finishes: dict[int, tuple[general.General, float]] = {}

    def _share_vector(self) -> int:
        """The widest vector in which a split sum can write its shares to the workspace."""
        share = general.split_sum(self._problem, 2)[0].output
        return boxes.vector_of(boxes.run_of(self._problem.extents, self.box, share, share.modes), share.itemsize)

    def _walk(self, modes: Sequence[int], counts: Sequence[int]) -> tuple[int, ...]:
        """Order the modes so that neighbouring blocks share a large input's boxes, or continue each other's runs."""
        problem = self._problem
        largest = max(problem.size(tensor) * tensor.itemsize for tensor in problem.tensors)
        large = [t for t in problem.tensors if 4 * problem.size(t) * t.itemsize >= largest]
        uncached = [t for t in problem.inputs if 4 * problem.size(t) * t.itemsize > self._target.cache_bytes]

        def urgency(mode: int) -> tuple[int, float]:
            reread = sum(problem.size(tensor) for tensor in uncached if not tensor.strides[mode])
            return -reread, min(
                (abs(t.strides[mode]) * self.box[mode] for t in large if t.strides[mode]), default=math.inf
            )

        return tuple(sorted((mode for mode in modes if counts[mode] > 1), key=urgency))

    def _registers(self, works: Sequence[Work]) -> int:
        early = max((work.registers for work in works[:-1]), default=0)
        last = works[-1].registers
        return (
            _BASE_REGISTERS
            + 4 * len(self._problem.inputs)
            + (early + last if self._sum_boxes > 1 else max(early, last))
        )

    def _blocks_per_processor(self, threads: int, registers: int, shared_bytes: int) -> int:
        if registers > _MAX_REGISTERS:
            return 0
        by_registers = _REGISTER_FILE // (round_up(threads, 128) * round_up(registers, 8))
        return min(
            by_registers, self._target.shared_bytes // (shared_bytes + 1024), _MAX_RESIDENT_THREADS // threads, 16
        )

    def _guessed_traffic(self, stage: Mapped, work: Work) -> list[Traffic]:
        """A draft has no layouts yet, so assume vectors along each value's fastest mode, and no bank conflicts."""
        own = (
            {}
            if isinstance(stage, MatrixStage)
            else {d.mode: d.extent for d in stage.sums + stage.inner if d.unit == 1}
        )
        traffic = []
        for n, elements in zip((*stage.reads, stage.stage.result), work.elements):
            value = self.structure.values[n]
            first = next((mode for mode in value.modes if self.box[mode] > 1), PART) if value.is_ordered else PART
            width = math.gcd(own.get(first, 1) * value.itemsize, 16)
            instructions = elements * value.itemsize / width
            traffic.append(Traffic(instructions, instructions * max(1.0, width * (0.18 if own else 0.25))))
        return traffic

    def stage_sets(self) -> list[tuple[int, tuple[Mapped, ...]]]:
        """Pick the best way to run each stage, for each limit on threads, with and without the matrix units."""
        structure, box = self.structure, self.box
        processors, boxes = self._target.processors, self._sum_boxes * self._results
        # A short sum is not split if there is nearly a box of the result for each multiprocessor.
        is_whole = 2 * self._results > processors and boxes < _FEW_ROUNDS * processors
        jobs = self._results if is_whole else min(boxes, max(self._results, 3 * processors))
        rounds = boxes / jobs
        footprint, sum_bytes = structure.footprint(box), volume(box, self._problem.kept) * structure.words * 4
        tables = []
        for stage in structure.stages:
            table = []
            mapped: list[Mapped] = [*lane_stages(structure, stage, box), *matrix_stages(structure, stage, box)]
            for option in mapped:
                work = option.work(structure)
                *reads, write = self._guessed_traffic(option, work)
                writes = 2 / rounds if stage is structure.last else 1
                instructions = work.instructions + sum(t.instructions for t in reads) + write.instructions * writes
                waves = sum(t.wavefronts for t in reads) + write.wavefronts * writes
                busy = ceil_div(option.items, 32) * soft_max(
                    instructions / 3.2, waves, work.pipe_clocks + 2 * work.conversions
                )
                table.append(_Option(option, option.items, work, instructions, busy))
            tables.append(table)

        def clocks(option: _Option, limit: int) -> float:
            threads = max(128, min(limit, round_up(option.items, 32)))
            parts, work = option.mapped.parts, option.work
            shared_bytes = min(footprint, structure.max_shared_bytes // 2) + (parts - 1) * sum_bytes
            blocks = self._blocks_per_processor(threads, self._registers([work]), shared_bytes)
            if not blocks or (option.mapped.stage is structure.last and self._sum_boxes > 1 and option.items > limit):
                return math.inf
            passes = ceil_div(option.items, limit)
            chain = passes * (3 * option.instructions + 2 * work.pipe_clocks) + 100 + 10 * parts / rounds
            return soft_max(option.busy_clocks, chain / min(blocks, ceil_div(jobs, processors)), sharpness=2)

        def quickest(table: Sequence[_Option], limit: int, kinds: Any) -> _Option | None:
            best, least = None, math.inf
            for option in table:
                # No option takes fewer clocks than it keeps the multiprocessor busy.
                may_win = option.busy_clocks < least and isinstance(option.mapped, kinds)
                if may_win and (own := clocks(option, limit)) < least:
                    best, least = option, own
            return best

        found = []
        for limit in _THREAD_LIMITS:
            for kinds in (LaneStage, Mapped):
                best = [own for table in tables if (own := quickest(table, limit, kinds))]
                if len(best) == len(tables):
                    items = max(option.items for option in best)
                    found.append((max(128, min(limit, round_up(items, 32))), tuple(option.mapped for option in best)))
        return list(dict.fromkeys(found))

    def tilings(self, threads: int, stages: Sequence[Mapped], padded: bool) -> Iterator[Priced]:
        """Yield a tiling for each depth and number of splits that fits. Drafts skip the padding, which is slow."""
        structure, problem, box = self.structure, self._problem, self.box
        inputs = len(problem.inputs)
        works = [stage.work(structure) for stage in stages]
        if padded:
            granules = [*self._vectors[:-1], *[1] * (len(stages) - 1), self._vectors[-1]]
            stages, placements = shared_memory.lay_out(structure, box, stages, granules, min(self._sum_boxes, 8))
            traffic = [shared_memory.traffic_of(structure, box, stage, placements) for stage in stages]
        else:
            placements = [
                Placement(tuple(packed(box, v.modes).items()), volume(box, v.modes)) for v in structure.values
            ]
            placements[-1] = placements[-1]._replace(length=placements[-1].length * stages[-1].parts)
            traffic = [self._guessed_traffic(stage, work) for stage, work in zip(stages, works)]

        def mover(of: Problem, n: int) -> boxes.Mover:
            far = dict(placements[n if n < inputs else -1].strides)
            return boxes.mover(of, of.tensors[n], box, far, self._vectors[n], threads)

        movers = [mover(problem, n) for n in range(inputs + 1)]
        for depth in (1, 2, 3, 4) if not all(self._resident) else (1,):
            slots = tuple(
                Slot(value.dtype, placement, depth if n < inputs and not self._resident[n] else 1)
                for n, (value, placement) in enumerate(zip(structure.values, placements))
            )
            shared_bytes = sum(slot.copy_bytes * slot.copies for slot in slots)
            resident = self._blocks_per_processor(threads, self._registers(works), shared_bytes)
            if not resident:
                return
            capacity = resident * self._target.processors
            for splits in {max(1, min(self._sum_boxes, waves * capacity // self._results)) for waves in (0, 1, 3)}:
                out = mover(general.split_sum(problem, splits)[0], inputs) if splits > 1 and padded else movers[-1]
                tiling = Tiling(
                    *(
                        box,
                        self._kept_order,
                        self._sum_order,
                        threads,
                        resident,
                        min(capacity, self._results * splits),
                        depth,
                    ),
                    *(
                        tuple(stages),
                        slots,
                        (*movers[:-1], out),
                        splits,
                        self._finish(splits)[0] if splits > 1 else None,
                    ),
                )
                jobs = self._results * splits
                # Blocks of one job each balance themselves, but cannot fetch ahead from one job to the next.
                single = tiling._replace(blocks=jobs, is_persistent=False)
                for option in (tiling,) * (jobs > capacity) + (single,) * (depth <= ceil_div(self._sum_boxes, splits)):
                    yield Priced(predict("tile", self._terms(option, works, traffic)), option)

    def _finish(self, splits: int) -> tuple[general.General, float]:
        """The second kernel of a split sum, which adds up the shares, and its time."""
        if splits not in self._finishes:
            total = general.split_sum(self._problem, splits)[1]
            config = general.choose(total, self._target, may_split=False)
            self._finishes[splits] = config, predict("general", general.terms_of(total, config, self._target))
        return self._finishes[splits]

    def terms_of(self, tiling: Tiling) -> Terms:
        placements = [slot.placement for slot in tiling.slots]
        traffic = [shared_memory.traffic_of(self.structure, self.box, stage, placements) for stage in tiling.stages]
        return self._terms(tiling, [stage.work(self.structure) for stage in tiling.stages], traffic)

    def _terms(self, tiling: Tiling, works: Sequence[Work], traffic: Sequence[Sequence[Traffic]]) -> Terms:
        problem, target, box = self._problem, self._target, self.box
        jobs, job_rounds = self._results * tiling.splits, ceil_div(self._sum_boxes, tiling.splits)
        # The busiest block and multiprocessor set the time.
        running = min(tiling.blocks, tiling.blocks_per_processor * target.processors)
        block_jobs, clock = ceil_div(jobs, running), 1 / target.clock_hz
        unit_jobs = max(ceil_div(jobs, target.processors), block_jobs * running / target.processors * 0.9)
        starts = 1 if tiling.is_persistent else block_jobs
        block_rounds, unit_rounds = block_jobs * job_rounds, unit_jobs * job_rounds
        terms: Terms = defaultdict(float)

        last_stage = len(works) - 1
        for n, (stage, work, (*reads, write)) in enumerate(zip(tiling.stages, works, traffic)):
            writes = 1 / job_rounds if n == last_stage else 1
            accesses = sum(t.instructions for t in reads) + write.instructions * writes
            waves = sum(t.wavefronts for t in reads) + write.wavefronts * writes
            warps = unit_rounds * ceil_div(stage.items, 32) * clock
            passes = block_rounds * ceil_div(stage.items, tiling.threads) * clock
            unit = "lanes" if isinstance(stage, LaneStage) else "matrices"
            terms[f"issue.{unit}"] += warps * work.instructions / 4
            terms["issue.accesses"] += warps * accesses / 4
            terms["shared.wavefronts"] += warps * waves
            terms[f"pipe.{unit}"] += warps * work.pipe_clocks
            terms["pipe.conversions"] += warps * work.conversions * 2
            terms["chain.instructions"] += passes * work.instructions * 2
            terms["chain.wavefronts"] += passes * waves * 4
            terms[f"chain.{unit}"] += passes * work.pipe_clocks * 2
            terms["chain.barriers"] += block_rounds * 60 * clock

        in_flight = 0
        for n, (tensor, mover, run) in enumerate(zip(problem.tensors, tiling.movers, self._runs)):
            is_output = n == len(problem.inputs)
            side, run_bytes = "write" if is_output else "read", run.length * tensor.itemsize
            nbytes, box_bytes = problem.size(tensor) * tensor.itemsize, volume(box, tensor.modes) * tensor.itemsize
            is_once = not is_output and self._resident[n]
            unit_moves = unit_jobs if is_output else tiling.blocks / target.processors if is_once else unit_rounds
            block_moves = block_jobs if is_output else starts if is_once else block_rounds
            seconds = nbytes / target.bytes_per_second
            uncached = seconds * uncached_share(problem, target)
            terms[f"memory.{side}s"] += uncached * (2 if is_output and problem.scaling.reads_out else 1)
            terms[f"memory.short_{side}s"] += uncached * 16 / max(run_bytes, 8)
            terms[f"memory.far_{side}s"] += uncached * 0.5 / math.sqrt(run_bytes)
            terms[f"memory.persistent_{side}s"] += uncached * 0.06 * tiling.is_persistent
            moved = unit_moves * target.processors * box_bytes / target.bytes_per_second
            terms[f"cache.{side}s"] += moved * 0.6
            terms[f"cache.split_{side}s"] += moved * 0.6 * (SECTOR_BYTES - run.aligned_bytes) / run_bytes
            lines = box_bytes / min(run_bytes, 128)
            terms[f"shared.{side}_lines"] += unit_moves * lines * clock
            terms[f"shared.{side}s"] += unit_moves * mover.instructions * clock
            terms["issue.moves"] += unit_moves * mover.instructions * clock
            terms[f"chain.{side}s"] += (
                block_moves * mover.passes * (tiling.stages[-1].parts if is_output else 1) * 15 * clock
            )
            if not is_output:
                terms["cache.shifted_reads"] += moved * 0.3 * mover.splits_sectors(tensor.itemsize)
            if not is_output and not is_once:
                in_flight += box_bytes
                terms["chain.narrow_reads"] += (
                    block_moves * ceil_div(mover.passes, 16) * 4e-7 * (mover.vector * tensor.itemsize < 4)
                )

        digits = len(tiling.kept_order) + len(tiling.sum_order) + 6
        terms["issue.locating"] = (unit_rounds + unit_jobs) * tiling.threads / 32 * digits * clock
        terms["chain.locating"] = (block_rounds + block_jobs) * digits * 10 * clock
        # At depth 1 a block waits for every fetch. A deeper one waits only if its rounds in flight are too few.
        terms["chain.waiting" if tiling.depth == 1 else "latency.waiting"] = (
            block_rounds * 7e-7 / max(1, tiling.depth - 1)
        )
        queued = in_flight * running / target.bytes_per_second
        terms["chain.queueing"] = (block_rounds if tiling.depth == 1 else starts) * queued * 0.2
        terms["chain.starting"] = starts * 5e-7
        terms["issue.starting"] = tiling.blocks / target.processors * tiling.threads / 32 * 25 * clock
        # A block reads, computes and writes by turns, so these overlap only if it shares its multiprocessor.
        alone = (target.processors / max(running, target.processors)) ** 1.5
        for phase, names in _PHASES.items():
            terms[f"serial.lone_{phase}"] = 0.3 * alone * sum(terms[name] for name in names)
        terms["pipe.uneven_warps"] = (
            (terms["pipe.lanes"] + terms["pipe.matrices"]) * (-tiling.threads % 128) / tiling.threads
        )
        terms["serial.launch"] = 3e-6
        terms["serial.first_round"] = queued * 0.5
        terms["serial.last_round"] = (
            sum(v for name, v in terms.items() if name.startswith("chain")) / block_rounds * 0.5
        )
        terms["serial.finish"] = self._finish(tiling.splits)[1] if tiling.splits > 1 else 0.0
        return terms
