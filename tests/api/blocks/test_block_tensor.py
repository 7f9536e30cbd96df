"""BlockTensor's members, its errors, and the options of contract."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.backends import needs_gpu
from support.blocks import dense, draw, expected, operands_of

import tensorops as to
from tensorops.api.blocks import contraction
from tensorops.calls.blocks import BlockDispatcher

SECTIONS, BLOCKS = [[2, 3], [4, 1, 2]], [[0, 0], [1, 2]]
CHAIN, CUTS = "ij,jk,kl->il", dict.fromkeys("ijkl", (3, 8, 0, 5))


@pytest.fixture
def a():
    return to.BlockTensor(np.arange(14.0), sections=SECTIONS, blocks=BLOCKS)


def test_members(a):
    assert (a.shape, a.dtype, a.sections) == ((5, 7), np.float64, ((2, 3), (4, 1, 2)))
    assert (a.blocks.tolist(), a.offsets.tolist()) == (BLOCKS, [0, 8])
    np.testing.assert_array_equal(a.block(1), [[8, 9], [10, 11], [12, 13]])
    a.block(-1)[0, 0] = 50
    assert a.data[8] == a.to_dense()[2, 5] == 50 and np.count_nonzero(a.to_dense()) == 13
    with pytest.raises(ValueError, match="read-only"):
        a.blocks[0, 0] = 1
    with pytest.raises(IndexError, match="no block 2"):
        a.block(2)
    np.testing.assert_array_equal(dense(pickle.loads(pickle.dumps(a))), dense(a))
    np.testing.assert_array_equal(dense(a.with_data(2 * a.data)), 2 * dense(a))


def test_every_kind_of_array(backend, rng):
    operands = operands_of(rng, CHAIN, CUTS, "complex128")
    given = [own.with_data(backend.put(own.data)) for own in operands]
    for _ in range(3):  # The third call takes the compiled path.
        result = to.contract(CHAIN, *given, conj=(1,), alpha=2, **backend.options)
        assert isinstance(result.data, backend.array_type) and isinstance(result.to_dense(), backend.array_type)
        np.testing.assert_array_equal(dense(result.to_dense()), 2 * expected(CHAIN, operands, (1,)))
    assert dense(to.contract("ij,ij->", *given[:2], **backend.options)) == expected("ij,ij->", operands[:2])
    again = to.BlockTensor.from_dense(given[0].to_dense(), given[0].sections)
    assert isinstance(again.data, backend.array_type)
    assert again.blocks.tolist() == sorted(b for b in given[0].blocks.tolist() if 2 not in b)
    np.testing.assert_array_equal(dense(again), dense(operands[0]))
    assert to.verify(CHAIN, *given, **backend.options)


def test_a_list_of_blocks_is_read_at_each_call_and_may_be_written(rng):
    flat = draw(rng, [[3, 4]] * 2, fill=1)
    a, out = (flat.with_data([np.array(flat.block(n), order="F") for n in range(4)]) for _ in range(2))
    for _ in range(3):
        a.data[0][0, 0] += 1
        want = dense(a) @ dense(a) - dense(out)
        assert to.contract("ik,kj->ij", a, a, out=out, beta=-1) is out
        np.testing.assert_array_equal(dense(out), want)


def test_a_list_that_could_not_hold_the_result_is_refused():
    a, square = to.BlockTensor(np.arange(8.0), [[2, 2]] * 2, [[0, 0], [1, 1]]), np.zeros((2, 2))
    for blocks, message in (([square, square], "overlap"), ([square, square.astype("i4")], "block 1 of out is int32")):
        with pytest.raises(to.TensorOpsError, match=message):
            to.contract("ij->ji", a, out=a.with_data(blocks))
    assert not square.any()
    with pytest.raises(to.TensorOpsError, match="lose its mask"):
        to.contract("ij->ji", a.with_data([square, np.ma.array(square, mask=True)]))


def test_work_past_the_limits_is_refused():
    many = to.BlockTensor(np.ones(5000), [[1] * 5000], np.arange(5000)[:, None])
    long = to.BlockTensor(np.broadcast_to(1.0, 2**20), [[2**20]], [[0]])
    for subscripts, operands in (("i,j->ij", [many] * 2), ("i,j,k,l->ijkl", [long] * 4)):
        with pytest.raises(ValueError, match="the limit of"):
            to.contract(subscripts, *operands)


def test_the_cache_keeps_only_so_many_bytes_of_tables(monkeypatch, a):
    to.cache_clear()
    monkeypatch.setattr(contraction, "_MOST_TABLE_BYTES", 0)
    for output in ("ij", "ji", "i", "j"):
        to.contract(f"ij->{output}", a)
    assert len(contraction._callers) == 2


def test_dense_operands_broadcast_and_a_dense_out_is_filled(a, rng):
    weights, out = rng.integers(1, 5, (1, 7, 3)).astype(float)[:, ::-1], np.full((3, 5), np.nan).T
    want = np.einsum("ij,ijk->ik", dense(a), weights)
    assert to.contract("ij,ijk->ik", a, weights).sections == ((2, 3), (3,))
    np.testing.assert_array_equal(to.contract("ij,ijk->ik", a, weights, out=out), want)
    np.testing.assert_array_equal(to.contract(a, [0, 1], 2.0, [], [1, 0]).to_dense(), 2 * dense(a).T)


def test_types_are_promoted_and_cast(a):
    for data, dtype in ((a.data * 1j, "c16"), (a.data.astype("i2"), "f8"), (a.data.astype(">f8"), "f8")):
        result = to.contract("ij,kj->ik", a, a.with_data(data))
        assert result.dtype == dtype
        np.testing.assert_array_equal(dense(result), dense(a) @ dense(a.with_data(data)).T)
    assert to.contract("ij->ji", a, dtype="float32", casting="same_kind").dtype == np.float32
    with pytest.raises(TypeError, match="casting='safe'"):
        to.contract("ij->ji", a, dtype="float32")
    with pytest.raises(TypeError, match="not in int64"):
        to.contract("ij->ji", a.with_data(np.arange(14)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks": [[1, 2], [0, 0], [1, 2]]}, r"block 2, at \(1, 2\), repeats block 0"),
        ({"blocks": [[0, 0], [1, 3]]}, r"block 1, at \(1, 3\), lies outside axis 1, which has 3"),
        ({"blocks": [[-1, 0]]}, "outside axis 0"),
        ({"blocks": [[0, 0, 0]]}, "a row of 2 whole"),
        ({"blocks": [[0.5, 0]]}, "a row of 2 whole"),
        ({"data": np.ones(13)}, r"too short: its axis 0 has 13 element\(s\), and the blocks need 14; block 1"),
        ({"offsets": [7, 0]}, "too short.*block 0"),
        ({"offsets": [0, -6]}, "block 1.* has the offset -6"),
        ({"offsets": [0]}, "1 entries for 2"),
        ({"data": np.ones((2, 7))}, "an array with one axis"),
        ({"data": [np.ones((2, 4))]}, r"1 array\(s\) for 2"),
        ({"data": [np.ones((2, 4)), np.ones((3, 3))]}, r"block 1.*\(3, 3\).*\(3, 2\).*axis 1"),
        ({"sections": [[2, 3], [4, -1, 2]]}, "sections of axis 1"),
        ({"sections": [2, 3]}, "a list of whole numbers for each axis"),
        ({"sections": [[2**40, 1], [2**40, 1, 1]]}, r"more than 2\^62"),
    ],
)
def test_a_bad_structure_is_refused(changes, message):
    with pytest.raises(to.TensorOpsError, match=message):
        to.BlockTensor(**{"data": np.ones(14), "sections": SECTIONS, "blocks": BLOCKS, **changes})


def test_errors_name_the_operand_and_the_axis_and_leave_out_alone(a):
    other = to.BlockTensor(np.ones(6), [[3, 4], [2]], [[0, 0]])
    with pytest.raises(ValueError, match=r"'j' is cut .* on axis 1 of operand 0 but .* axis 0 of operand 1"):
        to.contract("ij,jk->ik", a, other)
    out = to.BlockTensor(np.full(18, 7.0), [[2, 3]] * 2, [[0, 0], [0, 1]])
    with pytest.raises(ValueError, match=r"out lacks 1 of the result's blocks, such as that at \(1, 1\)"):
        to.contract("ij,kj->ik", a, a, out=out)
    with pytest.raises(ValueError, match="blocks of out overlap"):
        to.contract("ij,kj->ik", a, a, out=to.BlockTensor(out.data, out.sections, [[0, 0], [1, 1]], [0, 3]))
    with pytest.raises(ValueError, match="axis 0 of out"):
        to.contract("ij,kj->ik", a, a, out=to.BlockTensor(out.data, [[3, 2], [2, 3]], []))
    assert (out.data == 7).all()
    out.data.flags.writeable = False
    with pytest.raises(to.TensorOpsError, match="writable"):
        to.contract("ij,kj->ik", a, a, out=to.BlockTensor(out.data, out.sections, [[0, 0], [1, 1]]))
    a.data.resize(3, refcheck=False)
    with pytest.raises(ValueError, match="data of operand 0 now has shape"):
        to.contract("ij->", a)


@pytest.mark.parametrize(
    "option",
    [
        {"semiring": "max-plus"},
        {"strip_exponent": True},
        {"tune": True},
        {"order": "F"},
        {"engine": "cublas"},
        {"sizes": {"i": 5}},
    ],
    ids=str,
)
def test_what_is_not_built_is_refused_by_name(option, a):
    for function in (to.contract, to.plan):
        with pytest.raises(ValueError, match=f"{next(iter(option))}=.* not supported with a BlockTensor"):
            function("ij,kj->ik", a, a, **option)
    with pytest.raises(to.TensorOpsError, match="to_dense"):
        to.tensordot(a, a)


def test_the_path_follows_the_blocks_and_not_the_shapes():
    """As dense matrices the three are alike. The first two are diagonal, or else the last two."""
    cuts, every = [[4] * 12] * 2, np.argwhere(np.ones((12, 12)))
    full, diagonal = to.BlockTensor(np.ones(48**2), cuts, every), to.BlockTensor(np.ones(192), cuts, every[::13])
    assert to.plan(CHAIN, diagonal, diagonal, full).path[0] == (0, 1)
    assert to.plan(CHAIN, full, diagonal, diagonal).path[0] == (1, 2)


@pytest.mark.parametrize("optimize", ["auto", "greedy", False])
def test_a_long_chain(optimize, rng):
    operands = [draw(rng, [[2, 3]] * 2, fill=1, modulus=2) for _ in range(12)]
    arguments = [item for n, own in enumerate(operands) for item in (own, [n, n + 1])]
    want = np.linalg.multi_dot(list(map(dense, operands)))
    np.testing.assert_array_equal(dense(to.contract(*arguments, optimize=optimize)), want)


def test_memory_limit_holds_or_refuses(rng):
    operands = operands_of(rng, CHAIN, dict.fromkeys("ijkl", (20, 30)), fill=1, modulus=2)
    needed = to.plan(CHAIN, *operands).workspace_size
    assert 0 < to.plan(CHAIN, *operands, memory_limit=needed).workspace_size <= needed
    np.testing.assert_array_equal(dense(to.contract(CHAIN, *operands, memory_limit=needed)), expected(CHAIN, operands))
    with pytest.raises(MemoryError, match="memory_limit"):
        to.contract(CHAIN, *operands, memory_limit=needed - 1)
    with pytest.raises(MemoryError, match="memory_limit"):  # The cast counts too.
        to.contract(CHAIN, *operands[:2], operands[2].with_data(operands[2].data.astype("f4")), memory_limit=needed)


def test_a_structure_is_planned_once_and_serves_threads(spy, rng):
    a, b = operands_of(rng, "ik,kj->ij", dict.fromkeys("ijk", (90, 120)), fill=1)
    to.contract("ik,kj->ij", a, b)
    planned = spy(BlockDispatcher, "_program")

    def multiple(n):
        return to.contract("ik,kj->ij", to.BlockTensor(n * a.data, a.sections, a.blocks.tolist()), b)

    with ThreadPoolExecutor(4) as pool:
        for n, result in enumerate(pool.map(multiple, range(12))):
            np.testing.assert_array_equal(dense(result), n * dense(a) @ dense(b))
    assert not planned


def test_jax_tracers_are_refused_by_name(a):
    jax = pytest.importorskip("jax")
    with pytest.raises(to.TensorOpsError, match=r"jax\.jit"):
        jax.jit(lambda data: to.contract("ij->", a.with_data(data)))(a.data)


@needs_gpu
def test_streams_graphs_and_scalars_on_the_device(rng):
    torch = pytest.importorskip("torch")
    operands = operands_of(rng, CHAIN, dict.fromkeys("ijkl", (40, 70)), fill=1)
    given, want = [own.with_data(torch.tensor(own.data, device="cuda")) for own in operands], expected(CHAIN, operands)
    two, side, graph = torch.tensor(2.0, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):  # The first call, and so the upload of its tables, comes during the capture.
        captured = to.contract(CHAIN, *given)
    results = [to.contract(CHAIN, *given, stream=side)]
    with torch.cuda.stream(side):
        results += [to.contract(CHAIN, *given) for _ in range(4)]
        doubled = to.contract(CHAIN, *given, alpha=two)
    to.cache_clear()
    to.contract("ij,jk->ki", *given[:2])
    graph.replay()
    torch.cuda.synchronize()
    for result in (captured, *results, doubled.with_data(doubled.data / 2)):
        np.testing.assert_array_equal(dense(result), want)
