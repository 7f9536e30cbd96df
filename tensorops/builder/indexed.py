"""From a step with indexed axes and the layouts of its arrays, whose numbers may be formulas, to an executable."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..arrays import HOST
from ..core import dtypes
from ..core.errors import UnsupportedError
from ..core.indexed.expression import Term
from ..core.indexed.nest import IndexedProblem, merged
from ..core.indexed.products import Matrices, matrices_of, product_of
from ..core.layout import Layout, axis_order
from ..core.notation import Mode
from ..core.problem import Access, Scaling
from ..core.target import Target
from ..cuda import libraries
from ..cuda.device import get_device
from ..cuda.kernels import is_loaded
from ..cuda.streams import beside_captures
from ..engines.base import Compiled
from ..engines.cpu import indexed as on_cpu
from ..engines.cpu.picked import compile_products
from ..engines.kernels import indexed as kernels
from ..engines.kernels.common.launch import KernelLaunch
from ..engines.kernels.common.spec import KernelSpec
from ..engines.kernels.grouped import picked
from ..planner.indexed.description import task_of
from ..planner.indexed.nodes import NUMPY, PRODUCTS, Node
from ..program.launches import LaunchRecord
from ..program.steps import Choices, Program
from ..runtime.linking import Executable


class Form(NamedTuple):
    """All that a step knows besides its arrays."""

    node: Node
    names: Sequence[Mode]
    conj: Sequence[int]
    order: str
    known: Sequence[tuple[int, bytes, int]]  # a picked mode, its positions as int32, and its extent
    ordered: Term  # these two number the entries and the segments of its sorting, if it has one
    key: Term
    scatters: bool
    longest: int


def _access(term: Term, layout: Layout, mode_count: int, is_conjugated: bool = False) -> Access:
    strides = [0] * mode_count
    for mode, extent, stride in zip(term, layout.shape, layout.strides):
        if extent != 1:
            strides[mode] += stride
    conj = layout.conj != is_conjugated and dtypes.is_complex(layout.dtype)
    return Access(tuple(strides), layout.dtype, layout.alignment, conj)


def _problem(
    form: Form, layouts: Sequence[Layout], out: Layout | None, scaling: Scaling
) -> tuple[IndexedProblem, Layout]:
    """Give the problem and its result. The layouts are the inputs', and then the tables'."""
    expression, dtype = form.node.expression, form.node.dtype
    known = tuple([(mode, tuple(np.frombuffer(values, np.int32).tolist())) for mode, values, _ in form.known])
    gathers = [lookup for lookup in expression.lookups_in(*expression.terms) if lookup.picked not in dict(known)]
    terms = [*expression.terms, *(lookup.modes for lookup in gathers)]
    # One more mode serves a sum that has no terms.
    extents: list[Any] = [1] * (len(form.names) + 1)
    for term, layout in zip([*terms, (), form.key, form.ordered], layouts):
        for mode, extent in zip(term, layout.shape):
            extents[mode] = extent
    for (mode, positions), (_, _, extent) in zip(known, form.known):
        extents[mode], extents[dict(expression.lookups)[mode][0]] = extent, len(positions)
    shape = [extents[mode] for mode in expression.output]
    result = out or Layout.dense(shape, dtype, axis_order(len(shape), form.order))

    accesses = [_access(*pair, len(extents), n in form.conj) for n, pair in enumerate(zip(terms, layouts))]
    inputs, indices = accesses[: len(expression.terms)], accesses[len(expression.terms) :]
    output, arithmetic = _access(expression.output, result, len(extents)), dtypes.arithmetic(dtype)
    if any(extents[mode] == 0 for mode in expression.looped):
        extents = [extent if mode in expression.output else 1 for mode, extent in enumerate(extents[:-1])] + [0]
        return IndexedProblem(
            tuple(extents), (Access((0,) * len(extents), dtype),), output, arithmetic, scaling
        ), result
    problem = IndexedProblem(tuple(extents), tuple(inputs), output, arithmetic, scaling, lookups=expression.lookups)
    problem = replace(problem, known=known, index_strides=tuple([index.strides for index in indices]))
    return replace(problem, ordered=form.ordered, key=form.key * form.scatters, longest=form.longest), result


def _launches(specs: Sequence[KernelSpec], scalar_type: str | None, index: int) -> tuple[KernelLaunch, ...]:
    device = get_device(index)
    needs_compiler = not all(is_loaded(spec.source, spec.name, spec.shared_bytes, device) for spec in specs)
    if needs_compiler and (reason := libraries.unmet("kernels", device.target)):
        raise UnsupportedError(f"indices on a GPU need our kernels: {reason}")
    with device.current(), beside_captures():
        return tuple([KernelLaunch.of(spec, device, scalar_type) for spec in specs])


def _for_gpu(
    problem: IndexedProblem, matrices: Matrices | None, target: Target, workspace_limit: int | None
) -> tuple[list[KernelSpec], int]:
    if matrices:
        return picked.specs(problem, matrices, picked.choose(problem, matrices, target), target, workspace_limit)
    return kernels.specs(problem, kernels.choose(problem), target, workspace_limit)


def _compiled(
    problem: IndexedProblem, method: str, matrices: Matrices | None, device: int, workspace_limit: int | None
) -> Compiled:
    if device != HOST:
        specs, workspace_bytes = _for_gpu(problem, matrices, get_device(device).target, workspace_limit)
        return Compiled(_launches(specs, problem.dtype if problem.scaling else None, device), workspace_bytes)
    if method == NUMPY:
        return Compiled((on_cpu.InNumPy(problem),))
    return compile_products(problem, matrices) if matrices else on_cpu.compile_loops(problem)


def _method_name(problem: IndexedProblem, method: str, matrices: Matrices | None) -> str:
    if method == NUMPY or matrices:
        return "grouped products" if matrices else "NumPy's indexing"
    name = "sorted segments" if problem.key else "sorted gather" if problem.ordered else "gather"
    return name + ", small indices unrolled" * bool(problem.known)


def executable_of(
    form: Form, layouts: Sequence[Layout], out: Layout | None, scaling: Scaling, device: int, limit: int | None
) -> Executable:
    problem, result = _problem(form, layouts, out, scaling)
    problem, method = merged(problem), form.node.method
    product = product_of(form.node.expression) if method == PRODUCTS else None
    matrices = product and matrices_of(product, problem)
    code = Compiled(()) if 0 in result.shape else _compiled(problem, method, matrices, device, limit)
    read = range(len(layouts)) if problem.lookups else [0]
    places = [(position, 0) for position in (*read, len(layouts))]
    records = [LaunchRecord(launch, places) for launch in code.launches]
    task = task_of(
        form.node, form.names, "cpu" if device == HOST else "kernels", _method_name(problem, method, matrices)
    )
    return Executable(Program((task,), {}, (None,), 0, (result,), Choices(())), records, records, code.workspace_bytes)
