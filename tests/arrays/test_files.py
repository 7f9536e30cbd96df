"""An `out` that shares a file with an operand gets the result of the operand's old values."""

import mmap
import sys
import tracemalloc

import numpy as np
import pytest

import tensorops as to
from tensorops.arrays import files

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which file a mapping shows")
SHAPE = 300, 300


@pytest.fixture
def x(rng):
    return rng.random(SHAPE)


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py")


def virtual(h5py, file, name, source):
    layout = h5py.VirtualLayout(SHAPE, "float64")
    layout[...] = source if isinstance(source, h5py.VirtualSource) else h5py.VirtualSource(source)
    return file.create_virtual_dataset(name, layout)


def mapped(path, mode="r+", **options):
    return np.memmap(path, "float64", mode, shape=SHAPE, **options)


def as_tensor(path):
    return (
        pytest.importorskip("torch")
        .from_file(str(path), True, 300 * 300, dtype=sys.modules["torch"].float64)
        .view(SHAPE)
    )


def as_buffer(path):
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0)).reshape(SHAPE)


@pytest.fixture(params=["tells", "does not tell"])
def any_system(request, monkeypatch):
    """Only Linux tells which file a mapping shows."""
    if request.param == "does not tell":
        monkeypatch.setattr(files, "_MAPS", "/no/such/file")
        monkeypatch.setattr(files, "_PAGES", "/no/such/file")


WAYS = {
    "memmap": mapped,
    "plain view": lambda path: np.asarray(mapped(path))[...],
    "buffer": as_buffer,
    "tensor": as_tensor,
    "tensor of a memmap": lambda path: pytest.importorskip("torch").from_numpy(mapped(path)),
}


@pytest.mark.usefixtures("any_system")
@pytest.mark.parametrize("limit", [None, "100KiB"])
@pytest.mark.parametrize("way", WAYS)
def test_two_mappings_of_one_file(way, limit, x, tmp_path, device):
    x.tofile(path := tmp_path / "x")
    operand, out = WAYS[way](path), WAYS[way](path)
    for want in (x.T, x, x.T):
        to.contract("ij->ji", operand, out=out, memory_limit=limit, device=device)
        np.testing.assert_array_equal(np.asarray(out), want)


@on_linux
@pytest.mark.parametrize("mode", ["r", "c"])
def test_mappings_at_different_offsets_and_through_a_link(mode, x, tmp_path):
    np.append(x, np.zeros(1000)).tofile(path := tmp_path / "x")
    (tmp_path / "link").hardlink_to(path)
    operand, out = mapped(tmp_path / "link", mode), mapped(path, offset=8000)
    to.plan("ij,jk->ik", operand[::-1], operand, out=out)(operand[::-1], operand, out=out)
    np.testing.assert_allclose(out, x[::-1] @ x, rtol=1e-12)


@on_linux
def test_the_copy_does_not_count_against_memory(x, tmp_path):
    x.tofile(path := tmp_path / "x")
    operand, out = mapped(path), mapped(path)
    plan = to.plan("ij->ji", operand, out=out, memory_limit="100KiB", device="cpu")
    plan(operand, out=out)
    tracemalloc.start()
    plan(operand, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 2**10 and (out == x).all()


@pytest.mark.parametrize("kind", ["operand", "out", "nested", "in another file"])
def test_virtual_datasets(kind, x, h5py, tmp_path, device):
    with h5py.File(tmp_path / "a.h5", "w") as file, h5py.File(tmp_path / "b.h5", "w") as other:
        stored = file.create_dataset("x", data=x)
        view = virtual(h5py, file, "v", stored)
        if kind == "nested":
            view = virtual(h5py, file, "w", view)
        elif kind == "in another file":
            view = virtual(h5py, other, "v", h5py.VirtualSource("a.h5", "x", SHAPE))
        operand, out = (stored, view) if kind == "out" else (view, stored)
        to.contract("ij->ji", operand, out=out, memory_limit="100KiB", device=device)
        np.testing.assert_array_equal(stored[...], x.T)


def test_datasets_with_the_same_external_storage(x, h5py, tmp_path):
    x.tofile(path := tmp_path / "x")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        a, b = (file.create_dataset(name, SHAPE, "float64", external=[(path, 0, x.nbytes)]) for name in "ab")
        to.contract("ij->ji", a, out=b, memory_limit="100KiB")
        np.testing.assert_array_equal(b[...], x.T)


@on_linux
def test_a_dataset_and_a_mapping_of_its_bytes(x, h5py, tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        stored = file.create_dataset("x", data=x)
        file.flush()
        to.contract("ij->ji", mapped(path, "r", offset=stored.id.get_offset()), out=stored, memory_limit="100KiB")
        np.testing.assert_array_equal(stored[...], x.T)


def test_arrays_that_share_no_bytes_are_not_copied(x, h5py, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_copy", lambda *_: pytest.fail("an operand was copied"))
    np.append(x, x).tofile(path := tmp_path / "x")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        view = virtual(h5py, file, "v", file.create_dataset("x", data=x))
        for operand in (mapped(path), view):
            for out in (mapped(path, offset=x.nbytes), file.require_dataset("y", SHAPE, "float64")):
                np.testing.assert_array_equal(to.contract("ij->ji", operand, out=out)[...], x.T)
