"""The options of `contract` and `plan`, as one value from the call down to the planner."""

from typing import Any, NamedTuple

from .errors import OptionError
from .exponents import Goal
from .semirings import ORDINARY


class Options(NamedTuple):
    """builder/options.py checks what a user gave, and puts each field in the form that is noted here."""

    dtype: Any = None  # a name, or None to promote the operands' types
    casting: str = "safe"
    order: str = "C"
    optimize: Any = "auto"  # a name, False, a path as tuples, or an optimiser
    memory_limit: Any = None  # bytes, or None
    precision: str = "full"
    device: Any = None  # "auto", "cpu", "cuda" or "cuda:N"
    engine: str | None = None
    conj: Any = ()  # a tuple of positions
    tune: bool = False
    semiring: str = ORDINARY
    deterministic: bool = False  # no argument sets this: the environment does, or PyTorch's own setting
    strip_exponent: bool | Goal = False  # a part of a larger call asks for Goal.HIGH, and gets a binary exponent
    is_steady: bool = False  # a part of a call whose bits must repeat stays on its first tier


def check_choice(option: str, value: Any, allowed: tuple[Any, ...]) -> None:
    # PyTorch 2.7's compiler reads this, and cannot read a union of types.
    if not (value is None or isinstance(value, (str, bool))) or value not in allowed:
        raise OptionError(f"{option} must be one of {', '.join(map(repr, allowed))}, not {value!r:.80}")
