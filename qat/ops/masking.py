"""Masks before a softmax.

No range can hold minus infinity. The scores' range is instead extended downwards, just far enough
that an entry at its least level gets no share.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.numerics.scales import Format, Quantization
from qat.ops.arithmetic import ADD
from qat.ops.base import Call, Lowering, Op, ScaleRule, Uncovered, primitive, spelled
from qat.ops.constants import lower_constant
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value

# An added or filled-in value at or below this is meant as minus infinity.
BLOCKING = -1e4
_MARGIN = 7  # all blocked entries together get at most e**-7 of the sum


class Choice(NamedTuple):
    """A mask that the file computes: one of two constants, by a tensor of truth values."""

    condition: graph.Tensor
    if_true: Tensor
    if_false: Tensor


def split_mask(mask: Tensor, true_blocks: bool) -> tuple[Tensor, Tensor | None]:
    """Where the mask blocks, and what it adds elsewhere."""
    if not mask.is_floating_point():
        return mask.bool() if true_blocks else ~mask.bool(), None
    return mask <= BLOCKING, mask.masked_fill(mask <= BLOCKING, 0)


def compact(x: Tensor) -> Tensor:
    """The least tensor that broadcasts to `x`."""
    for axis in range(x.dim()):
        x = first if (x == (first := x.narrow(axis, 0, 1))).all() else x
    return x


class Mask(Op):
    """`extra` is the mask. The setting says whether True blocks or allows; floats are added."""

    rule = ScaleRule.SAME
    rounds = absorbs_clamp = False

    def compute(self, call: Call) -> Tensor:
        x, (blocked, bias) = call.operands[0], split_mask(call.extra, *call.settings)
        x = x if bias is None else x + bias.to(x.dtype)
        return x.masked_fill(blocked, torch.finfo(x.dtype).min)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,), mask, rank = job.operands, job.extra, len(job.operands[0].shape)
        cases = mask[1:] if isinstance(mask, Choice) else [mask]
        parts = [split_mask(case.detach().cpu(), *job.layer.settings) for case in cases]
        biases = [compact(bias) for _, bias in parts if bias is not None and bias.any()]
        if biases and len(cases) > 1:
            raise Uncovered("a mask that comes from an argument and also adds a bias")
        q = x.quantization and _extended(x.tensor.q, biases, x.shape[-1])
        if biases:
            operands = [x, lower_constant(builder, biases[0], job.layer)]
            x = ADD.lower(
                builder,
                job._replace(layer=job.layer._replace(settings=()), operands=operands, output=q),
            )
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


def _extended(q: Quantization, biases: list[Tensor], count: int) -> Quantization:
    scale, lowest, highest = q.grid
    least, greatest = map(float, biases[0].aminmax()) if biases else (0, 0)
    ends = scale * lowest + least - _MARGIN - math.log(count), scale * highest + greatest
    return Quantization.from_grid(
        Format.plain(q.bits).grid(*torch.tensor(ends, dtype=torch.float32, device="cpu")).tolist()
    )


MASK = Mask("mask")


@primitive
def masked(scores: Tensor, mask: Tensor, true_blocks: bool) -> Call:
    return Call(MASK, (scores,), (true_blocks,), extra=mask)


@spelled(torch.masked_fill, Tensor.masked_fill, inplace=(Tensor.masked_fill_,))
def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Call:
    # A value that is a tensor is read, which waits for the device unless it lies on the CPU.
    if not input.is_floating_point() or not value <= BLOCKING:
        raise Uncovered(f"with a value above {BLOCKING:g}")
    return Call(MASK, (input,), (True,), extra=mask)
