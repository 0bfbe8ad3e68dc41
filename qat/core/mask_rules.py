"""Each function in `graph/mask_functions.py`, as operators of the file.

A rule takes the function's own arguments, with a `Term` in place of each tensor that the file
computes. Where a runtime may lack an int32 kernel they use float32, which is exact up to 2**24, and
`whole_numbers.py` then replaces that as far as it can.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.mask_terms import (
    Operand,
    Term,
    TermBuilder,
    negated,
    selecting,
    type_of,
)
from qat.core.op import UnsupportedOp
from qat.tflite import graph, ops

_TYPES = "bool", "int32", "float32"  # in the order of promotion


def _operand(x: Any) -> Operand:
    return x if isinstance(x, (Term, Tensor)) else torch.tensor(x, device="cpu")


def _has_one_bit(x: Operand) -> bool:
    values = [x] if isinstance(x, Tensor) else x.cases
    return bool(values) and all(((each == 0) | (each == 1)).all() for each in values)


class Rules:
    """For one call, whose result has the type `dtype` in the file."""

    def __init__(self, terms: TermBuilder, dtype: str) -> None:
        self.terms, self.dtype = terms, dtype

    def rule(self, name: str) -> Callable[..., Operand]:
        return getattr(self, f"_{name}")

    def cast(self, x: Any, dtype: str = "") -> Operand:
        x, dtype = _operand(x), dtype or self.dtype
        if type_of(x) == dtype:
            return x
        if isinstance(x, Tensor):
            return x.to(getattr(torch, dtype))
        if x.cases:
            return selecting(x, *(case.to(getattr(torch, dtype)) for case in x.cases))
        if dtype == "bool":
            return self.terms.as_truth(x)
        return x._replace(source=self.terms.cast(x.source, dtype))

    def _in_float(self, operator: graph.Operator, *operands: Any) -> Operand:
        return self.cast(self.terms.apply(operator, list(map(_operand, operands)), "float32"))

    def _arithmetic(self, operator: graph.Operator, *operands: Any) -> Operand:
        dtype = "float32" if self.dtype == "float32" else "int32"
        return self.cast(self.terms.apply(operator, list(map(_operand, operands)), dtype))

    # Truth values

    def _compare(self, operator: graph.Operator, *given: Any) -> Operand:
        operands = list(map(_operand, given))
        dtype = max("int32", *map(type_of, operands), key=_TYPES.index)
        return self.cast(self.terms.apply(operator, operands, dtype, "bool"))

    def _eq(self, input: Any, other: Any) -> Operand:
        return self._compare(ops.Equal(), input, other)

    def _lt(self, input: Any, other: Any) -> Operand:
        return self._compare(ops.Less(), input, other)

    def _gt(self, input: Any, other: Any) -> Operand:
        return self._lt(other, input)

    def _ne(self, input: Any, other: Any) -> Operand:
        return self._not(self._eq(input, other))

    def _ge(self, input: Any, other: Any) -> Operand:
        return self._not(self._lt(input, other))

    def _le(self, input: Any, other: Any) -> Operand:
        return self._not(self._lt(other, input))

    def _not(self, input: Any) -> Operand:
        return self.cast(negated(self.cast(input, "bool")))

    def _and(self, input: Any, other: Any) -> Operand:
        return self.cast(self.terms.apply(ops.LogicalAnd(), [input, _operand(other)], "bool"))

    def _or(self, input: Any, other: Any) -> Operand:
        return self.cast(self.terms.apply(ops.LogicalOr(), [input, _operand(other)], "bool"))

    def _xor(self, input: Any, other: Any) -> Operand:
        return self._ne(self.cast(input, "bool"), self.cast(other, "bool"))

    def bitwise(self, name: str, input: Any, other: Any = None) -> Operand:
        """Of integers. One operand must have a single bit, which meets the other's lowest."""
        if name == "not":
            return self._sub(-1, input)
        first, second = sorted(map(_operand, (input, other)), key=_has_one_bit)
        if not _has_one_bit(second):
            raise UnsupportedOp("two integers. Make one of them bool")
        both = self._mul(self._mod(first, 2), second)
        if name == "and":
            return both
        return self._sub(self._add(first, second), both, 1 if name == "or" else 2)

    def _isneginf(self, input: Term) -> Operand:
        return self._lt(input, torch.finfo(torch.float32).min)

    def _isinf(self, input: Term) -> Operand:
        return self._or(self._isneginf(input), self._gt(input, torch.finfo(torch.float32).max))

    def _isfinite(self, input: Term) -> Operand:
        return self._not(self._isinf(input))

    def _where(self, condition: Any, input: Any, other: Any) -> Operand:
        truth = self.cast(condition, "bool")
        return self.terms.select(truth, _operand(input), _operand(other), self.dtype)

    def _masked_fill(self, input: Any, mask: Any, value: Any) -> Operand:
        return self._where(mask, value, input)

    def _tril(self, input: Term, diagonal: int = 0) -> Operand:
        return self._where(torch.ones(input.shape[-2:], device="cpu").tril(diagonal), input, 0)

    def _triu(self, input: Term, diagonal: int = 0) -> Operand:
        return self._where(torch.ones(input.shape[-2:], device="cpu").triu(diagonal), input, 0)

    # Arithmetic

    def _add(self, input: Any, other: Any, alpha: float = 1) -> Operand:
        return self._arithmetic(ops.Add(), input, other if alpha == 1 else self._mul(other, alpha))

    def _sub(self, input: Any, other: Any, alpha: float = 1) -> Operand:
        if self.dtype == "float32" and alpha == 1:
            return self._arithmetic(ops.Sub(), input, other)
        return self._add(input, other, -alpha)

    def _mul(self, input: Any, other: Any) -> Operand:
        if not isinstance(input, Term) and not isinstance(other, Term):
            return _operand(input * other)
        return self._arithmetic(ops.Mul(), input, other)

    def _neg(self, input: Term) -> Operand:
        return self._mul(input, -1)

    def _div(self, input: Any, other: Any, rounding_mode: str | None = None) -> Operand:
        if rounding_mode == "floor":
            return self._floordiv(input, other)
        if rounding_mode and self.dtype == "int32":
            return self._arithmetic(ops.FLOAT_ONLY["DIV"](), input, other)
        quotient = self._in_float(ops.FLOAT_ONLY["DIV"](), input, other)
        return self.cast(self.cast(quotient, "int32")) if rounding_mode else quotient

    def _floordiv(self, input: Any, other: Any) -> Operand:
        return self._in_float(ops.FloorDiv(), input, other)

    def _mod(self, input: Any, other: Any) -> Operand:
        return self._in_float(ops.FLOAT_ONLY["FLOOR_MOD"](), input, other)

    def _abs(self, input: Term) -> Operand:
        return self._in_float(ops.Abs(), input)

    def _log(self, input: Term) -> Operand:
        return self._in_float(ops.Log(), input)

    def _floor(self, input: Term) -> Operand:
        return self._in_float(ops.FLOAT_ONLY["FLOOR"](), input)

    def _ceil(self, input: Term) -> Operand:
        return self._in_float(ops.FLOAT_ONLY["CEIL"](), input)

    def _round(self, input: Term) -> Operand:
        return self._in_float(ops.FLOAT_ONLY["ROUND"](), input)

    def _maximum(self, input: Any, other: Any) -> Operand:
        return self._arithmetic(ops.Maximum(), input, other)

    def _minimum(self, input: Any, other: Any) -> Operand:
        return self._arithmetic(ops.Minimum(), input, other)

    def _clamp(self, input: Any, min: Any = None, max: Any = None) -> Operand:
        input = input if min is None else self._maximum(input, min)
        return input if max is None else self._minimum(input, max)

    def _relu(self, input: Term, inplace: bool = False) -> Operand:
        return self._maximum(input, 0)

    def _max(self, input: Operand, other: Operand | None = None) -> Operand:
        return self._amax(input) if other is None else self._maximum(input, other)

    def _min(self, input: Operand, other: Operand | None = None) -> Operand:
        return self._amin(input) if other is None else self._minimum(input, other)

    def _clamp_min(self, input: Any, min: Any) -> Operand:
        return self._maximum(input, min)

    def _clamp_max(self, input: Any, max: Any) -> Operand:
        return self._minimum(input, max)

    # Along an axis

    def _reduce(self, operator: graph.Operator, x: Operand, dim: Any, keepdim: bool) -> Operand:
        rank = len(x.shape)
        given = [dim] if isinstance(dim, int) else dim or range(rank)
        axes = tuple(axis % rank for axis in given)
        for axis in axes:
            x = self.terms.along(operator, x, axis, reduces=True)
        assert isinstance(x, Term)
        return self.cast(x if keepdim else x._replace(places=x.places.squeeze(axes)))

    def _sum(self, input: Term, dim: Any = None, keepdim: bool = False, **_: Any) -> Operand:
        return self._reduce(ops.Sum(keep_dims=True), input, dim, keepdim)

    def _amax(self, input: Operand, dim: Any = None, keepdim: bool = False) -> Operand:
        return self._reduce(ops.ReduceMax(keep_dims=True), input, dim, keepdim)

    def _amin(self, input: Operand, dim: Any = None, keepdim: bool = False) -> Operand:
        return self._reduce(ops.ReduceMin(keep_dims=True), input, dim, keepdim)

    def _any(self, input: Term, dim: Any = None, keepdim: bool = False) -> Operand:
        return self._amax(self.cast(input, "bool"), dim, keepdim)

    def _all(self, input: Term, dim: Any = None, keepdim: bool = False) -> Operand:
        return self._amin(self.cast(input, "bool"), dim, keepdim)

    def _position(self, operator: graph.Operator, x: Term, dim: Any, keepdim: bool) -> Operand:
        if dim is None:
            kept = (1,) * len(x.shape) * keepdim
            flat = Term(x.source, x.places.flatten(), tuple(case.flatten() for case in x.cases))
            result = self.terms.along(operator, flat, 0, reduces=True)
            return result._replace(places=result.places.reshape(kept))
        result = self.terms.along(operator, x, dim % len(x.shape), reduces=True)
        return result if keepdim else result._replace(places=result.places.squeeze(dim))

    def _argmax(self, input: Term, dim: Any = None, keepdim: bool = False) -> Operand:
        return self._position(ops.ArgMax(), input, dim, keepdim)

    def _argmin(self, input: Term, dim: Any = None, keepdim: bool = False) -> Operand:
        return self._position(ops.ArgMin(), input, dim, keepdim)

    def _cumsum(self, input: Term, dim: int, **_: Any) -> Operand:
        operator = ops.FLOAT_ONLY["CUMSUM"]()
        return self.cast(self.terms.along(operator, input, dim % len(input.shape), reduces=False))

    # Joins

    def _cat(self, tensors: Sequence[Operand], dim: int = 0) -> Operand:
        parts = [x for x in tensors if all(x.shape)]
        return self.terms.joined(parts, self.dtype, lambda *places: torch.cat(places, dim))

    def _stack(self, tensors: Sequence[Operand], dim: int = 0) -> Operand:
        return self.terms.joined(tensors, self.dtype, lambda *places: torch.stack(places, dim))

    def _pad(self, input: Term, pad: Any, mode: str = "constant", value: Any = None) -> Operand:
        if mode != "constant":
            raise UnsupportedOp(f"mode {mode!r}")
        parts = [input, self.cast(value or 0)]
        return self.terms.joined(parts, self.dtype, lambda x, fill: F.pad(x, pad, value=int(fill)))

    def _setitem(self, input: Operand, index: Any, value: Any) -> Operand:
        value = self.cast(value)
        if isinstance(index, Term) and type_of(index) == "bool" and not value.shape:
            wider = (..., *[None] * (len(input.shape) - len(index.shape)))
            cases = tuple(case[wider] for case in index.cases)
            return self._where(Term(index.source, index.places[wider], cases), value, input)
        if any(isinstance(x, Term) for x in (index if type(index) is tuple else [index])):
            raise UnsupportedOp("an index that comes from an argument")

        def assign(places: Tensor, new: Tensor) -> Tensor:
            places[index] = new
            return places

        return self.terms.joined([input, value], self.dtype, assign)
