"""Nearest and bilinear resizing, and pixel shuffle."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.op import (
    Call,
    FusedOpSpec,
    Lowering,
    Movement,
    Op,
    ScaleRule,
    UnsupportedOp,
)
from qat.core.registry import per_axis, register_op
from qat.ops.spatial import from_nhwc, to_nhwc, two_axes
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value
from qat.tflite.target import Kernel

_LINEAR_MODES = "linear", "bilinear"


class ResizeSettings(NamedTuple):
    """The arguments of `interpolate`, in its order."""

    size: tuple[int, ...] | None
    scale_factor: tuple[float, ...] | None
    mode: str
    align_corners: bool | None
    recompute_scale_factor: bool | None


class ShuffleSettings(NamedTuple):
    factor: int


class Resize(Op):
    rule = ScaleRule.SAME
    absorbs_clamp = False

    def kernels(self, spec: FusedOpSpec) -> Sequence[Kernel]:
        is_linear = spec.settings is not None and spec.settings.mode in _LINEAR_MODES
        return [Kernel((ops.ResizeBilinear if is_linear else ops.ResizeNearest).code, spec.dtype)]

    def compute(self, call: Call[ResizeSettings]) -> Tensor:
        return F.interpolate(call.operands[0], *call.settings)

    def lower(self, builder: Builder, job: Lowering[ResizeSettings]) -> Value:
        (source,), (size, factors, mode, corners, _) = job.operands, job.settings
        rank = len(source.shape) - 2
        size = size or tuple(
            int(n * f) for n, f in zip(source.shape[2:], factors or (), strict=True)
        )
        operator = (
            ops.ResizeBilinear(half_pixel_centers=not corners, align_corners=bool(corners))
            if mode in _LINEAR_MODES
            else ops.ResizeNearest(half_pixel_centers=mode == "nearest-exact")
        )
        x, size = to_nhwc(builder, source, rank), two_axes(size, 1)
        inputs, shape = [x, builder.indices("size", size)], (x.shape[0], *size, x.shape[3])
        return from_nhwc(builder.emit(operator, inputs, shape, x.quantization), source, rank)


class Shuffle(Movement):
    """PyTorch and the runtime order a block's channels differently."""

    activation_bits = (8,)

    def compute(self, call: Call[ShuffleSettings]) -> Tensor:
        return getattr(F, self.name)(call.operands[0], *call.settings)

    def lower(self, builder: Builder, job: Lowering[ShuffleSettings]) -> Value:
        (source,), (factor,) = job.operands, job.settings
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
        return Call(self, (input,), ShuffleSettings(*args, *kwargs.values()))


def _regrouped(builder: Builder, x: graph.Tensor, group: int) -> graph.Tensor:
    """The first channel of every group, then the second, and so on."""
    rows = Value.stored(x).reshaped((x.size // x.shape[3], x.shape[3] // group, group))
    return builder.reshape(builder.arrange(rows, (0, 2, 1)), x.shape)


RESIZE = Resize("interpolate")
register_op(torch.pixel_shuffle)(Shuffle("pixel_shuffle").parse)
register_op(torch.pixel_unshuffle)(Shuffle("pixel_unshuffle").parse)


@register_op(F.interpolate)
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
        raise UnsupportedOp(f"with mode {mode!r}, antialias or three axes")
    size, factors = (None if x is None else per_axis(x, rank) for x in (size, scale_factor))
    # The runtime takes its ratio from the two sizes.
    is_whole = all(
        n * f == int(n * f) for n, f in zip(input.shape[2:], factors or (), strict=False)
    )
    if not (is_whole or recompute_scale_factor or align_corners):
        raise UnsupportedOp("with a scale_factor that gives no whole size")
    settings = ResizeSettings(size, factors, mode, align_corners, recompute_scale_factor)
    return Call(RESIZE, (input,), settings)
