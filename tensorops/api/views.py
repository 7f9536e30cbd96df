"""Splitting and merging axes without moving an element. torch.compile traces this code, so it stays plain."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arrays import NUMPY, DeviceArray, read_one
from ..arrays.torch_private import loaded_torch
from ..core.descriptor import TensorDescriptor
from ..core.errors import ArrayError, ShapeError
from ..core.groups import Axes, cut, show
from ..core.layout import axis_order, dense_strides


def _is_tensor(array: Any) -> bool:
    return (torch := loaded_torch()) is not None and isinstance(array, torch.Tensor)


def _reshapes_itself(array: Any) -> bool:
    if _is_tensor(array) or type(array) is np.ndarray or hasattr(type(array), "_is_stand_in"):
        return True
    return isinstance(
        array, (getattr(sys.modules.get("cupy"), "ndarray", ()), getattr(sys.modules.get("jax"), "Array", ()))
    )


def shape_of(array: Any) -> tuple[int, ...]:
    if _reshapes_itself(array) or isinstance(array, (DeviceArray, TensorDescriptor)):
        return tuple(array.shape)
    shape = getattr(array, "shape", None)
    if isinstance(shape, tuple) and all(type(extent) is int for extent in shape):
        return tuple(shape)  # Reading a lazy array would compute it.
    return read_one(array)[2].layout.shape


def split_strides(axes: Axes, strides: Sequence[int]) -> list[int]:
    """The stride of each mode, given that of each axis."""
    pieces = zip(cut(axes.extents, axes.counts), strides)
    return [stride for own, unit in pieces for stride in dense_strides(own, axis_order(len(own), "C"), unit)]


def split(array: Any, axes: Axes, role: str) -> Any:
    """A view of an array or a descriptor, with an axis for each mode. Any strides allow one."""
    shape = shape_of(array)
    if shape != axes.shape:
        raise ShapeError(f"{role} has shape {shape} but {show(axes.groups)!r:.200} has {axes.shape}")
    if shape == axes.extents:
        return array
    if _reshapes_itself(array):
        return array.reshape(axes.extents)
    if isinstance(array, DeviceArray):
        return array._view(axes.extents, split_strides(axes, array.strides))
    if isinstance(array, TensorDescriptor):
        strides = split_strides(axes, array.strides)
        view = TensorDescriptor(axes.modes, axes.extents, array._dtype, strides=strides, alignment=array.alignment)
        return view.conj() if array.conjugated else view
    owner, _, info = read_one(array)
    if info.adapter is not NUMPY:
        raise ArrayError(
            f"{role} is a {type(array).__name__}, which has no view with the axes of {show(axes.groups)!r:.200} split; "
            "pass an array of NumPy, PyTorch, CuPy or JAX"
        )
    plain = owner.reshape(axes.extents)
    plain.flags.writeable = info.writable  # What is written to a list's copy would be lost.
    return plain


def merged(array: Any, axes: Axes) -> Any:
    """The reverse of `split`, for a result whose modes lie together as their groups do."""
    if axes.shape == axes.extents:
        return array
    if not _is_tensor(array) and isinstance(array, DeviceArray):
        pieces = cut(list(zip(axes.extents, array.strides)), axes.counts)
        return array._view(axes.shape, [min((stride for n, stride in own if n > 1), default=1) for own in pieces])
    return array.reshape(axes.shape)


def transposed(array: Any) -> Any:
    if _is_tensor(array):
        return array.permute(tuple(range(array.ndim - 1, -1, -1)))
    return array._view(array.shape[::-1], array.strides[::-1]) if isinstance(array, DeviceArray) else array.T
