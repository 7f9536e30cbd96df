"""Operands that only NumPy, or the library that it asks, can compute with: objects, units and lazy arrays."""

from collections import deque
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import tensorops as to

CALLS = {
    "einsum": lambda module, a, b: module.einsum("ij,jk->ki", a, b),
    "interleaved": lambda module, a, b: module.einsum(a, [..., 1], b, [1, 2]),
    "tensordot": lambda module, a, b: module.tensordot(a, b, ([1], [0])),
    "transpose": lambda module, a, b: module.transpose(a, (1, 0)),
    "matmul": lambda module, a, b: module.matmul(a, b),
}
A, B = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)


@pytest.fixture(params=CALLS)
def call(request):
    """Already used on plain arrays of these shapes, so that no cached call may take the others for them."""
    for _ in range(4):
        CALLS[request.param](to, A, B)
    return CALLS[request.param]


class Lengths:
    """A library that has these four functions and no other, and takes no options."""

    power = 1

    def __array_function__(self, function, types, arguments, options):
        if function not in (np.einsum, np.tensordot, np.transpose, np.matmul) or options:
            return NotImplemented
        result = self.of(function(*(x.numbers if isinstance(x, Lengths) else x for x in arguments)))
        result.power = sum(x.power for x in arguments if isinstance(x, Lengths))
        return result

    def __array_ufunc__(self, function, method, *arguments, **options):
        return self.__array_function__(function, (), arguments, options)


class Subclass(Lengths, np.ndarray):
    of = staticmethod(lambda values: values.view(Subclass))
    numbers = property(lambda self: self.view(np.ndarray))

    def __array_finalize__(self, source):
        self.power = getattr(source, "power", 1)


class Wrapper(Lengths):
    of = staticmethod(lambda values: Wrapper(values))

    def __init__(self, values):
        self.numbers, self.shape = values, values.shape


@pytest.mark.parametrize("kind", [Subclass, Wrapper])
def test_units_are_kept(kind, call):
    for operands in ((kind.of(A), kind.of(B)), (kind.of(A), B)):
        got = call(to, *operands)
        assert type(got) is kind and got.power == call(np, *operands).power
        np.testing.assert_array_equal(got.numbers, call(np, A, B), strict=True)


def test_options_at_their_defaults_are_not_passed_on():
    safe, same_kind = "SAFE".lower(), "SAME_KIND".lower()  # Equal to the defaults, but other objects.
    assert to.einsum("ij,jk", Wrapper(A), Wrapper(B), casting=safe, order="K").power == 2
    assert to.matmul(Wrapper(A), Wrapper(B), casting=same_kind).power == 2


def test_a_subclass_that_overrides_nothing_is_ours(call):
    class Plain(np.ndarray):
        pass

    assert type(call(to, A.view(Plain), B.view(Plain))) is np.ndarray


def test_dask_operands_stay_lazy(call):
    dask, computed = pytest.importorskip("dask.array"), []
    lazy = dask.from_array(A, 2).map_blocks(lambda block: computed.append(1) or block, meta=A[:0, :0])
    got = call(to, lazy, B)
    assert isinstance(got, dask.Array) and not computed
    np.testing.assert_array_equal(got.compute(), call(np, A, B))


def lazy(values):
    return pytest.importorskip("dask.array").from_array(values, 2)


def test_what_dask_cannot_do_is_computed_at_the_call():
    for write in (lambda out: to.einsum("ij,jk", lazy(A), B, out=out), lambda out: to.matmul(lazy(A), B, out)):
        out = np.zeros((2, 4))
        assert write(out) is out
        np.testing.assert_array_equal(out, A @ B)
    got = to.matmul(lazy(A), B, dtype="float32", order="F")
    assert got.flags.f_contiguous and got.dtype == "float32" and (got == A @ B).all()
    with pytest.raises(TypeError, match="out must be a writable array"):
        to.einsum("ij->ij", A, out=lazy(A))


def test_dask_operands_beside_tensors():
    b = pytest.importorskip("torch").tensor(B, requires_grad=True)
    for got in (to.einsum("ij,jk", lazy(A), b), to.tensordot(lazy(A), b, 1), to.matmul(lazy(A), b)):
        assert got.requires_grad and got.tolist() == (A @ B).tolist()


@pytest.mark.parametrize("optimize", ["auto", "hq", [(1, 2), (0, 1)], ["einsum_path", (0, 1), (0, 1)], ("greedy", 99)])
@pytest.mark.parametrize("kind", [lazy, lambda x: x.astype(object)])
def test_our_options_are_put_in_numpy_s_words(kind, optimize):
    got = to.einsum("ij,jk,lk", kind(A), B, B, optimize=optimize, order="any")
    assert np.asarray(got).tolist() == (A @ B @ B.T).tolist()
    assert np.asarray(to.transpose(kind(A), np.array([1, 0]))).tolist() == A.T.tolist()


@pytest.mark.parametrize("kind", [lazy, lambda x: x.astype(object)])
def test_masks_are_not_dropped_on_the_way_to_numpy(kind):
    masked = np.ma.masked_greater(A, 4)
    for product in (lambda a, b: to.einsum("ij,jk", a, b), lambda a, b: to.tensordot(a, b, 1), to.matmul):
        for operand in (masked, list(masked)):
            with pytest.raises(TypeError, match="lose its mask"):
                product(operand, kind(B))
    with pytest.raises(TypeError, match="lose its mask"):
        to.einsum("ij->", kind(masked))


def test_a_library_without_matmul():
    class Labelled(Column):
        """As xarray's arrays."""

        def __array_ufunc__(self, *arguments, **options):
            raise NotImplementedError

    class Meaningful(Labelled):
        __array_function__ = Labelled.__array_ufunc__

    np.testing.assert_array_equal(to.matmul(Labelled(A), B), A @ B, strict=True)
    with pytest.raises(NotImplementedError):
        to.matmul(Meaningful(A), B)


class Column:
    """As a pandas Series, which has a type but is no ndarray."""

    def __init__(self, values):
        self._values, self.dtype, self.shape = values, values.dtype, values.shape

    def __array__(self, dtype=None, copy=None):
        return self._values


@pytest.mark.parametrize("number", [Fraction(1, 3), Decimal("0.1"), 2**80 + 1])
@pytest.mark.parametrize("container", [np.asarray, np.ndarray.tolist, lambda x: deque(x.tolist()), Column])
def test_objects_stay_exact(number, container, call):
    a, b = A.astype(int).astype(object) * number, B.astype(int)
    np.testing.assert_array_equal(call(to, container(a), b), call(np, a, b), strict=True)


def test_objects_as_scalars_types_and_out():
    big, out = np.full((1, 2), 2**62), np.empty((1, 1), object)
    assert to.einsum(",i->i", Fraction(1, 3), [1, 2]).tolist() == [Fraction(1, 3), Fraction(2, 3)]
    for dtype in (object, np.object_, "O", np.dtype(object)):
        assert to.einsum("ij,ij", big, big, dtype=dtype) == to.matmul(big, big.T, dtype=dtype).item() == 2**125
    assert to.einsum("ij,kj->ik", big, big, out=out) is out and out.item() == 2**125
    assert to.matmul(big.astype(object), 3 * big.T.astype(object), out) is out and out.item() == 3 * 2**125


@pytest.mark.parametrize("subscripts", ["aÀ,À", "row col, col -> row"])
def test_objects_take_our_labels(subscripts):
    assert to.einsum(subscripts, np.ones((2, 2), object), [2**70, 1]).tolist() == [2**70 + 1] * 2


def test_a_transposed_array_of_objects_is_fresh():
    a = A.astype(object)
    got = to.transpose(a)
    assert got.flags.c_contiguous and not np.shares_memory(got, a)


@pytest.mark.parametrize("operand", [None, [1, None], {1, 2}, "text", [[1], [1, 2]], iter([1])])
def test_what_is_no_array_still_gets_our_error(operand):
    with pytest.raises(to.TensorOpsError):
        to.einsum("...", operand)
