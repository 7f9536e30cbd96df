"""tensorops.jax.einsum against jax.numpy.einsum, both under jax.jit and at one precision, as JAX's time over ours.

    python benchmarks/under_jit.py benchmarks/cases/wild.json

A case that we leave to XLA is timed all the same, and is marked.
"""

import os
from functools import partial
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import harness
import jax
import jax.numpy as jnp

from tensorops.cli.cases import Case
from tensorops.cli.peers import job_of
from tensorops.cli.timing import by_turns
from tensorops.jax import einsum


@jax.jit
def difference(got: Any, expected: Any) -> Any:
    """Relative, in the 2-norm."""
    got, expected = (x.astype(jnp.promote_types(x.dtype, "float32")).ravel() for x in (got, expected))
    return jnp.linalg.norm(got - expected) / jnp.linalg.norm(expected)


def measure(case: Case, device: str, precision: str) -> dict[str, Any]:
    job = job_of(case, device)
    if device == "cpu":
        operands = jax.device_put(job.operands, jax.devices("cpu")[0])
    else:
        operands = [jax.dlpack.from_dlpack(x) for x in job.operands]
    options = {"optimize": case.path or "auto", "precision": precision}
    functions = {"jax": jnp.einsum, "tensorops": einsum}
    jitted = {name: jax.jit(partial(function, job.subscripts, **options)) for name, function in functions.items()}
    calls = {name: partial(function, *operands) for name, function in jitted.items()}
    error = float(difference(calls["tensorops"](), calls["jax"]()))
    assert error <= (0.03 if operands[0].dtype.itemsize == 2 else 1e-4 if precision == "highest" else 5e-3), case.name
    is_ours = "callback" in jitted["tensorops"].lower(*operands).as_text()
    return {"name": case.name, "seconds": by_turns(calls, device), "error": error, "left_to_xla": not is_ours}


def main() -> None:
    parser = harness.suite_parser(__doc__)
    parser.add_argument("--precision", choices=("highest", "default"), default="highest", help="default allows TF32")
    given, ratios = parser.parse_args(), []
    if not (cases := [case for suite in harness.suites(given).values() for case in suite]):
        parser.error("no case was selected")
    jax.config.update("jax_enable_x64", True)
    print(harness.device_name(given.device))
    for case in cases:
        row = measure(case, given.device, given.precision)
        harness.append_row(given.out, row)
        theirs, ours = row["seconds"]["jax"], row["seconds"]["tensorops"]
        ratios.append(theirs / ours)
        times = f"jax {1e6 * theirs:8.0f} us  ours {1e6 * ours:8.0f} us {ratios[-1]:6.2f}x"
        print(f"{case.name:40} {times}" + "  left to XLA" * row["left_to_xla"], flush=True)
    print(harness.summary(ratios))


if __name__ == "__main__":
    main()
