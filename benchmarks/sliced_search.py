"""Paths found with their slices, beside cotengra's annealed and sliced search. The search needs no GPU.

python benchmarks/sliced_search.py                     (circuits and lattices, their largest tensors cut 128-fold)
python benchmarks/sliced_search.py --only 35q --run --device cuda      (also the calls' memory)
python benchmarks/sliced_search.py --only 35q --cuquantum 64MiB        (beside cuQuantum under this limit)

cotengra anneals the best of 128 greedy paths with its default schedule. Our memory_limit is the peak of its tree.
"""

import argparse
import itertools
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import cotengra
from harness import add_run_options, append_row, new_parser

import tensorops as to
from tensorops.cli.cases import Case, make_case, read_cases
from tensorops.cli.timing import steady_seconds, timed
from tensorops.core.units import parse_bytes

_CIRCUITS = ((5, 6, 14), (5, 7, 12), (5, 8, 12))  # rows, columns and layers
_LATTICES = ("square_10x10_d4", "square_20x20_d2", "peps_norm_6x6_d3", "cubic_6x5x4_d2")
_MOST_SECONDS = 40  # A call that is predicted to take longer is not run.


def circuit(rows: int, columns: int, layers: int) -> Case:
    """One amplitude. Each layer has gates on one of a grid's four sets of disjoint neighbours."""
    labels, sites = map(cotengra.get_symbol, itertools.count()), list(itertools.product(range(rows), range(columns)))
    wires = {site: next(labels) for site in sites}
    terms = list(wires.values())
    for layer in range(layers):
        axis, parity = divmod((0, 1, 2, 3, 2, 3, 0, 1)[layer % 8], 2)
        for site in sites:
            other = site[0] + (axis == 0), site[1] + (axis == 1)
            if other in wires and sum(site) % 2 == parity:
                before = wires[site] + wires[other]
                wires[site], wires[other] = next(labels), next(labels)
                terms.append(before + wires[site] + wires[other])
    terms += wires.values()
    shapes = [[2] * len(term) for term in terms]
    return make_case(f"circuit_{rows * columns}q_depth{layers}", ",".join(terms) + "->", shapes, "complex64", None)


def cases(is_small: bool) -> Iterator[Case]:
    yield from itertools.starmap(circuit, [(3, 4, 12)] if is_small else _CIRCUITS)
    if not is_small:
        yield from (
            case for case in read_cases(Path(__file__).parent / "cases/networks.json") if case.name in _LATTICES
        )


def annealed(case: Case, largest: int | None, seed: int) -> Any:
    greedy = cotengra.RandomGreedyOptimizer(max_repeats=128, seed=seed, parallel=False)
    tree = cotengra.einsum_tree(case.subscripts, *(tensor.shape for tensor in case.tensors), optimize=greedy)
    tree.simulated_anneal_(target_size=largest, seed=seed)
    return tree.slice_(target_size=largest, seed=seed) if largest else tree


def largest_tensor(case: Case) -> int:
    """Along a good path without slices."""
    if case.path is None:
        return annealed(case, None, 0).max_size()
    return cotengra.einsum_tree(case.subscripts, *(x.shape for x in case.tensors), optimize=case.path).max_size()


def peak_of(call: Callable[[], Any], device: str) -> tuple[int, Any]:
    """The most bytes that the call holds, and its result."""
    if device == "cpu":
        tracemalloc.start()
        result = call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, result
    import torch

    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = call()
    return torch.cuda.max_memory_allocated() - before, result


def operands_of(case: Case, device: str) -> Sequence[Any]:
    if device == "cpu":
        return case.operands()
    import torch

    return [torch.tensor(operand, device="cuda") for operand in case.operands()]


def beside_cotengra(case: Case, given: argparse.Namespace) -> Iterator[dict[str, Any]]:
    their_seconds, tree = timed(partial(annealed, case, largest_tensor(case) // given.cut, given.seed))
    limit, operands = tree.peak_size() * case.tensors[0].dtype.itemsize, operands_of(case, given.device)
    make = partial(to.plan, case.subscripts, *operands, device=given.device)
    our_seconds, plan = timed(partial(make, memory_limit=limit))
    row = {"limit": limit, "flops": plan.flops, "arithmetic": plan.flops / (2 * tree.contraction_cost())}
    row |= {"seconds to plan": our_seconds, "time": our_seconds / their_seconds}
    if given.run:
        plans, results = {"peak": plan}, []
        with suppress(MemoryError):  # Their tree may need years.
            plans["peak on their tree"] = make(optimize=tree)
        for name, own in plans.items():
            if sum(step.seconds for step in own.steps) < _MOST_SECONDS:
                peak, result = peak_of(partial(own, *operands), given.device)
                row[name] = peak / limit
                results.append(result)
        if len(results) == 2:
            row["difference"] = float(abs(results[1] / results[0] - 1))
    yield row


def beside_cuquantum(case: Case, given: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Each with its own search."""
    from cuquantum.tensornet import Network

    limit, operands = parse_bytes(given.cuquantum, "--cuquantum"), operands_of(case, "cuda")

    def row(who: str, planning: float, flops: float, call: Callable[[], Any]) -> dict[str, Any]:
        first, (peak, result) = timed(partial(peak_of, call, "cuda"), "cuda")
        times = {"seconds to plan": planning, "first call": first, "later call": steady_seconds(call, "cuda")}
        return {"who": who, "flops": flops, **times, "peak": peak / limit, "magnitude": float(abs(result))}

    planning, plan = timed(partial(to.plan, case.subscripts, *operands, memory_limit=limit))
    yield row("tensorops", planning, plan.flops, partial(plan, *operands))
    with Network(case.subscripts, *operands, options={"memory_limit": limit, "blocking": "auto"}) as network:
        planning, (_, info) = timed(network.contract_path, "cuda")
        yield row("cuquantum", planning, info.opt_cost, network.contract)


def main() -> None:
    parser = new_parser(__doc__)
    add_run_options(parser)
    parser.add_argument("--only", default="", help="take the cases whose name contains this")
    parser.add_argument("--cut", type=int, default=128, help="the factor on the largest tensor")
    parser.add_argument("--seed", type=int, default=0, help="of cotengra's search")
    parser.add_argument("--run", action="store_true", help="also run the calls and measure their memory")
    parser.add_argument("--cuquantum", metavar="LIMIT", help="compare with cuQuantum under this limit on memory")
    parser.set_defaults(device="cpu")
    given = parser.parse_args()
    for case in (case for case in cases(given.small) if given.only in case.name):
        for row in (beside_cuquantum if given.cuquantum else beside_cotengra)(case, given):
            append_row(given.out, {"name": case.name, **row})
            shown = (f"{key} {value:.3g}" if key != "who" else value for key, value in row.items())
            print(f"{case.name}: {', '.join(shown)}", flush=True)


if __name__ == "__main__":
    main()
