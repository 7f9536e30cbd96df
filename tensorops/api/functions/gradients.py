"""A function's statements run one by one in PyTorch, for a call that it must see. Products go through `contract`."""

from collections.abc import Sequence
from typing import Any

import torch

from ...arrays import to_host
from ...calls.functions import FunctionDispatcher
from ...core.errors import ArrayError, DTypeError, ShapeError
from ...core.functions.graph import Function, Statement, View, count_uses, in_order
from ...core.functions.windows import Window
from ...core.options import Options
from ..contraction import contract


def _shown(value: Any, window: Window) -> Any:
    """What a window shows of a tensor's elements in C order, with extent 1 along the axes that only repeat them."""
    shape = [extent if stride else 1 for extent, stride in zip(window.shape, window.strides)]
    order = window.slowest_first
    if Window.of(shape, window.strides, window.offset).covers(value.numel()):  # Its gradient is then a view too.
        return value.reshape([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(len(order))])
    low, high = window.reach
    forwards = value.reshape(-1)[low:high].contiguous().as_strided(shape, [abs(stride) for stride in window.strides])
    backwards = [axis for axis, stride in enumerate(window.strides) if stride < 0]
    return forwards.flip(backwards) if backwards else forwards


def _product(statement: Statement, factors: Sequence[Any], options: Options) -> Any:
    if not statement.is_contraction:
        return factors[0] * factors[1]
    arguments: list[Any] = []
    for factor in factors:
        modes = [mode for mode, extent in enumerate(factor.shape) if extent > 1]
        arguments += factor.reshape([factor.shape[mode] for mode in modes]), modes
    steering = {name: getattr(options, name) for name in ("precision", "engine", "memory_limit")}
    return contract(*arguments, range(len(statement.shape)), **steering)


def _patch(statement: Statement, values: Sequence[Any]) -> Any:
    total = values[0].expand(statement.shape).reshape(-1)
    for window, piece in zip(statement.detail, values[1:]):
        places = torch.tensor(window.offset, device=total.device)
        for extent, stride in zip(window.shape, window.strides):
            places = places[..., None] + stride * torch.arange(extent, device=total.device)
        total = total.scatter(0, places.reshape(-1), piece.expand(window.shape).reshape(-1))
    return total.reshape(statement.shape)


def _value(statement: Statement, values: Sequence[Any], options: Options) -> Any:
    op, dtype = statement.op, getattr(torch, statement.dtype)
    if op == "sum":
        terms = [value if own == 1 else own * value for own, value in zip(statement.detail, values)]
        return sum(terms[1:], terms[0])
    if op == "cast":
        return (values[0] if dtype.is_complex or dtype == torch.bool else values[0].real).to(dtype)
    if op == "product":
        return _product(statement, values, options)
    if op == "patch":
        return _patch(statement, values)
    return values[0] if op == "copy" else getattr(torch, {"power": "pow"}.get(op, op))(*values)


def run_in_torch(
    calls: FunctionDispatcher, function: Function, arrays: Sequence[Any], scalars: Sequence[float]
) -> list[Any]:
    """Give the results, and write the inputs that the function writes."""
    for name, example, array in zip(*calls.inputs[:2], arrays):
        if not isinstance(array, torch.Tensor):
            raise ArrayError(f"{name} is a {type(array).__name__}, but a call that PyTorch follows takes only tensors")
        if tuple(array.shape) != example.shape:
            raise ShapeError(f"{name} has shape {tuple(array.shape)}, but the plan was made for {example.shape}")
        if array.dtype != getattr(torch, example.dtype):
            raise DTypeError(f"{name} is {array.dtype}, but the plan was made for {example.dtype}")
    device = max((array.device for array in arrays), key=lambda own: own.type != "cpu", default=torch.device("cpu"))
    if torch.is_autocast_enabled(device.type):
        raise ArrayError("a function's plan has fixed types, so it cannot run under autocast")
    written = {position for position, _ in calls.function.updates}
    if written or calls.inputs.needs_layouts:
        calls.check_all([array.detach() for array in arrays])
    operands = [array.clone() if position in written else array for position, array in enumerate(arrays)]
    operands += [own if isinstance(own, torch.Tensor) else torch.from_numpy(to_host(own)) for own in calls.constants]
    statements, values = in_order(function.roots), dict[Statement, Any]()
    unread = count_uses(statements, function.roots)

    def read(view: View) -> Any:
        unread[view.source] -= 1
        return _shown(values[view.source] if unread[view.source] else values.pop(view.source), view.window)

    for own in statements:
        if own.op in ("input", "constant"):
            values[own] = operands[own.detail].to(device)
        elif own.op in ("number", "scalar"):
            number = own.detail if own.op == "number" else scalars[own.detail]
            values[own] = torch.full((), number, dtype=getattr(torch, own.dtype), device=device)
        else:
            values[own] = _value(own, list(map(read, own.views)), calls.options).expand(own.shape)
    results = [
        read(view).expand(view.shape).resolve_conj().clone(memory_format=torch.contiguous_format)
        for view in function.results
    ]
    for position, value in [(position, read(view)) for position, view in function.updates]:
        arrays[position].copy_(value)
    return results
