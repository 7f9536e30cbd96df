"""How a form runs each step on the GPU: as matrix products with the fewest copies, or on the general kernel."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core import dtypes
from ...core.problem import Access, Problem, Scaling
from ...core.target import Target
from ...engines.base import CUDA_TYPES
from ...engines.costs import predict
from ...engines.costs.libraries import cublas_terms, seconds_per_term
from ...engines.cublas import compute_type
from ...engines.kernels import general
from ...planner.request import scalar_type
from .gpu_steps import Loops, Matrices, Multiplication, Step
from .values import CallNumbers, Groups, Run, Value, packed_strides, runs_of

# The share of a copy's best speed that the transposing kernel reaches, and that a cast or a framework's copy does.
_TRANSPOSING_SHARE, _OTHER_COPIES_SHARE = 0.75, 0.35
# What one more launch costs a small step, on the host or the GPU.
_COPY_SECONDS, _PRODUCT_SECONDS = 5e-6, 4e-6
_MOST_PRODUCTS = 64
# The general kernel never does more multiply-adds than this in a clock of one processor.
_MOST_GENERAL_LANES = 16


class WantedOutput(NamedTuple):
    """What a step must write: the `given` value, or else a new one that suits the step that reads it."""

    modes: tuple[int, ...]
    dtype: str
    given: Value | None = None
    scaling: Scaling = Scaling.NONE
    summed_next: frozenset[int] = frozenset()
    batch_next: frozenset[int] = frozenset()  # the modes that count the matrices of the step that reads it
    order_next: tuple[int, ...] = ()  # of the result, fastest first, if an elementwise step makes that of it


class Draft:
    """Steps and their new values, tried out on the extents of one call."""

    def __init__(self, numbers: CallNumbers) -> None:
        self.numbers = CallNumbers(numbers.extents, list(numbers.strides))
        self.steps: list[Step] = []
        self.made: dict[int, Groups] = {}
        self.seconds = 0.0

    def new(self, groups: Groups, dtype: str) -> Value:
        groups = tuple(group for group in groups if group[0])
        gaps = frozenset(after[0] for (_, multiple), (after, _) in itertools.pairwise(groups) if multiple > 1)
        value = Value(len(self.numbers.strides), tuple([mode for modes, _ in groups for mode in modes]), dtype, gaps)
        self.made[value.number] = groups
        self.numbers = CallNumbers(
            self.numbers.extents, [*self.numbers.strides, packed_strides(groups, self.numbers.extents)[0]]
        )
        return value

    def extend(self, later: "Draft") -> None:
        self.numbers, self.seconds = later.numbers, self.seconds + later.seconds
        self.steps += later.steps
        self.made |= later.made


class Grouping(NamedTuple):
    """A product's modes as matrices see them."""

    sides: Sequence[Run]  # the first operand's own, and the second's
    summed: Run
    batch: Sequence[Run]  # the longest first


def _grouping(numbers: CallNumbers, values: Sequence[Value], copied: Sequence[bool]) -> Grouping | None:
    """With the longest runs that the tensors allow which are not copied. None if one of those cannot be matrices."""
    a, b, result = values
    in_a, in_b, in_result = ([] if copy or value.number < 0 else [value] for value, copy in zip(values, copied))
    summed = runs_of([mode for mode in a.modes if mode not in result.modes], in_a + in_b)
    if len(summed) > 1:
        return None
    lying = in_a + in_b + in_result
    units, sides = {value.unit for value in lying}, []
    batch = runs_of([mode for mode in a.modes if mode in b.modes and mode in result.modes], lying)
    for own, other, leaders in ((a, b, in_a), (b, a, in_b)):
        runs = runs_of([mode for mode in own.modes if mode not in other.modes], leaders + in_result)
        if len(runs) > 1:
            runs.sort(key=lambda run: (run[0] in units, numbers.volume(run)))
        sides.append(runs.pop() if runs else ())
        batch += runs
    for owners, rows, columns in zip((in_a, in_b, in_result), (*sides, sides[0]), (*summed, *summed, sides[1])):
        if owners and rows and columns and owners[0].unit not in (rows[0], columns[0]):
            return None
    batch.sort(key=numbers.volume, reverse=True)
    is_short = numbers.volume([mode for run in batch[1:] for mode in run]) <= _MOST_PRODUCTS
    return Grouping(sides, summed[0], batch) if is_short else None


class Chooser:
    """Each method gives a draft that follows `numbers`. Its last step writes the value that was wished for."""

    def __init__(self, target: Target, dtype: str, precision: str, has_kernels: bool) -> None:
        self._target, self._dtype, self._precision, self._has_kernels = target, dtype, precision, has_kernels
        self._arithmetic = dtypes.arithmetic(dtype)

    def _copy_seconds(self, numbers: CallNumbers, source: Value, dtype: str) -> float:
        share = _TRANSPOSING_SHARE if self._has_kernels and source.dtype == dtype else _OTHER_COPIES_SHARE
        nbytes = numbers.volume(source.modes) * (dtypes.ITEMSIZE[source.dtype] + dtypes.ITEMSIZE[dtype])
        return _COPY_SECONDS + nbytes / (share * self._target.bytes_per_second)

    def _add_copy(self, draft: Draft, source: Value, output: Value, scaling: Scaling = Scaling.NONE) -> None:
        draft.seconds += self._copy_seconds(draft.numbers, source, output.dtype)
        draft.steps.append(
            Loops.of([source], output, scalar_type(self._dtype if scaling else source.dtype, output.dtype), scaling)
        )

    def copy(self, numbers: CallNumbers, source: Value, wanted: WantedOutput) -> Draft:
        draft = Draft(numbers)
        self._add_copy(draft, source, wanted.given or draft.new(((source.modes, 1),), wanted.dtype), wanted.scaling)
        return draft

    def step(self, numbers: CallNumbers, inputs: Sequence[Value], wanted: WantedOutput) -> Draft:
        work = numbers.volume(list({mode for value in inputs for mode in value.modes}))
        best = None
        if len(inputs) == 2 and not set(wanted.modes).issuperset(inputs[0].modes) and self._dtype in CUDA_TYPES:
            best = self._by_matrices(numbers, inputs[0], inputs[1], wanted)
            if not self._has_kernels or best.seconds < work / _MOST_GENERAL_LANES / self._target.clocks_per_second:
                return best
        loops = self._by_loops(numbers, inputs, wanted)
        return best if best and best.seconds < loops.seconds else loops

    def _by_loops(self, numbers: CallNumbers, inputs: Sequence[Value], wanted: WantedOutput) -> Draft:
        draft = Draft(numbers)
        # Like the larger input, which is then read in order, and yet as matrices for the next step.
        largest_first = sorted(inputs, key=lambda value: -numbers.volume(value.modes))
        modes = [mode for mode in dict.fromkeys(m for v in largest_first for m in v.modes) if mode in wanted.modes]
        summed, batch = (
            wanted.summed_next,
            frozenset() if modes and modes[0] in wanted.batch_next else wanted.batch_next,
        )
        modes = sorted(modes, key=lambda mode: (mode in batch, (mode in summed) != (modes[0] in summed)))
        step = Loops.of(
            inputs, wanted.given or draft.new(((tuple(modes), 1),), wanted.dtype), self._arithmetic, wanted.scaling
        )
        problem, target = step.problem(draft.numbers), self._target
        if step.kernel == "general":
            draft.seconds = predict("general", general.terms_of(problem, general.choose(problem, target), target))
        else:
            draft.seconds = _COPY_SECONDS + problem.bytes_moved / (_TRANSPOSING_SHARE * target.bytes_per_second)
        draft.steps.append(step)
        return draft

    def _by_matrices(self, numbers: CallNumbers, a: Value, b: Value, wanted: WantedOutput) -> Draft:
        """Tries each set of tensors to copy, the cheapest first, until the copies alone cost more than the best."""
        stored = a.dtype if a.dtype == b.dtype == self._dtype else self._arithmetic
        if a.dtype == b.dtype in dtypes.HALVES and self._arithmetic == "float32":
            stored = a.dtype
        written = wanted.dtype if wanted.dtype in (stored, self._arithmetic) else self._arithmetic
        result = wanted.given or Value(-1, wanted.modes, wanted.dtype)
        values, types = (a, b, result), (stored, stored, written)
        prices = [self._copy_seconds(numbers, value, dtype) for value, dtype in zip(values, types)]
        choices = [(False, True) if v.is_orderly and v.dtype == dtype else (True,) for v, dtype in zip(values, types)]
        priced = sorted((sum(itertools.compress(prices, copied)), copied) for copied in itertools.product(*choices))
        work = numbers.volume(list({*a.modes, *b.modes})) * (4 if dtypes.is_complex(stored) else 1)
        nbytes = sum(numbers.volume(value.modes) * dtypes.ITEMSIZE[dtype] for value, dtype in zip(values, types))
        unit = stored if self._precision == "full" else "float16"
        least = max(work * seconds_per_term(unit, self._target), nbytes / self._target.bytes_per_second)
        best, tried = None, list[Any]()
        vector = 16 // dtypes.ITEMSIZE[stored] if stored in dtypes.HALVES else 1
        for price, copied in priced:
            if best and price + 1.3 * least + _PRODUCT_SECONDS >= best.seconds:
                break
            if (grouping := _grouping(numbers, values, copied)) is None:
                continue
            # More copies can only help by making larger matrices or fewer of them, or by aligning ragged ones.
            is_ragged = any(numbers.volume(run) % vector for run in (*grouping.sides, grouping.summed))
            stride_order = [set(side) for side in grouping.sides], len(grouping.batch), is_ragged and copied
            if stride_order not in tried and (
                draft := self._arranged(numbers, values, copied, grouping, types, vector, wanted)
            ):
                tried.append(stride_order)
                best = draft if best is None or draft.seconds < best.seconds else best
        assert best is not None, "copies of all three tensors always make matrices"
        return best

    def _arranged(
        self,
        numbers: CallNumbers,
        values: Sequence[Value],
        copied: Sequence[bool],
        grouping: Grouping,
        types: Sequence[str],
        vector: int,
        wanted: WantedOutput,
    ) -> Draft | None:
        """The product with just these tensors copied. None if the others are not matrices as they lie."""
        (a, b, result), (sides, terms, batch), (stored, _, written) = values, grouping, types
        fixed = None if copied[2] or result.number < 0 else result
        # cuBLAS is quick on 16-bit types only if each matrix's fastest extent is a whole number of vectors.
        # Padding may hold anything where only padding of the result depends on it.
        padding = [vector if copied[n] and copied[2] and numbers.volume(sides[n]) > vector else 1 for n in (0, 1)]
        first = int(self._is_second_fastest(numbers, sides, result if result.number >= 0 else None, fixed, wanted))
        draft, factors = Draft(numbers), []
        for n, value in enumerate((a, b)):
            if copied[n]:
                matrix: Groups = ((sides[n], padding[n]), (terms, 1))
                is_sum_fastest = value.modes[0] not in sides[n] and not numbers.volume(terms) % vector
                outer = tuple((run, 1) for run in batch if run[0] in value.modes)
                source, value = value, draft.new((matrix[::-1] if is_sum_fastest else matrix) + outer, stored)
                self._add_copy(draft, source, value)
            factors.append(_matrices(value, *((sides[n], terms) if n == first else (terms, sides[n]))))
        rows, columns = sides[first], sides[1 - first]
        natural = ((rows, padding[first]), (columns, padding[1 - first]), *((run, 1) for run in batch))
        # Scaling comes before rounding, so a result that is still to be scaled stays wide.
        output = fixed or draft.new(natural, self._arithmetic if wanted.scaling.reads_out else written)
        left, right, made = factors[first], factors[1 - first], _matrices(output, rows, columns)
        if left is None or right is None or made is None or made.operation != "N":
            return None
        is_scaled_later = copied[2] and wanted.scaling.reads_out
        step = Multiplication(
            *(left, right, made, rows, columns, terms, batch, (padding[first], padding[1 - first])),
            *(
                compute_type(stored, self._precision),
                self._arithmetic,
                Scaling.NONE if is_scaled_later else wanted.scaling,
            ),
        )
        draft.steps.append(step)
        draft.seconds += self._product_seconds(step, draft.numbers)
        if copied[2]:
            final = wanted.given or draft.new(((output.modes, 1),), wanted.dtype)
            self._add_copy(draft, output, final, wanted.scaling if is_scaled_later else Scaling.NONE)
        return draft

    @staticmethod
    def _is_second_fastest(
        numbers: CallNumbers, sides: Sequence[Run], goal: Value | None, fixed: Value | None, wanted: WantedOutput
    ) -> bool:
        """Whether the product's rows are the second operand's modes."""
        if not all(sides):
            vector = sides[0] or sides[1]
            has_stride = fixed is not None and bool(vector) and fixed.unit != vector[0]
            return bool(sides[1]) != has_stride
        if order := goal.modes if goal else wanted.order_next:
            return next(mode for mode in order if mode in sides[0] + sides[1]) in sides[1]

        def breaks(modes: Run) -> int:
            return len(list(itertools.groupby(modes, wanted.summed_next.__contains__)))

        forward, backward = breaks(sides[0] + sides[1]), breaks(sides[1] + sides[0])
        return backward < forward if backward != forward else numbers.volume(sides[1]) > numbers.volume(sides[0])

    def _product_seconds(self, step: Multiplication, numbers: CallNumbers) -> float:
        product, count, (in_a, in_b, in_c), *_ = step.gemm(numbers)
        m, n, k, a, b, in_result, _ = product
        strides = (
            (1, 0, a.leading, in_a) if a.operation == "N" else (a.leading, 0, 1, in_a),
            (0, b.leading, 1, in_b) if b.operation == "N" else (0, 1, b.leading, in_b),
            (1, in_result, 0, in_c),
        )
        *inputs, output = (Access(own, value.dtype, value.alignment) for own, value in zip(strides, step.values))
        problem = Problem((m, n, k, count), tuple(inputs), output, step.dtype, precision=self._precision)
        seconds = predict("cublas", cublas_terms(problem, product._replace(batch=(3,)), self._target))
        return (seconds + _PRODUCT_SECONDS) * math.prod(map(numbers.volume, step.batch[1:]))


def _matrices(value: Value, rows: Run, columns: Run) -> Matrices | None:
    if not value.conj and (not rows or rows[0] == value.unit):
        return Matrices(value, "N", columns)
    if not columns or columns[0] == value.unit:
        return Matrices(value, "C" if value.conj else "T", rows)
    return None
