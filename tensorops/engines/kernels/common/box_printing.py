"""The source that box.cuh needs: where each box lies, and the movers."""

from collections.abc import Sequence

from ....core.layout import reach
from ....core.problem import Problem
from . import printing
from .boxes import Box, Digit, Mover, box_counts, ragged_modes
from .printing import C_TYPES, constants, digit, offset, offset_function

_SCALINGS = ("UNSCALED", "ALPHA", "ALPHA_AND_BETA", "FROM_DEVICE")


def preamble(problem: Problem, box: Box, kept: Sequence[Digit], summed: Sequence[Digit] = (), splits: int = 1) -> str:
    """Print the types, `locate` and box.cuh. A box has two numbers: one along the kept modes, one along the summed."""
    counts = box_counts(problem, box)

    def along(strides: Sequence[int], cast: str) -> str:
        walks = (("kept", kept), ("summed", summed))
        return " + ".join(offset(i, [(n, unit * strides[mode]) for mode, n, unit in walk], cast) for i, walk in walks)

    origins = [along([size * stride for size, stride in zip(box, t.strides)], "Index") for t in problem.tensors]
    left = [
        f"{along([m == mode for m in range(len(box))], 'int')} == {counts[mode] - 1} "
        f"? {problem.extents[mode] % box[mode]}u : {box[mode]}u"
        for mode in ragged_modes(problem, box)
    ]
    covered = [count * size for count, size in zip(counts, box)]
    wide = printing.needs_wide_indices(problem, covered) or splits * problem.volume(problem.kept) >= 2**31
    separator = ",\n             "
    return (
        printing.prelude(problem, wide)
        + f"constexpr Scaling SCALING = {_SCALINGS[problem.scaling]};\n"
        + constants(TENSORS=len(problem.tensors))
        + "// `left` is how much of the box is inside the problem, along each mode that its size does not divide.\n"
        + f"struct Box {{ Index origin[TENSORS]; unsigned left[{max(1, len(left))}]; }};\n"
        + "INLINE Box locate(unsigned kept, unsigned summed) {\n"
        + f"    return {{{{{separator.join(origins)}}},\n            {{{separator.join(left)}}}}};\n}}\n"
        + printing.header("common/box")
    )


def mover_lines(
    problem: Problem, box: Box, position: int, mover: Mover, far_type: str = "int", far: str = "at"
) -> list[str]:
    """The members of a mover's struct. `far` turns `at`, the plain offset on the other side, into the real one."""
    axes, ragged = mover.axes, ragged_modes(problem, box)
    lanes, passes = [axis.lanes for axis in axes], [axis.passes for axis in axes]

    def index(n: int) -> str:
        return f"({digit('lane', lanes, n)} + {digit('pass', passes, n)} * {lanes[n]}) * {axes[n].step}"

    in_box = [f"{index(n)} < {axis.length}" for n, axis in enumerate(axes) if axis.length % (axis.step * axis.lanes)]
    in_tensor = [
        f"{index(n)} < box.left[{ragged.index(axis.last_mode)}] * {axis.length // box[axis.last_mode]}"
        for n, axis in enumerate(axes)
        if axis.last_mode in ragged
    ]
    plain = [axis.step * axis.far[0][1] if len(axis.far) == 1 else 0 for axis in axes]
    parts = [
        offset("lane", list(zip(lanes, plain)), far_type),
        offset("pass", [(count, stride * width) for count, stride, width in zip(passes, plain, lanes)], far_type),
    ]
    if axes:
        first = axes[0].far
        parts.append(
            offset(f"({index(0)} + j)", first, far_type) if len(first) > 1 else f"{far_type}(j) * {first[0][1]}"
        )
    return [
        f"using T = {C_TYPES[problem.tensors[position].dtype]};",
        constants("static constexpr int", TENSOR=position, VECTOR=mover.vector, LANES=mover.lanes, PASSES=mover.passes),
        offset_function("near_lane", [(axis.lanes, axis.step * axis.stride) for axis in axes], "Index"),
        offset_function("near_pass", [(axis.passes, axis.lanes * axis.step * axis.stride) for axis in axes], "Index"),
        f"static INLINE {far_type} far(unsigned lane, unsigned pass, unsigned j) {{",
        f"    const {far_type} at = ({') + ('.join(parts)});",
        f"    return {far};",
        "}",
        f"static INLINE bool in_box(unsigned lane, unsigned pass) {{ return {' && '.join(in_box) or 'true'}; }}",
        "static INLINE bool in_tensor(unsigned lane, unsigned pass, const Box& box) {",
        f"    return {' && '.join(in_tensor) or 'true'};",
        "}",
    ]


def input_lines(problem: Problem, position: int, mover: Mover, fills: bool = False) -> list[str]:
    """The members that tell an input's mover how to read: filling, prefetching, and the use of L1."""
    tensor = problem.inputs[position]
    low, high = reach(problem.extents, tensor.strides, 1)
    is_dense = high - low <= 1.1 * problem.size(tensor)
    return [
        constants(
            "static constexpr bool",
            FILLS=fills,
            IS_SECOND=position == 1,
            AHEAD=is_dense,
            THROUGH_L1=mover.splits_sectors(tensor.itemsize),
        )
    ]


def output_lines(problem: Problem, conj: bool = False, negated: bool = False) -> list[str]:
    """The members that tell the output's mover what to do to each value before it is stored."""
    return [
        constants("static constexpr bool", KEEPS_BITS=not (problem.scaling or conj or negated)),
        f"static INLINE Sum prepared(Sum x) {{ return negated(conjugated(x, {int(conj)}), {int(negated)}); }}",
    ]
