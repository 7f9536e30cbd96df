"""Copies of a step's tensors that a library can take: stacks of matrices, all of one type."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..core import dtypes
from ..core.layout import FULL_ALIGNMENT
from ..core.problem import packed
from ..core.units import round_up
from .tensors import Tensor, temporary

# A mode's role tells which of a step's tensors have it, with the output last.
Role = tuple[bool, ...]
_LINE_BYTES, _MOST_GROWTH = 128, 1.06


class Staging(NamedTuple):
    form: str
    copies: list[Tensor]  # the inputs and the output, some replaced by temporaries
    matrices: list[Tensor]  # the same memory as the library sees it, padding included


class Stager:
    def __init__(self, extents: Sequence[int], arithmetic: str, is_gpu: bool) -> None:
        # A padded group of modes is one new mode, numbered after the request's.
        self.extents = list(extents)
        self._arithmetic, self._is_gpu = arithmetic, is_gpu

    def stagings(self, inputs: Sequence[Tensor], output: Tensor) -> Iterator[Staging]:
        """A staging for each choice of a type and of the tensors to copy."""
        tensors, types = [*inputs, output], [self._arithmetic]
        if self._is_gpu and {tensor.dtype for tensor in inputs} in ({"float16"}, {"bfloat16"}, {"int8"}):
            types = list(dict.fromkeys([inputs[0].dtype, *types]))
        for dtype, copied in itertools.product(types, itertools.product((False, True), repeat=len(tensors))):
            if any(copied) and all(copy or tensor.dtype == dtype for tensor, copy in zip(inputs, copied)):
                names = "".join(name for name, copy in zip("ab"[: len(inputs)] + "c", copied) if copy)
                yield Staging(f"copies of {names} in {dtype}", *self._stage(tensors, copied, dtype))

    def _volume(self, modes: Sequence[int]) -> int:
        return math.prod(self.extents[mode] for mode in modes)

    def _stage(
        self, tensors: Sequence[Tensor], copied: Sequence[bool], dtype: str
    ) -> tuple[list[Tensor], list[Tensor]]:
        # A group of modes merges only if all tensors order it alike, so copies follow the largest uncopied tensor.
        leaders = sorted(zip(copied, tensors), key=lambda pair: (pair[0], -pair[1].size(self.extents)))
        role_of = {m: tuple(m in other.strides for other in tensors) for _, tensor in leaders for m in tensor.modes}
        groups: dict[Role, list[int]] = {}
        for mode, role in role_of.items():
            groups.setdefault(role, []).append(mode)

        # The libraries' best kernels need each matrix's fastest extent to be a whole number of vectors.
        # Rows and columns can be padded with anything, since no real result depends on the padding.
        is_padded = dtype != self._arithmetic or (self._is_gpu and dtype == "float64")
        vector = FULL_ALIGNMENT // dtypes.ITEMSIZE[dtype] if is_padded else 1
        # Narrow rows that start on a line of the cache are quicker still, to copy and to multiply.
        line = _LINE_BYTES // dtypes.ITEMSIZE[dtype] if dtype != self._arithmetic else vector
        seen = dict(groups)
        for role, modes in groups.items():
            is_all_copied, volume = all(copy for copy, has in zip(copied, role) if has), self._volume(modes)
            padded = round_up(volume, line if round_up(volume, line) <= _MOST_GROWTH * volume else vector)
            if role[-1] and not all(role) and is_all_copied and padded > volume:
                self.extents.append(padded)
                seen[role] = [len(self.extents) - 1]

        def place(role: Role) -> tuple[bool, bool]:
            """The batch is slowest. cuBLAS needs an int8 sum fastest; other groups of odd size go after even ones."""
            return all(role), role[-1] if dtype == "int8" else bool(self._volume(seen[role]) % vector)

        copies, matrices = list(tensors), list(tensors)
        for n in itertools.compress(range(len(tensors)), copied):
            # Among equals the groups keep their order, because that makes the cheapest copy.
            roles = sorted(dict.fromkeys(role_of[mode] for mode in tensors[n].modes), key=place)
            kind = dtype if n < len(tensors) - 1 or tensors[n].dtype == dtype else self._arithmetic
            stack = temporary(self.extents, [mode for role in roles for mode in seen[role]], kind)
            strides = {
                mode: stride * stack.strides[seen[role][0]]
                for role in roles
                for mode, stride in packed(self.extents, groups[role]).items()
            }
            matrices[n] = stack._replace(term=tuple(strides)[::-1])
            copies[n] = matrices[n]._replace(strides=strides)
        return copies, matrices
