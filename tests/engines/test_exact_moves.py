"""A permutation moves bits, and the general kernel keeps the digits of a long sum."""

from dataclasses import replace

import numpy as np
import pytest
from support.backends import needs_gpu
from support.emulation import emulate, run_cutensor
from support.programs import H100, request_of

import tensorops as to
from tensorops.core.options import Options
from tensorops.cuda.device import get_device
from tensorops.engines import cutensor, kernels
from tensorops.engines.kernels.general import General
from tensorops.planner.planning import plan_program

SPECIAL = [complex(np.inf, 1), complex(-0.0, -np.inf), complex(2, np.nan), complex(1e-40, -0.0), 3 + 4j]


def special(dtype):
    return np.resize(np.array(SPECIAL, dtype), (6, 7, 8))


def same_parts(got, want):
    got, want = (np.ascontiguousarray(x).view(x.real.dtype) for x in (got, want))
    return np.array_equal(got, want, equal_nan=True) and (np.signbit(got) == np.signbit(want))[want == 0].all()


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("output", ["kji", "jik", "ijk"])
def test_cutensor_is_given_the_parts_of_complex_numbers(output, dtype):
    x = special(dtype)[:, ::2]
    want = np.einsum(f"ijk->{output}", x)
    (task,) = plan_program(request_of(f"ijk->{output}", [x]), H100, Options(engine="cutensor"), [()], {}).tasks
    moved, got = cutensor.as_moved(task.problem), np.zeros(want.shape, dtype)
    assert moved.dtype == x.real.dtype
    run_cutensor(moved, cutensor.lower(moved), [x.ctypes.data, got.ctypes.data], 0, 1, 0)
    assert same_parts(got + 0, want + 0)


def test_a_permutation_goes_to_cutensor_only_when_nothing_else_takes_it():
    request = request_of("abcd->dbca", [to.TensorDescriptor("abcd", (90,) * 4, "float32")])

    def engines(refusals):
        once = replace(request, calls=1)
        return [task.candidate.engine for task in plan_program(once, H100, Options(), [()], refusals).tasks]

    assert engines({}) == ["kernels"] and engines({"kernels": "absent"}) == ["cutensor"]


@needs_gpu
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("conj", [(), (0,)])
@pytest.mark.parametrize("output", ["kji", "jik", "ijk"])
def test_complex_infinities_survive_cutensor(output, conj, dtype):
    x = special(dtype)
    plan = to.plan(f"ijk->{output}", x, conj=conj, engine="cutensor")
    assert "cutensor" in [step.engine for step in plan.steps]
    assert same_parts(plan(x), np.einsum(f"ijk->{output}", x.conj() if conj else x))


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64", "float64"])
def test_a_permutation_keeps_every_bit(dtype, device, rng):
    x = np.frombuffer(rng.bytes(40**4 * np.dtype(dtype).itemsize), dtype).reshape((40,) * 4)
    want = x.transpose(3, 1, 2, 0).tobytes()
    assert to.contract("abcd->dbca", x, device=device).tobytes() == want
    assert to.plan("abcd->dbca", x, device=device)(x).tobytes() == want


def test_one_thread_of_the_general_kernel_keeps_the_digits_of_a_long_sum(on_gpu):
    x = np.full((2**18 + 3, 2), 0.1, "float32")
    (task,) = plan_program(request_of("ij->j", [x]), H100, Options(engine="kernels"), [()], {}).tasks
    task = replace(task, candidate=replace(task.candidate, config=General(1, False, 1)))
    if on_gpu:
        given, result = to.to_device(x), to.to_device(np.zeros(2, "float32"))
        with get_device(0).current():
            (launch,) = kernels.compile(task.problem, task.candidate.config, get_device(0), None).launches
            launch.start([given._memory.pointer, result._memory.pointer], 0, 0, 1, 0)
        got = result.to_numpy()
    else:
        got = np.zeros(2, "float32")
        emulate(task).launches[0].start([x.ctypes.data, got.ctypes.data], 0, 0, 1, 0)
    np.testing.assert_allclose(got, x.sum(0, "float64"), rtol=1e-5)
