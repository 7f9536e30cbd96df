"""Load the plans in plans/ and run them. On a machine unlike the one that made a plan, a warning says so."""

import json
from pathlib import Path

import numpy as np

import tensorops as to

rng = np.random.default_rng(0)
for path in sorted((Path(__file__).parents[1] / "plans").glob("*.json")):
    plan = to.load_plan(path)
    print(plan.explain())
    operands = [
        rng.standard_normal(entry["extents"]).astype(entry["dtype"]) for entry in json.loads(path.read_text())["inputs"]
    ]
    expected = np.einsum(plan.subscripts, *operands, optimize=["einsum_path", *plan.path])
    np.testing.assert_allclose(plan(*operands), expected, atol=1e-5 * np.abs(expected).max())
    print(f"The result of {path.name} matches NumPy.\n")
