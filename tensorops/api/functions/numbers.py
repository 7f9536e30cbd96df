"""Arithmetic on a function's Python numbers. It is noted as steps, and Python takes them again at each call."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import ArgumentError

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow", "neg", "pos", "abs")},
    "sqrt": lambda number: np.sqrt(number).item(),
    "exp": lambda number: np.exp(number).item(),
    "real": lambda number: number.real,
    "imag": lambda number: number.imag,
    "conjugate": lambda number: number.conjugate(),
}


class NumberStep(NamedTuple):
    """Besides the operators there are "argument", whose `detail` is a position, and "literal"."""

    op: str
    detail: Any  # for an operator, the earlier steps that it reads
    is_complex: bool


def value_of(step: NumberStep, values: Sequence[Any], arguments: Sequence[Any]) -> Any:
    if step.op == "argument":
        return arguments[step.detail]
    return step.detail if step.op == "literal" else OPERATORS[step.op](*(values[n] for n in step.detail))


def evaluated(steps: Sequence[NumberStep], arguments: Sequence[Any]) -> list[Any]:
    values: list[Any] = []
    for step in steps:
        values.append(value_of(step, values, arguments))
        if isinstance(values[-1], complex) and not step.is_complex:
            raise ArgumentError(f"a power of the call's numbers is {values[-1]}, but was real when the plan was made")
    return values
