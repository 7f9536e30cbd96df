"""PyTorch's tensors. The adapter is made when the first one is seen, so PyTorch is never imported first."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from itertools import accumulate, chain
from operator import attrgetter, ge
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.errors import ArrayError, DTypeError
from ..core.layout import FULL_ALIGNMENT, Layout, dense_strides
from ..core.units import round_up
from ..cuda.device import get_device
from .adapter import ALIGNMENTS, HOST, LOW_BITS, Allocator, ArrayAdapter, ArrayInfo, Column, Key, Maker
from .host import out_of_host_memory
from .torch_private import internals, loaded_torch


class TracedTensorError(ArrayError):
    """PyTorch is following this tensor, so a call that can must go through `autograd`."""


# The end of a key: aligned, not conjugated, not negated, and writable.
_PLAIN = 0, False, False, True
_name_of = cache(dtypes.name_of)
_UNTRACED_USES = "out=, beta, stream=, workspace=, constants, batches, or an Operation that is no contraction"


def _span(tensor: Any) -> float:
    """Count the elements from a tensor's first to its last. An empty tensor fits any storage."""
    if not (count := tensor.numel()):
        return -math.inf
    if tensor.is_contiguous():
        return count
    return 1 + sum([(extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride())])


def misleads_bmm(tensor: Any) -> bool:
    """Whether this is a complex tensor with two long axes of stride 1, as `unfold` makes them.

    PyTorch's `bmm` on a GPU conjugates a batch of such windows in a copy, and reads it as if it had kept their layout.
    """
    if not tensor.is_complex() or tensor.is_nested or tensor.layout is not loaded_torch().strided:
        return False
    return sum(extent > 1 and stride == 1 for extent, stride in zip(tensor.shape, tensor.stride())) > 1


def _stored(tensor: Any) -> int:
    """Count the elements from a tensor's first to the end of its storage. Sharded training frees that under views."""
    return tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()


class TorchAdapter(ArrayAdapter):
    name = "PyTorch"
    rank = 4
    follows_current_stream = has_compiled_path = True
    why_read_only = "is an inference tensor, and inference mode is off"

    def __init__(self) -> None:
        import torch

        self._torch, self._internals = torch, internals()
        self._has_cuda = bool(torch.version.cuda)
        if self._has_cuda:
            vars(self)["current_stream"] = self._internals.current_stream

    def read(self, array: Any) -> tuple[Any, int, Key]:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise TracedTensorError(
                f"a tensor requires a gradient, which cannot pass through {_UNTRACED_USES}; "
                "pass tensor.detach(), or call under torch.no_grad()"
            )
        try:
            pointer, key = self._address_and_key(array)
            stored = _stored(array)
        except RuntimeError as error:
            self._refuse_unreadable(array, error)
            raise
        if not pointer and array.numel():
            if self._internals.is_all_zeros(array):  # Autograd's stand-in for a gradient of zeros.
                return self.read(self._torch.zeros(array.shape, dtype=array.dtype, device=array.device))
            raise ArrayError(f"a {type(array).__name__} on device '{array.device}' has no memory to read")
        if stored < _span(array):
            raise ArrayError(f"a tensor of shape {tuple(array.shape)} reaches past its storage, which has been freed")
        if self._internals.may_have_tangents() and self._internals.is_forward_mode_enabled():
            self._refuse_tangent(array)
        return array, pointer, key

    def _address_and_key(self, array: Any) -> tuple[int, Key]:
        pointer, dtype, device = array.data_ptr(), array.dtype, array.get_device()
        return pointer, (
            self,
            array.shape,
            array.is_contiguous() or array.stride(),
            dtype,
            device if device >= 0 and self._has_cuda else array.device,
            pointer & LOW_BITS,
            dtype.is_complex and array.is_conj(),
            array.is_neg(),
            not array.is_inference() or self._torch.is_inference_mode_enabled(),
        )

    def _refuse_unreadable(self, array: Any, error: RuntimeError) -> None:
        """Return if the tensor can be read after all, since the error then came from a signal's handler."""
        with suppress(RuntimeError):
            self._address_and_key(array)
            array.untyped_storage()
            return
        if self._internals.is_vectorised(array):
            raise ArrayError("vectorize=True is not supported in forward mode; use torch.func") from None
        error_type = TracedTensorError if self._internals.is_transformed(array) else ArrayError
        raise error_type(f"only dense tensors with memory of their own can be read: {error}") from None

    def outline(self, array: Any) -> tuple[int, ArrayInfo]:
        try:
            return super().outline(array.detach())
        except TracedTensorError:  # Under torch.func it has no address.
            device = array.get_device() if array.is_cuda else array.device
            return id(array), self.describe((self, array.shape, array.stride(), array.dtype, device, *_PLAIN))

    def _refuse_tangent(self, array: Any) -> None:
        if self._torch.autograd.forward_ad.unpack_dual(array).tangent is not None:
            raise TracedTensorError(
                f"a tensor carries a forward-mode gradient, which cannot pass through {_UNTRACED_USES}"
            )

    def describe(self, key: Key) -> ArrayInfo:
        _, shape, strides, dtype, device, low_bits, conj, negated, writable = key
        if not isinstance(device, int) and device.type != "cpu":
            raise ArrayError(f"a tensor is on device '{device}'; tensorops reads 'cpu' and 'cuda'")
        name = _name_of(dtype)
        itemsize = dtypes.ITEMSIZE[name]
        if strides is True:
            byte_strides = dense_strides(shape, range(len(shape) - 1, -1, -1), itemsize)
        else:
            byte_strides = tuple([stride * itemsize for stride in strides])
        layout = Layout(tuple(shape), byte_strides, name, ALIGNMENTS[low_bits], conj, negated)
        return ArrayInfo(self, layout, device if isinstance(device, int) else HOST, writable)

    def allocator(self, layout: Layout, device: int) -> Allocator:
        dtype = getattr(self._torch, layout.dtype, None)
        if device == HOST:
            return Allocator(self._internals.empty_on_host, dtype, RuntimeError)
        return Allocator(self._internals.empty_on_gpu, dtype, self._torch.cuda.OutOfMemoryError)

    def maker(self, layout: Layout, device: int) -> Maker:
        torch, shape, strides = self._torch, layout.shape, layout.strides
        if not hasattr(torch, layout.dtype):
            raise DTypeError(f"the result is {layout.dtype}, which PyTorch does not have; pass dtype")
        # Whoever calls a maker has made its GPU the current one.
        empty, dtype, *_ = self.allocator(layout, device)

        def make(stream: int) -> tuple[Any, int]:
            try:
                array = empty(shape, strides, dtype)
            except torch.cuda.OutOfMemoryError:
                raise get_device(device).out_of_memory(layout.nbytes) from None
            except RuntimeError as error:  # All that PyTorch raises when the host has too little.
                raise out_of_host_memory(layout.nbytes) if "allocate memory" in str(error) else error from None
            return array, array.data_ptr()

        return make

    def read_column(self, arrays: Sequence[Any]) -> Column:
        """Each property in one pass at C speed, which is three times quicker for plain tensors on a GPU."""
        tensor, first = self._torch.Tensor, arrays[0]
        try:
            pointers = list(map(tensor.data_ptr, arrays))
            is_dense = all(map(tensor.is_contiguous, arrays))
        except RuntimeError:
            return super().read_column(arrays)
        is_plain = (
            first.is_cuda
            and not any(map(attrgetter("is_nested"), arrays))
            and len(set(map(tensor.get_device, arrays))) == len(set(map(attrgetter("dtype"), arrays))) == 1
            and not any(map(attrgetter("requires_grad"), arrays))
            and not (first.is_complex() and any(map(tensor.is_conj, arrays)))
            and not any(map(tensor.is_neg, arrays))
            and not self._internals.may_have_tangents()
            and (self._torch.is_inference_mode_enabled() or not any(map(tensor.is_inference, arrays)))
            and all(pointers)
            and all(map(ge, map(_stored, arrays), map(_span, arrays)))
        )
        if not is_plain:
            return super().read_column(arrays)
        # Flat, since thousands of live tuples would set off the garbage collector.
        ranks, extents = bytes(map(tensor.dim, arrays)), tuple(chain.from_iterable(map(attrgetter("shape"), arrays)))
        strides = is_dense or tuple(chain.from_iterable(map(tensor.stride, arrays)))
        return Column(arrays, pointers, (self, ranks, extents, strides, first.dtype, first.get_device()))

    def column_keys(self, signature: Key) -> Sequence[Key]:
        if len(signature) == 2:
            return super().column_keys(signature)
        _, ranks, extents, strides, dtype, device = signature
        axes = [slice(end - rank, end) for rank, end in zip(ranks, accumulate(ranks))]
        return [(self, extents[own], strides is True or strides[own], dtype, device, *_PLAIN) for own in axes]

    def column_maker(self, layouts: Sequence[Layout], device: int) -> Callable[[int], tuple[list[Any], Any]]:
        """Parts of one allocation, cut in few calls: a tensor of its own would cost several times as much."""
        first, count = layouts[0], len(layouts)
        if len(set(layouts)) == 1:
            pitch = round_up(first.nbytes, FULL_ALIGNMENT)
            make_stack = self.maker(
                first._replace(shape=(count, *first.shape), byte_strides=(pitch, *first.byte_strides)), device
            )

            def make_alike(stream: int) -> tuple[list[Any], Any]:
                stack, address = make_stack(stream)
                return list(stack.unbind()), address + pitch * np.arange(count)

            return make_alike
        if any(len(layout.shape) != 2 or layout != Layout.dense(layout.shape, first.dtype) for layout in layouts):
            return super().column_maker(layouts, device)
        # Matrices of one width are cut from one tall matrix.
        by_width = defaultdict(list)
        for position, layout in enumerate(layouts):
            by_width[layout.shape[1]].append(position)
        order = [position for positions in by_width.values() for position in positions]
        places, ends = np.argsort(order).tolist(), np.cumsum([layouts[position].nbytes for position in order])
        offsets = np.concatenate([[0], ends])[places]
        cuts = []
        for width, positions in by_width.items():
            heights = [layouts[position].shape[0] for position in positions]
            cuts.append(((sum(heights), width), (width, 1), int(offsets[positions[0]]) // first.itemsize, heights))
        make_block = self.maker(Layout.dense((int(ends[-1]) // first.itemsize,), first.dtype), device)

        def make(stream: int) -> tuple[list[Any], Any]:
            (block, address), pieces = make_block(stream), []
            for shape, strides, start, heights in cuts:
                pieces += block.as_strided(shape, strides, start).split_with_sizes(heights)
            return list(map(pieces.__getitem__, places)), address + offsets

        return make

    def cached_bytes(self, device: int) -> int:
        return self._torch.cuda.memory_reserved(device) - self._torch.cuda.memory_allocated(device)

    def note_all_written(self, outs: Sequence[Any], owners: Sequence[Any], stream: int) -> None:
        self._internals.mark_written(outs)

    def note_written(self, out: Any, owner: Any, stream: int) -> None:
        self._internals.mark_written((out,))

    def allocating_on(self, stream: int, device: int) -> AbstractContextManager[Any]:
        cuda = self._torch.cuda
        return cuda.stream(cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device))
