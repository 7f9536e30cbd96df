"""Derivatives of block-sparse contractions on PyTorch's tensors. Each is another such contraction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ...arrays import HOST, outline
from ...builder.placement import home_of
from ...calls.scalars import fetched, scaling_of
from ...core import dtypes, notation
from ...core.blocks import Sections, Structure
from ...core.errors import DTypeError
from ...core.options import Options
from ...core.target import CPU
from ...planner.blocks.planning import Form
from ...planner.paths.step_tree import StepTree
from .contraction import Caller, array_of, caller_for
from .tensor import BlockTensor, packed_data, tensor_of

Modes = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class _Step:
    """A contraction whose operands have one type and device, do not broadcast, and are packed."""

    terms: tuple[Modes, ...]
    output: Modes
    forms: tuple[Form, ...]
    sections: Sections
    options: Options
    onto: Form | None = None  # the result has just these blocks

    def caller(self) -> Caller:
        return caller_for((self.terms, self.output), self.options, self.forms, self.onto, self.onto is not None)

    def derivative(self, position: int, result: Form, like: Any) -> tuple["_Step", list[Any]]:
        """The step from the other operands and the result's gradient to this operand's, and its constants."""
        others = [n for n in range(len(self.terms)) if n != position]
        terms, forms = [*(self.terms[n] for n in others), self.output], [*(self.forms[n] for n in others), result]
        # A gradient takes the conjugates of the other factors. That of a conjugated operand is conjugated as a whole.
        is_flipped = position in self.options.conj
        conj = [place for place, n in enumerate(others) if (n in self.options.conj) == is_flipped]
        conj += [len(others)] * is_flipped
        output, sections, constants = list[int](), list(self.sections), []
        for mode in self.terms[position]:
            cuts = self.sections[mode]
            if mode in output:  # An identity spreads the values along the diagonal.
                terms.append((mode, len(sections)))
                forms.append(Structure((cuts, cuts), np.arange(len(cuts)).repeat(2).reshape(-1, 2)))
                constants.append(like.new_tensor(np.concatenate([[], *(np.eye(n).ravel() for n in cuts)])))
                mode = len(sections)
                sections.append(cuts)
            elif not any(mode in term for term in terms):  # Ones spread them along a mode that was summed alone.
                terms.append((mode,))
                forms.append(Structure((cuts,), np.arange(len(cuts)).reshape(-1, 1)))
                constants.append(like.new_ones(sum(cuts)))
            output.append(mode)
        options = self.options._replace(conj=tuple(conj), optimize="auto")
        return _Step(
            tuple(terms), tuple(output), tuple(forms), tuple(sections), options, self.forms[position]
        ), constants


class _Contraction(torch.autograd.Function):
    """It takes and gives flat data. The result's structure comes back in `found`."""

    @staticmethod
    def forward(step: _Step, found: "_Found", *arrays: Any) -> Any:
        operands = [
            tensor_of(form, own) if isinstance(form, Structure) else own for form, own in zip(step.forms, arrays)
        ]
        result = step.caller()(operands, None, 1, 0, None)
        found.form = result._structure if isinstance(result, BlockTensor) else tuple(result.shape)
        return result._data if isinstance(result, BlockTensor) else result

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], output: Any) -> None:
        context.step, context.result = inputs[0], inputs[1].form
        context.save_for_backward(*inputs[2:])
        context.save_for_forward(*inputs[2:])

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        arrays, gradients = context.saved_tensors, []
        for position, is_needed in enumerate(context.needs_input_grad[2:]):
            if is_needed:
                step, constants = context.step.derivative(position, context.result, gradient)
                gradients.append(_run(step, [*arrays[:position], *arrays[position + 1 :], gradient, *constants])[0])
            else:
                gradients.append(None)
        return None, None, *gradients

    @staticmethod
    def jvp(context: Any, _step: None, _found: None, *tangents: Any) -> Any:
        arrays = context.saved_tensors
        changed = [(*arrays[:n], own, *arrays[n + 1 :]) for n, own in enumerate(tangents) if own is not None]
        return sum(_run(context.step, own)[0] for own in changed)

    @staticmethod
    def vmap(batch: Any, axes: Sequence[int | None], step: _Step, found: "_Found", *arrays: Any) -> tuple[Any, int]:
        given = list(zip(arrays, axes[2:]))
        members = (
            [own if axis is None else own.select(axis, n) for own, axis in given] for n in range(batch.batch_size)
        )
        return torch.stack([_Contraction.apply(step, found, *own) for own in members]), 0


class _Found:
    form: Form


def _run(step: _Step, arrays: Sequence[Any]) -> tuple[Any, Form]:
    data = _Contraction.apply(step, found := _Found(), *arrays)
    return data, found.form


def _in_pairs(whole: _Step, arrays: Sequence[Any]) -> tuple[Any, Form]:
    """Step by step, so that the gradients of several operands share the intermediates."""
    dispatcher = whole.caller().dispatcher
    dispatcher.path = dispatcher.path or dispatcher.tree(CPU).path
    tree = StepTree(whole.terms, whole.output).follow(dispatcher.path)
    values = list(zip(arrays, whole.forms))
    for number, inputs in tree.steps.items():
        is_last = number == len(tree.terms) - 1
        conj = tuple(place for place, n in enumerate(inputs) if n in whole.options.conj)
        step = replace(
            whole,
            terms=tuple(tree.terms[n] for n in inputs),
            output=whole.output if is_last else tree.terms[number],
            forms=tuple(values[n][1] for n in inputs),
            options=whole.options._replace(conj=conj, optimize="auto"),
            onto=whole.onto if is_last else None,
        )
        values.append(_run(step, [values[n][0] for n in inputs]))
    return values[-1]


def differentiably(caller: Caller, operands: Sequence[Any], alpha: Any) -> Any:
    """PyTorch's own operations pack, cast and broadcast the operands, and scale the result."""
    contraction = caller.contraction
    terms, output, _ = notation.numbered(contraction.terms, contraction.output)
    arrays = list(map(array_of, operands))
    infos = [outline(array)[1] for array in arrays]
    name, home = caller.checked_type(infos, None), home_of(infos)
    if not isinstance(alpha, torch.Tensor):
        alpha = dtypes.scalar_for(fetched(scaling_of(alpha, 0, False)[1]), name, "alpha")
    elif alpha.ndim or not dtypes.can_cast(dtypes.name_of(alpha.dtype), name, "same_kind"):
        raise DTypeError(f"alpha must be a number or a 0-d array that fits a result of type {name}, not {alpha!r:.80}")
    forms: list[Form] = []
    for position, (term, form) in enumerate(zip(terms, contraction.forms)):
        array = packed_data(tensor_of(form, arrays[position])) if isinstance(form, Structure) else arrays[position]
        array = torch.as_tensor(array, device="cpu" if home == HOST else f"cuda:{home}").to(getattr(torch, name))
        shape = tuple(sum(contraction.sections[mode]) for mode in term)
        forms.append(form.packed if isinstance(form, Structure) else shape)
        arrays[position] = array if isinstance(form, Structure) else array.expand(shape)
    onto = contraction.out.packed if isinstance(contraction.out, Structure) else contraction.out
    step = _Step(tuple(terms), output, tuple(forms), contraction.sections, caller.options, onto)
    shares = len(arrays) > 2 and sum(array.requires_grad for array in arrays) > 1
    data, form = _in_pairs(step, arrays) if shares else _run(step, arrays)
    data = data if not isinstance(alpha, torch.Tensor) and alpha == 1 else alpha * data
    return tensor_of(form, data) if isinstance(form, Structure) else data
