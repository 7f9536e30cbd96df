"""DLPack capsules of device memory. cuda.core 1.2 could do this but for bfloat16, which it does not export."""

import ctypes
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.errors import ArrayError, DTypeError
from ..core.layout import Layout

# Device types: ordinary and pinned host memory; device and managed memory.
HOST_DEVICES, GPU_DEVICES = (1, 3), (2, 13)
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5}
_NAMES = {(_TYPE_CODES.get(name.rstrip("0123456789"), 6), 8 * size): name for name, size in dtypes.ITEMSIZE.items()}
_CODES = {name: code for (code, _), name in _NAMES.items()}
_VERSIONED, _VERSIONED_HEADER_BYTES, _FLAGS_OFFSET, _READ_ONLY_OR_COPY = b"dltensor_versioned", 32, 24, 3

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset_bytes", ctypes.c_uint64),
    )


def _open(capsule: Any) -> tuple[_Tensor, int]:
    """The capsule's tensor and its flags."""
    name = _name_of(capsule)
    address = _address_of(capsule, name)
    if name != _VERSIONED:
        return _Tensor.from_address(address), 0
    flags = ctypes.c_uint64.from_address(address + _FLAGS_OFFSET).value
    return _Tensor.from_address(address + _VERSIONED_HEADER_BYTES), flags


def borrow(array: Any, stream: int | None) -> tuple[Any, int, Layout, bool]:
    """A capsule that holds the array's memory, its address, its layout, and whether it may be written."""
    try:
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # The protocol's way to find a producer from before its version 1.
            capsule = array.__dlpack__(stream=stream)
    except BufferError as error:
        raise ArrayError(f"a {type(array).__name__} would not lend its memory: {error}") from None
    tensor, flags = _open(capsule)
    if tensor.lanes != 1 or (tensor.code, tensor.bits) not in _NAMES:
        raise DTypeError(f"type {getattr(array, 'dtype', f'of DLPack code {tensor.code}')} is not supported")
    layout = Layout.dense(tensor.shape[: tensor.rank], _NAMES[tensor.code, tensor.bits])
    if tensor.strides:
        layout = layout._replace(
            byte_strides=tuple(stride * layout.itemsize for stride in tensor.strides[: tensor.rank])
        )
    return capsule, tensor.data + tensor.offset_bytes, layout, not flags & _READ_ONLY_OR_COPY


class _Memory:
    def __init__(self, owner: Any, pointer: int, layout: Layout) -> None:
        typestr = np.dtype("uint16" if layout.dtype == "bfloat16" else layout.dtype).str
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (pointer, False),
            "shape": layout.shape,
            "strides": layout.byte_strides,
            "typestr": typestr,
        }


def lend(owner: Any, pointer: int, layout: Layout, device: tuple[int, int], max_version: Any) -> Any:
    """A capsule that keeps `owner` alive. NumPy makes it, never touching the memory, so that its deleter is C's."""
    array = np.asarray(_Memory(owner, pointer, layout))
    capsule = array.__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    (tensor.device_type, tensor.device_index), tensor.code = device, _CODES[layout.dtype]
    return capsule
