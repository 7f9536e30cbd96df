"""NVIDIA's own libraries as peers, each at its best. Both take PyTorch tensors on the GPU."""

from functools import cache, partial
from typing import Any

import numpy as np
import opt_einsum
import torch

from tensorops.cli.peers import Job
from tensorops.cli.timing import Call
from tensorops.engines.base import CUDA_TYPES


def cuquantum(job: Job) -> Call:
    from cuquantum.tensornet import Network

    network = Network(job.subscripts, *job.operands, options={"blocking": "auto"})
    network.contract_path(optimize={"path": job.path} if job.path else None)
    network.autotune(iterations=2)
    return lambda: network.contract().contiguous()


@cache
def _handle() -> int:
    from nvmath.bindings import cutensor as ct

    return ct.create()


def cutensor(job: Job) -> Call:
    """Raw calls with default plans, and every buffer allocated ahead."""
    from nvmath.bindings import cutensor as ct

    handle, dtype, identity = _handle(), job.operands[0].dtype, ct.Operator.OP_IDENTITY
    is_double = dtype in (torch.float64, torch.complex128)
    compute = ct.ComputeDesc.COMPUTE_64F() if is_double else ct.ComputeDesc.COMPUTE_32F()
    scalars = np.array([1, 0], np.complex128 if is_double else np.complex64)
    one, zero = scalars.ctypes.data, scalars.ctypes.data + scalars.itemsize
    shapes = (tuple(x.shape) for x in job.operands)
    info = opt_einsum.contract_path(job.subscripts, *shapes, shapes=True, optimize=job.best_path())[1]
    waiting, calls, held = list(job.operands), [], [scalars]

    def described(x: torch.Tensor, modes: str) -> tuple[Any, list[int]]:
        cuda_type = CUDA_TYPES[str(dtype).removeprefix("torch.")]
        return ct.create_tensor_descriptor(handle, x.ndim, x.shape, x.stride(), cuda_type, 256), list(map(ord, modes))

    for positions, _, step, _, _ in info.contraction_list:
        terms, output = step.split("->")
        inputs = [waiting.pop(position) for position in positions]
        result = torch.empty([info.size_dict[mode] for mode in output], dtype=dtype, device=job.device)
        a, *b = map(described, inputs, terms.split(","))
        c = described(result, output)
        if b:
            operation = ct.create_contraction(handle, *a, identity, *b[0], identity, *c, identity, *c, compute)
        else:
            operation = ct.create_permutation(handle, *a, identity, *c, compute)
        preference = ct.create_plan_preference(handle, ct.Algo.DEFAULT, ct.JitMode.NONE)
        size = ct.estimate_workspace_size(handle, operation, preference, ct.WorksizePreference.WORKSPACE_DEFAULT)
        plan = ct.create_plan(handle, operation, preference, size)
        workspace = torch.empty(size, dtype=torch.uint8, device=job.device)
        first, out = (handle, plan, one, *(x.data_ptr() for x in inputs)), result.data_ptr()
        if b:
            calls.append(partial(ct.contract, *first, zero, out, out, workspace.data_ptr(), size, 0))
        else:
            calls.append(partial(ct.permute, *first, out, 0))
        held += [*inputs, workspace, result]
        waiting.append(result)

    def run() -> Any:
        for call in calls:
            call()
        return held[-1]

    return run
