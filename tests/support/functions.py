"""The libraries and devices on which a function's plan is tested, with the GPU's kernels also run on the host."""

from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import pytest

import tensorops as to
from support.backends import make_backend, needs_gpu
from support.emulation import HostKernel, emulate, needs_compiler
from support.programs import H100, TINY
from tensorops.arrays import to_host
from tensorops.builder import functions
from tensorops.engines.base import Compiled, Launch
from tensorops.engines.kernels import pointwise
from tensorops.engines.kernels.common.spec import KernelSpec
from tensorops.engines.kernels.pointwise import numbers
from tensorops.planner.functions import fusing
from tensorops.program.steps import Task

ON_CPU = ["numpy-cpu", "torch-cpu"]
ON_GPU = [pytest.param(name, marks=needs_gpu) for name in ("torch-cuda", "cupy-cuda")]
EMULATED = pytest.param("emulated", marks=needs_compiler)


class Library(NamedTuple):
    xp: Any
    put: Any
    options: dict


class InPython(Launch):
    """The compiled path would hand a kernel's launch to the driver."""

    def __init__(self, launch):
        self.launch = launch

    def start(self, *arguments):
        self.launch.start(*arguments)


class AlignedWorkspace(InPython):
    """A GPU's workspace is better aligned than NumPy's memory."""

    def start(self, addresses, workspace, stream, alpha, beta):
        self.launch.start(addresses, workspace + -workspace % 256, stream, alpha, beta)


def _emulated(offers, device, limit):
    def compiled(problem, candidate):
        launches, nbytes = emulate(Task(problem, candidate, (), ""))
        return Compiled(tuple(map(AlignedWorkspace if candidate.engine != "kernels" else InPython, launches)), nbytes)

    return {offer: compiled(*offer) for offer in offers}


def _numbers_on_host(nbytes):
    return numbers.NumbersLaunch(HostKernel(KernelSpec("numbers", numbers.SOURCE, 1, 32, 0, ())), nbytes)


@contextmanager
def make_library(name):
    """Besides the backends' names, there are "emulated", and "no-loops" for an install without a compiler.

    A name that ends in "+boxes" gives small arrays the kernels and the unrolled axes of large ones.
    """
    name, boxes, _ = name.partition("+boxes")
    with pytest.MonkeyPatch.context() as patch:
        if boxes:
            patch.setattr(pointwise, "_RANKS", ())
            patch.setattr(fusing, "_FEWEST_POINTS", {True: 2, False: 2})
        if name == "emulated":
            patch.setattr(functions, "CPU", TINY if boxes else H100)
            patch.setattr(functions, "compile_offers", _emulated)
            patch.setattr(functions, "HostNumbers", _numbers_on_host)
        if name == "no-loops":
            patch.setattr("tensorops.engines.cpu.pointwise.native", type("Missing", (), {"cpu_loops": None}))
        backend = make_backend(name if name.endswith(("-cpu", "-cuda")) else "numpy-cpu")
        xp = import_module(name.partition("-")[0]) if name.startswith(("torch", "cupy")) else np
        yield Library(xp, backend.put, backend.options)


def whole(rng, *shape, dtype="float64"):
    """Small whole numbers, with which results are exact."""
    values = rng.integers(-3, 4, shape) + (1j * rng.integers(-3, 4, shape) if "complex" in dtype else 0)
    return np.asarray(values).astype(dtype)


def flat(value):
    if isinstance(value, list | tuple | dict):
        return [leaf for own in (value.values() if isinstance(value, dict) else value) for leaf in flat(own)]
    return [] if value is None else [to_host(value)]


def agrees(library, function, *arrays, tolerance=0, **options):
    """Plan a function of the library and these arrays, and compare its results and arguments with an eager run's."""

    def arguments():
        return [library.put(np.array(x)) if isinstance(x, np.ndarray) else x for x in arrays]

    function, eager = partial(function, library.xp), arguments()
    plan = to.plan(function, *arguments(), **library.options | options)
    with np.errstate(all="ignore"):
        wanted = flat([function(*eager), eager])
    for _ in range(2):  # The second call takes the compiled path.
        given = arguments()
        for got, want in zip(flat([plan(*given), given]), wanted, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            np.testing.assert_allclose(got.astype(complex), want.astype(complex), tolerance, tolerance)
    return plan
