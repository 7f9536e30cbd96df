"""The recipe for arrays on a GPU: copies, cuBLAS's products and kernels that take their shapes at run time."""

from collections.abc import Sequence
from typing import NamedTuple

from ...core import dtypes
from ...core.formulas import value_of
from ...core.layout import Layout, axis_order
from ...core.options import Options
from ...core.problem import Scaling
from ...core.units import round_up
from ...engines.base import CUDA_TYPES
from ...planner.paths.step_tree import StepTree
from ...program.arena import ARENA_ALIGNMENT
from ...program.launches import WORKSPACE, LaunchRecord
from .gpu_choices import Chooser, Draft, Groups, Wish, packed_strides
from .gpu_steps import Means, Multiplication, Sizes, Step, Value
from .order import FEW_OPERANDS, likeness
from .recipe import Bound, Recipe, executable_of
from .structure import MOST_ELEMENTS, Look, Structure
from .toolbox import Toolbox

# Longer calls repay planning at once: any call, one whose path is only a greedy one, and one that cuBLAS cannot take.
_MOST_SECONDS, _MOST_GREEDY_SECONDS, _MOST_INTEGER_SECONDS = 0.5, 5e-3, 1e-3
# A good plan takes one launch, and this much longer than the memory or the arithmetic alone would.
_LAUNCH_SECONDS, _BEST_PLAN_OVER_LEAST, _LEAST_SLACK = 5e-6, 1.3, 0.02
# PyTorch's kernels stop at 25 axes.
_MOST_STAND_IN_MODES = 24
# cuBLAS 13.1 gives wrong results past this many bytes in a leading dimension.
_MOST_LEADING_BYTES = 2**31


class Temporary(NamedTuple):
    groups: Groups
    itemsize: int
    slot: int  # temporaries that never live at once share one


class Form(NamedTuple):
    steps: Sequence[Step]
    temporaries: Sequence[Temporary]  # by their values' numbers. A result of free order is among them, with no slot
    result: Value
    seconds: float
    slack: float  # the share of that time that a plan might save
    work: int  # on the extents that it was made for
    modes_of_steps: Sequence[Sequence[int]]


def _slots(draft: Draft, result: Value) -> list[Temporary]:
    """Each temporary takes the free slot that is closest to its size."""
    last_use = {value.number: n for n, step in enumerate(draft.steps) for value in step.values}
    held: list[tuple[int, int]] = []  # for each slot: its bytes, and the step after which it is free
    temporaries = []
    for n, step in enumerate(draft.steps):
        if (number := step.output.number) in draft.made:
            groups, dtype = draft.made[number]
            nbytes, slot = packed_strides(groups, draft.sizes.extents)[1] * dtypes.ITEMSIZE[dtype], -1
            if number != result.number:
                free = [slot for slot, (_, until) in enumerate(held) if until < n]
                slot = min(free, key=lambda slot: abs(held[slot][0] - nbytes), default=len(held))
                held[slot : slot + 1] = [(max(nbytes, held[slot][0] if free else 0), last_use[number])]
            temporaries.append(Temporary(groups, dtypes.ITEMSIZE[dtype], slot))
    return temporaries


class GpuRecipe(Recipe):
    def __init__(
        self,
        structure: Structure,
        looks: Sequence[Look],
        options: Options,
        scaling: Scaling,
        order: str,
        toolbox: Toolbox,
    ) -> None:
        super().__init__(structure, looks, options, scaling, order)
        self.toolbox, self._is_half = toolbox, structure.dtype in dtypes.HALVES
        self._terms = [*structure.terms, *[structure.output] * structure.has_out]
        self._may_stand_in = (
            toolbox.has_stand_ins
            and not options.deterministic
            and not scaling
            and structure.one <= _MOST_STAND_IN_MODES
            and all(dtype in CUDA_TYPES for dtype in (structure.dtype, *(look.dtype for look in looks)))
        )

    def bind(self, layouts: Sequence[Layout], result: Layout | None = None) -> Bound | None:
        structure = self.structure
        if (extents := structure.extents(layouts)) is None:
            return None
        strides = []
        for term, layout in zip(self._terms, layouts):
            own, itemsize = dict.fromkeys(term, 0), dtypes.ITEMSIZE[layout.dtype]
            for mode, stride in zip(term, layout.byte_strides):
                own[mode] += stride // itemsize
            strides.append(own)
        order = None  # of a fresh result's modes, fastest first
        if not structure.has_out:
            if result is not None or self.order != "any":
                axes = result.fastest_first if result else axis_order(len(structure.output), self.order)
                order = structure.modes([structure.output[axis] for axis in axes])
            strides.append(packed_strides(((order or (), 1),), extents)[0])
        sizes, out = Sizes(extents, strides), layouts[-1] if structure.has_out else None
        # For 16-bit types, whole vectors decide between cuBLAS's quick and slow kernels.
        is_whole = self._is_half and tuple([not extent % 8 for extent in extents])
        key = likeness(extents, self.options.deterministic), is_whole, order
        for means in (Means.LOADED_KERNELS, Means.STAND_INS) if self._may_stand_in else (Means.ANY_KERNELS,):
            has_kernels = means is not Means.STAND_INS
            if (form := self._forms.get((key, has_kernels), False)) is False:
                plain = Sizes(list(map(value_of, extents)), [{m: value_of(n) for m, n in s.items()} for s in strides])
                form = self._remember((key, has_kernels), self._choose(plain, order, has_kernels))
            if form is None or (bound := self._bound(form, sizes, out, means)):
                return form and bound
        return None

    def _given(self, number: int, conj: bool) -> Value:
        look, term = self.looks[number], self._terms[number]
        modes = self.structure.modes([term[axis] for axis in look.axes])
        is_diagonal = len(modes) < len(look.axes)
        gaps = frozenset(modes if is_diagonal else [term[axis] for axis in look.gaps])
        return Value(number, modes, look.dtype, gaps, look.is_orderly and not is_diagonal, conj, look.alignment)

    def _draft(self, tree: StepTree, sizes: Sizes, order: tuple[int, ...] | None, has_kernels: bool) -> Draft:
        structure, dtype, count = self.structure, self.structure.dtype, len(self.structure.terms)
        chooser, whole = Chooser(self.toolbox.target, dtype, self.options.precision, has_kernels), Draft(sizes)

        def follow(draft: Draft) -> Value:
            whole.extend(draft)
            return draft.steps[-1].output

        values = [self._given(n, conj) for n, conj in enumerate(structure.conj)]
        for n, value in enumerate(values):
            if not dtypes.can_cast(value.dtype, dtype):  # As in NumPy, such a cast comes before the arithmetic.
                values[n] = follow(chooser.copy(whole.sizes, value, Wish(value.modes, dtype)))
        given = (
            self._given(count, False) if structure.has_out else None if order is None else Value(count, order, dtype)
        )
        final = Wish(structure.modes(structure.output), structure.result_type, given, self.scaling)
        held = dtypes.held_type(dtype, self.options.precision)
        reader = {value: number for number, reads in tree.steps.items() for value in reads}
        for number, reads in tree.steps.items():
            modes = tree.terms[number]
            summed_next = frozenset(modes).difference(tree.terms[reader[number]]) if number in reader else None
            wish = final if summed_next is None else Wish(modes, held, summed_next=summed_next)
            values.append(follow(chooser.step(whole.sizes, [values[value] for value in reads], wish)))
        if not tree.steps:
            follow(chooser.copy(whole.sizes, values[0], final))
        return whole

    def _choose(self, sizes: Sizes, order: tuple[int, ...] | None, has_kernels: bool) -> Form | None:
        tree, dtype = self._tree(sizes.extents), self.structure.dtype
        if any(tree.size(value) >= MOST_ELEMENTS for value in range(len(tree.terms))):
            return None
        modes = [list({m for value in reads for m in tree.terms[value]}) for reads in tree.steps.values()]
        modes = modes or [list(tree.terms[0])]
        draft = self._draft(tree, sizes, order, has_kernels)
        most = _MOST_GREEDY_SECONDS if len(self.structure.terms) > FEW_OPERANDS else _MOST_SECONDS
        if draft.seconds > (most if dtype in CUDA_TYPES else _MOST_INTEGER_SECONDS):
            return None
        types = {step.a.value.dtype for step in draft.steps if isinstance(step, Multiplication)}
        features = ["cublas"] * bool(types) + ["bfloat16 in libraries"] * ("bfloat16" in types)
        if not all(map(self.toolbox.has, features)):
            return None
        result, target = draft.steps[-1].output, self.toolbox.target
        work, given = sum(map(sizes.volume, modes)), [*tree.terms[: tree.operand_count], tree.terms[-1]]
        least = max(
            sum(map(sizes.volume, given)) * dtypes.ITEMSIZE[dtype] / target.bytes_per_second,
            work * (4 if dtypes.is_complex(dtype) else 1) / target.matrix_lanes(dtype) / target.clocks_per_second,
        )
        slack = max(_LEAST_SLACK, 1 - (_LAUNCH_SECONDS + _BEST_PLAN_OVER_LEAST * least) / draft.seconds)
        return Form(draft.steps, _slots(draft, result), result, draft.seconds, slack, work, modes)

    def _bound(self, form: Form, sizes: Sizes, out: Layout | None, means: Means) -> Bound | None:
        structure, extents, strides = self.structure, sizes.extents, list(sizes.strides)
        slot_bytes = [0] * len(form.temporaries)
        for groups, itemsize, slot in form.temporaries:
            own, elements = packed_strides(groups, extents)
            strides.append(own)
            if elements >= MOST_ELEMENTS:
                return None
            if slot >= 0:
                slot_bytes[slot] = max(slot_bytes[slot], round_up(elements * itemsize, ARENA_ALIGNMENT))
        if out is None:
            own, itemsize = strides[form.result.number], dtypes.ITEMSIZE[structure.dtype]
            shape = tuple([extents[mode] for mode in structure.output])
            if 1 in shape:  # Such axes take the strides that a fresh array would give them.
                axes = axis_order(len(shape), self.order)
                by_stride = iter(sorted((a for a in axes if shape[a] > 1), key=lambda a: own[structure.output[a]]))
                out = Layout.dense(shape, structure.dtype, [next(by_stride) if shape[a] > 1 else a for a in axes])
            else:
                out = Layout(shape, tuple([own[mode] * itemsize for mode in structure.output]), structure.dtype)
            if sizes.volume(structure.output) >= MOST_ELEMENTS:
                return None
        count = len(structure.terms)
        places = [(number, 0) for number in range(count + 1)]
        places += [(WORKSPACE, sum(slot_bytes[:slot])) if slot >= 0 else (count, 0) for _, _, slot in form.temporaries]
        sizes, scratch_bytes = Sizes(extents, strides, places, sum(slot_bytes)), 0
        records: list[LaunchRecord] = []
        is_complete = True
        for step in form.steps:
            if isinstance(step, Multiplication) and _has_long_stride(step, sizes):
                return None
            # It goes on past a missing kernel, so that all of them are asked for at once.
            if (launches := step.launches(sizes, self.toolbox, means)) is None:
                is_complete = False
            else:
                records += launches[0]
                scratch_bytes = max(scratch_bytes, launches[1])
        if not is_complete:
            return None
        seconds = form.seconds * value_of(sum(map(sizes.volume, form.modes_of_steps))) / form.work
        executable = executable_of(records, out, sizes.scratch_offset + scratch_bytes)
        return Bound(executable, seconds, seconds * form.slack, means is Means.STAND_INS)


def _has_long_stride(step: Multiplication, sizes: Sizes) -> bool:
    limit = _MOST_LEADING_BYTES // dtypes.ITEMSIZE[step.output.dtype]
    return any(
        (sizes.strides[value.number][across[0]] if across else sizes.volume(step.summed or step.rows)) >= limit
        for value, _, across in step[:3]
    )
