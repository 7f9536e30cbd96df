"""Checking the options that a user gave. Everything below takes them as checked."""

import operator
import os
import sys
from collections.abc import Hashable
from typing import Any, cast

from .. import caches
from ..core import dtypes, semirings
from ..core.errors import OptionError
from ..core.options import Options, check_choice
from ..core.units import parse_bytes
from ..cuda.device import parse_device
from ..engines import ENGINES
from ..planner import paths

PRECISIONS = ("full", "tf32", "bf16", "fp16")
DEVICE_VARIABLE, DETERMINISTIC_VARIABLE = "TENSOROPS_DEVICE", "TENSOROPS_DETERMINISTIC"


def is_deterministic() -> bool:
    torch = sys.modules.get("torch")
    is_implied = torch is not None and torch.are_deterministic_algorithms_enabled()
    return is_implied or os.environ.get(DETERMINISTIC_VARIABLE, "0") not in ("", "0")


def checked(given: Options, operand_count: int) -> Options:
    """The same options in their one hashable form. Checking them again changes nothing."""
    check_choice("casting", given.casting, dtypes.CASTINGS)
    check_choice("order", given.order, ("C", "F", "any"))
    check_choice("precision", given.precision, PRECISIONS)
    check_choice("engine", given.engine, (None, *ENGINES))
    check_choice("tune", given.tune, (False, True))
    check_choice("strip_exponent", given.strip_exponent, (False, True))
    if given.strip_exponent and given.tune:
        raise OptionError("strip_exponent=True cannot be tuned")
    semirings.named(given.semiring)
    deterministic = given.deterministic or is_deterministic()
    return given._replace(
        deterministic=deterministic,
        tune=given.tune and not deterministic,
        dtype=None if given.dtype is None else dtypes.name_of(given.dtype),
        optimize=paths.frozen(given.optimize),
        memory_limit=None if given.memory_limit is None else parse_bytes(given.memory_limit, "memory_limit"),
        device=_device(given.device, given.engine),
        conj=positions_of(given.conj, "conj", operand_count),
    )


def checked_once(given: tuple[Any, ...], operand_count: int) -> Options:
    """`checked`, for every call of `contract`. Its path and its positions must already be tuples of integers."""
    try:
        return _remembered(os.environ.get(DEVICE_VARIABLE), is_deterministic(), operand_count, *given)
    except TypeError:
        for option, value in zip(Options._fields, given):
            if not isinstance(value, Hashable):
                raise OptionError(f"{option} cannot be {value!r:.80}") from None
        return checked(Options(*given), operand_count)


@caches.bounded(256, typed=True)  # Typed, since True is refused where 1 is not.
def _remembered(default_device: str | None, deterministic: bool, operand_count: int, *given: Any) -> Options:
    return checked(Options(*given), operand_count)


def engine_fits(engine: str | None, device: str) -> bool:
    return engine is None or device == "auto" or (device != "cpu") == ENGINES[engine].is_gpu


def wanted_device(options: Options) -> str:
    """The `device` option, with "auto" settled if an engine is forced."""
    if options.device != "auto" or options.engine is None:
        return options.device
    return "cuda" if ENGINES[options.engine].is_gpu else "cpu"


def _device(given: Any, engine: str | None) -> str:
    if given is not None:
        if not engine_fits(engine, device := parse_device(given)):
            raise OptionError(f"engine={engine!r} cannot run on device={device!r}")
        return device
    try:
        device = parse_device(os.environ.get(DEVICE_VARIABLE) or "auto")
    except OptionError as error:
        raise OptionError(f"{DEVICE_VARIABLE}: {error}") from None
    return device if engine_fits(engine, device) else "auto"


def positions_of(given: Any, option: str, count: int) -> tuple[int, ...]:
    try:
        positions = tuple(None if isinstance(position, bool) else operator.index(position) for position in given)
    except TypeError:
        positions = (None,)
    if None in positions:
        raise OptionError(f"{option} lists the positions of operands, such as (0,), not {given!r:.80}")
    if not set(positions) <= set(range(count)):
        raise OptionError(f"{option}={positions!r:.80} must list positions among the {count} operand(s), from 0")
    return cast(tuple[int, ...], positions)
