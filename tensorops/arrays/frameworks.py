"""PyTorch's and CuPy's arrays. Each kind is made when its first array is seen, so nothing here imports first."""

from contextlib import AbstractContextManager
from typing import Any

from .. import dtypes
from ..cuda.device import get_device
from ..errors import ArrayError, DTypeError
from ..layout import Layout
from .kind import ALIGNMENTS, HOST, LOW_BITS, Key, Kind, Maker, Placed


class TorchKind(Kind):
    name = "PyTorch"
    rank = 4
    follows_current_stream = True

    def __init__(self) -> None:
        import torch

        self._torch, self._forward_mode = torch, torch.autograd.forward_ad
        self._increment_version = torch.autograd.graph.increment_version
        if torch.version.cuda:
            # Forty times quicker than torch.cuda.current_stream().
            vars(self)["current_stream"] = torch._C._cuda_getCurrentRawStream

    def read(self, array: Any) -> tuple[Any, int, Key]:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise ArrayError(
                "a tensor requires a gradient, which tensorops cannot compute; "
                "pass tensor.detach(), or call under torch.no_grad()"
            )
        try:
            pointer = array.data_ptr()
            device = array.get_device() if array.is_cuda else array.device
            key = self, array.shape, array.stride(), array.dtype, device, pointer & LOW_BITS, array.is_conj(), array.is_neg()
        except RuntimeError as error:
            raise ArrayError(f"only dense tensors with memory of their own can be read: {error}") from None
        if not pointer and array.numel():
            raise ArrayError(f"a {type(array).__name__} on device '{array.device}' has no memory to read")
        if self._forward_mode._current_level >= 0:
            self._refuse_tangent(array)
        return array, pointer, key

    def _refuse_tangent(self, array: Any) -> None:
        if self._forward_mode.unpack_dual(array).tangent is not None:
            raise ArrayError("a tensor carries a forward-mode gradient, which tensorops cannot compute")

    def describe(self, key: Key) -> Placed:
        _, shape, strides, dtype, device, low_bits, conj, negated = key
        if not isinstance(device, int) and device.type != "cpu":
            raise ArrayError(f"a tensor is on device '{device}'; tensorops reads 'cpu' and 'cuda'")
        name = dtypes.name_of(dtype)
        byte_strides = tuple(stride * dtypes.ITEMSIZE[name] for stride in strides)
        layout = Layout(tuple(shape), byte_strides, name, ALIGNMENTS[low_bits], conj, negated)
        return Placed(self, layout, device if isinstance(device, int) else HOST)

    def maker(self, layout: Layout, device: int) -> Maker:
        torch, shape, strides = self._torch, layout.shape, layout.strides
        if not hasattr(torch, layout.dtype):
            raise DTypeError(f"the result is {layout.dtype}, which PyTorch does not have; pass dtype")
        empty, dtype = torch.empty_strided, getattr(torch, layout.dtype)
        place = torch.device("cpu") if device == HOST else torch.device("cuda", device)

        def make(stream: int) -> tuple[Any, int]:
            try:
                array = empty(shape, strides, dtype=dtype, device=place)
            except torch.cuda.OutOfMemoryError:
                raise get_device(device).out_of_memory(layout.nbytes) from None
            return array, array.data_ptr()

        return make

    def note_written(self, out: Any, owner: Any, stream: int) -> None:
        self._increment_version(out)

    def allocating_on(self, stream: int, device: int) -> AbstractContextManager[Any]:
        cuda = self._torch.cuda
        return cuda.stream(cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device))


class _RawStream:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class CuPyKind(Kind):
    name = "CuPy"
    rank = 3
    follows_current_stream = True

    def __init__(self) -> None:
        import cupy

        self._cupy = cupy

    def read(self, array: Any) -> tuple[Any, int, Key]:
        data = array.data
        pointer = data.ptr
        return array, pointer, (self, array.shape, array.strides, array.dtype, data.device_id, pointer & LOW_BITS)

    def describe(self, key: Key) -> Placed:
        _, shape, strides, dtype, device, low_bits = key
        return Placed(self, Layout(shape, strides, dtypes.name_of(dtype), ALIGNMENTS[low_bits]), device)

    def maker(self, layout: Layout, device: int) -> Maker:
        cupy, shape, strides, nbytes = self._cupy, layout.shape, layout.byte_strides, layout.nbytes
        dtype = dtypes.to_numpy(layout.dtype)

        def make(stream: int) -> tuple[Any, int]:
            try:
                data = cupy.cuda.alloc(nbytes)
            except MemoryError:
                raise get_device(device).out_of_memory(nbytes) from None
            return cupy.ndarray(shape, dtype, data, strides), data.ptr

        return make

    def current_stream(self, device: int) -> int:
        return self._cupy.cuda.get_current_stream(device).ptr

    def allocating_on(self, stream: int, device: int) -> AbstractContextManager[Any]:
        streams = self._cupy.cuda.Stream
        if hasattr(streams, "from_external"):
            return streams.from_external(_RawStream(stream))
        return self._cupy.cuda.ExternalStream(stream, device)  # CuPy 13
