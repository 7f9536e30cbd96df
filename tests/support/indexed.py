"""Random contractions with indices, what they should give term by term, and their kernels on the host."""

import math
import re
from dataclasses import dataclass
from functools import partial

import numpy as np

import tensorops as to
from tensorops.builder import indexed as builder
from tensorops.calls import indexed as calls
from tensorops.engines.base import Compiled, Launch
from tensorops.planner.indexed import nodes
from tensorops.planner.indexed.nodes import Setting

from .cards import target_of
from .emulation import on_host
from .problems import FLOATS, Case, scattered, whole_numbers

_AXIS = re.compile(r"(\w)(?:\[(\w*)\])?")


def term_by_term(subscripts, operands, indices, shape):
    """The sum over a grid of every mode. Modes and indices are single letters, and nothing broadcasts."""
    *inputs, output = ([(m[1], m[2]) for m in _AXIS.finditer(term)] for term in re.split(",|->", subscripts))
    extents = {}
    for term, own in zip([*inputs, output], [*(x.shape for x in operands), shape]):
        for (label, inside), extent in zip(term, own):
            extents.update({label: extent} if inside is None else zip(inside, indices[label].shape))
    grid = dict(zip(extents, np.indices(list(extents.values())).reshape(len(extents), math.prod(extents.values()))))

    def places(term):
        return tuple(grid[a] if inside is None else indices[a][tuple(map(grid.get, inside))] for a, inside in term)

    terms = np.ones(math.prod(extents.values()), operands[0].dtype)
    for term, operand in zip(inputs, operands):
        terms = terms * operand[places(term)]
    result = np.zeros((1, *shape), terms.dtype)
    np.add.at(result, (np.zeros(len(terms), int), *places(output)), terms)
    return result[0, ...]


@dataclass(repr=False)
class IndexedCase(Case):
    shape: tuple = ()

    def expected(self):
        dtype = self.operands[0].dtype
        wide = dtype if dtype.kind in "biu" else np.dtype(complex if dtype.kind == "c" else float)
        arrays = [x.astype(wide) for x in self.operands]
        arrays = [x.conj() if n in self.options.get("conj", ()) else x for n, x in enumerate(arrays)]
        indices = {n: x.to_numpy() if isinstance(x, to.Index) else x for n, x in self.options["indices"].items()}
        value = term_by_term(self.subscripts, arrays, indices, self.shape)
        alpha, beta = (np.array(self.options.get(*own)).astype(wide) for own in (("alpha", 1), ("beta", 0)))
        with np.errstate(all="ignore"):
            return np.asarray(alpha * value + beta * self.out.astype(wide) if beta else alpha * value).astype(dtype)


def make_indexed(rng, subscripts, extents, dtype, strided=False, scaled=False, negative=True):
    """`extents` has each mode's, and for an index that of its axes. Positions repeat, and the highest are missing."""
    *inputs, output = re.split(",|->", subscripts)
    shapes = [tuple(extents[match[1]] for match in _AXIS.finditer(term)) for term in (*inputs, output)]
    operands = [whole_numbers(rng, shape, dtype) for shape in shapes[:-1]]
    operands = [scattered(rng, x, negative) if strided and rng.random() < 0.6 else x for x in operands]
    indices = {}
    for name, inside in re.findall(r"(\w)\[(\w*)\]", subscripts):
        positions = np.asarray(rng.random([extents[mode] for mode in inside]) ** 3 * extents[name])
        positions = positions.astype(rng.choice(["int64", "int32", "uint16"]))
        positions = scattered(rng, positions, negative) if strided else positions
        indices[name] = to.Index(positions, extents[name]) if rng.random() < 0.5 else positions
    options = {"indices": indices, "sizes": {name: extents[name] for name in indices}}
    case = IndexedCase(subscripts, operands, None, options, shapes[-1])
    if "complex" in dtype:
        options["conj"] = tuple(n for n in range(len(operands)) if rng.random() < 0.3)
    if scaled and dtype != "bool":
        options["alpha"] = int(rng.choice([1, 2, -1]))
        if rng.random() < 0.7:
            case.out, options["beta"] = whole_numbers(rng, case.shape, dtype), int(rng.integers(3))
            if not options["beta"] and dtype in FLOATS:
                case.out[...] = np.nan
            case.out = scattered(rng, case.out, negative) if strided else case.out
    return case


def random_indexed(rng, dtype, sizes=(0, 1, 2, 3, 3, 4, 5, 5, 8, 8, 12, 17, 40), most_terms=20_000, negative=True):
    while True:
        modes = list("abcde"[: rng.integers(1, 6)])
        extents = {mode: int(rng.choice(sizes[rng.random() < 0.8 :])) for mode in modes}
        written = {}
        for name in "RSTU"[: rng.integers(1, 5)]:
            extents[name] = int(rng.choice(sizes[1:]))
            written[name] = list(rng.choice(modes, rng.choice([0, 1, 1, 1, 1, 1, 2, 2])))

        def axis(name, written=written, extents=extents, modes=modes):
            """An index may stand in another place with other labels, if they have its extents."""
            like = [[other for other in modes if extents[other] == extents[mode]] for mode in written[name]]
            return f"{name}[{''.join(written[name] if rng.random() < 0.7 else map(rng.choice, like))}]"

        def term(labels, may_repeat, written=written):
            axes = list(rng.choice(labels, rng.integers(0, min(3, len(labels)) + 1), may_repeat)) if labels else []
            axes += [axis(rng.choice(list(written))) for _ in range(rng.choice([0, 0, 1, 1, 1, 2]))]
            return "".join(rng.permutation(axes))

        inputs = ",".join(term(modes, rng.random() < 0.15) for _ in range(rng.integers(1, 5)))
        subscripts = inputs + "->" + term([mode for mode in modes if mode in inputs], False)
        sizes_of_terms = [math.prod(extents[m[1]] for m in _AXIS.finditer(t)) for t in re.split(",|->", subscripts)]
        if "[" in subscripts and max(math.prod(extents[mode] for mode in modes), *sizes_of_terms) <= most_terms:
            return make_indexed(rng, subscripts, extents, dtype, rng.random() < 0.5, rng.random() < 0.4, negative)


class _Emulated(Launch):
    """It is no KernelLaunch, which the compiled path would hand to the driver."""

    def __init__(self, spec, scalar_type):
        self.start = on_host(spec, scalar_type).start


def emulate_kernels(monkeypatch, card="H200"):
    """Calls on host arrays now take the steps and run the kernels that they would on that card."""
    target = target_of(card)

    def compiled(problem, method, matrices, device, limit):
        specs, workspace_bytes = builder._for_gpu(problem, matrices, target, limit)
        scalar_type = problem.dtype if problem.scaling else None
        return Compiled(tuple(map(partial(_Emulated, scalar_type=scalar_type), specs)), workspace_bytes)

    monkeypatch.setattr(builder, "_compiled", compiled)
    monkeypatch.setattr(calls, "Setting", lambda *given: Setting(*given)._replace(is_gpu=True))
    to.cache_clear()


def prefer_products(monkeypatch):
    """An index that picks matrices now makes grouped products, however small they are."""
    offer = nodes._products
    monkeypatch.setattr(nodes, "_products", lambda *given: (own := offer(*given)) and own._replace(seconds=0))
    to.cache_clear()
