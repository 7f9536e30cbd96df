"""Events that keep the time, for timing work on a stream while nobody waits."""

from . import lifetimes
from .device import Device, check, driver


class Event:
    """It is recorded on the stream as it is made. The device must be current."""

    def __init__(self, stream: int, device: Device) -> None:
        self.handle = check(driver().cuEventCreate(driver().CUevent_flags.CU_EVENT_BLOCKING_SYNC))
        lifetimes.free_with(self, device, driver().cuEventDestroy, self.handle)
        check(driver().cuEventRecord(self.handle, stream))


def seconds_between(start: Event, end: Event) -> float:
    """Waits until the stream has reached `end`."""
    check(driver().cuEventSynchronize(end.handle))
    return 1e-3 * check(driver().cuEventElapsedTime(start.handle, end.handle))
