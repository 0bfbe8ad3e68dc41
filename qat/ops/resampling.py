"""Resizing and pixel shuffle."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.op import (
    Call,
    Lowering,
    Movement,
    Op,
    ScaleRule,
    UnsupportedOp,
)
from qat.core.registry import per_axis, register_op
from qat.ops.pooling import ADAPTIVE_AVERAGES
from qat.ops.separable import Taps, resampled
from qat.ops.spatial import from_nhwc, to_nhwc, two_axes
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Shape, Value

_LINEAR_MODES = "linear", "bilinear", "trilinear"
_NEAREST_MODES = "nearest", "nearest-exact"


class ResizeSettings(NamedTuple):
    """The arguments of `interpolate`, in its order."""

    size: tuple[int, ...] | None
    scale_factor: tuple[float, ...] | None
    mode: str
    align_corners: bool | None
    recompute_scale_factor: bool | None
    antialias: bool

    def sizes(self, given: Shape) -> Shape:
        factors = self.scale_factor or ()
        return self.size or tuple(int(n * f) for n, f in zip(given, factors, strict=True))


class ShuffleSettings(NamedTuple):
    factor: int


class Resize(Op):
    absorbs_clamp = False

    def __init__(self, name: str, rule: ScaleRule) -> None:
        super().__init__(name)
        self.rule = rule

    def compute(self, call: Call[ResizeSettings]) -> Tensor:
        return F.interpolate(call.operands[0], *call.settings)

    def lower(self, builder: Builder, job: Lowering[ResizeSettings]) -> Value:
        (source,), settings = job.operands, job.settings
        rank, sizes = len(source.shape) - 2, settings.sizes(source.shape[2:])
        operator = _operator(settings, source.shape[2:])
        if operator is None or not builder.target.has(operator.code, job.spec.dtype):
            taps = [
                _taps(settings, axis, n, sizes[axis]) for axis, n in enumerate(source.shape[2:])
            ]
            # Lowering may have moved the input's scale from the one that the two were to share.
            output = source.quantization if self.rule is ScaleRule.SAME else job.output
            return resampled(builder, source, taps, output)
        x, size = to_nhwc(builder, source, rank), two_axes(sizes, 1)
        inputs, shape = [x, builder.indices("size", size)], (x.shape[0], *size, x.shape[3])
        return from_nhwc(builder.emit(operator, inputs, shape, x.quantization), source, rank)


def _operator(settings: ResizeSettings, given: Shape) -> graph.Operator | None:
    """The runtime's own, if it does the same. It takes its ratio from the two sizes."""
    _, factors, mode, corners, recomputes, antialias = settings
    is_whole = all(n * f == int(n * f) for n, f in zip(given, factors or (), strict=False))
    if len(given) > 2 or antialias or not (is_whole or recomputes or corners):
        return None
    if mode in _LINEAR_MODES:
        return ops.ResizeBilinear(half_pixel_centers=not corners, align_corners=bool(corners))
    is_nearest = mode in _NEAREST_MODES
    return ops.ResizeNearest(half_pixel_centers=mode == "nearest-exact") if is_nearest else None


def _taps(settings: ResizeSettings, axis: int, given: int, size: int) -> Taps:
    """PyTorch's own weights along one axis, read from its response to combs.

    Their teeth are too far apart for one output to meet two.
    """
    reach = math.ceil(4 * max(given / size, 1))
    period = min(2 * reach + 1, given)
    combs = (
        torch.arange(given, device="cpu") % period == torch.arange(period, device="cpu")[:, None]
    )
    factors = settings.scale_factor
    of_row = settings._replace(
        size=None if factors else (1, size),
        scale_factor=factors and (1.0, factors[axis]),
        mode="bilinear" if settings.mode in _LINEAR_MODES else settings.mode,
    )
    responses = F.interpolate(combs.float()[:, None, None], *of_row)[:, 0, 0].T
    centers = (2 * torch.arange(size, device="cpu") + 1) * given // (2 * size)
    starts = (centers - reach).clamp(0, given - period)
    indices = starts[:, None] + torch.arange(period, device="cpu")
    return Taps(indices, responses.gather(1, indices % period))


class Shuffle(Movement):
    """PyTorch and the runtime order a block's channels differently."""

    def compute(self, call: Call[ShuffleSettings]) -> Tensor:
        return getattr(F, self.name)(call.operands[0], *call.settings)

    def lower(self, builder: Builder, job: Lowering[ShuffleSettings]) -> Value:
        (source,), (factor,) = job.operands, job.settings
        x, block = to_nhwc(builder, source, 2), factor**2
        batch, height, width, depth = x.shape
        if x.dtype == "int16":  # for which the runtimes have no kernels
            result = self._by_transposing(builder, x, factor)
        elif self.name == "pixel_shuffle":
            shape = batch, height * factor, width * factor, depth // block
            inputs = [_regrouped(builder, x, block)]
            result = builder.emit(ops.DepthToSpace(factor), inputs, shape, x.quantization)
        else:
            shape = batch, height // factor, width // factor, depth * block
            result = builder.emit(ops.SpaceToDepth(factor), [x], shape, x.quantization)
            result = _regrouped(builder, result, depth)
        return from_nhwc(result, source, 2)

    def _by_transposing(self, builder: Builder, x: graph.Tensor, factor: int) -> graph.Tensor:
        batch, height, width, depth = x.shape
        if self.name == "pixel_shuffle":
            split = batch * height, width, depth // factor**2, factor, factor
            order, shape = (0, 3, 1, 4, 2), (batch, height * factor, width * factor, split[2])
        else:
            height, width = height // factor, width // factor
            split = batch * height, factor, width, factor, depth
            order, shape = (0, 2, 4, 1, 3), (batch, height, width, depth * factor**2)
        return builder.reshape(builder.arrange(Value.stored(x).reshaped(split), order), shape)

    def parse(self, input: Tensor, *args: int, **kwargs: int) -> Call:
        return Call(self, (input,), ShuffleSettings(*args, *kwargs.values()))


def _regrouped(builder: Builder, x: graph.Tensor, group: int) -> graph.Tensor:
    """The first channel of every group, then the second, and so on."""
    rows = Value.stored(x).reshaped((x.size // x.shape[3], x.shape[3] // group, group))
    return builder.reshape(builder.arrange(rows, (0, 2, 1)), x.shape)


RESIZE = Resize("interpolate", ScaleRule.SAME)
BICUBIC = Resize("bicubic", ScaleRule.OBSERVED)  # it overshoots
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
    size, factors = (
        None if x is None else per_axis(x, input.dim() - 2) for x in (size, scale_factor)
    )
    settings = ResizeSettings(size, factors, mode, align_corners, recompute_scale_factor, antialias)
    if mode == "area" and input.dim() - 2 in ADAPTIVE_AVERAGES:
        return ADAPTIVE_AVERAGES[input.dim() - 2].parse(input, settings.sizes(input.shape[2:]))
    if mode not in (*_NEAREST_MODES, *_LINEAR_MODES, "bicubic"):
        raise UnsupportedOp(f"with mode {mode!r}")
    return Call(BICUBIC if mode == "bicubic" else RESIZE, (input,), settings)
