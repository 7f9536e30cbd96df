"""A recipe prepared to formulas must give, for any extents that pass its guards, what binding those extents gives."""

import operator
import struct
from types import SimpleNamespace

import numpy as np
import pytest
from support.problems import random_expression
from support.programs import H100

from tensorops.arrays import DEVICE_ARRAY, ArrayInfo
from tensorops.builder.options import checked
from tensorops.builder.recipes.on_gpu import GpuRecipe
from tensorops.builder.recipes.recipe import executable_of
from tensorops.builder.recipes.structure import Structure, stride_order_of
from tensorops.calls.new_extents import in_formulas
from tensorops.calls.scripts import launch_entry
from tensorops.core.formulas import LESS, Formula, Packed, Worksheet
from tensorops.core.layout import Layout
from tensorops.core.options import Options
from tensorops.core.problem import Scaling

OPERATIONS = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.and_, operator.or_),
    *(operator.lshift, lambda a, _: a.bit_length(), operator.lt, operator.ge, operator.eq, operator.ne),
)
# Each launch is just what it was made from.
TOOLBOX = SimpleNamespace(target=H100, has_stand_ins=False, has=bool, kernel=lambda spec, *_: spec, gemm=lambda *a: a)


def registers_for(sheet, numbers):
    registers, lines = (np.frombuffer(words, np.int64).tolist() for words in sheet.as_words())
    registers[: len(numbers)] = numbers
    for code, a, b, result in zip(*[iter(lines)] * 4):
        registers[result] = OPERATIONS[code](registers[a], registers[b])
        if code >= LESS and not registers[result]:
            return None
    return registers


def plain(value, registers):
    if isinstance(value, Packed):
        patched = bytearray(value)
        for offset, width, register in value.patches:
            patched[offset : offset + width] = struct.pack("q", registers[register])[:width]
        return bytes(patched)
    if isinstance(value, tuple | list):
        return [plain(item, registers) for item in value]
    return registers[value.register] if isinstance(value, Formula) else value


def launches(prepared, registers=None):
    executable = prepared.executable
    return plain([executable.records, executable.workspace_bytes, executable.program.results], registers)


def numbers_of(arrays):
    return [n for array in arrays for n in (*array.layout.shape, *array.layout.byte_strides)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex128", "int8"])
def test_formulas_follow_the_extents(dtype, rng):
    passed = tried = 0
    for _ in range(60):
        subscripts, extents = random_expression(rng, int(rng.integers(1, 4)), (1, 2, 5, 16, 24, 40, 100), 5)
        terms = subscripts.split("->")[0].split(",")
        orders, gaps = [rng.permutation(len(term)).tolist() for term in terms], rng.random(len(terms)) < 0.2
        # An axis may be expanded, or run backwards.
        signs = [rng.choice([1, 0, -1], len(term), p=[0.7, 0.25, 0.05]).tolist() for term in terms]

        def arrays_of(extents, terms=terms, orders=orders, gaps=gaps, signs=signs):
            shapes = [tuple(extents[mode] for mode in term) for term in terms]
            layouts = [Layout.dense([n + int(gap) for n in s], dtype, o) for s, o, gap in zip(shapes, orders, gaps)]
            strides = [tuple(map(operator.mul, layout.byte_strides, own)) for layout, own in zip(layouts, signs)]
            return [ArrayInfo(DEVICE_ARRAY, Layout(*pair, dtype), 0) for pair in zip(shapes, strides)]

        arrays, options = arrays_of(extents), checked(Options(), len(terms))
        structure = Structure(subscripts, options, [array.layout for array in arrays], False)
        recipe = GpuRecipe(
            structure, list(map(stride_order_of, arrays)), options, Scaling.NONE, rng.choice(["C", "any"]), TOOLBOX
        )
        sheet = Worksheet(numbers_of(arrays))
        if (prepared := in_formulas(recipe, arrays, sheet)) is None:
            continue
        for _ in range(8):
            others = arrays_of(
                {mode: n + 8 * int(rng.integers(2)) * (n > 20) + (n == 5) for mode, n in extents.items()}
            )
            tried += 1
            if registers := registers_for(sheet, numbers_of(others)):
                passed += 1
                assert launches(prepared, registers) == launches(recipe.bind([array.layout for array in others])), (
                    subscripts
                )
    assert passed > tried / 3


def test_formulas_that_do_not_fit_words_leave_the_call_to_a_binding():
    sheet, executable = Worksheet([5]), executable_of([], Layout.dense((), "float32"), 0, list)
    assert sheet.inputs[0] < 2**63
    assert launch_entry(executable, DEVICE_ARRAY, 0, 1, sheet=sheet) is None
