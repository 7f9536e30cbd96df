"""Every error derives from TensorOpsError and from the built-in that NumPy would raise."""

from collections.abc import Iterator
from contextlib import contextmanager


class TensorOpsError(Exception):
    """The base of all errors that tensorops raises."""


class SubscriptError(TensorOpsError, ValueError):
    """The subscripts are malformed, or do not fit the operands."""


class ModeTypeError(SubscriptError, TypeError):
    """Something else stands where a mode, or a list of modes, should."""


class ShapeError(TensorOpsError, ValueError):
    """Extents or strides disagree."""


class OptionError(TensorOpsError, ValueError):
    """An option has a value that cannot be used."""


class DTypeError(TensorOpsError, TypeError):
    """A type is not numeric, or a cast is not allowed."""


class ArrayError(TensorOpsError, TypeError, ValueError):
    """An array cannot be read or written where it lies."""


class ArgumentError(TensorOpsError, TypeError, ValueError):
    """A planned function is called with other arguments than those it was planned for."""


class DomainError(TensorOpsError, ValueError):
    """An operand holds a value that the semiring does not take."""


class PositionError(TensorOpsError, IndexError):
    """An index holds a position outside its axis."""


class UnsupportedError(TensorOpsError, ValueError):
    """Every permitted engine declined the problem, or a function does what no plan can."""


class PlanFileError(TensorOpsError, ValueError):
    """A saved plan is damaged, or is from a later release."""


class OutOfMemoryError(MemoryError, TensorOpsError):  # In the other order, Dask cannot send it from a worker.
    """The work does not fit the device, or memory_limit."""


class DeviceError(TensorOpsError, RuntimeError):
    """The GPU that was asked for cannot be used."""


class LibraryError(TensorOpsError, RuntimeError):
    """A CUDA library failed: `library` names it, and `status` is the name of its status code."""

    def __init__(self, library: str, status: str, detail: str = "") -> None:
        super().__init__(library, status, detail)
        self.library, self.status, self.detail = library, status, detail

    def __str__(self) -> str:
        return f"{self.library} failed with {self.status}" + (f": {self.detail}" if self.detail else "")


@contextmanager
def unless_the_system_refuses() -> Iterator[None]:
    """Suppress the OSError of a system call. One with no errno is passed on: a signal's handler has raised it."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
