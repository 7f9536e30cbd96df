"""The recipe for host arrays of any framework: one step after another on the compiled loops or BLAS, with no copies."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ... import native
from ...core import dtypes
from ...core.formulas import Formula, value_of
from ...core.layout import Layout
from ...core.problem import Problem, Scaling, normalised
from ...core.target import CPU
from ...cuda.device import is_started
from ...engines import cpu
from ...engines.base import Candidate, Compiled
from ...engines.cpu import arithmetic, compiled
from ...engines.cpu.compiled import types, ways
from ...engines.cpu.compiled.fusing import held_order
from ...planner.paths.quick import likeness
from ...planner.paths.step_tree import StepTree
from ...program.launches import LaunchRecord
from ...program.steps import Task
from .on_numpy import NumPyRecipe
from .recipe import Prepared, Recipe, executable_of
from .values import CallNumbers, Groups, RunStep, Temporary, Value, in_slots, packed_strides

# A call with longer steps repays planning at once, and the planner may send it to a GPU.
_MOST_SECONDS = 0.02
# A lone step gains less from a plan. Only a far longer one repays planning, or starting CUDA.
_MOST_LONE_SECONDS = 0.25
# A call of one step with at most so many terms shares its form with extents that are up to `_SPREAD` times its own.
_SMALL_TERMS, _SPREAD = 2**17, 4
# BLAS is called from Python, which a shorter step does not repay.
_LEAST_BLAS_SECONDS = 3e-4
# A form serves no call with more than so many times the work of the one that it was made for.
_MOST_GROWTH = 2**10
# A plan might save this share of a call's time.
_SLACK = 1 / 4


def _on_blas(problem: Problem) -> tuple[Problem, Candidate] | None:
    merged = normalised(problem.extents, problem.inputs, problem.output, problem.dtype, scaling=problem.scaling)
    offer = arithmetic.on_blas(merged, CPU)
    return (merged, offer) if offer else None


class _Step:
    """One step of a form, with the offer that was quickest on the form's own extents."""

    def __init__(self, step: RunStep, problem: Problem, is_small: bool) -> None:
        way = ways.likely_quickest(problem, types.widest_vector_bytes())
        self.step, self._way = step, ways.widened(problem, way, _SPREAD) if is_small and way.parts == 1 else way
        self.offer: Candidate = compiled.offer_of(problem, self._way)
        self._launchers = compiled.launchers_of(problem, self.offer.config)
        blas = _on_blas(problem) if self.offer.seconds > _LEAST_BLAS_SECONDS else None
        self._tries_blas = bool(blas and not blas[1].tuning_only and blas[1].seconds < self.offer.seconds)

    def compile(self, problem: Problem) -> tuple[Candidate, Compiled] | None:
        """None if these extents need another way."""
        if self._tries_blas and Formula not in map(type, problem.extents) and (blas := _on_blas(problem)):
            return blas[1], cpu.compile(blas[0], blas[1].config, None, None)
        if not ways.fits(problem, self._way):
            return None
        return self.offer, compiled.compile(problem, self.offer.config, self._launchers)


class _Form(NamedTuple):
    steps: Sequence[_Step]
    temporaries: Sequence[Temporary]
    seconds: float
    work: int  # on the extents that it was made for


def _work(steps: Sequence[RunStep], numbers: CallNumbers) -> int:
    return sum([math.prod(map(numbers.volume, step.runs)) for step in steps])


class CpuRecipe(Recipe):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._in_numpy: NumPyRecipe | None = None
        # The loops do not round an operand before they use it.
        operands = self.stride_orders[: len(self.structure.terms)]
        if not native.cpu_loops or not all(
            dtypes.can_cast(stride_order.dtype, self.structure.dtype) for stride_order in operands
        ):
            self._leave_to_numpy()

    def _leave_to_numpy(self) -> None:
        self._in_numpy = NumPyRecipe(self.structure, self.stride_orders, self.options, self.scaling, self.order)

    def bind(self, layouts: Sequence[Layout], result: Layout | None = None) -> Prepared | None:
        structure = self.structure
        if self._in_numpy:
            return self._in_numpy.bind(layouts)
        if (extents := structure.extents(layouts)) is None:
            return None
        numbers = self._numbers(layouts, extents, None if structure.has_out else self._result_order(None))
        is_exact = self.options.deterministic
        is_small = len(structure.terms) < 3 and not is_exact and math.prod(extents) <= _SMALL_TERMS
        like = tuple([int(n.bit_length() // 2) for n in extents]) if is_small else likeness(extents, is_exact)
        # The loops take a mode whose stride is 0 for one that the tensor lacks.
        lacking = [
            not n for own, term in zip(numbers.strides, self._terms) for n in map(own.get, structure.modes(term))
        ]
        strides = tuple([layout.byte_strides for layout in layouts]) if is_exact else ()
        key = is_small, like, tuple(lacking), strides
        # A long sum may need other parts than the form of like extents has. It then gets a form of its own.
        for own_key in key, (key, tuple(map(value_of, extents))):
            if (form := self._forms.get(own_key, False)) is False:
                form = self._forms.keep(own_key, self._choose(numbers.plain(), is_small))
            if form is None:
                return self._in_numpy.bind(layouts) if self._in_numpy else None
            if prepared := self._prepare(form, numbers, layouts[-1] if structure.has_out else None):
                return prepared
        return None

    def _steps(self, tree: StepTree, numbers: CallNumbers) -> tuple[list[RunStep], dict[int, Groups], CallNumbers]:
        """Give the steps, the modes of each intermediate, and the numbers with those intermediates' strides."""
        structure, count, dtype = self.structure, len(self.structure.terms), dtypes.arithmetic(self.structure.dtype)
        values = [self._given(number, conj) for number, conj in enumerate(structure.conj)]
        result = (
            self._given(count, False) if structure.has_out else Value(count, self._result_order(None), structure.dtype)
        )
        steps, made, strides = list[RunStep](), dict[int, Groups](), list(numbers.strides)
        listed = tree.steps or {count: (0,)}
        for number, reads in listed.items():
            inputs, output = [values[value] for value in reads], result
            if len(steps) < len(listed) - 1:
                orders = [values[value].modes for value in sorted(reads, key=tree.size, reverse=True)]
                output = Value(len(strides), tuple(held_order(orders[0], orders[-1], tree.terms[number])), dtype)
                made[output.number] = groups = ((output.modes, 1),)
                strides.append(packed_strides(groups, numbers.extents)[0])
            values.append(output)
            steps.append(RunStep.of(inputs, output, dtype, self.scaling if output is result else Scaling.NONE))
        return steps, made, CallNumbers(numbers.extents, strides)

    def _choose(self, given: CallNumbers, is_small: bool) -> _Form | None:
        steps, made, numbers = self._steps(self._tree(given.extents), given)
        problems = [step.problem(numbers) for step in steps]
        if any(map(types.unsupported, problems)):
            self._leave_to_numpy()
            return None
        is_lone = len(steps) == 1 and (self.options.deterministic or not is_started())
        if max(map(_rough_seconds, problems)) > (_MOST_LONE_SECONDS if is_lone else _MOST_SECONDS):
            return None
        chosen = [_Step(step, problem, is_small) for step, problem in zip(steps, problems)]
        temporaries = in_slots((step.values for step in steps), made, numbers.extents, steps[-1].output)
        return _Form(chosen, temporaries, sum(own.offer.seconds for own in chosen), _work(steps, numbers))

    def _prepare(self, form: _Form, given: CallNumbers, out: Layout | None) -> Prepared | None:
        work = _work([own.step for own in form.steps], given)
        if work > _MOST_GROWTH * form.work or (numbers := self._placed(given, form.temporaries)) is None:
            return None
        records, offers, scratch_bytes = list[LaunchRecord](), [], 0
        for number, own in enumerate(form.steps):
            if (answer := own.compile(own.step.problem(numbers))) is None:
                return None
            places = [numbers.places[value.number] for value in own.step.values]
            records += [LaunchRecord(launch, places, numbers.scratch_offset, number) for launch in answer[1].launches]
            offers.append(answer[0])
            scratch_bytes = max(scratch_bytes, answer[1].workspace_bytes)
        result = out or self._fresh_result(numbers.extents, numbers.strides[len(self.structure.terms)])
        growth = value_of(work) / form.work
        describer = partial(self._describe, form, offers, numbers, growth)
        executable = executable_of(records, result, numbers.scratch_offset + scratch_bytes, describer)
        return Prepared(executable, form.seconds * growth, form.seconds * growth * _SLACK)

    def _describe(self, form: _Form, offers: Sequence[Candidate], numbers: CallNumbers, growth: float) -> list[Task]:
        return [
            self._task(
                own.step.values, own.step.problem(numbers.plain()), "cpu", offer.name, own.offer.seconds * growth
            )
            for own, offer in zip(form.steps, offers)
        ]


def _rough_seconds(problem: Problem) -> float:
    return 2e-9 * sum(map(problem.size, problem.tensors)) + 5e-11 * math.prod(problem.extents)
