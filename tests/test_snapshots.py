"""Plans, kernel text and operator text stay as they are unless a change means to alter them.

After such a change, write the files again with TENSOROPS_WRITE_SNAPSHOTS=1 and read their diff.
"""

import hashlib
import json
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.problems import random_expression, random_network
from support.programs import H100, request_of

import tensorops as to
from tensorops import native
from tensorops.core.options import Options
from tensorops.core.target import Target
from tensorops.engines import kernels
from tensorops.planner.planning import find_paths, plan_program

EIGHT_CORES = Target("CPU", 0, 8, 2.5e9, 12e9, 2**20, vector_bytes=32)
PROBLEMS = [
    ("nchw->nhwc", {"n": 40, "c": 3, "h": 180, "w": 200}, "uint8"),
    ("abcd->dbca", dict.fromkeys("abcd", 50), "float32"),
    ("ik,kj->ij", {"i": 3001, "j": 2003, "k": 1501}, "float16"),
    ("ik,kj->ij", dict.fromkeys("ijk", 2048), "float64"),
    ("nij,njk->nik", {"n": 500_000, "i": 3, "j": 4, "k": 2}, "complex64"),
    ("bikc,bjkc->bijc", {"b": 2, "i": 200, "j": 200, "k": 200, "c": 64}, "bfloat16"),
    ("akcb,bdkc->dab", {"a": 300, "b": 6, "c": 20, "d": 250, "k": 30}, "float32"),
    ("ki,kj->ij", {"k": 10**6, "i": 5, "j": 7}, "float32"),
    ("iij,jk->k", {"i": 90, "j": 70, "k": 40}, "int32"),
    ("ai,bj,eij->eab", {"a": 12, "b": 12, "i": 8, "j": 8, "e": 50_000}, "float64"),
    ("ab,bc,cd,de,ef->af", dict.fromkeys("abcdef", 8), "float32"),
]


def check(name, found):
    file, found = Path(__file__).with_name("snapshots") / f"{name}.json", json.loads(json.dumps(found))
    if os.environ.get("TENSOROPS_WRITE_SNAPSHOTS"):
        file.write_text("{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in found.items()) + "\n}\n")
    assert found == json.loads(file.read_text())


def problems():
    rng = np.random.default_rng(0)
    drawn = [random_expression(rng, sizes=(1, 2, 5, 16, 33)) for _ in range(12)]
    drawn += [random_network(rng, count, (3, 7, 12)) for count in (4, 6, 7, 12, 25)]
    return PROBLEMS + [(subscripts, extents, "float64") for subscripts, extents in drawn]


def program_of(subscripts, extents, dtype, target, calls):
    terms = subscripts.split("->")[0].split(",")
    request = request_of(subscripts, [to.TensorDescriptor(t, [extents[m] for m in t], dtype) for t in terms])
    paths = find_paths(request, "auto" if len(terms) < 9 else "greedy")
    return plan_program(replace(request, calls=calls), target, Options(), paths, {})


def digest(task):
    """Of the kernels' code and arguments, without comments."""
    launches = kernels.specs(task.problem, task.candidate.config) if task.candidate.engine == "kernels" else []
    parts = [(re.sub(r"//.*|\s", "", k.source), k.blocks, k.threads, k.shared_bytes, k.shape) for k in launches]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12] if parts else task.candidate.engine


@pytest.mark.parametrize(
    ("name", "target", "calls"), [("gpu", H100, 10**6), ("gpu_once", H100, 1), ("cpu", EIGHT_CORES, 10**6)]
)
def test_plans_and_kernel_text(name, target, calls):
    if not target.is_gpu and native.cpu_loops is None:
        pytest.skip("the compiled loops are not built")
    found = {}
    for subscripts, extents, dtype in problems():
        program = program_of(subscripts, extents, dtype, target, calls)
        found[f"{subscripts} {dtype}"] = [*program.choices, program.arena_bytes, list(map(digest, program.tasks))]
    check(name, found)


def test_operator_text():
    torch = pytest.importorskip("torch")
    from torch.fx.experimental.proxy_tensor import make_fx

    def texts(subscripts, extents, **options):
        terms = subscripts.split("->")[0].split(",")
        tensors = [torch.ones([extents[m] for m in term], requires_grad=True) for term in terms]
        traced = make_fx(lambda *xs: torch.autograd.grad(to.contract(subscripts, *xs, **options).sum(), xs))(*tensors)
        return [node.args[0] for node in traced.graph.nodes if "tensorops" in str(node.target)]

    extents = {"a": 20, "b": 3, "c": 40, "d": 5, "e": 30}
    check(
        "operator",
        {
            "pair": texts("ab,bc->ca", extents, order="F", precision="tf32", device="cpu"),
            "chain": texts("ab,bc,cd,de->ae", extents),
            "limited": texts("ab,bc,ca->", extents, memory_limit="1MiB", dtype="float64"),
            "outer product first": texts("a,c,ace->ace", extents, optimize=False),
        },
    )
