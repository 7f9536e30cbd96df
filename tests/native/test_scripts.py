"""Scaled calls and changing extents on the compiled path, on both devices."""

from dataclasses import replace

import numpy as np
import pytest
from support.backends import make_backend, needs_gpu
from support.problems import make_case, random_expression
from support.tiers import settle

import tensorops as to
from tensorops import native
from tensorops.arrays import to_host
from tensorops.calls import cache, dispatcher
from tensorops.calls.first_calls import by_numpy

pytestmark = pytest.mark.skipif(not (native.call_path and native.cpu_loops), reason="needs the extensions")
KINDS = ["numpy-cpu", "torch-cpu", *(pytest.param(kind, marks=needs_gpu) for kind in ("torch-cuda", "cupy-cuda"))]


def whole(rng, shape, dtype):
    values = rng.integers(-3, 4, shape)
    return (values + 1j * rng.integers(-3, 4, shape) if "complex" in dtype else values).astype(dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_planned", [False, True])
@pytest.mark.parametrize(
    "dtype, scalars",
    [("float32", [0.5, -2, 3.0]), ("complex128", [2j, 0.5, -1]), ("int32", [2, -3, 5]), ("float16", [0.5, 2, -1])],
)
def test_scaled_calls_never_reach_the_dispatcher(kind, is_planned, dtype, scalars, rng, spy):
    put, (a, b, old) = make_backend(kind).put, whole(rng, (3, 12, 12), dtype)
    for subscripts, arrays in ("ik,kj->ij", (a, b)), ("ij->ji", (a,)), ("ij,ij->ji", (a, b)):
        operands, value = list(map(put, arrays)), np.einsum(subscripts, *arrays)
        call = to.plan(subscripts, *operands) if is_planned else lambda *x, s=subscripts, **o: to.contract(s, *x, **o)

        def check(alpha, beta, call=call, operands=operands, value=value):
            np.testing.assert_array_equal(to_host(call(*operands, alpha=alpha)), alpha * value)
            out = put(old.copy())
            assert call(*operands, out=out, alpha=alpha, beta=beta) is out
            np.testing.assert_array_equal(to_host(out), alpha * value + beta * old)

        for _ in range(3):
            for _ in range(8):
                check(*scalars[:2])
            settle()
        slow = spy(dispatcher.Dispatcher, "call")
        check(*scalars[1:]), check(*scalars[::-2])
        assert not slow


def test_scalars_that_do_not_fit_are_still_refused():
    a, out = np.ones(4, "int32"), np.ones(4, "int32")
    for _ in range(3):
        to.contract("i->i", a, out=out, alpha=2, beta=3), to.contract("i->i", a * 1.0, alpha=2)
    for call in (
        lambda: to.contract("i->i", a, out=out, alpha=0.5, beta=3),
        lambda: to.contract("i->i", a * 1.0, alpha=1j),
    ):
        with pytest.raises(TypeError, match="alpha"):
            call()
    with pytest.raises(ValueError, match="needs out"):
        to.contract("i->i", a * 1.0, alpha=2, beta=1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["float32", "complex128", "int64"])
def test_changing_extents_with_any_strides_and_scalars(kind, dtype, rng, spy):
    backend, slow, count = make_backend(kind), spy(dispatcher.EinsumDispatcher, "binding"), 0
    for _ in range(20):
        subscripts, extents = random_expression(rng, int(rng.integers(1, 4)), (1, 4, 8, 16), 4)
        is_strided, is_scaled = rng.random(2) < 0.5
        terms, doubled = subscripts.replace("->", ",").split(","), {mode: 2 * n - 1 for mode, n in extents.items()}
        largest = make_case(rng, subscripts, doubled, dtype, is_strided, is_scaled, backend.negative_strides)
        for turn in range(10):
            own = {mode: n + int(rng.integers(n)) for mode, n in extents.items()}
            # Parts of the largest case keep its order of strides.
            arrays = zip([*largest.operands, largest.out], terms)
            parts = [x if x is None else x[(*(slice(own[mode]) for mode in term), ...)] for x, term in arrays]
            *operands, out = (x if x is None or is_strided else x.copy() for x in parts)
            case = replace(largest, operands=operands, out=out)
            expected, out = case.expected(), None if case.out is None else backend.put(case.out)
            result = to.contract(case.subscripts, *map(backend.put, case.operands), out=out, **case.options)
            case.check(to_host(result), expected)
            count += 1
            if not turn:
                settle()
    assert len(slow) < 0.8 * count


@pytest.mark.parametrize("subscripts", ["nq,nqi,nqj->ij", "nq,nqi->qi", "nq,nqi->"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_expanded_operand_with_changing_extents(kind, subscripts, rng):
    put, terms = make_backend(kind).put, subscripts.split("->")[0].split(",")
    for turn in range(12):
        extents = {mode: int(rng.integers(8, 16)) for mode in "nqij"}
        arrays = [whole(rng, [extents[mode] for mode in term], "float64") for term in terms]
        if turn % 3:
            arrays[-1] = np.broadcast_to(arrays[-1][:, :1], arrays[-1].shape)
        np.testing.assert_array_equal(
            to_host(to.contract(subscripts, *map(put, arrays))), np.einsum(subscripts, *arrays)
        )
        settle()


def test_long_sums_of_changing_length_keep_their_digits(rng):
    for length in rng.integers(2**19, 2**21, 12):
        a, b = np.full((length, 2), 0.1, "float32"), np.ones(length, "float32")
        np.testing.assert_allclose(to.contract("ni,n->i", a, b, device="cpu"), length * float(a[0, 0]), rtol=5e-6)


def test_an_out_that_overlaps_or_is_read_only_never_takes_a_known_entry():
    a, out = np.arange(16.0).reshape(4, 4), np.empty((4, 4))
    for _ in range(3):
        to.contract("ij->ji", a, out=out)
    expected = a.T.copy()
    np.testing.assert_array_equal(to.contract("ij->ji", a, out=a), expected)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="writable"):
        to.contract("ij->ji", a, out=out)


def test_a_subclass_takes_the_compiled_path_only_if_it_just_carries_tags(spy):
    plain = np.arange(6.0).reshape(2, 3)
    tagged = plain.view(type("Tagged", (np.ndarray,), {}))
    for x in tagged, plain, plain, np.ma.array(plain):
        to.einsum("ij->j", x)
    slow = spy(dispatcher.Dispatcher, "call")
    assert to.einsum("ij->j", tagged).tolist() == [3, 5, 7] and not slow
    with pytest.raises(ValueError, match="mask"):
        to.einsum("ij->j", np.ma.masked_less(plain, 2))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_first_calls_on_tiny_arrays_are_like_the_later_ones(dtype, rng, monkeypatch, spy):
    monkeypatch.setattr(by_numpy, "_SET_UP_MICROSECONDS", 2 * by_numpy._SAVED_ON_LOOP)
    to.cache_clear()
    first = spy(by_numpy.NumpyCalls, "run")
    for _ in range(40):
        case = make_case(rng, *random_expression(rng, int(rng.integers(1, 3)), (1, 2, 3), 4), dtype, strided=True)
        results = [to.contract(case.subscripts, *case.operands) for _ in range(5)]
        for result in results:
            assert type(result) is type(results[-1]) and result.flags.c_contiguous and result.base is None
            np.testing.assert_array_equal(result, np.einsum(case.subscripts, *case.operands), strict=True)
    assert len(first) > 40


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_first_products_and_copies_are_like_the_later_ones(dtype, rng, monkeypatch, spy):
    monkeypatch.setattr(by_numpy, "_SET_UP_MICROSECONDS", by_numpy._SAVED_ON_CALL)
    first = spy(by_numpy.NumpyCalls, "_by_matrices")
    for _ in range(150):
        case = make_case(rng, *random_expression(rng, int(rng.integers(1, 3)), (1, 2, 3), 4), dtype, strided=True)
        a, b = case.operands[0], case.operands[-1]
        modes = [rng.permutation(x.ndim + 1)[: x.ndim].tolist() for x in (a, b)]
        kept = rng.permutation([*set(modes[0]) ^ set(modes[1])]).astype(int).tolist()
        axes = [rng.permutation(x.ndim)[: min(a.ndim, b.ndim, 2)].tolist() for x in (a, b)]
        for name, *arguments in (
            ("tensordot", a, b, axes),
            ("tensordot", a, b, 0),
            ("transpose", a, rng.permutation(a.ndim).tolist()),
            ("einsum", a, modes[0], b, modes[1], kept),
        ):
            to.cache_clear()
            try:
                want = getattr(np, name)(*arguments)
            except ValueError:
                with pytest.raises(to.TensorOpsError):
                    getattr(to, name)(*arguments)
                continue
            early, late = (getattr(to, name)(*arguments) for _ in range(2))
            assert type(early) is type(late) and early.base is None and early.strides == late.strides
            np.testing.assert_array_equal(early, want, strict=True)
    assert len(first) > 300
    huge = np.full((2, 2), np.finfo(dtype).max, dtype)
    assert np.isinf(to.tensordot(huge, huge, ((0,), (1,)))).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_on_a_recipe_says_what_it_does(kind):
    to.cache_clear()
    put = make_backend(kind).put
    to.contract("ij,jk,kl->li", *(put(np.ones(shape)) for shape in ((20, 30), (30, 40), (40, 5))))
    (tasks,) = filter(None, (published.describe() for published in cache.bindings._held.values()))
    assert sum(task.problem.flops for task in tasks) == 2 * 5 * 30 * (40 + 20)
    assert tasks[-1].subscripts.endswith("->li") and all(task.candidate.seconds > 0 for task in tasks)
