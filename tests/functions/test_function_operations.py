"""Each operation that the stand-ins cover gives what it gives eagerly, in value, type and shape."""

import copy

import numpy as np
import pytest
from support.functions import EMULATED, ON_GPU, agrees, make_library, whole

import tensorops as to


def products(xp, a, b, z, n):
    return [
        *(
            xp.einsum("ij,kj", a, a),
            xp.einsum("...j,jk->k...", a, b),
            xp.einsum("ii->i", a @ b),
            xp.einsum(a, [0, 1], [1]),
        ),
        *(xp.tensordot(a, b, ([1, 0], [0, 1])), a @ b[:, 0], a[0] @ b, xp.dot(a[0], b[:, 1]), xp.outer(a[0], b[1])),
        *(
            xp.vdot(z[0], z[1]),
            xp.inner(a, a),
            xp.kron(a, z),
            xp.kron(b[0], a),
            a[None] @ xp.stack([b, -b]),
            xp.trace(a @ b),
            a[:0] @ b,
            a[:, :0] @ b[:0],
        ),
    ]


def moves(xp, a, b, z, n):
    return [
        *(a.T, xp.moveaxis(a[None], 0, -1), a.reshape(-1, 2), a.T.reshape(-1), a.ravel(), a.flatten(), a[:1].squeeze()),
        *(xp.broadcast_to(a, (2, 3, 4)), a.diagonal(1), xp.diag(a[0], 1), xp.diag(a), xp.flip(a, (1,)), [*a][1]),
        *(xp.roll(a, 5), xp.roll(a, (1, -1), (0, 1)), a[1:, None, ::2], a[-1, 2], a[[0, 1], [1, 2]], copy.deepcopy(a)),
        *(xp.concatenate([a, b.T, a[:, :0]], 1), xp.hstack([a[0], b[0]]), xp.vstack([a[0], a]), xp.stack([a, n], -1)),
        *(xp.zeros_like(a), xp.ones_like(n), xp.full_like(a, 2.5)),
    ]


def arithmetic(xp, a, b, z, n):
    return [
        *(a + n, 2 - a, a * z, n * n, n / 2, 3 / (a + 7), a / (z + 9), -z, +a, xp.square(a)),
        *(a**2, n**3, abs(a) ** 0.5, 2.0**a, (a + 7) ** -2, (z + 9) ** 1.5),
        *(z.conj(), xp.conj(a), z.real, xp.imag(z), abs(z), abs(n), xp.sqrt(z), xp.exp(z), xp.exp(a)),
    ]


def sums(xp, a, b, z, n):
    return [
        *(a.sum(), z.sum(0), n.sum((0, 1)), a.sum(axis=-1, keepdims=True), a.mean(1), a[:0].sum()),
        *(xp.linalg.norm(z), xp.linalg.norm(a, 1, 1), xp.linalg.norm(a[0], 2), xp.linalg.norm(a, "fro")),
        xp.broadcast_to(a, (5, 3, 4)).sum(0),
    ]


def our_own(xp, a, b, z, n):
    return [
        *(to.contract("ij,ij->j", z, a, conj=[0], alpha=2), to.contract("i (j k) -> (k i) j", a, sizes={"k": 2})),
        *(to.einsum("ij,jk", a, b), to.einsum("ij->ji", a), to.transpose(a), to.tensordot(a, b, 1), to.matmul(a, b)),
    ]


def examples(rng):
    return whole(rng, 3, 4), whole(rng, 4, 3), whole(rng, 3, 4, dtype="complex128"), whole(rng, 3, 4, dtype="int32")


@pytest.mark.parametrize("group", [products, moves, arithmetic, sums, our_own])
def test_operations_that_the_libraries_share(group, library, rng):
    agrees(library, group, *examples(rng), tolerance=1e-13)


@pytest.mark.parametrize("group", [arithmetic, sums])
def test_operations_without_the_compiled_loops(group, rng):
    with make_library("no-loops") as library:
        agrees(library, group, *examples(rng), tolerance=1e-13)


@pytest.mark.parametrize("name", ["numpy-cpu", ON_GPU[1]])
def test_numpys_own_operations(name, rng):
    def function(xp, a, b, z, n):
        made = xp.zeros((3, 3))
        made[np.diag_indices(3)] += xp.asarray(a)[:, 0]
        made[1] = xp.ones(3) * xp.array(b, dtype="float32")[2]
        xp.multiply(made, 2, out=made)
        same = square = a @ b
        xp.fill_diagonal(square, a[:, 1])
        square @= made
        return [
            *(made, a[::-1, ::-2], xp.copy(a.T), a.astype("float16") * 3 + 1, z.astype("complex64")),
            n.astype(bool) + (n * 0).astype(bool),
            *(a.reshape(2, 6, order="F"), a.T.flatten("F"), xp.expand_dims(a, 1), xp.ascontiguousarray(a.T), a.dot(b)),
            *(xp.concatenate([a, b], None), xp.split(a, 2, 1)[1], a.astype("int8") * n.astype("uint8")),
            *(a.transpose(1, 0), a * np.float32(2), square, same),
            xp.einsum("ij,jk->ik", a, b, dtype="complex128"),
            isinstance(a, xp.ndarray) * a.size * a.ndim * len(a) * a * xp.iscomplexobj(z),
        ]  # fmt: skip

    with make_library(name) as library:
        agrees(library, function, *examples(rng))


@pytest.mark.parametrize("name", ["torch-cpu", ON_GPU[0]])
def test_pytorchs_own_operations(name, rng):
    def function(torch, a, b, z, n):
        made = torch.zeros(3, 3, dtype=a.dtype, device=a.device)
        row, eye = made[1], torch.eye(3, dtype=a.dtype, device=a.device)
        made += a.mm(b)
        eye.add_(made, alpha=2).mul_(3)
        fresh = a.new_zeros(2, 4)
        fresh[0].copy_(a[1]), fresh[1].fill_(2)
        one = torch.tensor(1, device=a.device)
        same = square = a @ b
        chosen = square[one]
        square += 1
        square @= made
        return [
            *(row * 2, eye.sum(), fresh, a.permute(1, 0).contiguous().view(-1), a.t()),
            a.unsqueeze(0).expand(2, -1, -1),
            *(z.mH, z.conj().imag, square, same, chosen, torch.fill(a, 2), a.index_select(1, one)),
            *(a.float() + a[0, 0], a.to(torch.bfloat16) * 1e-3, n.double(), a.type_as(z), a.to(a.device)),
            *(a.clone().sub_(1), n * 0.5, a.narrow(1, 1, 2), a.unflatten(1, (2, 2)), a.unbind(1)[2]),
            *(torch.cat([a, a], dim=1), a.sum(dim=0, keepdim=True), a.norm(dim=1), torch.linalg.vector_norm(z)),
            *(torch.einsum("...j->j", a), torch.einsum("ij,jk", [a, b]), torch.bmm(a[None], b[None])),
            *(1 - a, a.flip(0, 1), torch.roll(a, shifts=1, dims=0), np.float64(2) * a, a.pow(2), a.div(4)),
            isinstance(a, torch.Tensor) * a.numel() * a.size(1) * a.dim() * a * z.is_complex(),
        ]  # fmt: skip

    with make_library(name) as library:
        agrees(library, function, *examples(rng), tolerance=1e-13)


def test_views_see_updates_in_place(library, rng):
    def function(xp, a, b, z, n):
        row, flat, old = a[1], a.reshape(-1), a * 1
        a += b.T
        row *= 2
        flat[2:7] -= 1
        z.real[0] = a[2]
        z.imag *= 2
        b[...] = old.T
        n[1:] = n[:-1] * 1
        xp.einsum("ii->i", a[:, :3])[...] = 7
        to.contract("ij,jk->ik", old, b, out=z[:, 1:], alpha=2, beta=-1)
        return row, old, a

    plan = agrees(library, function, *examples(rng))
    arrays = list(map(library.put, examples(rng)))
    assert plan(*arrays)[2] is arrays[0]


def test_two_arguments_can_change_places(library, rng):
    def swap(xp, a, b):
        old = a * 1
        a[...] = b.T
        b[...] = old

    agrees(library, swap, whole(rng, 5, 5), whole(rng, 5, 5))


def test_the_outer_forms_of_ufuncs(rng):
    def function(xp, a, b, z, n):
        return xp.add.outer(a, z[0]), xp.subtract.outer(2, n), xp.multiply.outer(a[0, 0], b), xp.divide.outer(n, [2, 4])

    with make_library("numpy-cpu") as library:
        agrees(library, function, *examples(rng))


def test_a_function_may_have_no_arrays_among_its_arguments(rng):
    a = whole(rng, 3, 4)
    assert to.plan(lambda t: 2 * t, 1.5)(2.0) == 4
    np.testing.assert_array_equal(to.plan(lambda t: t * a, 1.5)(2.0), 2 * a)
    tensor = pytest.importorskip("torch").ones(3)
    with pytest.raises(to.TensorOpsError, match="capturing a Tensor when no argument is one"):
        to.plan(lambda t: to.contract("i,->i", tensor, t), 1.5)


def test_numpys_scalars_are_values(rng):
    def function(xp, a):
        element, total = a[0], a.sum()
        before = total
        total += 1
        a[0] = 9
        return element, before, total, xp.zeros(()) + 0, xp.zeros(())

    with make_library("numpy-cpu") as library:
        plan = agrees(library, function, whole(rng, 4))
    assert list(map(type, plan(whole(rng, 4)))) == [np.float64] * 4 + [np.ndarray]


SPECIAL = [0.0, -0.0, 1.0, -2.5, 1e-320, 1e-42, 88.5, -103.0, 709.5, -745.0, 1e300, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["numpy-cpu", EMULATED, ON_GPU[1]])
def test_special_values(name, dtype):
    def real(xp, x, y):
        return xp.stack(
            [x * 0 + y, x - x + y, x / y, xp.sqrt(x) * y, xp.exp(x) + 0 * y, x**y, 1 / (xp.zeros_like(x) + x) + y * 0]
        )

    def of_complex(xp, z):
        return xp.stack([xp.sqrt(z), xp.exp(z), abs(z), 1 / z])

    with make_library(name) as library, np.errstate(all="ignore"):
        x, y = np.meshgrid(*[np.array(SPECIAL).astype(dtype)] * 2)
        z = np.stack([x, y], -1).view(np.result_type(dtype, "complex64"))[..., 0]
        for function, arrays in ((real, (x, y)), (of_complex, (z,))):
            given = list(map(library.put, arrays))
            got = to.arrays.to_host(
                to.plan(lambda *own, f=function: f(library.xp, *own), *given, **library.options)(*given)
            )
            limits, want = np.finfo(dtype), function(np, *arrays)
            for part in (np.real, np.imag):
                np.testing.assert_allclose(part(got), part(want), 16 * limits.eps, 4 * limits.smallest_subnormal)


def test_elementwise_work_keeps_its_bits(library, rng):
    a, b = rng.standard_normal((2, 40, 40))
    agrees(
        library, lambda xp, a, b, c: (1e-9 * b + (a - c) * 3, a * b - (b * a).T + 0.1 * a), a + 1e9, b, a * 1.0001 + 1e9
    )
