"""cuTENSOR: permutations, contractions, reductions and elementwise operations."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import caches
from ..core import dtypes
from ..core.errors import LibraryError
from ..core.layout import FULL_ALIGNMENT
from ..core.problem import Access, Problem, Scaling, normalised
from ..core.target import Target
from ..cuda import libraries
from ..cuda.device import Device
from ..cuda.lifetimes import free_with
from .base import CUDA_TYPES, Candidate, Compiled, Declined, Engine, Launch, host_scalars, unit_scalars
from .costs import predict
from .costs.libraries import cutensor_terms

_CHEAPER = {"float32": {"tf32": "TF32", "bf16": "16BF", "fp16": "16F"}}
_CHEAPER["complex64"] = dict.fromkeys(_CHEAPER["float32"], "TF32")
_REFUSALS = ("NOT_SUPPORTED", "INVALID_VALUE", "INSUFFICIENT_WORKSPACE", "ARCH_MISMATCH")
# Planning takes 1-60 ms on an H200, and compiling a kernel 1-8 s.
_PLAN_SECONDS, _JIT_SECONDS = 1e-3, 4.0
_planning = threading.Lock()


class Tensor(NamedTuple):
    modes: tuple[int, ...]
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    alignment: int
    conj: bool


class Call(NamedTuple):
    function: str  # "permutation", "elementwise_binary", "elementwise_trinary", "reduction" or "contraction"
    tensors: tuple[Tensor, ...]  # the inputs, then the output
    compute: str
    algorithm: str = "DEFAULT"
    kernel_rank: int = 0
    jit: bool = False


def _tensor(problem: Problem, access: Access) -> Tensor:
    modes = tuple(access.modes)
    extents, strides = (tuple(values[m] for m in modes) for values in (problem.extents, access.strides))
    return Tensor(modes, extents, strides, access.dtype, access.alignment, access.conj)


def lower(problem: Problem) -> Call | Declined:
    types = {tensor.dtype for tensor in problem.tensors}
    if problem.scaling == Scaling.DEVICE:
        return Declined("cuTENSOR takes its scalars from the host")
    if len(types) > 1 or not types <= CUDA_TYPES.keys() or dtypes.arithmetic(problem.output.dtype) != problem.dtype:
        return Declined(f"cuTENSOR has no {problem.dtype} arithmetic on {' and '.join(sorted(types))}")
    if {problem.reduce, problem.combine} & {"max", "min"}:
        return Declined("cuTENSOR's max and min do not promise to pass NaN on")
    if "logaddexp" in (problem.reduce, problem.combine):
        return Declined("cuTENSOR has no log-sum-exp")
    if any(tensor.negated or min(tensor.strides, default=0) < 0 for tensor in problem.tensors):
        return Declined("a stride is negative, or an operand is negated")
    if 0 in problem.extents:
        return Declined("the sum is empty")
    if problem.is_copy and not problem.scaling and problem.inputs[0].conj:
        return Declined("cuTENSOR multiplies by 1 as it conjugates, which turns a complex infinity into NaN")
    if problem.summed and not all(any(column) for column in zip(*(tensor.strides for tensor in problem.inputs))):
        return Declined("a mode is broadcast in every operand")
    # cuTENSOR 2.9's reductions load vectors whatever alignment they are told, and fault.
    if len(problem.inputs) == 1 and problem.summed and any(t.alignment < FULL_ALIGNMENT for t in problem.tensors):
        return Declined(f"a reduction needs arrays aligned to {FULL_ALIGNMENT} bytes")
    compute = "64F" if dtypes.part_size(problem.dtype) == 8 else "32F"
    if len(problem.inputs) == 1:
        copy = "elementwise_binary" if problem.scaling == Scaling.BETA else "permutation"
        function = "reduction" if problem.summed else copy
    elif not problem.summed:
        function = "elementwise_trinary"
    else:
        function, compute = "contraction", _CHEAPER.get(problem.output.dtype, {}).get(problem.precision, compute)
    return Call(function, tuple(_tensor(problem, tensor) for tensor in problem.tensors), compute)


def as_moved(problem: Problem) -> Problem:
    """A plain copy of complex numbers as a copy of their parts; any other problem as it is.

    cuTENSOR multiplies by alpha even if that is 1, and the complex product of 1 and inf+1j is inf+nanj.
    """
    if not problem.is_plain_copy or not dtypes.is_complex(problem.dtype):
        return problem
    part = f"float{8 * dtypes.part_size(problem.dtype)}"
    source, target = (
        t._replace(strides=(*(2 * stride for stride in t.strides), 1), dtype=part) for t in problem.tensors
    )
    return normalised((*problem.extents, 2), [source], target, part)


def propose(problem: Problem, target: Target, search: bool) -> list[Candidate] | Declined:
    call = lower(problem)
    if isinstance(call, Declined):
        return call
    seconds = predict("cutensor", cutensor_terms(as_moved(problem), target))
    candidates = [Candidate("cutensor", call.function, seconds, call, setup_seconds=_PLAN_SECONDS, keeps_bits=False)]
    if search and call.function == "contraction":
        others = {name: call._replace(algorithm=name) for name in ("DEFAULT_PATIENT", "TTGT", "TGETT")}
        others |= {f"GETT rank {rank}": call._replace(algorithm="GETT", kernel_rank=rank) for rank in range(4)}
        others["JIT"] = call._replace(jit=True)
        for name, other in others.items():
            setup = _JIT_SECONDS if other.jit else _PLAN_SECONDS
            candidates.append(Candidate("cutensor", f"contraction, {name}", seconds, other, 0, setup, tuning_only=True))
    return candidates


@caches.lasting
def _handle(device: Device) -> int:
    from nvmath.bindings import cutensor as ct

    handle = ct.create()
    ct.handle_resize_plan_cache(handle, 0)  # Our own cache keeps whole plans.
    return handle


def _destroy(owned: list[tuple[Any, int]]) -> None:
    for destroy, handle in reversed(owned):
        destroy(handle)


class _Plan:
    """A cuTENSOR plan with its descriptors, which are freed together."""

    def __init__(self, problem: Problem, call: Call, device: Device, workspace_limit: int | None) -> None:
        from nvmath.bindings import cutensor as ct

        self._owned: list[tuple[Any, int]] = []
        free_with(self, device, _destroy, self._owned)
        self.handle = handle = _handle(device)
        operation = self._own(ct.destroy_operation_descriptor, self._describe(ct, problem, call))
        jit = ct.JitMode.DEFAULT if call.jit else ct.JitMode.NONE
        preference = ct.create_plan_preference(handle, getattr(ct.Algo, call.algorithm), jit)
        self._own(ct.destroy_plan_preference, preference)
        if call.kernel_rank:
            rank = np.array(call.kernel_rank, np.int32)
            attribute = ct.PlanPreferenceAttribute.KERNEL_RANK
            ct.plan_preference_set_attribute(handle, preference, attribute, rank.ctypes.data, rank.nbytes)
        budget = 0
        if call.function in ("contraction", "reduction"):
            sizes = ct.WorksizePreference
            wish = sizes.WORKSPACE_DEFAULT if workspace_limit is None else sizes.WORKSPACE_MAX
            budget = ct.estimate_workspace_size(handle, operation, preference, wish)
            budget = budget if workspace_limit is None else min(budget, workspace_limit)
        self.plan = self._own(ct.destroy_plan, ct.create_plan(handle, operation, preference, budget))
        required = np.zeros((), np.uint64)
        attribute = ct.PlanAttribute.REQUIRED_WORKSPACE
        ct.plan_get_attribute(handle, self.plan, attribute, required.ctypes.data, required.nbytes)
        self.workspace_bytes = int(required)

    def _own(self, destroy: Any, handle: int) -> int:
        self._owned.append((destroy, handle))
        return handle

    def _describe(self, ct: Any, problem: Problem, call: Call) -> int:
        def labelled(tensor: Tensor) -> tuple[int, Sequence[int], int]:
            descriptor = ct.create_tensor_descriptor(
                self.handle,
                len(tensor.modes),
                tensor.extents,
                tensor.strides,
                CUDA_TYPES[tensor.dtype],
                tensor.alignment,
            )
            operator = ct.Operator.OP_CONJ if tensor.conj else ct.Operator.OP_IDENTITY
            return self._own(ct.destroy_tensor_descriptor, descriptor), tensor.modes, operator

        *inputs, output = map(labelled, call.tensors)
        operators = {
            "elementwise_binary": ["add"],
            "elementwise_trinary": [problem.combine, "add"],
            "reduction": [problem.reduce],
        }.get(call.function, [])
        return getattr(ct, f"create_{call.function}")(
            self.handle,
            *(part for tensor in inputs for part in tensor),
            *(() if call.function == "permutation" else output),
            *output[:2],
            *(getattr(ct.Operator, f"OP_{name.upper()}") for name in operators),
            getattr(ct.ComputeDesc, f"COMPUTE_{call.compute}")(),
        )


def _failure(ct: Any, error: Any) -> LibraryError:
    return LibraryError("cuTENSOR", f"CUTENSOR_STATUS_{ct.Status(error.status).name}")


@dataclass(slots=True, eq=False)
class CutensorLaunch(Launch):
    library: Any
    plan: _Plan
    function: str
    scalar_type: str
    is_scaled: bool
    scales_both: bool  # alpha * (a + b) scales both operands, and alpha * (a * b) one

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        ct, plan, dtype, out = self.library, self.plan, self.scalar_type, addresses[-1]
        _owner, at_alpha = host_scalars(dtype, alpha, beta, 1) if self.is_scaled else unit_scalars(dtype)
        size = dtypes.ITEMSIZE[dtype]
        first, result = (plan.handle, plan.plan, at_alpha, addresses[0]), (at_alpha + size, out, out)
        scratch = workspace if plan.workspace_bytes else 0, plan.workspace_bytes
        try:
            if self.function == "contraction":
                ct.contract(*first, addresses[1], *result, *scratch, stream)
            elif self.function == "permutation":
                ct.permute(*first, out, stream)
            elif self.function == "reduction":
                ct.reduce(*first, *result, *scratch, stream)
            elif self.function == "elementwise_binary":
                ct.elementwise_binary_execute(*first, *result, stream)
            else:
                second = at_alpha if self.scales_both else at_alpha + 2 * size, addresses[1]
                ct.elementwise_trinary_execute(*first, *second, *result, stream)
        except ct.cuTENSORError as error:
            raise _failure(ct, error) from None


def compile(problem: Problem, config: Call, device: Device, workspace_limit: int | None) -> Compiled | Declined:
    if reason := libraries.unmet("cutensor", device.target):
        return Declined(reason, always=True)
    from nvmath.bindings import cutensor as ct

    if (moved := as_moved(problem)) is not problem:
        problem, config = moved, config._replace(tensors=tuple(_tensor(moved, tensor) for tensor in moved.tensors))
    try:
        with _planning:
            plan = _Plan(problem, config, device, workspace_limit)
    except ct.cuTENSORError as error:
        failure = _failure(ct, error)
        if failure.status.endswith(_REFUSALS):
            return Declined(f"cuTENSOR answers {failure.status}")
        raise failure from None
    launch = CutensorLaunch(ct, plan, config.function, problem.dtype, bool(problem.scaling), problem.combine == "add")
    return Compiled((launch,), plan.workspace_bytes)


ENGINE = Engine(
    name="cutensor", is_gpu=True, propose=propose, compile=compile, least_setup_seconds=_PLAN_SECONDS, doubt=1.8
)
