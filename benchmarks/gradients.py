"""Forward plus backward against torch.einsum, as its time over ours.

    python benchmarks/gradients.py benchmarks/cases/apps.json

Results and gradients are made contiguous, as the next layer and an optimiser need them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import torch

import tensorops as to
from tensorops.cli.cases import Case
from tensorops.cli.peers import tensors_of
from tensorops.cli.timing import by_turns

TRAINED_FIELDS = "machine_learning,protein_structure,equivariant_networks"


def measure(case: Case, device: str) -> dict[str, float]:
    operands = [x.requires_grad_() for x in tensors_of(case, device)]
    plan, dtype = to.plan(case.subscripts, *operands), operands[0].dtype
    seed = torch.randn(plan.shape, dtype=dtype, device=device)

    def gradients(function: Callable[..., Any]) -> list[torch.Tensor]:
        return [g.contiguous() for g in torch.autograd.grad(function(*operands).contiguous(), operands, seed)]

    functions = {"torch": partial(torch.einsum, case.subscripts), "plan": plan}
    functions["contract"] = partial(to.contract, case.subscripts)
    expected, *ours = map(gradients, functions.values())
    for got, want in (pair for found in ours for pair in zip(found, expected)):
        assert (got - want).abs().max() <= (0.03 if dtype.itemsize == 2 else 1e-3) * want.abs().max(), case.name
    return by_turns({name: partial(gradients, function) for name, function in functions.items()}, device)


def main() -> None:
    parser = harness.suite_parser(__doc__)
    parser.add_argument("--fields", default=TRAINED_FIELDS, help="take the cases of these fields; '' takes all")
    given, ratios = parser.parse_args(), {"plan": [], "contract": []}
    cases = [case for suite in harness.suites(given).values() for case in suite]
    if not (cases := [case for case in cases if not given.fields or case.field in given.fields.split(",")]):
        parser.error(f"no case has one of the fields {given.fields}")
    print(harness.device_name(given.device))
    for case in cases:
        times = measure(case, given.device)
        harness.append_row(given.out, {"name": case.name, "seconds": times})
        for name, column in ratios.items():
            column.append(times["torch"] / times[name])
        print(
            f"{case.name:40} torch {1e6 * times['torch']:8.0f} us", *(f"{n} {c[-1]:5.2f}x" for n, c in ratios.items())
        )
    for name, column in ratios.items():
        print(f"{name}: {harness.summary(column)}")


if __name__ == "__main__":
    main()
