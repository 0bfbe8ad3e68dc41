"""Masks and biases before a softmax.

No range can hold minus infinity. The scores' range is instead extended downwards, just far enough
that an entry at its least level gets no share. A bias needs no range of its own either: a softmax
ignores a shift, so each row's greatest bias is taken off, and what then falls below the range has
no share anyway. For that, all the masks before one softmax are applied together, by the last.
"""

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.constants import lower_constant
from qat.core.fallbacks import register_fallback
from qat.core.masks import ConstantMasks, Intent, MaskInputs
from qat.core.op import (
    BLOCKING,
    Call,
    Lowering,
    Op,
    ScaleRule,
    UnsupportedOp,
)
from qat.core.registry import primitive, register_decomposition, register_op
from qat.kernels.fake_quant import UNBOUNDED
from qat.numerics.scales import INT8_MAX, QScheme, QuantParams
from qat.ops.broadcasting import broadcast_with, lower_broadcast
from qat.ops.choosing import Choice, Fill
from qat.ops.zeroing import zeroing_call
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Shape, Value

_MARGIN = 7  # all blocked entries together get at most e**-7 of the sum
_WIDE = 32  # a constant bias that spreads this far would take most of a sum's levels
_BLOCKING_FILL = -100  # a score that is replaced by this, or by less, gets no share
_FAR = 1e30


class Effect(Enum):
    BLOCKS = "where it is true"
    ALLOWS = "only where it is true"
    ADDS = "adds"
    SUBTRACTS = "subtracts"
    MULTIPLIES = "by one positive number"
    DIVIDES = "divides"


class MaskSettings(NamedTuple):
    effect: Effect
    mask: Any  # a tensor, or a number to multiply by
    axis: int | None = None  # of the softmax, for the last mask before it
    # What all the masks up to this one come to: `gain * scores + bias`, except where `blocked`.
    blocked: Tensor | None = None
    bias: Tensor | None = None
    gain: Tensor | None = None
    inputs: MaskInputs | None = None  # at export
    keeps_range: bool = False  # before a maximum, for which the least level is low enough


class _Chain(NamedTuple):
    shape: Shape  # of the scores
    blocked: Tensor | None = None
    bias: Tensor | None = None
    gain: Tensor | None = None


def _split(effect: Effect, mask: Tensor) -> tuple[Tensor, Tensor | None]:
    """Where the mask blocks, and what it adds elsewhere."""
    if effect in (Effect.BLOCKS, Effect.ALLOWS):
        return mask.bool() if effect is Effect.BLOCKS else ~mask.bool(), None
    mask = mask if mask.is_floating_point() else mask.float()
    mask = -mask if effect is Effect.SUBTRACTS else mask
    blocked = mask <= BLOCKING
    return blocked, mask.masked_fill(blocked, 0)


class Mask(Op):
    rule = ScaleRule.SAME
    dynamic_settings = ("mask", "blocked", "bias", "gain")
    rounds = absorbs_clamp = False
    is_mask = blocks_scores = takes_masked_scores = True

    def compute(self, call: Call[MaskSettings]) -> Tensor:
        (x,), effect, mask = call.operands, call.settings.effect, call.settings.mask
        least = torch.finfo(x.dtype).min
        if effect in (Effect.MULTIPLIES, Effect.DIVIDES):
            scaled = x.masked_fill(x == least, 0)
            scaled = scaled * mask if effect is Effect.MULTIPLIES else scaled / mask
            return scaled.masked_fill(x == least, least)
        blocked, bias = _split(effect, mask)
        return (x if bias is None else x + bias.to(x.dtype)).masked_fill(blocked, least)

    def before_softmax(self, settings: MaskSettings, axis: int) -> MaskSettings:
        return settings._replace(axis=axis)

    def before_maximum(self, settings: MaskSettings) -> MaskSettings | None:
        blocks = settings.effect in (Effect.BLOCKS, Effect.ALLOWS)
        return settings._replace(axis=0, keeps_range=True) if blocks else None

    def chained(
        self, call: Call[MaskSettings], planned: MaskSettings, earlier: _Chain | None
    ) -> tuple[Call, _Chain | None]:
        (x,), effect = call.operands, call.settings.effect
        mask = call.settings.mask
        mask = mask.detach() if isinstance(mask, Tensor) else x.new_tensor(mask, dtype=torch.float)
        shape, blocked, bias, gain = earlier or _Chain(tuple(x.shape))
        if shape != x.shape:
            blocked, bias = (
                None if each is None else each.expand(shape).reshape(x.shape)
                for each in (blocked, bias)
            )
        if effect in (Effect.MULTIPLIES, Effect.DIVIDES):
            own = mask.float().reshape(())
            own = own.reciprocal() if effect is Effect.DIVIDES else own
            bias, gain = None if bias is None else bias * own, own if gain is None else gain * own
        else:
            own_blocked, own_bias = _split(effect, mask)
            blocked = own_blocked if blocked is None else blocked | own_blocked
            if own_bias is not None:
                bias = own_bias.float() if bias is None else bias + own_bias.float()
        settings = MaskSettings(effect, mask, planned.axis, blocked, bias, gain)
        settings = settings._replace(keeps_range=planned.keeps_range)
        left = _Chain(tuple(torch.broadcast_shapes(x.shape, mask.shape)), blocked, bias, gain)
        return call._replace(settings=settings), left if planned.axis is None else None

    def lower(self, builder: Builder, job: Lowering[MaskSettings]) -> Value:
        _, mask, axis, blocked, bias, gain, inputs, keeps_range = job.settings
        x = broadcast_with(builder, job.operands[0], mask.shape)
        inputs = inputs or ConstantMasks(builder)
        if axis is None:
            return x
        assert blocked is not None
        factor = 1.0 if gain is None else float(gain)
        q = x.quantization
        q = _extended(q, factor, x.shape[axis]) if q and not keeps_range else q
        if gain is not None:
            terms = [x, lower_constant(builder, gain.cpu(), job.spec.constant_bits)]
            x = lower_broadcast(builder, ops.Mul(), terms, q, UNBOUNDED)
        scores = builder.arrange(builder.convert(x, q))

        def aligned(each: Tensor) -> Tensor:
            return each.reshape((1,) * (len(x.shape) - each.dim()) + each.shape)

        blocked = aligned(blocked)
        if bias is not None and not (inputs.is_constant(bias) and not bias.any()):
            term = inputs.lower(*_lowered_bias(aligned(bias), blocked, axis, q))
            scores = builder.emit(ops.Add(), [scores, term], x.shape, q, helper=True)
        if inputs.is_constant(blocked) and not blocked.any():
            return Value.stored(scores)
        bound = inputs.lower(torch.where(blocked, -_FAR, _FAR), q)
        return Value.stored(builder.emit(ops.Minimum(), [scores, bound], x.shape, q))


def _extended(q: QuantParams, gain: float, count: int) -> QuantParams:
    scale, lowest, highest = q.row
    ends = gain * scale * lowest - _MARGIN - math.log(count), gain * scale * highest
    return QuantParams.from_row(
        QScheme.plain(q.bits)
        .qparams(*torch.tensor(ends, dtype=torch.float32, device="cpu"))
        .tolist()
    )


def _lowered_bias(
    bias: Tensor, blocked: Tensor, axis: int, scores: QuantParams | None
) -> tuple[Tensor, QuantParams | None]:
    """In whole steps of the scores, so that no runtime has anything to round.

    A bias of zeros therefore changes nothing, and a file that leaves it out is still exact.
    """
    if scores is None:
        return bias, None
    is_int8 = scores.bits == 8
    q = QuantParams((scores.scale,), INT8_MAX) if is_int8 else scores.widened_to(2 * scores.scale)
    bias = bias.masked_fill(blocked, -_FAR)
    bias = (bias - bias.amax(axis, keepdim=True)).clamp(min=q.scale * q.row[1])
    return (bias * (1 / q.scale)).round() * q.scale, q


MASK = Mask("mask")


def masking_call(scores: Tensor, mask: Any, effect: Effect) -> Call:
    return Call(MASK, (scores,), MaskSettings(effect, mask))


def intent_of(bias: Tensor) -> Intent | None:
    """What a constant that is added to scores may be."""
    least, greatest = map(float, bias.detach().float().aminmax())
    if least <= BLOCKING:
        return Intent.PLAIN
    if not math.isfinite(greatest):
        return None
    return Intent.WIDE if greatest - least >= _WIDE else Intent.FOLLOWING


def is_gain(x: Tensor) -> bool:
    return x.numel() == 1 and not x.is_meta and 0 < float(x.detach()) < math.inf


def _is_fill(value: Any) -> bool:
    # A value that is a tensor is read, which waits for the device unless it lies on the CPU.
    blocks = value <= _BLOCKING_FILL
    return bool(blocks.all() if isinstance(blocks, Tensor) else blocks)


class Where(Choice):
    """Between scores and a blocking constant, it is a mask."""

    def mask_operand(
        self, call: Call, from_integers: Sequence[bool | None]
    ) -> tuple[int, Intent] | None:
        for position, x in enumerate(call.operands[:2] if call.settings is None else ()):
            is_constant = from_integers[position] is None and not x.is_meta
            if is_constant and from_integers[1 - position] is False and _is_fill(x):
                return position, Intent.PLAIN
        return None

    def with_mask(self, call: Call, position: int) -> Call:
        effect = Effect.ALLOWS if position else Effect.BLOCKS
        return masking_call(call.operands[1 - position], call.operands[2], effect)


WHERE = Where("where")


def _filled(x: Tensor, mask: Tensor, value: Any, true_fills: bool) -> Call:
    if call := zeroing_call(x, mask, value, true_fills):
        return call
    if x.is_floating_point() and _is_fill(value):
        return masking_call(x, mask, Effect.BLOCKS if true_fills else Effect.ALLOWS)
    if isinstance(value, Tensor):
        return Call(WHERE, (x, value, mask), Fill(None, true_fills))
    if not value < -BLOCKING:
        raise UnsupportedOp(f"with a value of {-BLOCKING:g} or more")
    return Call(WHERE, (x, mask), Fill(value, true_fills))


@primitive
def masked(scores: Tensor, mask: Tensor, true_blocks: bool) -> Call:
    effect = Effect.BLOCKS if true_blocks else Effect.ALLOWS
    return masking_call(scores, mask, Effect.ADDS if mask.is_floating_point() else effect)


@register_fallback(masked, for_computed_weights=True)
def _with_bias(scores: Tensor, bias: Tensor, true_blocks: bool) -> Tensor:
    """For what a layer has computed, such as a Conformer's scores of relative positions."""
    return scores + bias


@register_op(torch.masked_fill, Tensor.masked_fill, inplace=(Tensor.masked_fill_,))
def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Call:
    return _filled(input, mask, value, true_fills=True)


@register_op(torch.where)
def _where(condition: Tensor, input: Any, other: Any) -> Call:
    if isinstance(input, Tensor) and isinstance(other, Tensor):
        return Call(WHERE, (input, other, condition), None)
    if isinstance(input, Tensor):
        return _filled(input, condition, other, true_fills=False)
    if isinstance(other, Tensor):
        return _filled(other, condition, input, true_fills=True)
    raise UnsupportedOp("between two numbers")


@register_op(Tensor.where)
def _where_method(input: Tensor, condition: Tensor, other: Any) -> Call:
    return _where(condition, input, other)


def _assigns_fill(input: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    fits = is_mask and index.shape == input.shape[: index.dim()] and input.is_floating_point()
    return fits and isinstance(value, (int, float))


@register_decomposition(Tensor.__setitem__, when=_assigns_fill)
def _assign_fill(input: Tensor, index: Tensor, value: float) -> None:
    input.masked_fill_(index[(..., *[None] * (input.dim() - index.dim()))].to(input.device), value)
