"""A fast einsum for NumPy, CuPy, PyTorch and JAX arrays, on NVIDIA GPUs and the CPU."""

import sys as _sys

from . import blas, distributed
from .api import pickling as _pickling  # noqa: F401  # It tells pickle how to store plans.
from .api.backend_names import abs, array, log10, max, reshape, stack, sum  # noqa: F401
from .api.blocks import BlockTensor
from .api.contraction import contract, plan
from .api.indexed.index import Index
from .api.loading import load_plan
from .api.numpy_like import einsum, matmul, tensordot, transpose
from .api.operation import Operation
from .api.plans import Plan, Step
from .api.preference import PlanPreference
from .api.profile import profile
from .api.verification import Verification, verify
from .arrays import DeviceArray, to_device
from .calls.cache import cache_clear, cache_info
from .core.descriptor import TensorDescriptor
from .core.errors import LibraryError, TensorOpsError
from .core.version import __version__
from .cuda.device import device_count
from .cuda.streams import Stream

# Pickles from release b91bee3 look for our public classes in the modules that held them then.
for _moved in ("descriptor", "verification", "builder.operation", "builder.plans", "builder.preference"):
    _sys.modules[f"{__name__}.{_moved}"] = _sys.modules[__name__]
for _moved, _now in (("errors", "core.errors"), ("builder.cache", "calls.cache")):
    _sys.modules[f"{__name__}.{_moved}"] = _sys.modules[f"{__name__}.{_now}"]

__all__ = [
    "BlockTensor",
    "DeviceArray",
    "Index",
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
    "profile",
    "tensordot",
    "to_device",
    "transpose",
    "verify",
]
