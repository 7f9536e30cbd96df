"""The matrix-product family, as thin fronts on `contract`: on the CPU and the GPU alike."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from ..arrays import shape_of
from ..builder.options import checked
from ..calls.batches import as_list, run_batch
from ..calls.batches.gemm import MatrixCheck, check_matrices, gemm_subscripts
from ..calls.batches.streamed import is_streamed, run_in_turn, side_by_side
from ..calls.dispatcher import dispatcher_for
from ..core.errors import ShapeError
from ..core.options import Options, check_choice
from .contraction import contract
from .profile.observing import is_wanted, observe_batch


def gemm(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    trans_a: str = "N",
    trans_b: str = "N",
    dtype: Any = None,
    order: str = "C",
    stream: Any = None,
) -> Any:
    """alpha * op(a) @ op(b) + beta * out, where op leaves alone ("N"), transposes ("T") or also conjugates ("C")."""
    subscripts, conj = gemm_subscripts(trans_a, trans_b)
    check_matrices(shape_of(a), shape_of(b), trans_a, trans_b)
    return contract(
        subscripts, a, b, out=out, alpha=alpha, beta=beta, dtype=dtype, order=order, conj=conj, stream=stream
    )


def gemv(
    a: Any,
    x: Any,
    out: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    trans_a: str = "N",
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    """alpha * op(a) @ x + beta * out, for a matrix and a vector."""
    check_choice("trans_a", trans_a, ("N", "T", "C"))
    matrix, vector = shape_of(a), shape_of(x)
    if len(matrix) != 2 or vector != (matrix[trans_a == "N"],):
        raise ShapeError(f"gemv cannot multiply shape {matrix} (trans_a={trans_a!r}) by shape {vector}")
    subscripts, conj = "ik,k->i" if trans_a == "N" else "ki,k->i", (0,) * (trans_a == "C")
    return contract(subscripts, a, x, out=out, alpha=alpha, beta=beta, dtype=dtype, conj=conj, stream=stream)


def dot(x: Any, y: Any, out: Any = None, *, conj: bool = False, dtype: Any = None, stream: Any = None) -> Any:
    """The sum of x * y over two vectors; with `conj`, of x's conjugate times y."""
    check_choice("conj", conj, (False, True))
    first, second = shape_of(x), shape_of(y)
    if len(first) != 1 or first != second:
        raise ShapeError(f"dot takes two vectors of one length, not shapes {first} and {second}")
    return contract("k,k->", x, y, out=out, dtype=dtype, conj=(0,) * conj, stream=stream)


def gemm_batched(
    a_list: Iterable[Any],
    b_list: Iterable[Any],
    out: Iterable[Any] | None = None,
    *,
    streams: int | None = None,
    alpha: Any = 1,
    beta: Any = 0,
    trans_a: str = "N",
    trans_b: str = "N",
    dtype: Any = None,
    order: str = "C",
    stream: Any = None,
) -> list[Any]:
    """`gemm` on each pair of matrices, of one size or many, in one launch; returns the list of results.

    `streams=N` runs one product at a time over N streams, which the caller's stream then waits for.
    The outcome is that of a loop, so several products may add into one `out`.
    A generator's matrices run one by one as it yields them.
    """
    subscripts, conj = gemm_subscripts(trans_a, trans_b)
    if is_wanted():
        given = {"streams": streams, "alpha": alpha, "beta": beta, "dtype": dtype, "order": order, "stream": stream}
        again = partial(gemm_batched, a_list, b_list, out, trans_a=trans_a, trans_b=trans_b, **given)
        return observe_batch(subscripts, a_list, again)
    options = checked(Options(dtype, order=order, conj=conj), 2)
    dispatcher = dispatcher_for(subscripts, options, 1, MatrixCheck(trans_a, trans_b))
    if is_streamed(a_list) or is_streamed(b_list) or is_streamed(out):
        pairs = side_by_side(a_list, b_list, ("a_list", "b_list"))
        return run_in_turn(dispatcher, pairs, out, alpha, beta, stream, streams)
    a_list, b_list = as_list(a_list, "a_list"), as_list(b_list, "b_list")
    if len(a_list) != len(b_list):
        raise ShapeError(f"a_list has {len(a_list)} matrices but b_list has {len(b_list)}")
    return run_batch(dispatcher, [a_list, b_list], out, alpha, beta, stream, streams)
