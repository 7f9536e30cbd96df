"""Working on one stream with arrays that are ready on, and freed in the order of, others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from ..arrays import DEVICE_ARRAY, HOST, ArrayAdapter, ArrayInfo
from ..cuda import lifetimes, streams


@contextmanager
def on_stream(
    stream: int, lead: ArrayAdapter, device: int, owners: Sequence[Any], arrays: Sequence[ArrayInfo]
) -> Iterator[None]:
    """Inside, `stream` comes after whatever produces the arrays, and `lead` allocates on it. They outlive the work.

    Work on the current stream of `lead` also comes before whatever another framework next does with its arrays.
    """
    present = [(owner, array.adapter) for owner, array in zip(owners, arrays) if array.device != HOST]
    homes = {adapter.home_stream(owner, device) for owner, adapter in present} - {stream}
    is_borrowed = any(not adapter.follows_current_stream and adapter is not DEVICE_ARRAY for _, adapter in present)
    at_risk = bool(homes or is_borrowed) and not streams.is_capturing(stream)
    for home in homes if at_risk else ():
        # Our own streams follow the default stream as it is, and an event there would serialise them all.
        if home != streams.DEFAULT_STREAM or not streams.is_permanent(stream):
            streams.wait_for(home, stream)
    is_current = stream == lead.current_stream(device)
    with nullcontext() if is_current else lead.allocating_on(stream, device):
        yield
    if at_risk and is_current:
        others = {adapter.current_stream(device) for _, adapter in present if adapter.follows_current_stream}
        streams.wait_for(stream, *others - {stream})
    if at_risk:
        lifetimes.hold(owners, stream)
