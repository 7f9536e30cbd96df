"""Public models that call torch.einsum, with random weights: forward and backward under `patch()`, and without.

python benchmarks/public_models.py

It needs the transformers package, and downloads nothing.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import harness
import torch
import transformers

import tensorops as to
from tensorops.cli.timing import by_turns
from tensorops.torch import patch

SETTLING_SECONDS, ROUNDS, MOST_ERROR = 3.0, 9, 1e-3


def models(small: bool) -> Iterator[Any]:
    heads, size, layers = (2, 8, 1) if small else (12, 64, 2)
    width, common = heads * size, {"vocab_size": 100}
    shape = {"d_model": width, "n_head": heads, "d_inner": 4 * width}
    yield transformers.XLNetModel(transformers.XLNetConfig(n_layer=layers, **shape, **common))
    yield transformers.FunnelBaseModel(
        transformers.FunnelConfig(block_sizes=[layers, 1], d_head=size, **shape, **common)
    )
    shape = {"d_model": width, "num_heads": heads, "d_kv": size, "d_ff": 4 * width}
    yield transformers.LongT5EncoderModel(transformers.LongT5Config(num_layers=layers, **shape, **common))


def one_pass(model: Any, tokens: torch.Tensor, weights: torch.Tensor, is_patched: bool) -> list[torch.Tensor]:
    with patch() if is_patched else nullcontext():
        hidden = model(tokens).last_hidden_state
    loss = (hidden * weights[: hidden.shape[1], : hidden.shape[2]]).mean()
    gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    return [hidden.detach(), torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])]


def main() -> int:
    parser = harness.new_parser(__doc__)
    harness.add_run_options(parser)
    given, is_right = parser.parse_args(), True
    torch.manual_seed(0)
    print(harness.device_name(given.device))
    tokens = torch.randint(100, (2, 16) if given.small else (8, 512), device=given.device)
    weights = torch.randn(1024, 1024, device=given.device)
    for model in models(given.small):
        model = model.to(given.device).eval()
        theirs, ours = (partial(one_pass, model, tokens, weights, is_patched) for is_patched in (False, True))
        calls, end = sum(to.cache_info()[:2]), time.perf_counter() + SETTLING_SECONDS * (not given.small)
        while time.perf_counter() < end:
            ours()
        errors = [float((x - y).norm() / y.norm()) for x, y in zip(ours(), theirs())]
        is_right &= max(errors) < MOST_ERROR and sum(to.cache_info()[:2]) > calls
        times, name = by_turns({"torch": theirs, "tensorops": ours}, given.device, ROUNDS), type(model).__name__
        harness.append_row(given.out, {"name": name, "errors": errors, **times})
        print(
            f"{name:20} {1e3 * times['torch']:7.2f} ms, patched {1e3 * times['tensorops']:7.2f} ms:",
            f"{times['torch'] / times['tensorops']:.2f}x; errors {errors[0]:.0e} and {errors[1]:.0e} in the gradients",
        )
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
