"""Equal terms in a tiled kernel whose threads each take a whole sum, as they do when there are many sums."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support.problems import Case
from support.programs import TINY, plan_case, run_program

from tensorops.engines.kernels import tile
from tensorops.engines.kernels.tile.stages import lane_stages


@pytest.mark.parametrize(
    ("dtype", "semiring", "most_roundings"), [("float64", "sum-product", 100), ("float32", "log-sum-exp", 4)]
)
def test_a_thread_keeps_no_long_running_total(dtype, semiring, most_roundings, rng, on_gpu):
    terms, row = 2**14, np.linspace(0.1, 0.9, 64).astype(dtype)
    case = Case("ij->j", [np.tile(row, (terms, 1))], options={"semiring": semiring})
    want = row * terms if semiring == "sum-product" else row.astype(float) + math.log(terms)
    case.expected, case.check = lambda: want.astype(dtype), lambda *_: None
    program = plan_case(case, rng, "tile", semiring=semiring)
    (task,) = program.tasks
    structure, box = tile.Structure(task.problem, TINY), (64, 32)
    stage = next(own for own in lane_stages(structure, structure.last, box) if own.parts == 1)
    tilings = tile.BoxPlan(structure, box).tilings(128, [stage], padded=True)
    unsplit = next(priced.tiling for priced in tilings if priced.tiling.splits == 1)
    program = replace(program, tasks=(replace(task, candidate=replace(task.candidate, config=unsplit)),))
    got = run_program(program, case, on_gpu)
    assert np.abs(got / want - 1).max() / np.finfo(dtype).eps <= most_roundings
