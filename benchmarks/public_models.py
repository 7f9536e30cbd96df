"""Public models that call torch.einsum, with random weights: forward and backward under `patch()`, and without.

python benchmarks/public_models.py

It needs the transformers and e3nn packages, and downloads nothing.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import harness
import torch
import transformers

import tensorops as to
from tensorops.cli.timing import by_turns, seconds
from tensorops.torch import patch

ROUNDS, MOST_ERROR = 9, 1e-3


class Model(NamedTuple):
    name: str
    module: torch.nn.Module
    forward: Callable[[], torch.Tensor]


def language_models(small: bool, device: str) -> Iterator[Model]:
    heads, size, layers = (2, 64, 1) if small else (12, 64, 2)
    width, common = heads * size, {"vocab_size": 100}
    tokens = torch.randint(100, (2, 128) if small else (8, 512), device=device)

    def model(name: str, module: Any) -> Model:
        return Model(name, module.to(device), lambda: module(tokens).last_hidden_state)

    shape = {"d_model": width, "n_head": heads, "d_inner": 4 * width}
    yield model("XLNet", transformers.XLNetModel(transformers.XLNetConfig(n_layer=layers, **shape, **common)).eval())
    config = transformers.FunnelConfig(block_sizes=[layers, 1], d_head=size, **shape, **common)
    yield model("Funnel", transformers.FunnelBaseModel(config).eval())
    shape = {"d_model": width, "num_heads": heads, "d_kv": size, "d_ff": 4 * width, "dropout_rate": 0.0}
    long_t5 = transformers.LongT5EncoderModel(transformers.LongT5Config(num_layers=layers, **shape, **common))
    yield model("LongT5", long_t5.eval())
    long_t5.gradient_checkpointing_enable({"use_reentrant": False})
    yield model("LongT5, checkpointed", long_t5.train())


def convolution(small: bool, device: str) -> Model:
    with warnings.catch_warnings(action="ignore"):
        from e3nn.nn.models.v2106.points_convolution import Convolution

        features = "16x0e+16x1o" if small else "32x0e+32x1o+32x2e"
        module = Convolution(features, "4x0e", "0e+1o+2e", features, [8, 64], 20).to(device)
    nodes, edges = (50, 1000) if small else (5000, 200_000)
    normal = partial(torch.randn, device=device)
    ends = torch.randint(nodes, (2, edges), device=device)
    inputs = normal(nodes, module.irreps_node_input.dim), normal(nodes, 4), *ends, normal(edges, 9), normal(edges, 8)
    return Model("e3nn's convolution", module, partial(module, *inputs))


def all_models(given: Any) -> Iterator[Model]:
    yield from language_models(given.small, given.device)
    yield convolution(given.small, given.device)


def one_pass(model: Model) -> list[torch.Tensor]:
    result = model.forward()
    weights = torch.arange(result.shape[-1], device=result.device).sin()
    gradients = torch.autograd.grad((result * weights).mean(), list(model.module.parameters()), allow_unused=True)
    return [result.detach(), torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])]


def passes(model: Model, is_patched: bool, count: int = 1) -> list[torch.Tensor]:
    """Several in one block, since beginning and ending a patch takes a part of a millisecond."""
    with patch() if is_patched else nullcontext():
        return [one_pass(model) for _ in range(count)][-1]


def measure(model: Model, given: Any) -> bool:
    end = time.perf_counter() + given.settle * (not given.small)
    while time.perf_counter() < end:
        passes(model, True)
    errors = [float((x - y).norm() / y.norm()) for x, y in zip(passes(model, True), passes(model, False))]
    with to.profile() as report:
        whole = seconds(partial(passes, model, True), given.device)
    ours = sum(row.calls for row in report.rows if not row.reason)
    share = sum(row.seconds for row in report.rows) / whole
    count = 1 if given.small else 3
    calls = {"torch": partial(passes, model, False, count), "tensorops": partial(passes, model, True, count)}
    times = {name: taken / count for name, taken in by_turns(calls, given.device, 1 if given.small else ROUNDS).items()}
    harness.append_row(given.out, {"name": model.name, "errors": errors, "calls": ours, "share": share, **times})
    print(
        f"{model.name:22} {1e3 * times['torch']:7.2f} ms, patched {1e3 * times['tensorops']:7.2f} ms:",
        f"{times['torch'] / times['tensorops']:.2f}x; {ours} calls ran on us, and einsum then takes {share:.0%};",
        f"errors {errors[0]:.0e}, and {errors[1]:.0e} in the gradients",
        flush=True,
    )
    return max(errors) < MOST_ERROR and ours > 0


def kernel_seconds(model: Model, is_patched: bool) -> float:
    """The GPU's own time for a pass, without its waits for the host."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds(partial(passes, model, is_patched), "cuda")
    return sum(event.device_time_total for event in profiler.key_averages()) / 1e6


def main() -> int:
    parser = harness.new_parser(__doc__)
    harness.add_run_options(parser)
    parser.add_argument("--settle", type=float, default=5, help="the seconds that a model runs before it is timed")
    given = parser.parse_args()
    torch.manual_seed(0)
    print(harness.device_name(given.device))
    are_right = [measure(model, given) for model in all_models(given)]
    # PyTorch's profiler slows all later launches, so it comes last.
    for model in all_models(given) if given.device == "cuda" else ():
        theirs, ours = (1e3 * kernel_seconds(model, is_patched) for is_patched in (False, True))
        print(f"{model.name:22} {theirs:7.2f} ms of kernels, patched {ours:7.2f} ms: {theirs / ours:.2f}x", flush=True)
    return int(not all(are_right))


if __name__ == "__main__":
    sys.exit(main())
