"""Block-sparse operands. Only this file and `tensor` are loaded with the package; the rest waits for its first use."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

from ...core.errors import OptionError
from .tensor import BlockTensor, untraced


def has_blocks(operands: Sequence[Any], out: Any = None) -> bool:
    for operand in operands:
        if isinstance(operand, BlockTensor):
            return True
    return isinstance(out, BlockTensor)


def first_array(operand: Any) -> Any:
    """An array that lies where the operand does."""
    data = operand.data if isinstance(operand, BlockTensor) else [operand]
    return data[0] if type(data) is list else data


def refuse_groups(is_asked: bool) -> None:
    if is_asked:
        raise OptionError("sizes= and axes in parentheses are not supported with a BlockTensor")


@cache
def module(name: str) -> Any:
    return import_module(f"{__name__}.{name}")


@untraced
def contract(*arguments: Any) -> Any:
    return module("contraction").contract(*arguments)
