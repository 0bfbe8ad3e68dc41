"""Means, sums and extremes along axes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.op import (
    INDEX_TYPES,
    Call,
    FusedOpSpec,
    Lowering,
    Op,
    ScaleRule,
    UnsupportedOp,
)
from qat.core.registry import register_decomposition, register_op
from qat.numerics.scales import QuantParams, shift_safe_scale
from qat.ops.aligning import aligns
from qat.ops.arithmetic import MAXIMUM, MINIMUM
from qat.ops.rows import as_rows, row_maxima
from qat.ops.shape import Dim
from qat.ops.weighted_sum import lower_as_weighted_sum
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value, cheapest_order, plain_order, with_last
from qat.tflite.ops.pointwise import FLOAT_ONLY


class ReductionSettings(NamedTuple):
    dims: tuple[int, ...]
    keepdim: bool


class PositionSettings(NamedTuple):
    dim: int | None  # None for all elements
    keepdim: bool


class Reduction(Op):
    takes_widened = True

    def __init__(self, name: str, operator: type[ops.Mean]) -> None:
        super().__init__(name)
        self.operator = operator
        self.takes_maximum = operator is ops.ReduceMax

    def is_fitted_to_size(self, settings: ReductionSettings) -> bool:
        return True

    def compute(self, call: Call[ReductionSettings]) -> Tensor:
        return getattr(torch, self.name)(call.operands[0], *call.settings)

    def lower(self, builder: Builder, job: Lowering[ReductionSettings]) -> Value:
        (x,), (axes, keep) = job.operands, job.settings
        order, count = cheapest_order([x]), math.prod(x.shape[axis] for axis in axes)
        output = job.output
        if self.rule is ScaleRule.SAME:
            output = x.quantization
        elif output:
            sum_scale = x.tensor.q.scale / (count if self.operator is ops.Mean else 1)
            output = output.widened_to(shift_safe_scale(output.max_abs * count, sum_scale))
        left = [axis for axis in order if keep or axis not in axes]
        stored = [1 if axis in axes else x.shape[axis] for axis in left]
        inputs = [
            builder.arrange(x, order),
            builder.indices("axes", sorted(map(order.index, axes))),
        ]
        operator, bounds = self.operator(keep), job.spec.activation_range
        if output and self.rule is not ScaleRule.SAME and aligns(job.spec):
            factor = 1 / count if self.operator is ops.Mean else 1
            if other := lower_as_weighted_sum(builder, x, axes, factor, output, bounds):
                return other.reshaped([1 if a in axes else x.shape[a] for a in sorted(left)])
        has_kernel = builder.target.has(operator.code, job.spec.dtype)
        if output and not (has_kernel and builder.settle(operator, inputs, stored, output)):
            result = _by_int16_mean(builder, operator, inputs, stored, output)
            result = builder.clamp(result, bounds)
        else:
            result = builder.emit_clamped(operator, inputs, stored, output, bounds)
        return Value.stored(result, tuple(map(sorted(left).index, left)))

    def parse(
        self,
        input: Tensor,
        dim: int | Sequence[int] | None = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
    ) -> Call:
        if dtype not in (None, torch.float32, input.dtype) or input.dim() == 0:
            raise UnsupportedOp("with dtype=, or of a scalar")
        axes = [dim] if isinstance(dim, int) else dim or range(input.dim())
        dims = tuple(sorted([axis % input.dim() for axis in axes]))
        return Call(self, (input,), ReductionSettings(dims, keepdim))


def _by_int16_mean(
    builder: Builder,
    operator: ops.Mean,
    inputs: Sequence[graph.Tensor],
    shape: Sequence[int],
    output: QuantParams,
) -> graph.Tensor:
    """The int16 MEAN is one kernel on every runtime."""
    (x, axes), finer = inputs, 128 if output.bits == 8 else 1
    terms = x.size // math.prod(shape) if isinstance(operator, ops.Sum) else 1
    x = builder.requantize(x, QuantParams((x.q.scale / finer,), bits=16))
    means, sums = (QuantParams((output.scale / finer / n,), bits=16) for n in (terms, 1))
    result = builder.emit(ops.Mean(operator.keep_dims), [x, axes], shape, means, helper=True)
    if terms > 1:
        count = builder.scalar("count", terms, QuantParams((terms / 2**14,), bits=16))
        result = builder.emit(ops.Mul(), [result, count], shape, sums, helper=True)
    return builder.requantize(result, output)


class Extreme(Reduction):
    rule = ScaleRule.SAME
    rounds = False

    def lower(self, builder: Builder, job: Lowering[ReductionSettings]) -> Value:
        (x,), (axes, keep) = job.operands, job.settings
        if builder.target.has(self.operator.code, x.tensor.dtype):
            return super().lower(builder, job)
        rows, result_in = as_rows(builder, x, axes, keep)

        def mirrored(tensor: graph.Tensor) -> graph.Tensor:
            """For a minimum. Unlike negation, this leaves no level out."""
            if self.operator is ops.ReduceMax:
                return tensor
            inputs = [builder.scalar("mirror", -tensor.q.scale, tensor.q), tensor]
            return builder.emit(ops.Sub(), inputs, tensor.shape, tensor.q, helper=True)

        extremes = mirrored(row_maxima(builder, mirrored(rows)))
        return result_in(builder.clamp(extremes, job.spec.activation_range))


class Position(Op):
    absorbs_clamp = False
    returns_indices = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.takes_maximum = name == "argmax"

    def operand_bits(self, spec: FusedOpSpec, position: int) -> int:
        return 8  # the only type that the kernels take

    def compute(self, call: Call[PositionSettings]) -> Tensor:
        return getattr(torch, self.name)(call.operands[0], *call.settings)

    def lower(self, builder: Builder, job: Lowering[PositionSettings]) -> Value:
        (x,), (axis, keep) = job.operands, job.settings
        shape = torch.empty(x.shape, device="meta").argmax(axis, keep).shape
        x, axis = (x.reshaped((x.tensor.size,)), 0) if axis is None else (x, axis)
        # The other axes stay in PyTorch's order, since not every runtime can transpose int32.
        last = with_last(axis, len(x.shape))
        order, left = last if x.is_in(last) else plain_order(len(last)), last[:-1]
        result = builder.tensor(builder.scope, tuple(x.shape[a] for a in left), None, "int32")
        inputs = [builder.arrange(x, order), builder.indices("axis", [order.index(axis)])]
        builder.add(ops.ArgMax() if self.name == "argmax" else ops.ArgMin(), inputs, [result])
        return Value.stored(result).reshaped(shape)

    def parse(self, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Call:
        axis = None if dim is None else dim % max(input.dim(), 1)
        return Call(self, (input,), PositionSettings(axis, keepdim))


class Cumsum(Op):
    activation_bits = ()
    absorbs_clamp = False

    def compute(self, call: Call[Dim]) -> Tensor:
        return call.operands[0].cumsum(call.settings.dim)

    def lower(self, builder: Builder, job: Lowering[Dim]) -> Value:
        (x,) = job.operands
        inputs = [builder.arrange(x), builder.indices("axis", job.settings.dim)]
        return Value.stored(builder.emit(FLOAT_ONLY["CUMSUM"](), inputs, x.shape, None))


MEAN, SUM, CUMSUM = Reduction("mean", ops.Mean), Reduction("sum", ops.Sum), Cumsum("cumsum")
AMAX, AMIN = Extreme("amax", ops.ReduceMax), Extreme("amin", ops.ReduceMin)
for _op in MEAN, SUM, AMAX, AMIN, Position("argmax"), Position("argmin"):
    register_op(getattr(torch, _op.name), getattr(Tensor, _op.name))(_op.parse)


@register_op(torch.cumsum, Tensor.cumsum)
def _cumsum(input: Tensor, dim: int) -> Call:
    return Call(CUMSUM, (input,), Dim(dim % max(input.dim(), 1)))


def _register_extreme(name: str, of_two: Any, of_all: Reduction, results: Any) -> None:
    """`max` and `min` are three functions each. Along an axis, they have two results."""
    functions = getattr(torch, name), getattr(Tensor, name)

    @register_op(*functions)
    def parse(input: Tensor, other: Tensor | None = None) -> Call:
        return of_all.parse(input) if other is None else of_two.parse(input, other)

    def has_axis(input: Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> bool:
        return isinstance(dim, int) and (input.is_floating_point() or input.dtype in INDEX_TYPES)

    @register_decomposition(*functions, when=has_axis)
    def along(input: Tensor, dim: int, keepdim: bool = False) -> Any:
        return results([getattr(input, kind + name)(dim, keepdim) for kind in ("a", "arg")])


_register_extreme("max", MAXIMUM, AMAX, torch.return_types.max)
_register_extreme("min", MINIMUM, AMIN, torch.return_types.min)
