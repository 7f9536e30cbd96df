"""Plans survive pickling and copying, in this process and in others."""

import copy
import os
import pickle
import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
from support.problems import ROOT

import tensorops as to
from tensorops.api.pickling import reduced, unpickle_plan
from tensorops.arrays import to_host
from tensorops.builder import plan_files, saved

pytestmark = pytest.mark.filterwarnings("error:the pickled plan")
CHAIN, SHAPES = "ij,jk,kl,lm->mi", [(2, 3), (3, 4), (4, 5), (5, 6)]


def chain(rng, dtype="float32"):
    return [rng.integers(-2, 3, shape).astype(dtype) for shape in SHAPES]


def again(plan):
    return pickle.loads(pickle.dumps(plan))


@pytest.mark.parametrize("constants", [(), (1, 2), (0, 3), (0, 1, 2, 3)])
def test_a_pickled_plan_is_the_same_plan(backend, rng, constants, tmp_path):
    arrays = chain(rng)
    operands = list(map(backend.put, arrays))
    plan = to.plan(CHAIN, *operands, constants=constants, **backend.options)
    twin = again(again(plan))
    result = twin(*(x for n, x in enumerate(operands) if n not in constants))
    assert isinstance(result, backend.array_type)
    np.testing.assert_array_equal(to_host(result), np.einsum(CHAIN, *arrays))
    for name in ("subscripts", "shape", "dtype", "device", "path", "flops"):
        assert getattr(twin, name) == getattr(plan, name)
    assert copy.copy(plan) is plan and copy.deepcopy([plan])[0] is plan

    twin.save(tmp_path / "plan.json")
    loaded = again(to.load_plan(tmp_path / "plan.json", constants=[operands[n] for n in constants]))
    result = loaded(*(x for n, x in enumerate(operands) if n not in constants))
    np.testing.assert_array_equal(to_host(result), np.einsum(CHAIN, *arrays))


@pytest.mark.parametrize(
    "dtype, options",
    [("complex64", {"conj": (0, 1)}), ("float16", {}), ("int32", {"order": "F"}), ("f8", {"semiring": "max-plus"})],
)
def test_options_and_folded_constants_are_kept(rng, dtype, options):
    arrays = [x * (1 + 2j) if x.dtype.kind == "c" else x for x in chain(rng, dtype)]
    plan = to.plan(CHAIN, *arrays, constants=(1, 2), device="cpu", **options)
    want = plan(arrays[0], arrays[3])
    arrays[1][...] = 0
    got = again(plan)(arrays[0], arrays[3])
    assert (got.dtype, got.strides) == (want.dtype, want.strides)
    np.testing.assert_array_equal(got, want)


def test_an_operations_plan_is_pickled(rng):
    a = chain(rng)[2]
    tensor, out = to.TensorDescriptor("kl", a.shape, a.dtype), to.TensorDescriptor("l", (5,), a.dtype)
    np.testing.assert_array_equal(again(to.Operation.reduction(tensor, out=out, op="max").plan())(a), a.max(0))


def test_constants_from_a_missing_gpu_stay_on_the_host(rng):
    arrays = chain(rng)
    _, (document, folded) = reduced(to.plan(CHAIN, *arrays, constants=(1, 2), device="cpu"))
    rest = saved.of_document(plan_files.from_json(folded["plan"], "plan"), "plan")
    definition = replace(rest.definition, options=rest.definition.options._replace(device="cuda:63"))
    rest = rest._replace(definition=definition, operands_on_host=False)
    with pytest.warns(UserWarning, match="GPU that is not here"):
        plan = unpickle_plan(document, folded | {"plan": saved.to_json(rest), "module": "cupy", "gpu": 63})
    np.testing.assert_array_equal(plan(arrays[0], arrays[3]), np.einsum(CHAIN, *arrays))


def test_a_stored_pickle_still_opens():
    with warnings.catch_warnings(action="ignore"):  # On another machine it says that it plans again.
        plan = pickle.loads((ROOT / "tests/stored/plan_with_constants.pickle").read_bytes())
    x, b, c = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4), np.arange(20.0).reshape(4, 5)
    np.testing.assert_array_equal(plan(x), x @ b @ c)


def test_descriptors_and_other_values_that_the_first_release_pickled_still_open():
    file = ROOT / "tests/stored/values_b91bee3.pickle"
    # This process has not imported the package when it meets the first old name.
    subprocess.run([sys.executable, "-c", "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))", file], check=True)
    descriptor, operation, preference, step, verification = pickle.loads(file.read_bytes())
    assert descriptor == to.TensorDescriptor("ij", (2, 3), "complex64", order="F").conj()
    assert preference == to.PlanPreference(optimize="greedy", device="cpu")
    assert isinstance(step, to.Step)
    assert (step.subscripts, step.bytes_moved) == ("ij->ji", 96)
    assert verification == to.Verification(1e-8, 1e-6)
    a, b = np.arange(6, dtype="complex64").reshape(3, 2).T * 1j, np.arange(12, dtype="complex64").reshape(3, 4)
    np.testing.assert_array_equal(operation.plan(preference)(a, b), (a.conj() @ b).T)


def test_the_values_and_plans_that_9607d2d_pickled_still_open():
    with warnings.catch_warnings(action="ignore"):  # On another machine the plans say that they plan again.
        values = pickle.loads((ROOT / "tests/stored/values_9607d2d.pickle").read_bytes())
    assert values["descriptor"] == to.TensorDescriptor("ij", (2, 3), "complex64", order="F").conj()
    assert values["preference"] == to.PlanPreference(optimize="greedy", device="cpu")
    assert (values["step"].subscripts, values["step"].bytes_moved) == ("ij->ji", 192)
    assert values["verification"] == to.Verification(1e-8, 1e-6)
    assert isinstance(values["error"], ValueError) and "extent 4" in str(values["error"])
    assert isinstance(values["library_error"], to.LibraryError) and "cuBLAS" in str(values["library_error"])
    assert values["cache_info"].misses == 6
    a, b = np.arange(6, dtype="complex64").reshape(3, 2).T * 1j, np.arange(12, dtype="complex64").reshape(3, 4)
    np.testing.assert_array_equal(values["operation"].plan(values["preference"])(a, b), (a.conj() @ b).T)

    x, y = np.arange(12.0).reshape(3, 4), np.arange(20.0).reshape(4, 5)
    plain, with_constant, grouped, stripped = values["plans"]
    np.testing.assert_array_equal(plain(x, y), (x @ y).T)
    np.testing.assert_array_equal(with_constant(x), x @ y)
    np.testing.assert_array_equal(grouped(x, y), np.einsum("ihp,hpk->kih", x.reshape(3, 2, 2), y.reshape(2, 2, 5)))
    mantissa, exponent = stripped(x, y)
    np.testing.assert_allclose(mantissa * 10**exponent, (x @ y).sum())


def test_a_saved_module_runs_in_a_process_with_no_gpu(rng, device, tmp_path):
    torch = pytest.importorskip("torch")
    arrays = chain(rng)
    tensors = [torch.tensor(x, device=device) for x in arrays]
    module = torch.nn.Module()
    module.plain, module.folded = to.plan(CHAIN, *tensors), to.plan(CHAIN, *tensors, constants=(1, 2))
    torch.save((copy.deepcopy(module), [x.cpu() for x in tensors]), tmp_path / "module.pt")
    code = """import torch
module, x = torch.load("module.pt", weights_only=False)
torch.save([module.plain(*x), module.folded(x[0], x[3])], "results.pt")"""
    subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True
    )
    for result in torch.load(tmp_path / "results.pt"):
        np.testing.assert_array_equal(result, np.einsum(CHAIN, *arrays))


@pytest.mark.filterwarnings("error:the pickled plan")
@pytest.mark.parametrize("order", ["F", "any"])
def test_a_plan_for_jax_arrays_loads_quietly_in_any_order(order, rng):
    """JAX's results are in C order, so the steps were chosen for another layout than the stated one."""
    jax = pytest.importorskip("jax")
    for subscripts, shapes in ("aeb,eab->ab", [(2, 5, 3), (5, 2, 3)]), ("bc,bae->ce", [(5, 3), (5, 4, 2)]):
        arrays = [rng.integers(-3, 4, shape).astype("float32") for shape in shapes]
        operands = [jax.device_put(array, jax.devices("cpu")[0]) for array in arrays]
        twin = pickle.loads(pickle.dumps(to.plan(subscripts, *operands, order=order, device="cpu")))
        np.testing.assert_array_equal(twin(*operands), np.einsum(subscripts, *arrays))


def test_errors_and_cache_counts_under_the_first_releases_names_still_open():
    for value, now, then in (
        (to.LibraryError("cuBLAS", "FAILED"), b"tensorops.core.errors", b"tensorops.errors"),
        (to.cache_info(), b"tensorops.calls.cache", b"tensorops.builder.cache"),
    ):
        stored = pickle.dumps(value, 0)
        assert now in stored and repr(pickle.loads(stored.replace(now, then))) == repr(value)
