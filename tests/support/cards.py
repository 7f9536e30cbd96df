"""Cards as their drivers describe them, and a driver that stands in for theirs."""

from types import SimpleNamespace
from unittest.mock import patch

from tensorops.core.target import Target
from tensorops.cuda import device

# The name, architecture, multiprocessors, MHz, the memory's MHz and bits, and the second-level cache in MiB.
CARDS = {
    "T4": ("Tesla T4", 75, 40, 1590, 5001, 256, 4),
    "A100": ("NVIDIA A100-SXM4-80GB", 80, 108, 1410, 1593, 5120, 40),
    "3060": ("NVIDIA GeForce RTX 3060", 86, 28, 1777, 7501, 192, 2),
    "Orin": ("Orin", 87, 16, 1300, 1300, 128, 4),
    "L4": ("NVIDIA L4", 89, 58, 2040, 6251, 192, 48),
    "L40S": ("NVIDIA L40S", 89, 142, 2520, 9001, 384, 96),
    "4090": ("NVIDIA GeForce RTX 4090", 89, 128, 2520, 10501, 384, 72),
    "H100": ("NVIDIA H100 80GB HBM3", 90, 132, 1980, 2619, 5120, 50),
    "H200": ("NVIDIA H200", 90, 132, 1980, 3201, 6016, 50),
    "H800": ("NVIDIA H800", 90, 132, 1980, 2619, 5120, 50),
    "H20": ("NVIDIA H20-3e", 90, 78, 1980, 3201, 6016, 60),
    "B200": ("NVIDIA B200", 100, 148, 1965, 3996, 7680, 126),
    "Thor": ("NVIDIA Thor", 110, 20, 1049, 0, 0, 32),
    "5090": ("NVIDIA GeForce RTX 5090", 120, 170, 2407, 14001, 512, 96),
    "GB10": ("NVIDIA GB10", 121, 48, 2418, 8533, 256, 24),
    "unlisted": ("NVIDIA Next", 130, 30, 0, 0, 0, 8),
}
INTEGRATED = ("Orin", "Thor", "GB10")
SHARED_KIB = {75: 64, 80: 164, 87: 164, 90: 228, 100: 228, 110: 228}
TOTAL_BYTES, FREE_BYTES = 64 * 2**30, 20 * 2**30


class OwnNames:
    def __getattr__(self, name):
        return name.removeprefix("CU_DEVICE_ATTRIBUTE_")


def driver_of(card):
    name, architecture, processors, mhz, memory_mhz, bits, cache_mib = CARDS[card]
    attributes = {
        "COMPUTE_CAPABILITY_MAJOR": architecture // 10,
        "COMPUTE_CAPABILITY_MINOR": architecture % 10,
        "MULTIPROCESSOR_COUNT": processors,
        "CLOCK_RATE": 1000 * mhz,
        "MEMORY_CLOCK_RATE": 1000 * memory_mhz,
        "GLOBAL_MEMORY_BUS_WIDTH": bits,
        "L2_CACHE_SIZE": cache_mib * 2**20,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": SHARED_KIB.get(architecture, 100) * 1024,
        "MEMORY_POOLS_SUPPORTED": 1,
        "INTEGRATED": card in INTEGRATED,
    }
    return SimpleNamespace(
        CUdevice_attribute=OwnNames(),
        cuDeviceGet=lambda index: (0, index),
        cuDevicePrimaryCtxRetain=lambda handle: (0, 1),
        cuCtxGetCurrent=lambda: (0, 1),
        cuDeviceTotalMem=lambda handle: (0, TOTAL_BYTES),
        cuMemGetInfo=lambda: (0, FREE_BYTES, TOTAL_BYTES),
        cuDeviceGetName=lambda size, handle: (0, name.encode().ljust(size, b"\0")),
        cuDeviceGetAttribute=lambda code, handle: (0, attributes[code]),
    )


def driven_by(card):
    """A context in which a new Device is that card."""
    api, no_card = driver_of(card), Target("", 0, 0, 0, 0, 0, driver=(13, 0))
    return patch.multiple(device, driver=lambda: api, driver_only=lambda: no_card)


def target_of(card):
    with driven_by(card):
        return device.Device(0).target
