"""Means, sums and extremes along axes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qat.numerics.scales import shift_safe_scale
from qat.ops.arithmetic import MAXIMUM, MINIMUM
from qat.ops.base import LITERT, Call, Lowering, Op, ScaleRule, Uncovered, composite, spelled
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value, cheapest_order, plain_order, with_last
from qat.tflite.ops.pointwise import FLOAT_ONLY


class Reduction(Op):
    """Settings are the axes and whether they are kept."""

    def __init__(self, name: str, operator: type[ops.Mean]) -> None:
        super().__init__(name)
        self.operator = operator

    def compute(self, call: Call) -> Tensor:
        return getattr(torch, self.name)(call.operands[0], *call.settings)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,), (axes, keep) = job.operands, job.layer.settings
        order, count = cheapest_order([x]), math.prod(x.shape[axis] for axis in axes)
        output = job.output
        if self.rule is ScaleRule.SAME:
            output = x.quantization
        elif output:
            step = x.tensor.q.scale / (count if self.operator is ops.Mean else 1)
            output = output.widened_to(shift_safe_scale(output.reach * count, step))
        left = [axis for axis in order if keep or axis not in axes]
        stored = [1 if axis in axes else x.shape[axis] for axis in left]
        inputs = [
            builder.arrange(x, order),
            builder.indices("axes", sorted(map(order.index, axes))),
        ]
        result = builder.emit_clamped(self.operator(keep), inputs, stored, output, job.layer.bounds)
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
            raise Uncovered("with dtype=, or of a scalar")
        axes = [dim] if isinstance(dim, int) else dim or range(input.dim())
        return Call(self, (input,), (tuple(sorted([axis % input.dim() for axis in axes])), keepdim))


class Extreme(Reduction):
    rule = ScaleRule.SAME
    rounds = False
    int16_targets = LITERT


class Position(Op):
    """Settings are the axis, or None for all elements, and whether it is kept."""

    absorbs_clamp = False

    def compute(self, call: Call) -> Tensor:
        return getattr(torch, self.name)(call.operands[0], *call.settings)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,), (axis, keep) = job.operands, job.layer.settings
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
        return Call(self, (input,), (None if dim is None else dim % max(input.dim(), 1), keepdim))


class Cumsum(Op):
    """The setting is the axis."""

    has_integer_form = absorbs_clamp = False

    def compute(self, call: Call) -> Tensor:
        return call.operands[0].cumsum(call.settings[0])

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,) = job.operands
        inputs = [builder.arrange(x), builder.indices("axis", job.layer.settings[0])]
        return Value.stored(builder.emit(FLOAT_ONLY["CUMSUM"](), inputs, x.shape, None))


MEAN, CUMSUM = Reduction("mean", ops.Mean), Cumsum("cumsum")
AMAX, AMIN = Extreme("amax", ops.ReduceMax), Extreme("amin", ops.ReduceMin)
for _op in MEAN, Reduction("sum", ops.Sum), AMAX, AMIN, Position("argmax"), Position("argmin"):
    spelled(getattr(torch, _op.name), getattr(Tensor, _op.name))(_op.parse)


@spelled(torch.cumsum, Tensor.cumsum)
def _cumsum(input: Tensor, dim: int) -> Call:
    return Call(CUMSUM, (input,), (dim % max(input.dim(), 1),))


def _register_extreme(name: str, of_two: Any, of_all: Reduction, results: Any) -> None:
    """`max` and `min` are three functions each. Along an axis, they have two results."""
    functions = getattr(torch, name), getattr(Tensor, name)

    @spelled(*functions)
    def parse(input: Tensor, other: Tensor | None = None) -> Call:
        return of_all.parse(input) if other is None else of_two.parse(input, other)

    def has_axis(input: Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> bool:
        return isinstance(dim, int) and input.is_floating_point()

    @composite(*functions, when=has_axis)
    def along(input: Tensor, dim: int, keepdim: bool = False) -> Any:
        return results([getattr(input, kind + name)(dim, keepdim) for kind in ("a", "arg")])


_register_extreme("max", MAXIMUM, AMAX, torch.return_types.max)
_register_extreme("min", MINIMUM, AMIN, torch.return_types.min)
