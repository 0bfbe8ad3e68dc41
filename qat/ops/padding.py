"""Padding by a constant, or by values from the edges. Negative amounts crop."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from qat.core.op import Call, Lowering, Movement, Op, ScaleRule, UnsupportedOp
from qat.core.registry import register_op
from qat.ops.indexing import select
from qat.ops.repeating import part, repeated
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value, cheapest_order
from qat.torch_compat import functions

_NEAR_MINUS_INFINITY = -1e30


class PadSettings(NamedTuple):
    amounts: tuple[int, ...]  # last axis first
    mode: str
    value: float | None


class Pad(Op):
    rule = ScaleRule.SAME
    rounds = absorbs_clamp = False

    def adds_values(self, settings: PadSettings) -> bool:
        return bool(settings.value)

    def compute(self, call: Call[PadSettings]) -> Tensor:
        return F.pad(call.operands[0], *call.settings)

    def lower(self, builder: Builder, job: Lowering[PadSettings]) -> Value:
        (x,), (amounts, mode, value) = job.operands, job.settings
        pairs = [*zip(amounts[::2], amounts[1::2], strict=True), *[(0, 0)] * len(x.shape)]
        pairs = pairs[len(x.shape) - 1 :: -1]
        spans = [range(max(-a, 0), n + min(b, 0)) for n, (a, b) in zip(x.shape, pairs, strict=True)]
        x = select(builder, builder.convert(x, job.output) if value else x, spans)
        order = cheapest_order([x])
        tensor, stored = (
            builder.arrange(x, order),
            [(max(pairs[a][0], 0), max(pairs[a][1], 0)) for a in order],
        )
        if mode == "constant":
            return Value.stored(builder.pad(tensor, stored, value or 0), order)
        if mode != "reflect" or not builder.target.has(ops.MirrorPad.code, tensor.dtype):
            for axis, pair in enumerate(stored):
                tensor = _with_edges(builder, tensor, axis, mode, *pair)
            return Value.stored(tensor, order)
        shape = [size + sum(pair) for size, pair in zip(tensor.shape, stored, strict=True)]
        inputs = [tensor, builder.indices("padding", stored)]
        return Value.stored(builder.emit(ops.MirrorPad(), inputs, shape, x.quantization), order)


class InfinitePad(Movement):
    """Minus infinity is the least level in a file, which a maximum cannot tell from it."""

    is_listed = False
    gives_infinity = True

    def compute(self, call: Call[PadSettings]) -> Tensor:
        return PAD.compute(call)

    def lower(self, builder: Builder, job: Lowering[PadSettings]) -> Value:
        return PAD.lower(builder, job._replace(output=job.operands[0].quantization))


def _with_edges(
    builder: Builder, x: graph.Tensor, axis: int, mode: str, before: int, after: int
) -> graph.Tensor:
    size = x.shape[axis]

    def edge(count: int, is_first: bool) -> list[graph.Tensor]:
        if not count:
            return []
        if mode == "replicate":
            start = 0 if is_first else size - 1
            return [repeated(builder, part(builder, x, axis, range(start, start + 1)), axis, count)]
        if mode == "circular":
            return [part(builder, x, axis, range(size - count, size) if is_first else range(count))]
        span = range(1, count + 1) if is_first else range(size - 1 - count, size - 1)
        return [builder.reverse(part(builder, x, axis, span), axis)]

    return builder.concatenate([*edge(before, True), x, *edge(after, False)], axis)


PAD, INFINITE_PAD = Pad("pad"), InfinitePad("pad with -inf")


@register_op(F.pad, functions.pad)
def _pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Call:
    if mode == "reflect" and min(pad) < 0:
        raise UnsupportedOp("by reflection with a negative amount")
    if value is not None and value <= _NEAR_MINUS_INFINITY:
        return Call(INFINITE_PAD, (input,), PadSettings(tuple(pad), mode, value))
    if value is not None and not value < -_NEAR_MINUS_INFINITY:
        raise UnsupportedOp("with NaN or plus infinity")
    return Call(PAD, (input,), PadSettings(tuple(pad), mode, value or None))
