"""A fast einsum for NumPy, CuPy, PyTorch and JAX arrays, on NVIDIA GPUs and the CPU."""

from . import blas, distributed
from .api import contract, plan
from .arrays import DeviceArray, to_device
from .builder.cache import cache_clear, cache_info
from .builder.loading import load_plan
from .builder.operation import Operation
from .builder.plans import Plan, Step
from .builder.preference import PlanPreference
from .cuda.device import device_count
from .cuda.streams import Stream
from .descriptor import TensorDescriptor
from .errors import LibraryError, TensorOpsError
from .numpy_like import einsum, matmul, tensordot, transpose
from .verification import Verification, verify
from .version import __version__

__all__ = [
    "DeviceArray",
    "LibraryError",
    "Operation",
    "Plan",
    "PlanPreference",
    "Step",
    "Stream",
    "TensorDescriptor",
    "TensorOpsError",
    "Verification",
    "__version__",
    "blas",
    "cache_clear",
    "cache_info",
    "contract",
    "device_count",
    "distributed",
    "einsum",
    "load_plan",
    "matmul",
    "plan",
    "tensordot",
    "to_device",
    "transpose",
    "verify",
]
