"""Nearest and bilinear resizing, and pixel shuffle."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.ops.base import (
    LITERT,
    Call,
    Lowering,
    Movement,
    Op,
    ScaleRule,
    Uncovered,
    per_axis,
    spelled,
)
from qat.ops.spatial import from_nhwc, to_nhwc, two_axes
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value

_LINEAR_MODES = "linear", "bilinear"


class Resize(Op):
    """Settings are the arguments of `interpolate`, in its order."""

    rule = ScaleRule.SAME
    absorbs_clamp = False
    int16_targets = LITERT

    def compute(self, call: Call) -> Tensor:
        return F.interpolate(call.operands[0], *call.settings)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (source,), (size, factors, mode, corners, _) = job.operands, job.layer.settings
        rank = len(source.shape) - 2
        size = size or [int(n * f) for n, f in zip(source.shape[2:], factors, strict=True)]
        operator = (
            ops.ResizeBilinear(half_pixel_centers=not corners, align_corners=bool(corners))
            if mode in _LINEAR_MODES
            else ops.ResizeNearest(half_pixel_centers=mode == "nearest-exact")
        )
        x, size = to_nhwc(builder, source, rank), two_axes(size, 1)
        inputs, shape = [x, builder.indices("size", size)], (x.shape[0], *size, x.shape[3])
        return from_nhwc(builder.emit(operator, inputs, shape, x.quantization), source, rank)


class Shuffle(Movement):
    """The setting is the factor. PyTorch and the runtime order a block's channels differently."""

    int16_targets = ()

    def compute(self, call: Call) -> Tensor:
        return getattr(F, self.name)(call.operands[0], *call.settings)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (source,), (factor,) = job.operands, job.layer.settings
        x, block = to_nhwc(builder, source, 2), factor**2
        batch, height, width, depth = x.shape
        if self.name == "pixel_shuffle":
            shape = batch, height * factor, width * factor, depth // block
            inputs = [_regrouped(builder, x, block)]
            result = builder.emit(ops.DepthToSpace(factor), inputs, shape, x.quantization)
        else:
            shape = batch, height // factor, width // factor, depth * block
            result = builder.emit(ops.SpaceToDepth(factor), [x], shape, x.quantization)
            result = _regrouped(builder, result, depth)
        return from_nhwc(result, source, 2)

    def parse(self, input: Tensor, *args: int, **kwargs: int) -> Call:
        return Call(self, (input,), (*args, *kwargs.values()))


def _regrouped(builder: Builder, x: graph.Tensor, group: int) -> graph.Tensor:
    """The first channel of every group, then the second, and so on."""
    rows = Value.stored(x).reshaped((x.size // x.shape[3], x.shape[3] // group, group))
    return builder.reshape(builder.arrange(rows, (0, 2, 1)), x.shape)


RESIZE = Resize("interpolate")
spelled(torch.pixel_shuffle)(Shuffle("pixel_shuffle").parse)
spelled(torch.pixel_unshuffle)(Shuffle("pixel_unshuffle").parse)


@spelled(F.interpolate)
def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Call:
    rank = input.dim() - 2
    if rank > 2 or antialias or mode not in ("nearest", "nearest-exact", *_LINEAR_MODES):
        raise Uncovered(f"with mode {mode!r}, antialias or three axes")
    size, factors = (None if x is None else per_axis(x, rank) for x in (size, scale_factor))
    # The runtime takes its ratio from the two sizes.
    is_whole = all(
        n * f == int(n * f) for n, f in zip(input.shape[2:], factors or (), strict=False)
    )
    if not (is_whole or recompute_scale_factor or align_corners):
        raise Uncovered("with a scale_factor that gives no whole size")
    return Call(RESIZE, (input,), (size, factors, mode, align_corners, recompute_scale_factor))
