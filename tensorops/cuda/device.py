"""Finding GPUs, and working in a GPU's primary context, which the frameworks share."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from ..core import cards, needs
from ..core.errors import DeviceError, LibraryError, OptionError, OutOfMemoryError
from ..core.process_limits import free_host_bytes
from ..core.target import Library, Target, Version
from ..core.units import format_bytes

_AFTER_FORK = "CUDA cannot be used in a process forked after CUDA started; start processes with the 'spawn' method"
# A large copy reaches this share of the data sheet's bandwidth on an H100 and an H200.
_COPY_EFFICIENCY = 0.89
_UNTOLD_CLOCK_HZ = 1e9

_devices: dict[int, "Device"] = {}
_lock = threading.Lock()
_forked = False


@cache
def driver() -> Any:
    from cuda.bindings import driver

    return driver


def check(reply: tuple[Any, ...]) -> Any:
    """The value of a driver call, which answers (status, value)."""
    if reply[0]:
        raise LibraryError("the CUDA driver", reply[0].name)
    return reply[-1]


@cache
def driver_only() -> Target:
    """A target with no card, which tells the versions of the driver and its bindings as far as they are installed."""
    version, bindings = 0, Library("bindings")
    with suppress(ImportError, RuntimeError):
        built_for = driver().CUDA_VERSION
        bindings = Library("bindings", _version(built_for), built_for // 1000)
        version = check(driver().cuDriverGetVersion())
    return Target("", 0, 0, 0, 0, 0, driver=_version(version) if version else (), libraries=(bindings,))


def _version(number: int) -> Version:
    return number // 1000, number % 1000 // 10


@cache
def survey() -> tuple[int, str]:
    """The number of GPUs, and why there are none if so."""
    if _forked:
        return 0, _AFTER_FORK
    if reason := needs.unmet("gpu", driver_only()):
        return 0, reason
    try:
        (status,) = driver().cuInit(0)
    except RuntimeError:
        return 0, "no NVIDIA driver was found"
    if status:
        return 0, _AFTER_FORK if status.name == "CUDA_ERROR_NOT_INITIALIZED" else f"the driver reports {status.name}"
    status, count = driver().cuDeviceGetCount()
    return (0, f"the driver reports {status.name}") if status else (count, "the driver lists no device")


def device_count() -> int:
    """The number of GPUs that tensorops can use; 0 without a driver."""
    return survey()[0]


def is_started() -> bool:
    return bool(_devices)


def get_device(index: int) -> "Device":
    if index not in _devices:
        count, reason = survey()
        if not count:
            raise DeviceError(f"no GPU can be used: {reason}")
        if index >= count:
            raise DeviceError(f"there is no cuda:{index}: this machine has {count} GPU(s)")
        with _lock:
            if index not in _devices:
                _devices[index] = Device(index)
    return _devices[index]


def current_index() -> int:
    """The GPU that this thread last selected, through any framework."""
    if not device_count():
        return 0
    status, device = driver().cuCtxGetDevice()
    return 0 if status else int(device)


def parse_device(device: Any) -> str:
    """One of "auto", "cpu", "cuda" and "cuda:N"."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", str(device)):
        raise OptionError(f"device must be 'auto', 'cpu', 'cuda' or such as 'cuda:1', not {device!r:.80}")
    return str(device)


def is_missing_gpu(device: str) -> bool:
    """Whether a checked `device` option names a GPU that is not here."""
    return device.startswith("cuda") and (gpu_index(device) if ":" in device else 0) >= device_count()


def gpu_index(device: str) -> int:
    return int(device.partition(":")[2] or current_index())


def get_gpu(device: Any) -> "Device":
    if not parse_device(device).startswith("cuda"):
        raise OptionError(f"device must be 'cuda' or such as 'cuda:1' here, not {device!r}")
    return get_device(gpu_index(str(device)))


def _forget_devices() -> None:
    global _forked
    _forked = _forked or bool(_devices)
    for device in _devices.values():
        device.usable = False
    _devices.clear()
    survey.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_devices)


class Device:
    def __init__(self, index: int) -> None:
        api = driver()
        self.index, self.usable = index, True
        self.handle = check(api.cuDeviceGet(index))
        self._context = check(api.cuDevicePrimaryCtxRetain(self.handle))
        self.context_address, self._current_context = int(self._context), api.cuCtxGetCurrent
        self.total_bytes: int = check(api.cuDeviceTotalMem(self.handle))
        self.target = self._describe()
        self._shares_host_memory = bool(self._attribute("INTEGRATED"))

    def _attribute(self, name: str) -> int:
        code = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return check(driver().cuDeviceGetAttribute(code, self.handle))

    def _describe(self) -> Target:
        attribute = self._attribute
        architecture = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        processors = attribute("MULTIPROCESSOR_COUNT")
        by_the_driver = 2e3 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        return Target(
            name=check(driver().cuDeviceGetName(128, self.handle)).split(b"\0")[0].decode(),
            architecture=architecture,
            processors=processors,
            clock_hz=1e3 * attribute("CLOCK_RATE") or _UNTOLD_CLOCK_HZ,
            bytes_per_second=_COPY_EFFICIENCY * cards.peak_bytes_per_second(architecture, processors, by_the_driver),
            cache_bytes=attribute("L2_CACHE_SIZE"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            driver=driver_only().driver,
            has_memory_pools=bool(attribute("MEMORY_POOLS_SUPPORTED")),
        )

    def enter(self) -> bool:
        """Make this GPU current. If the answer is true, `leave` must follow."""
        if not self.usable:
            raise DeviceError(_AFTER_FORK)
        if int(self._current_context()[1]) == self.context_address:
            return False
        check(driver().cuCtxPushCurrent(self._context))
        return True

    def leave(self) -> None:
        check(driver().cuCtxPopCurrent())

    @contextmanager
    def current(self) -> Iterator[None]:
        entered = self.enter()
        try:
            yield
        finally:
            if entered:
                self.leave()

    def free_bytes(self) -> int:
        with self.current():
            status, free, _total = driver().cuMemGetInfo()
        check((status, free))
        # Where the GPU shares the host's memory, the driver counts cached files as used, though they would give way.
        return min(free_host_bytes(), self.total_bytes) if self._shares_host_memory else free

    def out_of_memory(self, needed_bytes: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{format_bytes(needed_bytes)} are needed on cuda:{self.index} but {format_bytes(self.free_bytes())} "
            "are free; release other arrays, or pass memory_limit"
        )
