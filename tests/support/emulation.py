"""Each GPU engine's config, carried out on host memory: kernels through a C++ compiler, libraries through NumPy."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tensorops.arrays.adapter import host_viewer
from tensorops.core import dtypes
from tensorops.core.layout import Layout
from tensorops.engines import kernels
from tensorops.engines.base import Compiled, Launch
from tensorops.engines.kernels.common.launch import KernelLaunch
from tensorops.engines.kernels.common.printing import header

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++ to run kernels on the host")
UFUNCS = {"add": np.add, "mul": np.multiply}
ENTRY = """
static Arguments given;
extern "C" unsigned launch(const char* bytes, unsigned size,
                           unsigned blocks, unsigned row, unsigned threads, unsigned shared) {
    memcpy(&given, bytes, size < sizeof given ? size : sizeof given);
    return (size > sizeof given) + run_grid([] { KERNEL(given); }, blocks, row, threads, shared);
}
"""


FLAGS = ["-std=c++17", "-w", "-fPIC", "-fsanitize=alignment", "-fno-gnu-unique", "-fno-strict-aliasing", "-pipe"]


@cache
def system_headers():
    """A folder with them precompiled. Reading math.h takes longer than compiling most kernels."""
    folder = tempfile.TemporaryDirectory()
    includes = re.findall(r"#include .*\n", Path(__file__).with_name("host_hardware.h").read_text())
    Path(folder.name, "system.h").write_text("".join(includes))
    subprocess.run(["g++", *FLAGS, "-x", "c++-header", "system.h"], cwd=folder.name, check=True)
    return folder


@cache
def host_kernel(source, name):
    text = source + ENTRY.replace("KERNEL", name)
    for real, stand_in in (("common/hardware", "host_hardware.h"), ("warpgroup/hopper", "host_hopper.h")):
        text = text.replace(header(real), Path(__file__).with_name(stand_in).read_text())
    compile = ["g++", *FLAGS, "-include", f"{system_headers().name}/system.h", "-c", "-x", "c++", "-", "-o", "k.o"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(compile, input=text.encode(), cwd=folder, check=True)
        subprocess.run(["gcc", "-shared", "-Wl,-Bsymbolic", "k.o", "-lm", "-o", "k.so"], cwd=folder, check=True)
        return ctypes.CDLL(f"{folder}/k.so").launch


def view(pointer, shape, strides, dtype):
    return host_viewer(Layout(tuple(shape), tuple(s * dtypes.ITEMSIZE[dtype] for s in strides), dtype))(pointer)


def store(out, value, problem, alpha, beta):
    if problem.scaling:
        value = value * alpha
    out[...] = value + beta * out.astype(problem.dtype) if problem.scaling == 2 else value


class HostKernel:
    """Takes a loaded kernel's place, so that a KernelLaunch packs its arguments as it would for a GPU."""

    def __init__(self, spec):
        self.run, self.shared_bytes = host_kernel(spec.source, spec.name), spec.shared_bytes

    def launch(self, blocks, rows, threads, arguments, stream):
        for row in range(rows):
            assert self.run(arguments, len(arguments), blocks, row, threads, self.shared_bytes) == 0, "a bad access"


def on_host(spec, scalar_type):
    table = np.frombuffer(spec.table, np.uint8).copy()
    shape = spec.shape + np.uint64(table.ctypes.data).tobytes() * bool(spec.table)
    return KernelLaunch(HostKernel(spec), spec.blocks, spec.threads, spec.tensors, shape, scalar_type, table=table)


def run_cublas(problem, config, pointers, workspace, alpha, beta):
    """As cuBLAS's manual defines a strided-batched product of column-major matrices."""
    m, n, k, a, b, ldc, _ = config.product

    def matrices(position, rows, columns, leading, batch_stride):
        assert leading >= rows and batch_stride >= 0
        shape = config.batch_count, rows, columns
        return view(pointers[position], shape, (batch_stride, 1, leading), problem.tensors[position].dtype)

    def operand(factor, rows, columns, batch_stride):
        if factor.operation == "N":
            return matrices(factor.position, rows, columns, factor.leading, batch_stride).astype(problem.dtype)
        stored = matrices(factor.position, columns, rows, factor.leading, batch_stride).astype(problem.dtype)
        return (stored.conj() if factor.operation == "C" else stored).swapaxes(1, 2)

    assert workspace % 256 == 0
    value = operand(a, m, k, config.batch_strides[0]) @ operand(b, k, n, config.batch_strides[1])
    store(matrices(2, m, n, ldc, config.batch_strides[2]), value, problem, alpha, beta)


def run_cutensor(problem, config, pointers, workspace, alpha, beta):
    """As cuTENSOR's header defines each operation, with the limits that it states."""
    *inputs, output = config.tensors
    for tensor, pointer in zip(config.tensors, pointers):
        assert min((*tensor.extents, *tensor.strides), default=1) > 0 and len(set(tensor.modes)) == len(tensor.modes)
        assert pointer % tensor.alignment == 0 and tensor.alignment % dtypes.ITEMSIZE[tensor.dtype] == 0
    *arrays, out = (view(p, t.extents, t.strides, t.dtype) for t, p in zip(config.tensors, pointers))
    arrays = [(x.conj() if t.conj else x).astype(problem.dtype) for x, t in zip(arrays, inputs)]
    sums = {mode for tensor in inputs for mode in tensor.modes} - set(output.modes)
    if config.function == "contraction":
        value = np.einsum(arrays[0], inputs[0].modes, arrays[1], inputs[1].modes, output.modes)
    elif config.function == "reduction":
        assert pointers[0] % 16 == 0
        value = UFUNCS[problem.reduce].reduce(
            np.einsum(arrays[0], inputs[0].modes, [*output.modes, *sums]), tuple(range(-len(sums), 0))
        )
    else:
        assert not sums and (config.function != "permutation" or problem.scaling < 2)
        ones = np.ones(output.extents, problem.dtype)
        spread = [np.einsum(x, t.modes, ones, output.modes, output.modes) for x, t in zip(arrays, inputs)]
        value = UFUNCS[problem.combine](*spread) if len(spread) == 2 else spread[0]
    store(out, value, problem, alpha, beta)


class OnHost(Launch):
    def __init__(self, task):
        self.task, self.run = task, {"cublas": run_cublas, "cutensor": run_cutensor}[task.candidate.engine]

    @np.errstate(all="ignore")
    def start(self, addresses, workspace, stream, alpha, beta):
        self.run(self.task.problem, self.task.candidate.config, addresses, workspace, alpha, beta)


def emulate(task):
    problem, candidate = task.problem, task.candidate
    if candidate.engine != "kernels":
        return Compiled((OnHost(task),), candidate.workspace_bytes)
    launches = (on_host(spec, problem.scaling and problem.dtype) for spec in kernels.specs(problem, candidate.config))
    return Compiled(tuple(launches), candidate.workspace_bytes)
