"""One call in einsum's notation, through the cache."""

from collections.abc import Sequence
from typing import Any

from ..arrays import Key, aliases_of, describe, read_all
from ..builder.compiler import Compiler
from ..builder.definition import definition_of
from ..builder.options import checked_once
from ..core.notation import Subscripts
from ..core.options import Options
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
    options: tuple[Any, ...],
    stream: Any,
) -> Any:
    has_out = out is not None
    owners, pointers, keys = read_all((*operands, out) if has_out else operands)
    scaling, alpha, beta = scaling_of(alpha, beta, has_out)
    may_share = len(operands) >= FEWEST_TO_SHARE and len(set(pointers)) < len(pointers)
    aliases = aliases_of(pointers, keys[: len(operands)]) if may_share else ()
    checked_options = checked_once(options, len(operands))
    binding = cached(binding_of, subscripts, checked_options, keys, has_out, scaling, aliases)
    return binding.run(owners, pointers, out, alpha, beta, stream, None)


def binding_of(
    subscripts: Subscripts,
    options: Options,
    keys: tuple[Key, ...],
    has_out: bool,
    scaling: Scaling,
    aliases: Aliases = (),
    calls: int = 1,
) -> Binding:
    arrays = [describe(key) for key in keys]
    compiler = Compiler(definition_of(subscripts, options, arrays, has_out))
    return Binding.for_arrays(compiler, arrays, has_out, scaling, calls, aliases)
