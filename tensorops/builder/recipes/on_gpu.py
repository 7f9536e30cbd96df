"""The recipe for arrays on a GPU: copies, cuBLAS's products and kernels that take their shapes at run time."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ...core import dtypes
from ...core.formulas import value_of
from ...core.layout import Layout
from ...core.options import Options
from ...core.problem import Scaling
from ...engines.base import CUDA_TYPES
from ...planner.paths.quick import FEW_OPERANDS, likeness
from ...planner.paths.step_tree import StepTree
from ...program.launches import LaunchRecord
from ...program.steps import Task
from .gpu_choices import Chooser, Draft, WantedOutput
from .gpu_steps import Means, Multiplication, Step
from .recipe import Prepared, Recipe, executable_of
from .structure import MOST_ELEMENTS, StrideOrder, Structure
from .toolbox import Toolbox
from .values import CallNumbers, Temporary, Value, in_slots

# Longer calls repay planning at once: any call, one whose path is only a greedy one, and one that cuBLAS cannot take.
_MOST_SECONDS, _MOST_GREEDY_SECONDS, _MOST_INTEGER_SECONDS = 0.5, 5e-3, 1e-3
# A good plan takes one launch, and this much longer than the memory or the arithmetic alone would.
_LAUNCH_SECONDS, _BEST_PLAN_OVER_LEAST, _LEAST_SLACK = 5e-6, 1.3, 0.02
# PyTorch's kernels stop at 25 axes.
_MOST_STAND_IN_MODES = 24
# cuBLAS 13.1 gives wrong results past this many bytes in a leading dimension.
_MOST_LEADING_BYTES = 2**31


class Form(NamedTuple):
    steps: Sequence[Step]
    temporaries: Sequence[Temporary]  # by their values' numbers. A result of free order is among them, with no slot
    result: Value
    seconds: float
    slack: float  # the share of that time that a plan might save
    work: int  # on the extents that it was made for
    modes_of_steps: Sequence[Sequence[int]]


class GpuRecipe(Recipe):
    def __init__(
        self,
        structure: Structure,
        stride_orders: Sequence[StrideOrder],
        options: Options,
        scaling: Scaling,
        order: str,
        toolbox: Toolbox,
    ) -> None:
        super().__init__(structure, stride_orders, options, scaling, order)
        self.toolbox, self._is_half = toolbox, structure.dtype in dtypes.HALVES
        self.may_stand_in = (
            toolbox.has_stand_ins
            and not (options.deterministic or options.is_steady)
            and not scaling
            and structure.one <= _MOST_STAND_IN_MODES
            and all(
                dtype in CUDA_TYPES
                for dtype in (structure.dtype, *(stride_order.dtype for stride_order in stride_orders))
            )
        )

    def bind(self, layouts: Sequence[Layout], result: Layout | None = None) -> Prepared | None:
        structure = self.structure
        if (extents := structure.extents(layouts)) is None:
            return None
        is_free = structure.has_out or (result is None and self.order == "any")
        order = None if is_free else self._result_order(result)
        numbers, out = self._numbers(layouts, extents, order), layouts[-1] if structure.has_out else None
        # For 16-bit types, whole vectors decide between cuBLAS's quick and slow kernels.
        is_whole = self._is_half and tuple([not extent % 8 for extent in extents])
        key = likeness(extents, self.options.deterministic), is_whole, order
        for means in (Means.LOADED_KERNELS, Means.STAND_INS) if self.may_stand_in else (Means.ANY_KERNELS,):
            has_kernels = means is not Means.STAND_INS
            if (form := self._forms.get((key, has_kernels), False)) is False:
                form = self._forms.keep((key, has_kernels), self._choose(numbers.plain(), order, has_kernels))
            if form is None or (prepared := self._prepare(form, numbers, out, means)):
                return form and prepared
        return None

    def _draft(self, tree: StepTree, numbers: CallNumbers, order: tuple[int, ...] | None, has_kernels: bool) -> Draft:
        structure, dtype, count = self.structure, self.structure.dtype, len(self.structure.terms)
        chooser, whole = Chooser(self.toolbox.target, dtype, self.options.precision, has_kernels), Draft(numbers)

        def follow(draft: Draft) -> Value:
            whole.extend(draft)
            return draft.steps[-1].output

        values = [self._given(n, conj) for n, conj in enumerate(structure.conj)]
        for n, value in enumerate(values):
            if not dtypes.can_cast(value.dtype, dtype):  # As in NumPy, such a cast comes before the arithmetic.
                values[n] = follow(chooser.copy(whole.numbers, value, WantedOutput(value.modes, dtype)))
        given = (
            self._given(count, False) if structure.has_out else None if order is None else Value(count, order, dtype)
        )
        final = WantedOutput(structure.modes(structure.output), structure.result_type, given, self.scaling)
        held = dtypes.held_type(dtype, self.options.precision)
        reader = {value: number for number, reads in tree.steps.items() for value in reads}
        for number, reads in tree.steps.items():
            wanted = _for_reader(tree, number, reader[number], held, given) if number in reader else final
            values.append(follow(chooser.step(whole.numbers, [values[value] for value in reads], wanted)))
        if not tree.steps:
            follow(chooser.copy(whole.numbers, values[0], final))
        return whole

    def _choose(self, numbers: CallNumbers, order: tuple[int, ...] | None, has_kernels: bool) -> Form | None:
        tree, dtype = self._tree(numbers.extents), self.structure.dtype
        if any(tree.size(value) >= MOST_ELEMENTS for value in range(len(tree.terms))):
            return None
        modes = [list({m for value in reads for m in tree.terms[value]}) for reads in tree.steps.values()]
        modes = modes or [list(tree.terms[0])]
        draft = self._draft(tree, numbers, order, has_kernels)
        most = _MOST_GREEDY_SECONDS if len(self.structure.terms) > FEW_OPERANDS else _MOST_SECONDS
        if draft.seconds > (most if dtype in CUDA_TYPES else _MOST_INTEGER_SECONDS):
            return None
        types = {step.a.value.dtype for step in draft.steps if isinstance(step, Multiplication)}
        features = ["cublas"] * bool(types) + ["bfloat16 in libraries"] * ("bfloat16" in types)
        if not all(map(self.toolbox.has, features)):
            return None
        result, target = draft.steps[-1].output, self.toolbox.target
        work, given = sum(map(numbers.volume, modes)), [*tree.terms[: tree.operand_count], tree.terms[-1]]
        least = target.floor_seconds(sum(map(numbers.volume, given)) * dtypes.ITEMSIZE[dtype], 2 * work, dtype)
        slack = max(_LEAST_SLACK, 1 - (_LAUNCH_SECONDS + _BEST_PLAN_OVER_LEAST * least) / draft.seconds)
        temporaries = in_slots((step.values for step in draft.steps), draft.made, numbers.extents, result)
        return Form(draft.steps, temporaries, result, draft.seconds, slack, work, modes)

    def _prepare(self, form: Form, given: CallNumbers, out: Layout | None, means: Means) -> Prepared | None:
        if (numbers := self._placed(given, form.temporaries)) is None:
            return None
        if out is None:
            out = self._fresh_result(numbers.extents, numbers.strides[form.result.number])
            if numbers.volume(self.structure.output) >= MOST_ELEMENTS:
                return None
        records: list[LaunchRecord] = []
        is_complete, scratch_bytes = True, 0
        for number, step in enumerate(form.steps):
            if isinstance(step, Multiplication) and _has_long_stride(step, numbers):
                return None
            # The loop goes on past a missing kernel, so that all of them are asked for at once.
            if (launches := step.launches(numbers, self.toolbox, means)) is None:
                is_complete = False
            else:
                records += [LaunchRecord(*own, numbers.scratch_offset, number) for own in launches[0]]
                scratch_bytes = max(scratch_bytes, launches[1])
        if not is_complete:
            return None
        seconds = form.seconds * value_of(sum(map(numbers.volume, form.modes_of_steps))) / form.work
        describer = partial(self._describe, form.steps, numbers, means, seconds)
        executable = executable_of(records, out, numbers.scratch_offset + scratch_bytes, describer)
        return Prepared(executable, seconds, seconds * form.slack, means is Means.STAND_INS)

    def _describe(self, steps: Sequence[Step], numbers: CallNumbers, means: Means, seconds: float) -> list[Task]:
        """A form has only one estimate, which its steps share by the bytes that they move."""
        problems = [step.problem(numbers.plain()) for step in steps]
        rate = seconds / sum(problem.bytes_moved for problem in problems)
        return [
            self._task(step.values, problem, *step.method(means), rate * problem.bytes_moved)
            for step, problem in zip(steps, problems)
        ]


def _for_reader(tree: StepTree, number: int, reader: int, dtype: str, result: Value | None) -> WantedOutput:
    """Describe an intermediate by what the step that reads it does."""
    modes, kept = tree.terms[number], tree.terms[reader]
    summed = frozenset(modes).difference(kept)
    if not summed:
        is_last = reader == len(tree.terms) - 1
        return WantedOutput(modes, dtype, order_next=result.modes if result and is_last else ())
    batch = frozenset(kept).intersection(*(tree.terms[value] for value in tree.steps[reader]))
    return WantedOutput(modes, dtype, summed_next=summed, batch_next=batch)


def _has_long_stride(step: Multiplication, numbers: CallNumbers) -> bool:
    limit = _MOST_LEADING_BYTES // dtypes.ITEMSIZE[step.output.dtype]
    return any(
        (numbers.strides[value.number][across[0]] if across else numbers.volume(step.summed or step.rows)) >= limit
        for value, _, across in step[:3]
    )
