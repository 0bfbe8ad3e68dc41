"""Masks before a softmax.

No range can hold minus infinity. The scores' range is instead extended downwards, just far enough
that an entry at its least level gets no share.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.constants import lower_constant
from qat.core.masks import Choice, compact
from qat.core.op import (
    BLOCKING,
    Call,
    Lowering,
    Op,
    ScaleRule,
    UnsupportedOp,
)
from qat.core.registry import primitive, register_op
from qat.numerics.scales import QScheme, QuantParams
from qat.ops.broadcasting import least_sum_scale, lower_broadcast
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value

_MARGIN = 7  # all blocked entries together get at most e**-7 of the sum


def split_mask(mask: Tensor, true_blocks: bool) -> tuple[Tensor, Tensor | None]:
    """Where the mask blocks, and what it adds elsewhere."""
    if not mask.is_floating_point():
        return mask.bool() if true_blocks else ~mask.bool(), None
    return mask <= BLOCKING, mask.masked_fill(mask <= BLOCKING, 0)


class MaskSettings(NamedTuple):
    true_blocks: bool  # or else True allows. A float mask is added.
    mask: Any  # a tensor, or at export a `Choice`


class Mask(Op):
    rule = ScaleRule.SAME
    dynamic_settings = ("mask",)
    rounds = absorbs_clamp = False
    is_mask = takes_masked_scores = True

    def compute(self, call: Call[MaskSettings]) -> Tensor:
        blocked, bias = split_mask(call.settings.mask, call.settings.true_blocks)
        x = call.operands[0] if bias is None else call.operands[0] + bias.to(call.operands[0].dtype)
        return x.masked_fill(blocked, torch.finfo(x.dtype).min)

    def lower(self, builder: Builder, job: Lowering[MaskSettings]) -> Value:
        (x,), (true_blocks, mask), rank = job.operands, job.settings, len(job.operands[0].shape)
        cases = mask[1:] if isinstance(mask, Choice) else [mask]
        parts = [split_mask(case.detach().cpu(), true_blocks) for case in cases]
        biases = [compact(bias) for _, bias in parts if bias is not None and bias.any()]
        if biases and len(cases) > 1:
            raise UnsupportedOp("a mask that comes from an argument and also adds a bias")
        q = x.quantization and _extended(x.tensor.q, biases, x.shape[-1])
        if biases:
            bias = lower_constant(builder, biases[0], job.spec.constant_bits)
            total = q and q.widened_to(least_sum_scale(x.tensor.q, bias.tensor.q))
            x = lower_broadcast(builder, ops.Add(), [x, bias], total, job.spec.activation_range)
        scores = builder.arrange(builder.convert(x, q))

        def bound(blocked: Tensor) -> graph.Tensor:
            real = torch.where(compact(blocked), -1e30, 1e30)
            real = real.reshape((1,) * (rank - real.dim()) + real.shape)
            return builder.constant(f"{builder.scope}/bound", q.quantize(real) if q else real, q)

        bounds = [bound(blocked) for blocked, _ in parts]
        if isinstance(mask, Choice):
            inputs = [
                builder.reshape(
                    mask.condition, (1,) * (rank - len(mask.condition.shape)) + mask.condition.shape
                ),
                *bounds,
            ]
            shape = torch.broadcast_shapes(*(tensor.shape for tensor in inputs))
            bounds = [builder.emit(ops.Select(), inputs, shape, q, helper=True)]
        shape = torch.broadcast_shapes(scores.shape, bounds[0].shape)
        return Value.stored(builder.emit(ops.Minimum(), [scores, bounds[0]], shape, q))


def _extended(q: QuantParams, biases: list[Tensor], count: int) -> QuantParams:
    scale, lowest, highest = q.row
    least, greatest = map(float, biases[0].aminmax()) if biases else (0, 0)
    ends = scale * lowest + least - _MARGIN - math.log(count), scale * highest + greatest
    return QuantParams.from_row(
        QScheme.plain(q.bits)
        .qparams(*torch.tensor(ends, dtype=torch.float32, device="cpu"))
        .tolist()
    )


MASK = Mask("mask")


@primitive
def masked(scores: Tensor, mask: Tensor, true_blocks: bool) -> Call:
    return Call(MASK, (scores,), MaskSettings(true_blocks, mask))


@register_op(torch.masked_fill, Tensor.masked_fill, inplace=(Tensor.masked_fill_,))
def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Call:
    # A value that is a tensor is read, which waits for the device unless it lies on the CPU.
    if not input.is_floating_point() or not value <= BLOCKING:
        raise UnsupportedOp(f"with a value above {BLOCKING:g}")
    return Call(MASK, (input,), MaskSettings(True, mask))
