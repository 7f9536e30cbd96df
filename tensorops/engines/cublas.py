"""cuBLAS: plain and strided-batched matrix products, matrix-vector products and dot products."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core import dtypes
from ..core.problem import Problem, Scaling
from ..core.target import Target
from ..cuda import cublas
from ..cuda.device import Device
from .base import (
    CUDA_TYPES,
    Candidate,
    Compiled,
    Declined,
    Engine,
    Launch,
    host_scalars,
    soft_max,
    sums_in_int32,
    unit_scalars,
)
from .costs import predict
from .costs.libraries import cublas_terms
from .matrices import Product, as_product

OPERATIONS = {"N": 0, "T": 1, "C": 2}
# As cuBLAS numbers them.
COMPUTE_CODES = {"32F": 68, "64F": 70, "32I": 72, "32F_FAST_16F": 74, "32F_FAST_16BF": 75, "32F_FAST_TF32": 77}
TYPE_CODES = {**CUDA_TYPES, "int8": 3, "int32": 10}
_CHEAPER = {"tf32": "32F_FAST_TF32", "bf16": "32F_FAST_16BF", "fp16": "32F_FAST_16F"}
# NVIDIA's advice for Hopper, and the least that never fails.
_AMPLE_WORKSPACE, _LEAST_WORKSPACE = 32 * 2**20, 16 * 2**10
# What a call costs the host, workspace included. The fitted times are the GPU's alone, and this one is long.
_HOST_SECONDS = 25e-6
_INT32_LIMIT = 2**31


class Gemm(NamedTuple):
    product: Product
    batch_count: int
    batch_strides: tuple[int, int, int]
    compute: str
    workspace_bytes: int


def _int8_compute_type(problem: Problem, product: Product) -> str | Declined:
    """Only the form that reaches the matrix units; cuBLAS refuses many others, and only when it is called."""
    sizes = product.m, product.c_leading, product.k
    is_aligned = all(size % 4 == 0 for size in sizes) and all(tensor.alignment == 16 for tensor in problem.tensors)
    is_aligned = is_aligned and product.a.leading % 16 == product.b.leading % 16 == 0
    if (product.a.operation, product.b.operation) != ("T", "N") or not is_aligned:
        return Declined("int8 needs the summed mode fastest in both operands, and aligned sizes")
    if product.batch or problem.indirect or problem.scaling or max(product.m, product.n) > 2**16:
        return Declined("int8 needs one unscaled product of at most 65,536 rows and columns")
    return "32I" if problem.dtype == "int32" else "32F"


def _compute_type(problem: Problem, product: Product) -> str | Declined:
    a, b, c = (tensor.dtype for tensor in problem.tensors)
    if a == b == "int8" and c == problem.dtype and sums_in_int32(problem):
        return _int8_compute_type(problem, product)
    if a != b or a not in CUDA_TYPES or dtypes.arithmetic(a) != problem.dtype or c not in (a, problem.dtype):
        return Declined(f"cuBLAS has no product of {a} and {b} into {c}")
    return compute_type(a, problem.precision)


def compute_type(input_type: str, precision: str) -> str:
    if dtypes.part_size(input_type) == 8:
        return "64F"
    return "32F" if input_type in dtypes.HALVES else _CHEAPER.get(precision, "32F")


def lean_workspace(multiply_adds: int) -> int:
    """For a product that no planner has priced. A small one has no use for the ample workspace."""
    return _AMPLE_WORKSPACE if multiply_adds > 2**32 else _AMPLE_WORKSPACE // 8


def propose(problem: Problem, target: Target, search: bool) -> list[Candidate] | Declined:
    product = as_product(problem)
    if isinstance(product, Declined):
        return product
    compute = _compute_type(problem, product)
    if isinstance(compute, Declined):
        return compute
    if problem.scaling == Scaling.DEVICE:
        return Declined("alpha or beta is on the device, where a copy applies it")
    if problem.indirect and any(tensor.alignment < 16 for tensor in problem.tensors):
        return Declined("a table of matrices needs each aligned to 16 bytes")
    if len(product.batch) > (not problem.indirect):
        return Declined("the kept modes do not merge into rows, columns and one batch")
    count = problem.volume(product.batch)
    # cuBLAS 13.1 gives wrong results past 2**31 bytes in a leading dimension, or elements in a strided vector.
    leading_bytes = max(product.a.leading, product.b.leading, product.c_leading) * problem.output.itemsize
    vector_reach = product.c_leading * product.n if product.m == 1 else 0
    if max(product.m, product.n, product.k, count, leading_bytes, vector_reach) >= _INT32_LIMIT:
        return Declined("a size or leading dimension does not fit 32 bits")
    tensors = problem.inputs[product.a.position], problem.inputs[product.b.position], problem.output
    a, b, c = (tensor.strides[product.batch[0]] if product.batch else 0 for tensor in tensors)
    gemm = Gemm(product, count, (a, b, c), compute, _AMPLE_WORKSPACE)
    seconds = soft_max(predict("cublas", cublas_terms(problem, product, target)), _HOST_SECONDS, sharpness=2)
    frugal = gemm._replace(workspace_bytes=_LEAST_WORKSPACE)
    is_small = problem.bytes_moved < 2**16
    return [
        Candidate("cublas", "gemm", seconds, gemm, _AMPLE_WORKSPACE),
        Candidate(
            "cublas",
            "gemm, least workspace",
            seconds * (0.99 if is_small else 1.2),
            frugal,
            _LEAST_WORKSPACE,
            is_fallback=True,
        ),
    ]


@dataclass(slots=True, eq=False)
class GemmLaunch(Launch):
    device: Device
    gemm: Gemm
    input_type: str
    output_type: str
    scalar_type: str
    is_scaled: bool = False
    is_indirect: bool = False

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        (m, n, k, a, b, ldc, _), count, strides, compute, workspace_bytes = self.gemm
        _owner, scalars = (
            host_scalars(self.scalar_type, alpha, beta) if self.is_scaled else unit_scalars(self.scalar_type)
        )
        input_code, api = TYPE_CODES[self.input_type], cublas.library()
        first = (
            api.handle(self.device, stream, workspace, workspace_bytes),
            OPERATIONS[a.operation],
            OPERATIONS[b.operation],
            m,
            n,
            k,
            scalars,
        )
        left, right = (addresses[a.position], input_code, a.leading), (addresses[b.position], input_code, b.leading)
        result = scalars + dtypes.ITEMSIZE[self.scalar_type], addresses[2], TYPE_CODES[self.output_type], ldc
        how = COMPUTE_CODES[compute], cublas.DEFAULT_ALGORITHM
        if self.is_indirect:
            status = api.gemm_batched(*first, *left, *right, *result, addresses[3], *how)
        elif count == 1:
            status = api.gemm(*first, *left, *right, *result, *how)
        else:
            status = api.gemm_strided(*first, *left, strides[0], *right, strides[1], *result, strides[2], count, *how)
        api.check(status)


def compile(problem: Problem, config: Gemm, device: Device, workspace_limit: int | None) -> Compiled | Declined:
    types = problem.inputs[0].dtype, problem.output.dtype, problem.dtype
    launch = GemmLaunch(device, config, *types, bool(problem.scaling), problem.indirect)
    return Compiled((launch,), config.workspace_bytes)


ENGINE = Engine(
    name="cublas",
    is_gpu=True,
    propose=propose,
    compile=compile,
    wants_matrices=True,
    takes_tables=True,
    is_precompiled=True,
)
