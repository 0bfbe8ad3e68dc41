"""ATen operators in terms of the float kernels that every runtime has.

Truth values and indices are held as floats too, so that one set of kernels serves.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator
from qat.tflite.layout import Shape, Value
from qat.tflite.ops.pointwise import FLOAT_ONLY

_MOST_BROADCAST_AXES = 4  # of the comparisons and SELECT_V2
# Abramowitz and Stegun, 7.1.26 and 4.4.49. Both are within 2e-7.
_ERF_SLOPE = 0.3275911
_ERF = 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429
_ATAN = (
    *(1.0, -0.3333314528, 0.1999355085, -0.1420889944, 0.1065626393),
    *(-0.0752896400, 0.0429096138, -0.0161657367, 0.0028662257),
)


class Real:
    """A float tensor of the file, in PyTorch's order. Arithmetic on it appends operators."""

    def __init__(self, builder: Builder, tensor: graph.Tensor, shape: Sequence[int]) -> None:
        self.builder, self.shape = builder, tuple(shape)
        self.tensor = builder.reshape(tensor, self.shape or (1,))

    @classmethod
    def constant(cls, builder: Builder, data: Tensor | float) -> Real:
        data = torch.as_tensor(data, device="cpu").detach().float().contiguous()
        stored = builder.constant(f"{builder.scope}/constant", data.reshape(data.shape or (1,)))
        return cls(builder, stored, data.shape)

    def reshape(self, shape: Sequence[int]) -> Real:
        return Real(self.builder, self.tensor, shape)

    def emit(self, operator: Operator, shape: Sequence[int], *others: graph.Tensor) -> Real:
        inputs = [self.tensor, *others]
        result = self.builder.emit(operator, inputs, shape or (1,), None, helper=True)
        return Real(self.builder, result, shape)

    def expand(self, shape: Sequence[int]) -> Real:
        if math.prod(shape) == self.tensor.size:
            return self.reshape(shape)
        return self.emit(ops.BroadcastTo(), shape, self.builder.indices("shape", shape))

    def permute(self, axes: Sequence[int]) -> Real:
        moved = Value.stored(self.tensor).transposed(tuple(a % len(axes) for a in axes))
        return Real(self.builder, self.builder.arrange(moved), moved.shape)

    def slice(self, axis: int, span: range) -> Real:
        spans = [range(size) for size in self.shape]
        spans[axis] = span
        return Real(self.builder, self.builder.slice(self.tensor, spans), list(map(len, spans)))

    def take(self, places: Real) -> Real:
        """Elements by their place in the flattened tensor."""
        builder, flat = self.builder, places.reshape([places.tensor.size]).tensor
        if flat.data is None:
            index = builder.tensor(f"{builder.scope}/cast", flat.shape, None, "int32")
            builder.add(ops.Cast(), [flat], [index])
        else:
            index = builder.constant(f"{builder.scope}/places", flat.data.int())
        found = self.reshape([self.tensor.size]).emit(ops.Gather(), flat.shape, index)
        return found.reshape(places.shape)

    def __add__(self, other: Term) -> Real:
        return _apply(ops.Add(), self, other)

    def __sub__(self, other: Term) -> Real:
        return _apply(ops.Sub(), self, other)

    def __rsub__(self, other: float) -> Real:
        return _apply(ops.Sub(), other, self)

    def __mul__(self, other: Term) -> Real:
        return self if other == 1 else _apply(ops.Mul(), self, other)

    def __truediv__(self, other: Term) -> Real:
        return _apply(FLOAT_ONLY["DIV"](), self, other)

    def __rtruediv__(self, other: float) -> Real:
        return _apply(FLOAT_ONLY["DIV"](), other, self)

    def __neg__(self) -> Real:
        return self * -1

    __radd__, __rmul__ = __add__, __mul__


Term = Real | float


def _apply(operator: Operator, *terms: Term, test: Operator | None = None) -> Real:
    """With a `test`, it is applied to the first two terms, and its verdict takes their place."""
    builder = next(term.builder for term in terms if isinstance(term, Real))
    reals = [term if isinstance(term, Real) else Real.constant(builder, term) for term in terms]
    shape = stored = tuple(torch.broadcast_shapes(*(x.shape for x in reals)))
    if len(shape) > _MOST_BROADCAST_AXES:
        stored = (math.prod(shape),)
        reals = [x.expand(shape).reshape(stored) if x.shape else x for x in reals]
    inputs = [x.tensor for x in reals]
    if test:
        compared = tuple(torch.broadcast_shapes(inputs[0].shape, inputs[1].shape))
        verdict = builder.tensor(f"{builder.scope}/{test.code.lower()}", compared, None, "bool")
        builder.add(test, inputs[:2], [verdict])
        inputs[:2] = [verdict]
    return Real(builder, builder.emit(operator, inputs, stored or (1,), None, helper=True), shape)


def _kernel(kind: type[Operator]) -> Callable[..., Real]:
    return lambda *terms: _apply(kind(), *terms)


absolute, exp, log, tanh = map(_kernel, (ops.Abs, ops.Exp, ops.Log, ops.Tanh))
maximum, minimum = _kernel(ops.Maximum), _kernel(ops.Minimum)
sin, cos, floor, ceil, sqrt = (
    _kernel(FLOAT_ONLY[code]) for code in ("SIN", "COS", "FLOOR", "CEIL", "SQRT")
)


def if_less(a: Term, b: Term, then: Term = 1, otherwise: Term = 0) -> Real:
    return _apply(ops.Select(), a, b, then, otherwise, test=ops.Less())


def if_equal(a: Term, b: Term, then: Term = 1, otherwise: Term = 0) -> Real:
    return _apply(ops.Select(), a, b, then, otherwise, test=ops.Equal())


def _signed(size: Real, like: Term) -> Real:
    return if_less(like, 0, -size, size)


def trunc(x: Real) -> Real:
    return if_less(x, 0, ceil(x), floor(x))


def _polynomial(x: Real, coefficients: Sequence[float]) -> Real:
    """The constant term comes first."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def _log1p(x: Real) -> Real:
    return if_less(absolute(x), 1e-3, x - x * x * 0.5, log(x + 1))


def _expm1(x: Real) -> Real:
    return if_less(absolute(x), 1e-3, x + x * x * 0.5, exp(x) - 1)


def _softplus(x: Real, beta: float = 1, threshold: float = 20) -> Real:
    """In a form that cannot overflow."""
    scaled = x * beta
    smooth = (maximum(scaled, 0) + log(exp(-absolute(scaled)) + 1)) * (1 / beta)
    return smooth if threshold >= 20 else if_less(threshold, scaled, x, smooth)


def _erfc(x: Real) -> Real:
    t = 1 / (absolute(x) * _ERF_SLOPE + 1)
    tail = _polynomial(t, _ERF) * t * exp(-(x * x))
    return if_less(x, 0, 2 - tail, tail)


def _atan2(y: Term, x: Term) -> Real:
    rise, run = (absolute(each) if isinstance(each, Real) else abs(each) for each in (y, x))
    ratio = minimum(rise, run) / maximum(maximum(rise, run), 1e-30)
    angle = _polynomial(ratio * ratio, _ATAN) * ratio
    angle = if_less(run, rise, math.pi / 2 - angle, angle)
    return _signed(if_less(x, 0, math.pi - angle, angle), y)


def _power(base: Any, exponent: Any) -> Real:
    if not isinstance(base, Real):
        base = Real.constant(exponent.builder, base)
    if base.builder.target.has("POW", "float32"):
        return _apply(FLOAT_ONLY["POW"](), base, exponent)
    size = exp(log(absolute(base)) * exponent)
    if not isinstance(exponent, Real):
        return _signed(size, base) if exponent % 2 == 1 else size
    is_odd = exponent - floor(exponent * 0.5) * 2
    return if_equal(exponent, 0, 1, if_equal(is_odd, 1, _signed(size, base), size))


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Real:
    return (
        a / b if rounding_mode is None else {"floor": floor, "trunc": trunc}[rounding_mode](a / b)
    )


def _round(x: Real, *, decimals: int = 0) -> Real:
    return _apply(FLOAT_ONLY["ROUND"](), x * 10.0**decimals) * 10.0**-decimals


def _clamp(x: Real, min: Term | None = None, max: Term | None = None) -> Real:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def log_add_exp(a: Real, b: Real) -> Real:
    return maximum(a, b) + log(exp(-absolute(a - b)) + 1)


# By the name of the ATen operator, with its arguments. PyTorch's decompositions give the others.
POINTWISE: dict[str, Callable[..., Real]] = {
    **{"abs": absolute, "exp": exp, "log": log, "tanh": tanh, "sin": sin, "cos": cos},
    **{"floor": floor, "ceil": ceil, "trunc": trunc, "round": _round, "sqrt": sqrt},
    **{"maximum": maximum, "minimum": minimum, "fmax": maximum, "fmin": minimum},
    **{"div": _divide, "pow": _power, "clamp": _clamp, "log1p": _log1p, "expm1": _expm1},
    **{"softplus": _softplus, "erfc": _erfc, "atan2": _atan2, "logaddexp": log_add_exp},
    **{"lt": if_less, "eq": if_equal, "sigmoid": _kernel(ops.Logistic)},
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "mul": lambda a, b: a * b,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "relu": lambda x: maximum(x, 0),
    "sign": lambda x: if_less(x, 0, -1, if_less(0, x)),
    "signbit": lambda x: if_less(x, 0),
    "floor_divide": lambda a, b: floor(a / b),
    "remainder": lambda a, b: a - floor(a / b) * b,
    "fmod": lambda a, b: a - trunc(a / b) * b,
    "hypot": lambda a, b: sqrt(a * a + b * b),
    "log2": lambda x: log(x) * (1 / math.log(2)),
    "log10": lambda x: log(x) * (1 / math.log(10)),
    "exp2": lambda x: exp(x * math.log(2)),
    "mish": lambda x: x * tanh(_softplus(x)),
    "erf": lambda x: 1 - _erfc(x),
    "tan": lambda x: sin(x) / cos(x),
    "sinh": lambda x: (exp(x) - exp(-x)) * 0.5,
    "cosh": lambda x: (exp(x) + exp(-x)) * 0.5,
    "atan": lambda x: _atan2(x, 1),
    "asin": lambda x: _atan2(x, sqrt(maximum(1 - x * x, 0))),
    "acos": lambda x: _atan2(sqrt(maximum(1 - x * x, 0)), x),
    "asinh": lambda x: _signed(log(absolute(x) + sqrt(x * x + 1)), x),
    "acosh": lambda x: log(x + sqrt(maximum(x * x - 1, 0))),
    "atanh": lambda x: log((x + 1) / (1 - x)) * 0.5,
    "gt": lambda a, b: if_less(b, a),
    "le": lambda a, b: if_less(b, a, 0, 1),
    "ge": lambda a, b: if_less(a, b, 0, 1),
    "ne": lambda a, b: if_equal(a, b, 0, 1),
    "isnan": lambda x: if_equal(x, x, 0, 1),
    "where": lambda condition, a, b: if_equal(condition, 0, b, a),
    "logical_not": lambda x: if_equal(x, 0),
    "logical_and": lambda a, b: if_equal(a * b, 0, 0, 1),
    "logical_or": lambda a, b: if_equal(absolute(a) + absolute(b), 0, 0, 1),
    "logical_xor": lambda a, b: if_equal(if_equal(a, 0), if_equal(b, 0), 0, 1),
}


def _reduction(kind: type[ops.Mean]) -> Callable[..., Real]:
    def reduce(x: Real, dim: Sequence[int] | None = None, *_: Any, **__: Any) -> Real:
        axes = sorted(axis % len(x.shape) for axis in dim or range(len(x.shape)))
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return x.emit(kind(True), shape, x.builder.indices("axes", axes))

    return reduce


def _join(parts: Sequence[Real], dim: int = 0) -> Real:
    builder, parts = parts[0].builder, [part for part in parts if part.tensor.size]
    whole = builder.concatenate([part.tensor for part in parts], dim % len(parts[0].shape))
    return Real(builder, whole, whole.shape)


def _scan(combine: Callable[[Real, Real], Real]) -> Callable[..., Real]:
    def scan(x: Real, dim: int, **_: Any) -> Real:
        """Each round doubles the number of terms that every element has taken in."""
        size, reach = x.shape[dim], 1
        while reach < size:
            later = combine(x.slice(dim, range(size - reach)), x.slice(dim, range(reach, size)))
            x, reach = _join([x.slice(dim, range(reach)), later], dim), 2 * reach
        return x

    return scan


def _product(x: Real, dim: int | None = None, *_: Any, **__: Any) -> Real:
    x, dim = (x.reshape([x.tensor.size]), 0) if dim is None else (x, dim)
    while (size := x.shape[dim]) > 1:
        pairs = x.slice(dim, range(size // 2)) * x.slice(dim, range(size // 2, size // 2 * 2))
        x = _join([pairs, x.slice(dim, range(size - 1, size))], dim) if size % 2 else pairs
    return x


def _slice(x: Real, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Real:
    return x.slice(dim, range(x.shape[dim])[start:end:step])


def _index(x: Real, indices: Sequence[Real]) -> Real:
    """With an index for every axis. One beyond an end is held there, or the kernel would fail."""
    places: Term = 0
    for size, index in zip(x.shape, indices, strict=True):
        index = _clamp(if_less(index, 0, index + size, index), 0, size - 1)
        places = index + places * size
    assert isinstance(places, Real)
    return x.take(places)


def _matmul(a: Real, b: Real) -> Real:
    return a.emit(ops.BatchMatMul(False), (*a.shape[:-1], b.shape[-1]), b.tensor)


def _cumsum(x: Real, dim: int, **_: Any) -> Real:
    return x.emit(FLOAT_ONLY["CUMSUM"](), x.shape, x.builder.indices("axis", dim % len(x.shape)))


# Their results are reshaped to PyTorch's shape afterwards.
OTHERS: dict[str, Callable[..., Real]] = {
    **dict.fromkeys(["reshape", "squeeze", "unsqueeze", "alias", "detach"], lambda x, *_: x),
    **{"sum": _reduction(ops.Sum), "mean": _reduction(ops.Mean), "prod": _product},
    **{"amax": _reduction(ops.ReduceMax), "amin": _reduction(ops.ReduceMin)},
    **{"cumsum": _cumsum, "cumprod": _scan(Real.__mul__), "logcumsumexp": _scan(log_add_exp)},
    **{"cat": _join, "slice": _slice, "index": _index, "mm": _matmul, "bmm": _matmul},
    "clone": lambda x, **_: x,
    "permute": Real.permute,
    "select": lambda x, dim, index: _slice(x, dim, index, index + 1 or None),
}


def expanded(x: Real, shape: Shape) -> Real:
    return x.reshape((1,) * (len(shape) - len(x.shape)) + x.shape).expand(shape)
