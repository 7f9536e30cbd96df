"""The one table of what each feature needs of a GPU, of its driver and of NVIDIA's libraries."""

from collections.abc import Collection
from typing import NamedTuple

from .target import Library, Target, Version

LIBRARY_NAMES = {"bindings": "cuda-bindings", "nvrtc": "NVRTC", "cublas": "cuBLAS", "cutensor": "cuTENSOR"}
INSTALL_HINT = "install tensorops with its cu13 extra (cu12 for a CUDA 12 driver)"
# The libraries of CUDA 13 have no code for cards before this one.
_OLDEST_CARD_OF_CUDA_13 = 75


class Need(NamedTuple):
    title: str
    architecture: int = 0
    driver: Version = (12, 0)
    library: str = ""
    version: Version = ()
    memory_pools: bool = False
    # With these, the row says which steps an engine declines: all of them, or those that have a tensor of this type.
    engines: tuple[str, ...] = ()
    dtype: str = ""
    only_that_card: bool = False  # later ones lack the feature too


NEEDS = {
    "gpu": Need("any use of a GPU", library="bindings", version=(12, 8)),
    "own memory": Need("a DeviceArray, or a host array's copy on the GPU", memory_pools=True),
    # The kernels' arguments are __grid_constant__, and NVRTC is given --minimal.
    "kernels": Need("the kernel engine", 70, library="nvrtc", version=(12, 4), engines=("kernels",)),
    # They copy with cp.async, and multiply with mma.sync in shapes that older cards lack.
    "tiled kernels": Need("a kernel written for one shape", 80),
    "warpgroups": Need("a kernel on Hopper's own instructions", 90, only_that_card=True),
    # A graph's edges carry data that lets a kernel start while its predecessor is finishing.
    "overlap in graphs": Need("overlapping the kernels of a graph", 90, (12, 3)),
    "cublas": Need("the cuBLAS engine", 50, library="cublas", version=(12, 0), engines=("cublas",)),
    "int8 in cublas": Need("int8 in cuBLAS", 61, engines=("cublas",), dtype="int8"),
    # On older cards cuTENSOR can return zeros and report success.
    "cutensor": Need("the cuTENSOR engine", 75, library="cutensor", version=(2, 8), engines=("cutensor",)),
    "bfloat16 in libraries": Need(
        "bfloat16 in cuBLAS or cuTENSOR", 80, engines=("cublas", "cutensor"), dtype="bfloat16"
    ),
}


def show(version: Version) -> str:
    return ".".join(map(str, version))


def unmet(feature: str, target: Target) -> str | None:
    """Why the target cannot have the feature, with what would help. What the target does not tell counts as met."""
    need = NEEDS[feature]
    if need.only_that_card and target.architecture not in (0, need.architecture):
        return f"{need.title} needs a card of sm_{need.architecture}, and this one is sm_{target.architecture}"
    if 0 < target.architecture < need.architecture:
        return f"{need.title} needs a card of sm_{need.architecture} or later, and this one is sm_{target.architecture}"
    if target.driver and target.driver < need.driver:
        return (
            f"{need.title} needs a driver for CUDA {show(need.driver)} or later, and this one is for "
            f"{show(target.driver)}; update the NVIDIA driver"
        )
    if need.memory_pools and not target.has_memory_pools:
        return f"{need.title} needs stream-ordered memory pools, which this GPU lacks; pass PyTorch or CuPy arrays"
    library = next((library for library in target.libraries if library.name == need.library), None)
    return _unfit(library, need.version, target) if library else None


def declined(engine: str, types: Collection[str], target: Target) -> str | None:
    """Why the engine must decline a step on tensors of these types, if it must."""
    rows = (name for name, need in NEEDS.items() if engine in need.engines and need.dtype in ("", *types))
    return next(filter(None, (unmet(name, target) for name in rows)), None)


def _unfit(library: Library, least: Version, target: Target) -> str | None:
    name, is_old_card = LIBRARY_NAMES[library.name], 0 < target.architecture < _OLDEST_CARD_OF_CUDA_13
    extra = "cu12" if is_old_card or (target.driver and target.driver < (13,)) else "cu13"
    install = f"install tensorops with its {extra} extra" if target.driver else INSTALL_HINT
    if not library.version:
        return f"{name} was not found; {install}"
    found = f"{name} {show(library.version)}"
    if library.version < least:
        return f"{found} is too old, since {show(least)} or later is needed; {install}"
    if target.driver and library.cuda > target.driver[0]:
        return (
            f"{found} is for CUDA {library.cuda}, and the driver for {show(target.driver)}; "
            f"update the NVIDIA driver, or {install} in a fresh environment"
        )
    if library.cuda >= 13 and is_old_card and library.name != "bindings":
        return f"{found} is for CUDA {library.cuda}, which dropped sm_{target.architecture}; {install}"
    if library.architectures and target.is_gpu and target.architecture not in library.architectures:
        return f"{found} does not know sm_{target.architecture}; upgrade {name}"
    return None
