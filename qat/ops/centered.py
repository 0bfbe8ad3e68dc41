"""A Linear or convolution that has folded in the mean and standard deviation of its input.

`gain * x + offset` is `gain * (x - center)`. The gain goes into the weights and the center into the
bias. Padding with zeros becomes padding with the center.
"""

import torch
from torch import Tensor

from qat.core.constants import require_finite
from qat.core.op import Affine, Call, Lowering
from qat.numerics.scales import QScheme
from qat.ops.spatial import from_nhwc, to_nhwc, two_axes
from qat.ops.weighted import (
    CENTERED,
    CONV1D,
    CONV2D,
    LINEAR,
    CenteredSettings,
    ConvSettings,
    Weighted,
    for_weight,
)
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value


class Centered(Weighted):
    is_listed = False
    dynamic_settings = ("center",)

    def __init__(self, layer: Weighted) -> None:
        super().__init__(f"centered {layer.name}")
        self.layer, self.spatial_rank = layer, layer.spatial_rank

    def channel_axis(self, rank: int) -> int:
        return self.layer.channel_axis(rank)

    def with_affine(self, call: Call, affine: Affine) -> Call:
        (y,), (weight, bias) = call.operands, call.parameters
        assert weight is not None
        ones = y.new_ones(y.shape[self.channel_axis(y.dim())], dtype=torch.float32)
        gain, offset = ones * affine.gain, ones * affine.offset
        center = (-offset / gain).where(offset != 0, 0)
        x = y / self._for_input(gain.where(gain != 0, 1), y) + self._for_input(center, y)
        weight = weight * for_weight(gain, weight).to(weight.dtype)
        return Call(self, (x,), CenteredSettings(call.settings, center), (weight, bias))

    def _for_input(self, values: Tensor, x: Tensor) -> Tensor:
        return values.view(-1, *[1] * self.spatial_rank).to(x.dtype)

    def compute(self, call: Call[CenteredSettings]) -> Tensor:
        (x,), (settings, center) = call.operands, call.settings
        assert center is not None
        centered = x - self._for_input(center, x)
        return self.layer.compute(Call(self.layer, (centered,), settings, call.parameters))

    def lower(self, builder: Builder, job: Lowering[CenteredSettings]) -> Value | list[Value]:
        (settings, center), weight = job.settings, job.parameters[0]
        assert center is not None
        assert weight is not None
        require_finite(builder, center)
        (x,), rank = job.operands, self.spatial_rank
        amounts = _padding(settings, weight) if rank else []
        if any(map(any, amounts)) and center.any():
            scope, builder.scope = builder.scope, f"{builder.scope}/padded"
            padded = _pad_with(builder, to_nhwc(builder, x, rank), amounts, center.cpu())
            builder.scope = scope
            x, settings = from_nhwc(padded, x, rank), settings._replace(padding=(0,) * rank)
        own = job._replace(
            spec=job.spec._replace(op=self.layer, settings=settings),
            settings=settings,
            operands=[x],
            input_center=for_weight(center, weight),
        )
        return self.layer.lower(builder, own)


def _padding(settings: ConvSettings, weight: Tensor) -> list[tuple[int, int]]:
    """Before and after, for the height and the width."""
    if settings.padding != "same":
        return [(amount, amount) for amount in two_axes(settings.padding, 0)]
    sizes = zip(two_axes(weight.shape[2:], 1), two_axes(settings.dilation, 1), strict=True)
    totals = [(size - 1) * dilation for size, dilation in sizes]
    return [(total // 2, total - total // 2) for total in totals]


def _pad_with(
    builder: Builder, x: graph.Tensor, amounts: list[tuple[int, int]], center: Tensor
) -> graph.Tensor:
    """A border of the level nearest to each channel's center. PADV2 takes only one value."""
    scale, lowest, highest = x.q.row
    least, greatest = float(center.min()), float(center.max())
    if least < (lowest - 0.5) * scale or greatest > (highest + 0.5) * scale:
        ends = min(least, lowest * scale), max(greatest, highest * scale)
        x = builder.requantize(x, QScheme.plain(x.q.bits).covering(*ends))
    levels, every_axis = x.q.quantize(center), [(0, 0), *amounts, (0, 0)]
    if (levels == levels[0]).all():
        return builder.pad(x, every_axis, float(x.q.dequantize(levels[0])))

    def border(values: Tensor) -> graph.Tensor:
        return builder.constant(f"{builder.scope}/border", values.contiguous(), x.q)

    if x.shape[0] == 1:
        for axis in 1, 2:
            shapes = ([*x.shape[:axis], n, *x.shape[axis + 1 :]] for n in every_axis[axis])
            first, last = ([border(levels.expand(s))] if s[axis] else [] for s in shapes)
            x = builder.concatenate([*first, x, *last], axis)
        return x
    # Slower, but with no constant that grows with the batch.
    x = builder.pad(x, every_axis, x.q.row[1] * x.q.scale)
    for axis in (axis for axis in (1, 2) if any(every_axis[axis])):
        (before, after), size = every_axis[axis], x.shape[axis]
        floor = levels.repeat(size, 1)
        floor[before : size - after] = x.q.limits[0]
        inputs = [x, border(floor.view(1, size, 1, -1).movedim(1, axis))]
        x = builder.emit(ops.Maximum(), inputs, x.shape, x.q, helper=True)
    return x


CENTERED.update({layer: Centered(layer) for layer in (LINEAR, CONV1D, CONV2D)})
