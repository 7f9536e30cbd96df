"""Integers that remember how they were computed, so that the compiled path can redo the arithmetic for other extents.

Code that is given formulas runs as it would on numbers. Each comparison that it makes becomes a guard, and the
worksheet holds only for inputs that pass every guard, and so would have taken the same branches.
"""

import operator
import re
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

# In the order of native/formulas.c. The last four are guards, which give no value.
ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, AND, OR, SHIFT, BIT_LENGTH, LESS, NOT_LESS, EQUAL, UNEQUAL = range(13)


class Worksheet:
    """Registers hold the inputs, and then constants and results as they come."""

    def __init__(self, values: Sequence[int]) -> None:
        self.registers = list(values)
        self.inputs = [Formula(self, register, value) for register, value in enumerate(values)]
        self._constants: dict[int, int] = {}
        self._lines: dict[tuple[int, int, int], int] = {}  # from an operation and its operands to its result

    def _register_of(self, number: "Formula | int") -> int:
        if type(number) is Formula:
            return number.register
        if (register := self._constants.get(number)) is None:  # type: ignore[arg-type]
            register = self._constants[int(number)] = len(self.registers)
            self.registers.append(int(number))
        return register

    def note(self, code: int, a: "Formula | int", b: "Formula | int", value: int = 0) -> int:
        """Gives the register of the result."""
        register = self._lines.setdefault((code, self._register_of(a), self._register_of(b)), len(self.registers))
        if register == len(self.registers):
            self.registers.append(value)
        return register

    @property
    def fits_words(self) -> bool:
        return all(-(2**63) <= value < 2**63 for value in self.registers)

    def as_words(self) -> tuple[bytes, bytes]:
        """The registers, and the lines."""
        lines = [word for line, result in self._lines.items() for word in (*line, result)]
        return struct.pack(f"{len(self.registers)}q", *self.registers), struct.pack(f"{len(lines)}q", *lines)


def _arithmetic(code: int, function: Callable[[Any, Any], Any], neutral: int | None, is_swapped: bool = False) -> Any:
    def operate(self: "Formula", other: Any) -> Any:
        if type(other) is Formula:
            value = other.value
        elif isinstance(other, float):  # Only estimates use floats, and they need not follow the extents.
            return function(other, self.value) if is_swapped else function(self.value, other)
        elif other == neutral:
            return self
        else:
            value = other
        a, b = (other, self) if is_swapped else (self, other)
        result = function(value, self.value) if is_swapped else function(self.value, value)
        return Formula(self.sheet, self.sheet.note(code, a, b, result), result)

    return operate


class Formula:
    __slots__ = ("register", "sheet", "value")
    __hash__ = None  # type: ignore[assignment]  # A dictionary would compare it with nothing, and leave no guard.

    def __init__(self, sheet: Worksheet, register: int, value: int) -> None:
        self.sheet, self.register, self.value = sheet, register, value

    __add__ = __radd__ = _arithmetic(ADD, operator.add, 0)
    __mul__ = __rmul__ = _arithmetic(MULTIPLY, operator.mul, 1)
    __and__ = __rand__ = _arithmetic(AND, operator.and_, -1)
    __or__ = __ror__ = _arithmetic(OR, operator.or_, 0)
    __sub__, __rsub__ = _arithmetic(SUBTRACT, operator.sub, 0), _arithmetic(SUBTRACT, operator.sub, None, True)
    __floordiv__ = _arithmetic(DIVIDE, operator.floordiv, 1)
    __rfloordiv__ = _arithmetic(DIVIDE, operator.floordiv, None, True)
    __mod__, __rmod__ = _arithmetic(REMAINDER, operator.mod, None), _arithmetic(REMAINDER, operator.mod, None, True)
    __rlshift__ = _arithmetic(SHIFT, operator.lshift, None, True)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def bit_length(self) -> "Formula":
        length = self.value.bit_length()
        return Formula(self.sheet, self.sheet.note(BIT_LENGTH, self, self, length), length)

    def _is_less(self, a: Any, b: Any) -> bool:
        is_less = value_of(a) < value_of(b)
        self.sheet.note(LESS if is_less else NOT_LESS, a, b)
        return is_less

    def __lt__(self, other: Any) -> bool:
        return self._is_less(self, other)

    def __gt__(self, other: Any) -> bool:
        return self._is_less(other, self)

    def __le__(self, other: Any) -> bool:
        return not self._is_less(other, self)

    def __ge__(self, other: Any) -> bool:
        return not self._is_less(self, other)

    def __eq__(self, other: Any) -> bool:
        is_equal = self.value == value_of(other)
        self.sheet.note(EQUAL if is_equal else UNEQUAL, self, other)
        return is_equal

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Reading the integer adds a guard, so the worksheet then holds only for this value."""
        self.sheet.note(EQUAL, self, self.value)
        return self.value


def value_of(number: Any) -> int:
    """The present value, with no guard."""
    return number.value if type(number) is Formula else number


class Packed(bytes):
    """Bytes in which formulas lie. Each patch is an offset, a width and a register."""

    patches: list[tuple[int, int, int]]


@cache
def _fields(layout: str) -> list[tuple[int, int]]:
    """The offset and width of each."""
    fields, offset = [], 0
    for count, code in re.findall(r"(\d*)(\D)", layout):
        for _ in range(int(count or 1)):
            fields.append((offset, struct.calcsize(code)))
            offset += fields[-1][1]
    return fields


def pack(layout: str, values: Sequence[Any]) -> bytes:
    """struct.pack for integers that need no padding between them."""
    if Formula not in map(type, values):
        return struct.pack(layout, *values)
    packed = Packed(struct.pack(layout, *map(value_of, values)))
    packed.patches = [(*field, n.register) for field, n in zip(_fields(layout), values) if type(n) is Formula]
    return packed


def reciprocal(extent: int) -> tuple[int, int]:
    """For n below 2**31, n // extent is (n + the high word of n * magic) >> shift. Gives the magic and the shift."""
    shift = (extent - 1).bit_length()
    return (2**32 * ((1 << shift) - extent) // extent + 1) % 2**32, shift
