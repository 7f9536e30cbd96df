"""One call in einsum's notation, through the cache."""

import os
from collections.abc import Sequence
from typing import Any

from ..arrays import Key, aliases_of, describe, read_all
from ..builder.compiler import Compiler
from ..builder.options import Settings, definition_of
from ..builder.preference import DEVICE_VARIABLE
from ..core.errors import OptionError
from ..core.notation import Subscripts
from ..core.problem import Scaling
from ..planner.request import Aliases
from .binding import Binding
from .cache import cached
from .scalars import scaling_of

# Operands, for two steps to be the same.
FEWEST_TO_SHARE = 4


def call(
    subscripts: Subscripts,
    operands: Sequence[Any],
    out: Any,
    alpha: Any,
    beta: Any,
    settings: tuple[Any, ...],
    stream: Any,
) -> Any:
    has_out = out is not None
    owners, pointers, keys = read_all((*operands, out) if has_out else operands)
    scaling, alpha, beta = scaling_of(alpha, beta, has_out)
    may_share = len(operands) >= FEWEST_TO_SHARE and len(set(pointers)) < len(pointers)
    aliases = aliases_of(pointers, keys[: len(operands)]) if may_share else ()
    default_device = os.environ.get(DEVICE_VARIABLE)
    try:
        binding = cached(binding_of, subscripts, settings, default_device, keys, has_out, scaling, aliases)
    except TypeError:
        _refuse_unhashable(Settings(*settings))
        raise
    return binding.run(owners, pointers, out, alpha, beta, stream, None)


def binding_of(
    subscripts: Subscripts,
    settings: tuple[Any, ...],
    default_device: str | None,  # only a part of the cache's key
    keys: tuple[Key, ...],
    has_out: bool,
    scaling: Scaling,
    aliases: Aliases = (),
    calls: int = 1,
) -> Binding:
    arrays = [describe(key) for key in keys]
    compiler = Compiler(definition_of(subscripts, Settings(*settings), arrays, has_out))
    return Binding.for_arrays(compiler, arrays, has_out, scaling, calls, aliases)


def _refuse_unhashable(settings: Settings) -> None:
    for option, value in settings._asdict().items():
        try:
            hash(value)
        except TypeError:
            raise OptionError(f"{option} cannot be {value!r:.80}") from None
