"""Padding by a constant or by reflection. Negative amounts crop."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.ops.base import Call, Lowering, Op, ScaleRule, Uncovered, spelled
from qat.ops.indexing import select
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value, cheapest_order


class Pad(Op):
    """Settings are the amounts, last axis first, the mode and the value."""

    rule = ScaleRule.SAME
    rounds = absorbs_clamp = False

    def adds_values(self, settings: tuple[object, ...]) -> bool:
        return bool(settings[2])

    def compute(self, call: Call) -> Tensor:
        return F.pad(call.operands[0], *call.settings)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,), (amounts, mode, value) = job.operands, job.layer.settings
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
        if builder.target == "micro" and tensor.dtype == "int16":  # it has no such MIRROR_PAD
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


@spelled(F.pad, torch._C._nn.pad)
def _pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Call:
    if mode not in ("constant", "reflect") or (mode == "reflect" and min(pad) < 0):
        raise Uncovered(f"with mode {mode!r} and these amounts")
    if value is not None and not abs(value) < 1e30:
        raise Uncovered("with an infinite value")
    return Call(PAD, (input,), (tuple(pad), mode, value or None))
