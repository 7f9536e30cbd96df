"""NVRTC and the disk cache, neither of which needs a GPU."""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import pytest
from support.families import CHAINS, FAMILIES, draw
from support.problems import make_case
from support.programs import H100, plan_case, request_for

from tensorops import store
from tensorops.core.exponents import Goal
from tensorops.core.options import Options
from tensorops.core.problem import Scaling
from tensorops.cuda import libraries, nvrtc
from tensorops.engines import kernels
from tensorops.engines.kernels import grouped
from tensorops.planner.planning import plan_program

needs_nvrtc = pytest.mark.skipif(libraries.version("nvrtc") is None, reason="needs NVRTC, from the cu13 or cu12 extra")
SOURCE = 'extern "C" __global__ void nothing() {}'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSOROPS_CACHE_DIR", str(tmp_path))
    return tmp_path


def skip_unless_known(architecture):
    if reason := libraries.unmet("kernels", replace(H100, architecture=architecture)):
        pytest.skip(reason)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_every_family_compiles(architecture, rng):
    skip_unless_known(architecture)
    target, extents = replace(H100, architecture=architecture), {"i": 300, "j": 200, "k": 64}
    jobs = [
        (make_case(rng, "ijk->jik", extents, "bfloat16", scaled=True), "copy", "full"),
        (make_case(rng, "ijk->kji", extents, "uint8"), "permute", "full"),
        (make_case(rng, "ijk,k->j", extents, "complex64"), "general", "full"),
        *((make_case(rng, "ik,kj->ij", extents, t), "matrices", "full") for t in ("float16", "bfloat16", "complex128")),
        (make_case(rng, "ik,kj->ij", extents, "float32"), "tf32 matrices", "tf32"),
        (replace(make_case(rng, "ik,kj->ij", extents, "int8"), options={"dtype": "int32"}), "int8 matrices", "full"),
        (make_case(rng, "ij->ji", {"i": 301, "j": 203}, "float16"), "permute", "full"),
        (draw(rng, FAMILIES["long batch"], "int64"), "tile", "full"),
        (draw(rng, CHAINS["plaquette"], "float32"), "fused", "full"),
    ]
    for case, wanted, precision in jobs:
        task = plan_case(case, rng, wanted, target, precision=precision, engine="kernels").tasks[-1]
        for launch in kernels.specs(task.problem, task.candidate.config):
            assert nvrtc.compile_cubin(launch.source, architecture).startswith(b"\x7fELF")


@needs_nvrtc
def test_the_passes_around_a_shifted_product_compile(rng):
    case = make_case(rng, "ik,kj->ij", dict.fromkeys("ijk", 40), "float32")
    tasks = plan_case(replace(case, options={"semiring": "log-sum-exp"}), rng, "shifted").tasks
    for task in tasks[1], tasks[-1]:
        (launch,) = kernels.specs(task.problem, task.candidate.config)
        assert launch.name == "shifted" and nvrtc.compile_cubin(launch.source, 80).startswith(b"\x7fELF")


@needs_nvrtc
def test_the_passes_of_strip_exponent_compile(rng):
    for dtype in ("float32", "complex128"):
        request = request_for(make_case(rng, "ik,kj->ij", dict.fromkeys("ijk", 80), dtype))
        tasks = plan_program(replace(request, exponent=Goal.DECIMAL, calls=1), H100, Options(), [((0, 1),)], {}).tasks
        for task, name in (tasks[0], "balance"), (tasks[-1], "rescale"):
            launch = kernels.specs(task.problem, task.candidate.config)[0]
            assert launch.name == name and nvrtc.compile_cubin(launch.source, 80).startswith(b"\x7fELF")


@needs_nvrtc
def test_saturating_and_guarded_kernels_compile(rng):
    for subscripts, dtype, options in [
        ("ik,kj->ij", "int64", {"semiring": "min-plus"}),
        ("ik,kj->i", "int8", {"semiring": "max-product"}),
        ("ik,kj->i", "float16", {"semiring": "max-product"}),
        ("ik->ki", "uint8", {"semiring": "min-plus", "dtype": "float16"}),
    ]:
        case = replace(make_case(rng, subscripts, dict.fromkeys("ijk", 40), dtype), options=options)
        for task in plan_case(case, rng, calls=1).tasks:
            for launch in kernels.specs(task.problem, task.candidate.config):
                assert nvrtc.compile_cubin(launch.source, 80).startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_batches_and_device_scalars_compile(architecture, rng):
    skip_unless_known(architecture)
    tile = grouped.tile_for("complex64", replace(H100, architecture=architecture))
    launches = [grouped.kernel("tiles", tile, "complex64", ("complex64",) * 3, has_addresses=True)]
    for wanted in ("general", "tile"):
        task = plan_case(draw(rng, FAMILIES["outer"], "float32"), rng, wanted).tasks[-1]
        launches += kernels.specs(replace(task.problem, indirect=True, scaling=Scaling.DEVICE), task.candidate.config)
    for launch in launches:
        assert nvrtc.compile_cubin(launch.source, architecture).startswith(b"\x7fELF")


@needs_nvrtc
def test_a_kernel_is_compiled_once_for_each_architecture_and_again_if_damaged(cache, monkeypatch):
    compiled, run = [], nvrtc._run_nvrtc
    monkeypatch.setattr(nvrtc, "_run_nvrtc", lambda *arguments: compiled.append(arguments[1]) or run(*arguments))
    cubin = nvrtc.compile_cubin(SOURCE, 90)
    assert nvrtc.compile_cubin(SOURCE, 90) == cubin != nvrtc.compile_cubin(SOURCE, 80)
    for path in files_in(cache):
        path.write_bytes(path.read_bytes()[:-9])
    assert nvrtc.compile_cubin(SOURCE, 90) == cubin and compiled == [90, 80, 90]


def test_a_cache_that_cannot_be_written_is_a_miss(cache, monkeypatch):
    (cache / "file").touch()
    monkeypatch.setenv("TENSOROPS_CACHE_DIR", str(cache / "file"))
    store.write("kernels", "key", b"content")
    assert store.read("kernels", "key") is None


def test_the_cache_is_bounded(cache, monkeypatch):
    monkeypatch.setattr(store, "_LIMIT_BYTES", 50_000)
    for n in range(200):
        store.write("kernels", str(n), bytes(1000))
    assert 20_000 < sum(path.stat().st_size for path in files_in(cache)) <= 50_000


def write_and_read(number):
    for _ in range(100):
        store.write("kernels", "key", bytes([number]) * 100_000)
        assert len(set(store.read("kernels", "key"))) == 1
    return os.getpid()


def test_processes_never_see_half_an_entry(cache):
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        assert os.getpid() not in list(pool.map(write_and_read, range(4)))
    assert len(files_in(cache)) == 1


@needs_nvrtc
def test_a_stored_kernel_is_found_without_loading_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSOROPS_CACHE_DIR", str(tmp_path))
    assert nvrtc.stored_cubin(SOURCE, 80) is None
    cubin = nvrtc.compile_cubin(SOURCE, 80)
    monkeypatch.delattr(nvrtc, "_compiler_identity")
    assert nvrtc.stored_cubin(SOURCE, 80) == cubin and nvrtc.stored_cubin(SOURCE, 90) is None
