import itertools

import numpy as np
import pytest

import tensorops as to

OPTIONS = {"dtype": "float16", "casting": "same_kind"}


@pytest.mark.parametrize("constants", [c for n in (1, 2) for c in itertools.combinations(range(3), n)])
@pytest.mark.parametrize("subscripts", ["i,i,i->", "i,j,j->", "i,j,k->"])
def test_every_operand_is_rounded_to_float16_whichever_are_constant(subscripts, constants, device, tmp_path):
    operands = [np.array([1.0004, -1], "float32"), np.full(2, 300, "float32"), np.full(2, 300, "float32")]
    plan = to.plan(subscripts, *operands, constants=constants, device=device, **OPTIONS)
    plan.save(tmp_path / "plan.json")
    loaded = to.load_plan(tmp_path / "plan.json", constants=[operands[n] for n in constants])
    for own in (plan, loaded):
        got = own(*(x for n, x in enumerate(operands) if n not in constants))
        assert got == 0 and got.dtype == "float16"


def test_constants_do_not_overflow_float16_among_themselves():
    x, w = np.full(2, 2.0**-10, "float32"), np.full(2, 512, "float32")
    for given in (x, x.astype("float16")):
        assert to.plan("i,i,i->", given, w, w, constants=[1, 2], **OPTIONS)(given) == 512
