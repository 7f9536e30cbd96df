"""Every kernel that the planner offers on a card compiles for that card, and fits its shared memory."""

from dataclasses import replace

import numpy as np
import pytest
from support.families import CHAINS, FAMILIES, draw
from support.problems import make_case
from support.programs import H100, plan_case, request_for

from tensorops.core.options import Options
from tensorops.core.problem import Access, Problem
from tensorops.cuda import libraries, nvrtc
from tensorops.engines import kernels
from tensorops.engines.kernels import any_shape, grouped
from tensorops.planner.planning import find_paths, plan_program

# The shared memory of a multiprocessor, in KiB.
CARDS = {75: 64, 80: 164, 86: 100, 89: 100, 90: 228, 100: 228, 120: 100}


def offered(target, rng):
    """Each kind of kernel, by the words of its route; None where the card is not offered that kind."""
    extents, large = {"i": 300, "j": 200, "k": 64}, {"i": 600, "j": 400, "k": 400}
    jobs = [
        (make_case(rng, "ik,kj->ij", extents, "bfloat16", scaled=True), "general", "full"),
        (make_case(rng, "ijk,k->j", extents, "complex128"), "general", "full"),
        (replace(make_case(rng, "ik,kj->ij", extents, "float16"), options={"semiring": "max-plus"}), "general", "full"),
        (make_case(rng, "ijk->jik", extents, "bfloat16", scaled=True), "copy", "full"),
        (make_case(rng, "ijk->kji", extents, "uint8"), "permute", "full"),
        *((make_case(rng, "ik,kj->ij", extents, t), "matrices", "full") for t in ("float16", "bfloat16", "float64")),
        (make_case(rng, "ik,kj->ij", extents, "float32"), "tf32 matrices", "tf32"),
        (replace(make_case(rng, "ik,kj->ij", extents, "int8"), options={"dtype": "int32"}), "int8 matrices", "full"),
        (draw(rng, FAMILIES["long sum"], "float32"), "tile", "full"),
        (draw(rng, CHAINS["plaquette"], "complex64"), "fused", "full"),
        *((make_case(rng, "ik,kj->ij", large, t), "warpgroups", "full") for t in ("bfloat16", "float32", "float64")),
    ]
    ring = request_for(make_case(rng, "ab,bc,cd,da->", dict.fromkeys("abcd", 3), "float32"))
    tiny = plan_program(replace(ring, calls=1), target, Options(), find_paths(ring, "auto"), {})
    return [tiny, *(plan_case(case, rng, way, target, precision=how, engine="kernels") for case, way, how in jobs)]


@pytest.mark.parametrize("architecture", CARDS)
def test_offered_kernels_compile(architecture):
    target = replace(H100, architecture=architecture, shared_bytes=CARDS[architecture] * 1024)
    if reason := libraries.unmet("kernels", target):
        pytest.skip(reason)
    tasks = [task for program in filter(None, offered(target, np.random.default_rng(0))) for task in program.tasks]
    specs = [
        spec for t in tasks if t.candidate.engine == "kernels" for spec in kernels.specs(t.problem, t.candidate.config)
    ]
    specs.append(grouped.kernel("tiles", grouped.tile_for("float32", target), "float32", ("bfloat16",) * 3))
    across, along = Access((90, 1), "bfloat16"), Access((1, 70), "bfloat16")
    specs.append(any_shape.transposition(Problem((70, 90), (across,), along, "float32"), target.processors))
    specs.append(any_shape.multiplication(Problem((70, 90), (across, along), along, "float32"), target.processors))
    tiled = {"tile", "permute"} if architecture >= 80 else set()
    tiled |= {"product"} if architecture == 90 else set()
    names = {spec.name for spec in specs} - {"pack", "add_splits"}
    assert names == {"general", "merged", "grouped_tiles", "transpose", "multiply", *tiled}
    for spec in specs:
        assert spec.shared_bytes <= target.shared_bytes - 1024
        assert nvrtc.compile_cubin(spec.source, architecture).startswith(b"\x7fELF")
