"""Arithmetic on rows of int32, written down so that one kernel can do all of it.

Sums and products wrap. An expression has a value for each element of a matrix, or one for each row.
"""

from __future__ import annotations

from collections.abc import Hashable
from enum import IntEnum, auto
from typing import Any

import torch
from torch import Tensor

from qat.numerics.fixed_point import INT32_MAX, split_number

INT32_LIMITS = -INT32_MAX - 1, INT32_MAX
NUMBERS_PER_STEP = 6  # at most


class Code(IntEnum):
    INPUT = auto()
    NUMBER = auto()
    VECTOR = auto()  # a constant that lies along each row
    SPREAD = auto()  # a row's one value, for each of its elements
    ROW_SUM = auto()
    ROW_MAX = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    HIGH_MULTIPLY = auto()
    FLOOR_DIVIDE = auto()
    SHIFT_RIGHT = auto()
    MAXIMUM = auto()
    BIT_LENGTH = auto()
    LOOK_UP = auto()
    CLAMP = auto()
    RESCALE = auto()


class Expression:
    """`size` values. A `width` is given by those steps that depend on where the rows end."""

    def __init__(
        self,
        code: Code,
        size: int,
        *operands: Expression,
        numbers: tuple[int, ...] = (),
        source: Any = None,
        width: int | None = None,
    ) -> None:
        self.code, self.size, self.operands = code, size, operands
        self.numbers, self.source = numbers, source
        self.matrix = width and (max(x.size for x in (self, *operands)) // width, width)
        self._earlier = dict.fromkeys(step for x in operands for step in x.steps())

    @classmethod
    def input(cls, name: Hashable, size: int) -> Expression:
        return cls(Code.INPUT, size, source=name)

    @classmethod
    def number(cls, value: int, size: int) -> Expression:
        return cls(Code.NUMBER, size, numbers=(value,))

    @classmethod
    def vector(cls, values: Tensor, size: int) -> Expression:
        values = values.to("cpu", torch.int32).flatten()
        return cls(Code.VECTOR, size, source=values, width=len(values))

    def steps(self) -> list[Expression]:
        """All that it is computed from, each after its operands, and then itself."""
        return [*self._earlier, self]

    def bounds(self) -> tuple[int, int]:
        """Limits that its values keep to, as far as a clamp and an offset show them."""
        if self.code is Code.CLAMP:
            return self.numbers[0] + self.numbers[2], self.numbers[1] + self.numbers[2]
        if self.code is Code.ADD and self.operands[1].code is Code.NUMBER:
            low, high = (end + self.operands[1].numbers[0] for end in self.operands[0].bounds())
            return (low, high) if INT32_LIMITS[0] <= low <= high <= INT32_MAX else INT32_LIMITS
        return INT32_LIMITS

    def spread(self, width: int) -> Expression:
        return Expression(Code.SPREAD, self.size * width, self, width=width)

    def row_sums(self, width: int) -> Expression:
        return Expression(Code.ROW_SUM, self.size // width, self, width=width)

    def row_maxima(self, width: int) -> Expression:
        return Expression(Code.ROW_MAX, self.size // width, self, width=width)

    def _with(self, code: Code, other: Expression | int) -> Expression:
        other = Expression.number(other, self.size) if isinstance(other, int) else other
        assert other.size == self.size
        return Expression(code, self.size, self, other)

    def __add__(self, other: Expression | int) -> Expression:
        return self._with(Code.ADD, other) if other else self

    def __sub__(self, other: Expression | int) -> Expression:
        return self._with(Code.SUBTRACT, other) if other else self

    def __rsub__(self, other: int) -> Expression:
        return Expression.number(other, self.size) - self

    def __invert__(self) -> Expression:
        """Reverses the order, and unlike negation cannot overflow."""
        return -1 - self

    def __mul__(self, other: Expression | int) -> Expression:
        return self._with(Code.MULTIPLY, other)

    def __floordiv__(self, other: Expression) -> Expression:
        return self._with(Code.FLOOR_DIVIDE, other)

    def __rshift__(self, bits: Expression | int) -> Expression:
        """By 0 to 31 bits."""
        return self._with(Code.SHIFT_RIGHT, bits)

    def maximum(self, other: Expression | int) -> Expression:
        return self._with(Code.MAXIMUM, other)

    def minimum(self, other: Expression) -> Expression:
        return ~(~self).maximum(~other)

    def high_multiply(self, other: Expression | int) -> Expression:
        """As `fixed_point.high_multiply`, unless both are the least int32."""
        return self._with(Code.HIGH_MULTIPLY, other)

    def bit_length(self) -> Expression:
        """Of positive values."""
        return Expression(Code.BIT_LENGTH, self.size, self)

    def normalized(self, bit_length: Expression) -> Expression:
        """Positive values, shifted up until they have 31 bits."""
        return self * (Expression.number(2**30, self.size) >> (bit_length - 1))

    def look_up(self, table: Tensor, first: int) -> Expression:
        """The table's length is a power of two, and `first` is the index of its first entry."""
        numbers = first, len(table) - 1
        return Expression(Code.LOOK_UP, self.size, self, numbers=numbers, source=table)

    def to_levels(self, zero_point: int, limits: tuple[int, int]) -> Expression:
        """Adds the zero point, and clamps."""
        return Expression(Code.CLAMP, self.size, self, numbers=_ends(zero_point, limits))

    def rescale(
        self,
        multiplier: float | tuple[int, int],
        zero_point: int = 0,
        limits: tuple[int, int] = INT32_LIMITS,
    ) -> Expression:
        """`fixed_point.apply_multiplier`, and then `to_levels`. The multiplier may come split."""
        split = multiplier if isinstance(multiplier, tuple) else split_number(multiplier)
        mantissa, left, right = split[0], max(split[1], 0), max(-split[1], 0)
        # A wider shift to the left leaves no bit.
        numbers = *_ends(zero_point, limits), mantissa * (left < 32), min(left, 31), right
        return Expression(Code.RESCALE, self.size, self, numbers=numbers)

    def wrapped_to(self, bits: int) -> Expression:
        return self if bits == 32 else self * 2 ** (32 - bits) >> (32 - bits)


def _ends(zero_point: int, limits: tuple[int, int]) -> tuple[int, int, int]:
    """The kernels clamp first, so that adding the zero point cannot overflow."""
    return limits[0] - zero_point, limits[1] - zero_point, zero_point
