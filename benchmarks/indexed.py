"""Contractions with indices against what PyTorch's users write: forward, and as NAME+grad with the backward pass.

    python benchmarks/indexed.py
    python benchmarks/indexed.py --device cpu --scale 0.05

`tensorops` has an Index for each index, and `plain` is given the arrays at each call. Every result is checked.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import harness
import torch
from programs.indexed import CASES

import tensorops as to
from tensorops.cli.timing import by_turns

TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-11}


def extra_bytes(call: Callable[[], Any]) -> int:
    """The most memory that a call on the GPU holds besides its results."""
    torch.cuda.reset_peak_memory_stats()
    _results = call()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def measure(case: Callable[..., Any], scale: float, device: str, compiles: bool) -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    subscripts, operands, indices, _, peers = case(scale)
    if compiles and "eager" in peers:
        peers["compiled"] = torch.compile(peers["eager"], dynamic=False)
    contract = partial(to.contract, subscripts, sizes={name: size for name, (_, size) in indices.items()})
    functions = peers | {
        "tensorops": partial(contract, indices={name: to.Index(*index) for name, index in indices.items()}),
        "plain": partial(contract, indices={name: positions for name, (positions, _) in indices.items()}),
    }
    wanted, plain = [x for x in operands if x.requires_grad], [x.detach() for x in operands]
    seed = torch.randn_like(functions["tensorops"](*plain))
    runs = {"": lambda f: [f(*plain)], "+grad": lambda f: torch.autograd.grad(f(*operands), wanted, seed)}
    for suffix, run in list(runs.items())[: 1 + bool(wanted)]:
        calls = {who: partial(run, function) for who, function in functions.items()}
        expected = next(iter(calls.values()))()
        for who, call in calls.items():
            for got, want in zip(call(), expected, strict=True):
                error = (got.double() - want.double()).norm() / want.double().norm()
                assert error < TOLERANCES[seed.itemsize], f"{who} is off by {error:.1e} in {case.__name__}{suffix}"
        row = {"name": case.__name__ + suffix, "seconds": by_turns(calls, device)}
        row["ratio"] = min(row["seconds"][who] for who in peers) / row["seconds"]["tensorops"]
        yield row | {"extra_bytes": {who: extra_bytes(call) for who, call in calls.items() if device == "cuda"}}


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--only", default="", help="take the cases whose name contains this")
    parser.add_argument("--scale", type=float, default=1, help="of the extents")
    parser.add_argument("--compile", action="store_true", help="add each eager form under torch.compile")
    harness.add_run_options(parser)
    given, ratios = parser.parse_args(), []
    warnings.filterwarnings("ignore", "Sparse")
    torch.set_default_device(given.device)
    print(harness.device_name(given.device))
    for case in (case for case in CASES if given.only in case.__name__):
        for row in measure(case, 0.002 if given.small else given.scale, given.device, given.compile):
            harness.append_row(given.out, row)
            ratios.append(row["ratio"])
            times = (f"{who} {1e6 * seconds:.0f}" for who, seconds in row["seconds"].items())
            memory = (f"{who} {size / 2**20:.0f}" for who, size in row["extra_bytes"].items())
            print(
                f"{row['name']:18}{row['ratio']:6.2f}x  us:",
                *times,
                *["  extra MiB:"] * (given.device == "cuda"),
                *memory,
            )
    print(f"over the best peer: {harness.summary(ratios)}")


if __name__ == "__main__":
    main()
