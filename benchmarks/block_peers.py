"""The structures of the block-sparse cases, and three other ways to contract them, for blocks.py.

Each way gives a call, and a function from that call's result to its blocks' coordinates and arrays.
"""

import copy
import ctypes as C
from functools import cache

import numpy as np
import torch

CUDA_TYPE = {"float32": 0, "float64": 1, "complex64": 4, "complex128": 5}


class Blocks:
    """A row for each block, and its place in a flat array whose last element is a spare zero."""

    def __init__(self, case, modes, blocks):
        self.modes, self.blocks, self.sections = modes, blocks, [case["sections"][m] for m in modes]
        self.shapes = np.stack([np.take(cuts, column) for cuts, column in zip(self.sections, blocks.T)], 1)
        self.sizes, self.dtype, self.device = self.shapes.prod(1), getattr(torch, case["dtype"]), case["device"]
        padded = self.sizes + -self.sizes % (256 // self.dtype.itemsize)
        self.offsets, self.length = padded.cumsum() - padded, int(padded.sum()) + 1
        self.strides = self.sizes[:, None] // self.shapes.cumprod(1)

    def axes(self, modes):
        return [self.modes.index(m) for m in modes]

    def number(self, modes):
        """For each block, the lexical rank of its sections along these modes."""
        return np.ravel_multi_index(self.blocks.T[self.axes(modes)], [len(self.sections[n]) for n in self.axes(modes)])

    def views(self, flat):
        return list(map(flat.as_strided, self.shapes.tolist(), self.strides.tolist(), self.offsets.tolist()))

    def allocate(self):
        self.data = torch.zeros(self.length, dtype=self.dtype, device=self.device)
        return self


def structures(case):
    for modes, rule in zip(case["expr"].split("->")[0].split(","), case["operands"]):
        if "blocks" in rule:
            yield Blocks(case, modes, np.array(rule["blocks"]))
            continue
        excess = -np.array(rule.get("total", [0]))
        for mode, sign in zip(modes, rule["signs"]):
            excess = excess[..., None, :] + sign * np.array(case["charges"][mode])
        yield Blocks(case, modes, np.argwhere(~(excess % case["modulus"] if "modulus" in case else excess).any(-1)))


def steps(case, operands):
    """For each product a b = c of the path: those three, its modes by kind, its pairs, and their blocks in each."""
    live = list(operands)
    for positions in case["path"] if len(live) > 1 else []:
        a, b = (live.pop(p) for p in sorted(positions, reverse=True))
        left, summed = ("".join(m for m in a.modes if (m in b.modes) == shared) for shared in (False, True))
        right, place = "".join(m for m in b.modes if m not in summed), a.modes.index(summed[0])
        modes = left[:place] + right + left[place:] if live else case["expr"].split("->")[1]
        i, j = np.nonzero(a.number(summed)[:, None] == b.number(summed))
        pairs = Blocks(case, a.modes + right, np.hstack([a.blocks[i], b.blocks[j][:, b.axes(right)]]))
        _, first, k = np.unique(pairs.number(modes), return_index=True, return_inverse=True)
        live.append(Blocks(case, modes, pairs.blocks[first][:, pairs.axes(modes)]))
        yield a, b, live[-1], (left, summed, right), pairs, (i, j, k)


def with_loop(case, operands):
    """A product for each pair of blocks."""
    planned, views = list(steps(case, operands)), {x: x.views(x.data) for x in operands}

    def run():
        live = dict(views)
        for a, b, c, (left, summed, right), _, which in planned:
            xs, ys, zs, axes = live.pop(a), live.pop(b), [None] * len(c.blocks), (a.axes(summed), b.axes(summed))
            for i, j, k in np.transpose(which).tolist():
                product = torch.tensordot(xs[i], ys[j], axes)
                zs[k] = product if zs[k] is None else zs[k].add_(product)
            order = [(left + right).index(m) for m in c.modes]
            live[c] = [z.permute(order) for z in zs]
        [(last, parts)] = live.items()
        order = last.axes(case["expr"].split("->")[1])
        return last.blocks[:, order], [z.permute(order).contiguous() for z in parts]

    return run, lambda result: result


def sectors_of(pairs, kinds):
    """Each pair's sector: pairs that share rows, depth or columns have the same one. So no charges are needed."""
    groups = [np.unique(pairs.number(modes), return_inverse=True)[1] for modes in kinds]
    sector, before = groups[1], None
    while not np.array_equal(sector, before):
        before = sector
        for group in groups:
            np.minimum.at(least := np.full(group.max() + 1, len(sector)), group, sector)
            sector = least[group]
    return np.unique(sector, return_inverse=True)[1]


def as_matrices(x, which, sides, pairs, sector):
    """Those blocks of x that some pair uses, their new layout as a matrix for each sector, and the matrices."""

    def side(modes):
        number = pairs.number(modes)
        _, first, group = np.unique(sector * (number.max() + 1) + number, return_index=True, return_inverse=True)
        extents = pairs.shapes[first][:, pairs.axes(modes)].prod(1)
        totals = np.bincount(sector[first], extents).astype(int)
        return (extents.cumsum() - extents)[group] - (totals.cumsum() - totals)[sector], totals

    (top, heights), (start, widths) = map(side, sides)
    used, pair = np.unique(which, return_index=True)
    y, areas, width = copy.copy(x), heights * widths, widths[sector[pair]]
    y.shapes, y.strides, y.length = x.shapes[used], x.strides[used], int(areas.sum()) + 1
    y.offsets = (areas.cumsum() - areas)[sector[pair]] + top[pair] * width + start[pair]
    for modes, unit in zip(sides, (width[:, None], 1)):
        reach = y.shapes[:, x.axes(modes)].cumprod(1)
        y.strides[:, x.axes(modes)] = reach[:, -1:] // reach * unit
    parts = y.allocate().data[:-1].split(areas.tolist())
    return used, y, [part.view(height, -1) for part, height in zip(parts, heights.tolist())]


def with_sectors(case, operands):
    """The libraries' way: one gather puts an operand into a matrix for each sector, then one product each."""
    calls, stored, output = [], {x: x for x in operands}, case["expr"].split("->")[1]

    def gather(source, used, target):
        table = torch.full([target.length], source.length - 1, dtype=torch.int32, device=case["device"])
        positions = source.views(torch.arange(source.length, dtype=torch.int32, device=case["device"]))
        for n, view in zip(used, target.views(table)):
            view.copy_(positions[n].permute(source.axes(target.modes)))
        calls.append((torch.index_select, (source.data, 0, table), target.data))

    for a, b, c, (left, summed, right), pairs, which in steps(case, operands):
        sector, sides = sectors_of(pairs, (left, summed, right)), ((left, summed), (summed, right), (left, right))
        *inputs, (_, stored[c], zs) = (as_matrices(*each, pairs, sector) for each in zip((a, b, c), which, sides))
        for x, (used, target, _) in zip((a, b), inputs):
            gather(stored.pop(x), used, target)
        calls += [(torch.mm, (x, y), z) for x, y, z in zip(inputs[0][2], inputs[1][2], zs)]
    [last] = stored.values()
    c = Blocks(case, output, last.blocks[:, last.axes(output)]).allocate()
    gather(last, range(len(last.blocks)), c)
    return lambda: [f(*inputs, out=out) for f, inputs, out in calls], lambda _: (c.blocks, c.views(c.data))


@cache
def cutensor_library():
    try:
        return C.CDLL("libcutensor.so.2")
    except OSError:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return C.CDLL(load_nvidia_dynamic_lib("cutensor").abs_path)


def cutensor(function, *arguments):
    if status := getattr(cutensor_library(), "cutensor" + function)(*arguments):
        raise RuntimeError(f"cutensor{function}: status {status}")


@cache
def cutensor_handle():
    cutensor("Create", C.byref(handle := C.c_void_p()))
    cutensor("CreatePlanPreference", handle, C.byref(preference := C.c_void_p()), -1, 0)
    return handle, preference


def with_cutensor(case, operands):
    """cuTENSOR's block-sparse contraction: raw calls, with every plan and buffer made ahead."""
    if case["device"] == "cpu":
        raise NotImplementedError("cuTENSOR needs a GPU")
    if len(operands) == 1:
        raise NotImplementedError("cuTENSOR has no block-sparse permutation")
    (handle, preference), calls, keep = cutensor_handle(), [], []
    bits = 32 if case["dtype"] in ("float32", "complex64") else 64
    compute = C.c_void_p.in_dll(cutensor_library(), f"CUTENSOR_COMPUTE_DESC_{bits}F")

    def array(values, dtype):
        keep.append(np.array(values, dtype, order="C"))
        return C.c_void_p(keep[-1].ctypes.data)

    def described(x):
        """With no strides given, blocks are column-major, so the modes are listed backwards."""
        descriptor, cuts = C.c_void_p(), x.sections[::-1]
        lists = array([len(c) for c in cuts], "u4"), array(np.concatenate(cuts), "i8"), array(x.blocks[:, ::-1], "i4")
        layout = C.c_uint32(len(cuts)), C.c_uint64(len(x.blocks)), *lists, None, CUDA_TYPE[case["dtype"]]
        cutensor("CreateBlockSparseTensorDescriptor", handle, C.byref(descriptor), *layout)
        return descriptor, array([ord(m) for m in x.modes[::-1]], "i4"), 1  # 1: the identity operator

    one, zero = array([1], case["dtype"]), array([0], case["dtype"])
    for a, b, c, *_ in steps(case, operands):
        operation, plan, size, result = C.c_void_p(), C.c_void_p(), C.c_uint64(), described(c.allocate())
        tensors = *described(a), *described(b), *result, *result[:2]
        cutensor("CreateBlockSparseContraction", handle, C.byref(operation), *tensors, compute)
        cutensor("EstimateWorkspaceSize", handle, operation, preference, 2, C.byref(size))
        cutensor("CreatePlan", handle, C.byref(plan), operation, preference, size)
        space = torch.empty(size.value + 512, dtype=torch.uint8, device=case["device"])
        x, y, z = (array(t.data.data_ptr() + t.offsets * t.dtype.itemsize, "u8") for t in (a, b, c))
        calls.append((handle, plan, one, x, y, zero, z, z, C.c_void_p(space.data_ptr()), size, None))
        keep += [c, space]

    def run():
        for arguments in calls:
            cutensor("BlockSparseContract", *arguments)
        return keep  # which holds all that the calls point to

    return run, lambda _: (c.blocks, c.views(c.data))
