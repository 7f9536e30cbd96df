"""What an engine offers the planner, and what it compiles an offer to."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..core import dtypes
from ..core.problem import Problem
from ..core.target import Target
from ..cuda.graphs import Node


@dataclass(frozen=True)
class Candidate:
    engine: str
    name: str  # tells it from the engine's other candidates for the same problem
    seconds: float
    config: Any  # plain data for the engine's `compile`; None if `seconds` is a bound that awaits a search
    workspace_bytes: int = 0
    setup_seconds: float = 0.0  # paid once, when compiling
    tuning_only: bool = False
    is_fallback: bool = False  # the same code as another offer, in less memory; not worth timing
    keeps_bits: bool = True  # if it is a plain copy; arithmetic on the way would rewrite the payload of a NaN
    likeness: Hashable = None  # offers that share one differ so little that a brief timing takes only the first


@dataclass(frozen=True)
class Declined:
    reason: str
    always: bool = False  # for every problem: the library is missing


class DeviceScalar(NamedTuple):
    """An alpha or beta that is read when the kernel runs."""

    pointer: int
    dtype: str


class Launch:
    """One call of a kernel, a library or a NumPy loop.

    Each kind is a dataclass whose fields fix all but the addresses, the stream and the scalars,
    and name whatever must stay alive for the call.
    """

    __slots__ = ()

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        """`addresses` are the inputs' and then the output's.

        For an indirect problem each is that of a table on the device, and the tables' length comes last.
        """
        raise NotImplementedError

    @property
    def can_join_graph(self) -> bool:
        return False

    @property
    def holds_scalars(self) -> bool:
        """Whether its node in a graph holds alpha and beta."""
        return False

    def node(self, addresses: Sequence[int], workspace: int, alpha: Any, beta: Any) -> Node:
        """The same call as a node of a CUDA graph."""
        raise NotImplementedError


class Compiled(NamedTuple):
    launches: tuple[Launch, ...]
    workspace_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Engine:
    """What an engine does and can do. The planner asks these fields, and never an engine's name."""

    name: str
    is_gpu: bool
    # Takes a problem, a target and `search`. It is a pure function. Without `search` it must be quick,
    # and may give bounds in place of configs.
    propose: Callable[[Problem, Target, bool], list[Candidate] | Declined]
    # Takes a problem, a config, the device, which is current, and a limit on the workspace.
    compile: Callable[[Problem, Any, Any, int | None], Compiled | Declined]
    # Compiling any offer takes at least this long. The engine is not asked about a problem that could not repay this.
    least_setup_seconds: float = 0.0
    doubt: float = 1.3  # the factor by which its predicted times are often off, either way
    fuses_steps: bool = False  # it takes problems that have `stages`
    offer_to_merge: Callable[[Problem], Candidate | None] | None = None  # for a tiny step, as a part of a run
    wants_matrices: bool = False  # copies that shape a step into matrices may make it quicker
    takes_tables: bool = False  # it takes `indirect` problems
    adds_in_place: bool = False  # the output of an elementwise step may be its first input
    is_precompiled: bool = False  # an offer of it is ready at once, so timing it adds little to a plan's wait
    runs_passes: bool = False  # the passes of engines/passes/ need it on its device
    joins_graphs: bool = False  # its launches can be nodes of a CUDA graph


def host_scalars(dtype: str, *values: Any) -> tuple[np.ndarray, int]:
    """Numbers side by side in host memory: their owner, and the first one's address."""
    array = np.array(values, dtypes.to_numpy(dtype))
    return array, array.ctypes.data


@cache
def unit_scalars(dtype: str) -> tuple[np.ndarray, int]:
    """1, 0 and 1, for a call that does not scale."""
    return host_scalars(dtype, 1, 0, 1)


def soft_max(*seconds: float, sharpness: float = 3.0) -> float:
    """Limits overlap, but not perfectly: near a tie the time exceeds each of them."""
    return sum(time**sharpness for time in seconds) ** (1 / sharpness)


def uncached_share(problem: Problem, target: Target) -> float:
    """Tensors that fit the L2 cache stay there from call to call, so fewer bytes come from memory."""
    return min(1.0, 0.3 + problem.bytes_moved / (2 * target.cache_bytes))


def multiply_adds(problem: Problem) -> float:
    """Real ones."""
    return problem.flops / 2 * (4 if dtypes.is_complex(problem.dtype) else 1)


def sums_in_int32(problem: Problem) -> bool:
    """Whether products of int8 may be summed as matrix units do: wrapping as the result does, or never overflowing."""
    return problem.dtype == "int32" or (problem.dtype == "float32" and problem.volume(problem.summed) < 2**17)


def matrix_type(problem: Problem) -> str:
    """The type in which a library's matrix units would multiply."""
    if problem.dtype in ("float32", "complex64"):
        stored = problem.inputs[0].dtype
        cheaper = {"tf32": "tf32", "bf16": "bfloat16", "fp16": "float16"}
        return stored if stored in (*dtypes.HALVES, "int8") else cheaper.get(problem.precision, problem.dtype)
    return problem.inputs[0].dtype


# cudaDataType, which cuTENSOR and cuBLAS share.
CUDA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "complex64": 4, "complex128": 5, "bfloat16": 14}
