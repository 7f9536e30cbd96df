"""Block-sparse contractions side by side. It needs PyTorch.

    python benchmarks/blocks.py --who sectors,cutensor,tensorops

A case cuts each mode into `sections`, each with `charges`. An operand lists its `blocks`, or has those whose charges,
times its `signs`, add up to its `total` (zero if absent), modulo the case's `modulus` if it has one. All follow the
case's `path`. tensorops gets flat data without gaps, and conjugates what `conj` names. The peers get it conjugated
ahead, with each block on 256 bytes. A first call includes all its planning, and follows the same expression on a tiny
structure. A loop over the pairs of blocks is the reference. The floor is summed over the steps, so fusing may beat it.
"""

import json
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean

import harness
import numpy as np
import torch
from block_peers import steps, structures, with_cutensor, with_loop, with_sectors

import tensorops as to
from tensorops.cli import timing

GPU_FLOPS_PER_SECOND, LAUNCH_SECONDS, MOST_CPU_FLOPS = 60e12, 4e-6, 20e9
TOLERANCE = {"float32": 1e-4, "complex64": 1e-4, "float64": 1e-11, "complex128": 1e-11}


def with_tensorops(case, operands):
    tensors = [to.BlockTensor(x.packed, sections=x.sections, blocks=x.blocks) for x in operands]
    options = {"optimize": [tuple(step) for step in case["path"]], "conj": tuple(case.get("conj", ()))}
    return (
        lambda: to.contract(case["expr"], *tensors, **options),
        lambda c: (c.blocks, [c.block(n) for n in range(len(c.blocks))]),
    )


CONTESTANTS = {"loop": with_loop, "sectors": with_sectors, "cutensor": with_cutensor, "tensorops": with_tensorops}


@cache
def rates(device, is_small):
    """Bytes a second of a large copy, and flops a second of a large product of doubles."""
    source, target = torch.ones(2, 2**10 if is_small else 2**28 if device == "cuda" else 2**26, device=device)
    bytes_per_second = 2 * source.nbytes / timing.steady_seconds(lambda: target.copy_(source), device)
    if device == "cuda":
        return bytes_per_second, GPU_FLOPS_PER_SECOND
    side = 16 if is_small else 1536
    a, b, c = torch.randn(3, side, side, dtype=torch.float64)
    return bytes_per_second, 2 * side**3 / timing.steady_seconds(lambda: torch.mm(a, b, out=c))


def flops_and_floor(case, bytes_per_second, flops_per_second):
    operands = list(structures(case))
    dtype = operands[0].dtype
    work = [(pairs.sizes.sum(), sum(x.sizes.sum() for x in abc)) for *abc, _, pairs, _ in steps(case, operands)]
    products, elements = np.transpose(work or [(0, 2 * operands[0].sizes.sum())])
    flops = products * (8 if dtype.is_complex else 2)
    seconds = np.maximum(flops / flops_per_second, elements * dtype.itemsize / bytes_per_second)
    return float(flops.sum()), float(np.maximum(seconds, LAUNCH_SECONDS).sum())


def random_operands(case):
    for position, x in enumerate(structures(case)):
        x.packed = torch.randn(int(x.sizes.sum()), dtype=x.dtype, device=x.device)
        values = x.packed.conj() if position in case.get("conj", ()) else x.packed
        for view, part in zip(x.views(x.allocate().data), values.split(x.sizes.tolist())):
            view.copy_(part.view(view.shape))
        yield x


def tiny(case):
    rules = [{"signs": [1] * len(modes)} for modes in case["expr"].split("->")[0].split(",")]
    sections, charges = (dict.fromkeys(case["sections"], each) for each in ((3, 2), [[0], [1]]))
    return {**case, "sections": sections, "charges": charges, "modulus": 2, "operands": rules}


def in_order(blocks, parts):
    """The coordinates and shapes in lexical order, and the values in that order."""
    keys = np.asarray(blocks).tolist()
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return [(keys[n], tuple(parts[n].shape)) for n in order], torch.cat([parts[n].reshape(-1) for n in order])


def first_call(name, case, operands):
    call, read = CONTESTANTS[name](case, operands)
    return call, read, call()


def measure(case, names):
    operands, small, device = list(random_operands(case)), list(random_operands(tiny(case))), case["device"]
    _, read, result = first_call("loop", case, operands)
    (expected_layout, expected), calls, first_seconds = in_order(*read(result)), {}, {}
    for name in names:
        try:
            first_call(name, tiny(case), small)
        except NotImplementedError:
            continue
        first_seconds[name], (calls[name], read, result) = timing.timed(
            partial(first_call, name, case, operands), device
        )
        layout, values = in_order(*read(result))
        error = (values - expected).abs().max() / expected.abs().max()
        assert layout == expected_layout and error < TOLERANCE[case["dtype"]], f"{name} is wrong"
    return {"seconds": timing.by_turns(calls, device), "first_seconds": first_seconds}


def summarise(rows):
    for field, title in (("seconds", "the best peer"), ("first_seconds", "the best peer's first call")):
        times = [row[field] for row in rows if "tensorops" in row[field] and len(row[field]) > 1]
        ratios = [min(own[name] for name in own if name != "tensorops") / own["tensorops"] for own in times]
        if ratios:
            print(f"against {title}: {harness.summary(ratios)}")
    for name in CONTESTANTS:
        if shares := [row["floor"] / row["seconds"][name] for row in rows if name in row["seconds"]]:
            print(f"{name} runs at {geometric_mean(shares):.0%} of the floor")


def main():
    parser = harness.new_parser(__doc__)
    parser.add_argument("--cases", type=Path, default=Path(__file__).parent / "cases/sparse/blocks.json")
    parser.add_argument("--who", default=",".join(CONTESTANTS))
    parser.add_argument("--only", default="", help="take the cases whose name contains this")
    harness.add_run_options(parser)
    given, rows = parser.parse_args(), []
    print(f"microseconds on {harness.device_name(given.device)}")
    for case in json.loads(given.cases.read_bytes()):
        if given.only not in case["name"]:
            continue
        case = (tiny(case) if given.small else case) | {"device": given.device}
        flops, floor = flops_and_floor(case, *rates(given.device, given.small))
        if given.device == "cpu" and flops > MOST_CPU_FLOPS:
            continue
        rows.append(row := {"name": case["name"], "floor": floor, **measure(case, given.who.split(","))})
        harness.append_row(given.out, row)
        times = (f"{name} {1e6 * seconds:,.0f}" for name, seconds in row["seconds"].items())
        print(f"{case['name']:26} {flops / 1e9:7.2f} GFLOP, floor {1e6 * floor:,.0f}", *times, sep=", ", flush=True)
    summarise(rows)


if __name__ == "__main__":
    main()
