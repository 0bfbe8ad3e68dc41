"""Padding by a constant or by reflection. Negative amounts crop."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from qat.core.op import Call, Lowering, Op, ScaleRule, UnsupportedOp
from qat.core.registry import register_op
from qat.ops.indexing import select
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value, cheapest_order
from qat.torch_compat import functions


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
        if not builder.target.has(ops.MirrorPad.code, tensor.dtype):
            for axis, pair in enumerate(stored):
                tensor = _reflected(builder, tensor, axis, *pair)
            return Value.stored(tensor, order)
        shape = [size + sum(pair) for size, pair in zip(tensor.shape, stored, strict=True)]
        inputs = [tensor, builder.indices("padding", stored)]
        return Value.stored(builder.emit(ops.MirrorPad(), inputs, shape, x.quantization), order)


def _reflected(
    builder: Builder, x: graph.Tensor, axis: int, before: int, after: int
) -> graph.Tensor:
    def mirrored(span: range) -> list[graph.Tensor]:
        block = [span if other == axis else range(n) for other, n in enumerate(x.shape)]
        return [builder.reverse(builder.slice(x, block), axis)] if span else []

    last = x.shape[axis] - 1
    parts = [*mirrored(range(1, before + 1)), x, *mirrored(range(last - after, last))]
    return builder.concatenate(parts, axis)


PAD = Pad("pad")


@register_op(F.pad, functions.pad)
def _pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Call:
    if mode not in ("constant", "reflect") or (mode == "reflect" and min(pad) < 0):
        raise UnsupportedOp(f"with mode {mode!r} and these amounts")
    if value is not None and not abs(value) < 1e30:
        raise UnsupportedOp("with an infinite value")
    return Call(PAD, (input,), PadSettings(tuple(pad), mode, value or None))
