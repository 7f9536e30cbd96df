"""Random block-sparse tensors, and ways to contract them on each engine."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import tensorops as to
from support.backends import needs_gpu
from support.emulation import emulate, needs_compiler
from support.programs import H100
from tensorops import native
from tensorops.arrays import to_host
from tensorops.calls import blocks as calls
from tensorops.engines.cpu.compiled import types
from tensorops.runtime.linking import link

TYPES = ("float32", "float64", "complex64", "complex128")
ENGINES = ["loops", "numpy", pytest.param("emulated", marks=needs_compiler), pytest.param("cuda", marks=needs_gpu)]
VECTOR_SIZES = types._contents()[0] if native.cpu_loops else [0]


def numbers(rng, shape, dtype):
    """Small and whole, so that every sum is exact."""
    values = rng.integers(-2, 3, (2, *shape))
    return np.asarray(values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0], dtype)


def draw(rng, sections, dtype="float64", fill=0.5, modulus=None, has_gaps=False):
    """Its blocks come in a random order. With a `modulus` they keep a charge, which is each section's number."""
    every = list(itertools.product(*(range(len(cuts)) for cuts in sections)))
    chosen = [every[n] for n in rng.permutation(len(every)) if rng.random() < fill]
    chosen = [block for block in chosen if not modulus or sum(block) % modulus == 0]
    sizes = np.array([np.prod([cuts[n] for cuts, n in zip(sections, block)]) for block in chosen], int)
    if not has_gaps:
        return to.BlockTensor(numbers(rng, (sizes.sum(),), dtype), sections, chosen)
    offsets = (sizes + 3)[::-1].cumsum()[::-1] - sizes
    tensor = to.BlockTensor(np.full(2 * (sizes + 3).sum(), np.nan, dtype)[::-2], sections, chosen, offsets)
    for number in range(len(chosen)):
        tensor.block(number)[...] = numbers(rng, tensor.block(number).shape, dtype)
    return tensor


def operands_of(rng, subscripts, sections, dtype="float64", **how):
    return [draw(rng, [sections[mode] for mode in term], dtype, **how) for term in subscripts.split("->")[0].split(",")]


def dense(tensor):
    """The values on the host, by a loop of the tests' own."""
    if not isinstance(tensor, to.BlockTensor):
        return to_host(tensor.detach() if hasattr(tensor, "detach") else tensor)
    is_list = isinstance(tensor.data, list)
    data = [dense(block) for block in tensor.data] if is_list else dense(tensor.data)
    values = np.zeros(tensor.shape, data[0].dtype if is_list else data.dtype)
    for number, (block, offset) in enumerate(zip(tensor.blocks, tensor.offsets)):
        part = values[(*(slice(sum(cuts[:n]), sum(cuts[: n + 1])) for cuts, n in zip(tensor.sections, block)), ...)]
        part[...] = data[number] if is_list else data[offset : offset + part.size].reshape(part.shape)
    return values


def expected(subscripts, operands, conj=()):
    arrays = [dense(own).conj() if n in conj else dense(own) for n, own in enumerate(operands)]
    return np.einsum(subscripts, *arrays, optimize=("greedy", 2**30))


def use_engine(name, monkeypatch, target=H100, vector_bytes=0):
    """Give the options with which host arrays are contracted on this engine, until the caches are cleared."""
    to.cache_clear()
    if name == "numpy":
        monkeypatch.setattr(native, "cpu_loops", None)
    elif name == "loops":
        monkeypatch.setattr(calls, "CPU", replace(calls.CPU, vector_bytes=vector_bytes))
    elif name == "emulated":
        monkeypatch.setattr(calls, "CPU", target)
        monkeypatch.setattr(calls, "_linked", lambda program, _, n: link(program, list(map(emulate, program.tasks)), n))
        monkeypatch.setattr(calls.BlockBinding, "publish", lambda *arguments: None)
    return {"device": "cuda" if name == "cuda" else "cpu"}
