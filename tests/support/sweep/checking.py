"""Running a problem, and judging its result and its derivatives."""

import operator
from functools import reduce

import numpy as np

from . import reference
from .calling import fetch, function_of, put
from .drawing import ORDINARY, kind_of, values
from .reference import Expected, widened


def check(problem):
    """Raises if tensorops is wrong. A memory limit that is too low may be refused."""
    try:
        _check(problem)
    except MemoryError as error:
        if not isinstance(problem.options.get("memory_limit"), int) or "memory_limit" not in str(error):
            raise
        return "refused"
    return "differentiated" if problem.derivative else "plain"


def _check(problem):
    before, expected = [x.copy() for x in problem.operands], _expected(problem)
    operands = [put(problem, x) for x in problem.operands]
    out = operands[0] if "in place" in problem.traits else None if problem.out is None else put(problem, problem.out)
    function = function_of(problem, operands, out)
    if problem.derivative:
        result = (_reverse if problem.derivative == "reverse" else _forward)(problem, function, operands)
    else:
        # A call that has been seen before takes a shorter way.
        for _ in range(2 if not problem.beta and out is not operands[0] and problem.happens(0.3, "repeated") else 0):
            function(operands, out)
        result = function(operands, out)
    assert out is None or result is out, "the result is not out"
    assert isinstance(result, np.ndarray | np.generic) != problem.in_torch, f"the result is a {type(result)}"
    got = fetch(result)
    assert got.dtype.name == (problem.dtype if out is None else problem.out.dtype.name), f"the result is {got.dtype}"
    _judge(problem, "the result", got, expected, _has_one_order(problem))
    if problem.front == "transpose":
        moved = np.einsum(f"{problem.terms[0]}->{problem.output}", before[0]).astype(got.dtype)
        assert got.tobytes() == moved.tobytes(), "a permutation changed bits"
    for operand, old in zip(operands, before):
        assert operand is out or fetch(operand).tobytes() == old.tobytes(), "an operand has changed"


def _factors(problem, arrays):
    """As the contraction reads them."""
    cast = [widened(x.astype(problem.dtype)) for x in arrays]
    return [x.conj() if n in problem.options.get("conj", ()) and x.dtype.kind == "c" else x for n, x in enumerate(cast)]


@np.errstate(all="ignore")
def _expected(problem):
    found = reference.contraction(problem.terms, problem.output, _factors(problem, problem.operands), problem.semiring)
    alpha, beta = problem.alpha, problem.beta
    if problem.out is not None and kind_of(problem.out.dtype) != kind_of(problem.dtype):
        found = found._replace(value=found.value.astype(widened(problem.out).dtype))
    elif problem.out is not None and kind_of(problem.dtype) in "iu":
        found = found._replace(value=found.value.astype(problem.out.dtype))
    if found.value.dtype.kind == "b":
        alpha, beta = bool(alpha), bool(beta)
    found = found.scaled(alpha)
    if beta:
        old = widened(problem.out)
        found += Expected(old, np.abs(old), 1).scaled(beta)
    return found


def _has_one_order(problem):
    long = [{mode for mode, n in zip(term, x.shape) if n != 1} for term, x in zip(problem.terms, problem.operands)]
    sums = [modes.difference(problem.output) for modes in long]
    return problem.semiring != ORDINARY or (len(sums) <= 2 and sums[0] == sums[-1])


@np.errstate(all="ignore")
def _judge(problem, what, got, expected, has_one_order, rounded_to=()):
    assert got.shape == expected.value.shape, f"{what} has shape {got.shape}, not {expected.value.shape}"
    if kind_of(got.dtype) in "biu":
        wrong = got != expected.value
    elif kind_of(problem.dtype) in "biu":  # Only the scaling into `out` rounds.
        wrong = reference.disagreement(got, expected.value, reference.allowance(expected, got.dtype, 1, ()), True)
    else:
        count = len(problem.operands)
        is_held = problem.dtype == "bfloat16" or (problem.dtype, problem.options.get("precision")) == (
            "float16",
            "fp16",
        )
        rounded_to = [*rounded_to, *[problem.dtype] * (2 * count * is_held + (got.dtype.name != problem.dtype))]
        allowed = reference.allowance(expected, problem.dtype, count, rounded_to)
        wrong = reference.disagreement(got, expected.value, allowed, has_one_order)
    assert not wrong.any(), f"{what} has {got[wrong][:3]} for {expected.value[wrong][:3]}, in {wrong.sum()} place(s)"


def _chosen(problem):
    count = len(problem.operands)
    return problem.dice.sample(range(count), problem.dice.randint(1, count))


def _reverse(problem, function, operands):
    import torch

    chosen = _chosen(problem)
    leaves = [operands[n].requires_grad_() for n in chosen]
    result = function(operands, None)
    cotangent = values(problem, tuple(result.shape), problem.dtype)
    for position, got in zip(chosen, torch.autograd.grad(result, leaves, put(problem, cotangent))):
        with np.errstate(all="ignore"):
            factors = _factors(problem, problem.operands)
            expected = reference.gradient(problem.terms, problem.output, factors, position, widened(cotangent))
            expected = expected.scaled(np.conj(problem.alpha))
        if position in problem.options.get("conj", ()):
            expected = expected._replace(value=expected.value.conj())
        _judge(problem, f"gradient {position}", fetch(got), expected, False)
    return result


def _forward(problem, function, operands):
    from torch.autograd import forward_ad

    arrays = problem.operands
    tangents = {n: values(problem, arrays[n].shape, arrays[n].dtype) for n in _chosen(problem)}
    with forward_ad.dual_level():
        duals = [
            forward_ad.make_dual(x, put(problem, tangents[n])) if n in tangents else x for n, x in enumerate(operands)
        ]
        result, got = forward_ad.unpack_dual(function(duals, None))
    with np.errstate(all="ignore"):
        varied = (_factors(problem, [*arrays[:n], tangent, *arrays[n + 1 :]]) for n, tangent in tangents.items())
        parts = (reference.contraction(problem.terms, problem.output, factors) for factors in varied)
        expected = reduce(operator.add, parts).scaled(problem.alpha)
    # Each operand's share is rounded, and so is each sum of shares.
    _judge(problem, "the tangent", fetch(got), expected, False, [problem.dtype] * 2 * (len(tangents) - 1))
    return result
