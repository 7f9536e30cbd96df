"""Each kind of array behind one interface, so that a test of a promise runs on all of them."""

import numpy as np
import pytest

import tensorops as to
from tensorops.arrays import to_host

HAS_GPU = to.device_count() > 0
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def root_of(array):
    """The array that owns the memory, and how many bytes into it `array` starts."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    return root, array.ctypes.data - root.ctypes.data


class NumPy:
    array_type, takes_out, negative_strides = (np.ndarray, np.generic), True, True
    runs = 0

    def __init__(self, device):
        self.options = {"device": device}

    def put(self, array):
        return array

    def run(self, case, **options):
        """The case's result on the host, having checked its kind."""
        if case.out is not None and not self.takes_out:
            case.out, case.options["beta"] = None, 0
        expected, out = case.expected(), None if case.out is None else self.put(case.out)
        operands = [self.put(x) for x in case.operands]
        # No recipe takes a limit on memory, so every other case goes to the planner.
        self.runs += 1
        if self.runs % 2 and "memory_limit" not in case.options:
            options = {"memory_limit": "1TiB", **options}
        result = to.contract(case.subscripts, *operands, out=out, **case.options, **self.options, **options)
        assert isinstance(result, self.array_type) and (out is None or result is out)
        case.check(to_host(result), expected)


class Torch(NumPy):
    negative_strides = False

    def __init__(self, device):
        self.torch, self.device = pytest.importorskip("torch"), device
        self.array_type, self.options = self.torch.Tensor, {}

    def put(self, array):
        root, start = root_of(array)
        raw = self.torch.tensor(np.frombuffer(root.tobytes("A") + bytes(16), np.uint8), device=self.device)
        strides = [stride // array.itemsize for stride in array.strides]
        return raw.view(getattr(self.torch, array.dtype.name)).as_strided(array.shape, strides, start // array.itemsize)


class CuPy(NumPy):
    def __init__(self, device):
        self.cupy = pytest.importorskip("cupy")
        self.array_type, self.options = self.cupy.ndarray, {}

    def put(self, array):
        root, start = root_of(array)
        raw = self.cupy.asarray(np.frombuffer(root.tobytes("A") + bytes(16), np.uint8))
        return self.cupy.ndarray(array.shape, array.dtype, raw.data + start, array.strides)


class Jax(NumPy):
    takes_out = False

    def __init__(self, device):
        self.jax = pytest.importorskip("jax")
        self.jax.config.update("jax_enable_x64", True)
        self.array_type, self.options, self.device = self.jax.Array, {}, self.jax.devices(device)[0]

    def put(self, array):
        return self.jax.device_put(np.array(array), self.device)


class Device(NumPy):
    array_type = to.DeviceArray

    def __init__(self, device):
        self.options = {}

    def put(self, array):
        return to.to_device(array)


KINDS = {"numpy": NumPy, "torch": Torch, "cupy": CuPy, "jax": Jax, "devicearray": Device}
ON_CPU = ["numpy-cpu", "torch-cpu", "jax-cpu"]
ON_GPU = [pytest.param(f"{kind}-cuda", marks=needs_gpu) for kind in KINDS]


def make_backend(name):
    kind, device = name.split("-")
    return KINDS[kind](device)
