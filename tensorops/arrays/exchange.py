"""Arrays reached through DLPack or __cuda_array_interface__, JAX's among them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.errors import ArrayError
from ..core.layout import Layout
from ..cuda import memory, streams
from ..cuda.device import current_index, get_device
from . import dlpack
from .adapter import ALIGNMENTS, HOST, LOW_BITS, ArrayAdapter, ArrayInfo, Key, Maker
from .device_array import DEVICE_ARRAY
from .host import NUMPY, refuse_loss
from .torch_adapter import TracedTensorError


def locate(buffer: Any) -> tuple[int, int]:
    """The device and address of a buffer whose layout is known, and which is ready on the caller's stream."""
    capsule = buffer.__dlpack__()
    tensor, _ = dlpack._open(capsule)
    return HOST if tensor.device_type in dlpack.HOST_DEVICES else tensor.device_index, tensor.data + tensor.offset_bytes


class ExchangeAdapter(ArrayAdapter):
    """Reading one makes the default stream wait for its producer. Results are NumPy arrays or DeviceArrays."""

    name = "DLPack"

    def read(self, array: Any) -> tuple[Any, int, Key]:
        refuse_loss(array)  # A wrapper, such as Pint's, may lend the protocols of the array inside it.
        if not hasattr(array, "__dlpack_device__"):
            return self._read_interface(array)
        device_type, index = array.__dlpack_device__()
        if device_type in dlpack.HOST_DEVICES:
            return self._read_host(array)
        if device_type not in dlpack.GPU_DEVICES:
            raise ArrayError(f"a {type(array).__name__} is on DLPack device type {device_type}, not the CPU or CUDA")
        with get_device(index).current():
            capsule, pointer, layout, writable = dlpack.borrow(array, streams.LEGACY_STREAM)
        return self._keyed((array, capsule), pointer, layout, index, writable)

    def _read_host(self, array: Any) -> tuple[Any, int, Key]:
        return NUMPY.read(np.from_dlpack(array))

    def _read_interface(self, array: Any) -> tuple[Any, int, Key]:
        interface = array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise ArrayError(f"a {type(array).__name__} would lose its mask")
        (pointer, read_only), dtype = interface["data"], np.dtype(interface["typestr"])
        layout = Layout.dense(interface["shape"], dtypes.name_of(dtype))._replace(swapped=not dtype.isnative)
        if interface.get("strides") is not None:
            layout = layout._replace(byte_strides=tuple(interface["strides"]))
        index = get_device(current_index()).index
        index = memory.device_of(pointer) if pointer else index
        if interface.get("stream") is not None:
            with get_device(index).current():
                streams.wait_for(interface["stream"], streams.DEFAULT_STREAM)
        return self._keyed(array, pointer, layout, index, not read_only)

    def _keyed(self, owner: Any, pointer: int, layout: Layout, device: int, writable: bool) -> tuple[Any, int, Key]:
        return owner, pointer, (self, layout._replace(alignment=ALIGNMENTS[pointer & LOW_BITS]), device, writable)

    def describe(self, key: Key) -> ArrayInfo:
        return ArrayInfo(*key)

    def maker(self, layout: Layout, device: int) -> Maker:
        return (NUMPY if device == HOST else DEVICE_ARRAY).maker(layout, device)

    def home_stream(self, owner: Any, device: int) -> int:
        return streams.DEFAULT_STREAM

    def adopt(self, result: Any, stream: int) -> None:
        DEVICE_ARRAY.adopt(result, stream)

    def note_written(self, out: Any, owner: Any, stream: int) -> None:
        # The protocols have no way to make the array's own stream wait, so the host must.
        streams.synchronize(stream)


class JaxAdapter(ExchangeAdapter):
    name = "JAX"
    rank = 2
    c_order_only = True

    def __init__(self) -> None:
        import jax

        self._jax = jax
        self._fences: dict[Any, Callable[[], None]] = {}

    def read(self, array: Any) -> tuple[Any, int, Key]:
        if isinstance(array, self._jax.core.Tracer):
            raise TracedTensorError(
                "a JAX tracer has no data, so under jit, grad and vmap only a contraction can be called, with no "
                "out=, beta, stream=, workspace= or batch; do anything else outside jit, and plan from descriptors"
            )
        if len(array.devices()) != 1:
            raise ArrayError("a JAX array is spread over several devices; gather it with jax.device_put")
        owner, pointer, (_, layout, device, _) = super().read(array)
        return owner, pointer, (self, layout, device, False)

    def _read_host(self, array: Any) -> tuple[Any, int, Key]:
        owner, pointer, key = NUMPY.read(np.asarray(array))
        return self._keyed(owner, pointer, NUMPY.describe(key).layout, HOST, False)

    def finish(self, result: Any) -> Any:
        if isinstance(result, np.ndarray):
            return self._jax.device_put(result, self._jax.devices("cpu")[0])
        array = self._jax.dlpack.from_dlpack(result)
        (device,) = array.devices()
        if device not in self._fences:
            self._fences[device] = self._fence(device)
        result._memory.free_after(self._fences[device])
        return array

    def _fence(self, device: Any) -> Callable[[], None]:
        """A function that returns once JAX has done all that it has queued on the device.

        JAX may drop an array while its work on it is only queued, and does not tell the stream of that work.
        It has one such stream for each device, so a tiny computation ends after all the earlier ones.
        """
        jax = self._jax
        with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
            flag = jax.device_put(np.zeros((), bool), device)
            flip = jax.jit(jax.lax.bitwise_not).lower(flag).compile()

        def wait() -> None:
            with suppress(RuntimeError):  # JAX has failed or has shut down, so it reads nothing any more.
                flip(flag).block_until_ready()

        return wait


EXCHANGE = ExchangeAdapter()
