"""Load the tuned plans in plans/ and run them. On a machine unlike the one that made a plan, a warning says so."""

import json
from pathlib import Path

import numpy as np

import tensorops as to

rng = np.random.default_rng(0)
folder = Path(__file__).parents[1] / "plans"
for path in (folder / f"{name}.json" for name in ("channels_last", "interpolate", "ladder")):
    plan = to.load_plan(path)
    print(plan.explain())
    operands = [
        rng.standard_normal(entry["extents"]).astype(entry["dtype"]) for entry in json.loads(path.read_text())["inputs"]
    ]
    expected = np.einsum(plan.subscripts, *operands, optimize=["einsum_path", *plan.path])
    np.testing.assert_allclose(plan(*operands), expected, atol=1e-5 * np.abs(expected).max())
    print(f"The result of {path.name} matches NumPy.\n")
