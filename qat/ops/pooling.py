"""Max, average and adaptive pooling over up to three axes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.op import (
    Call,
    Lowering,
    Op,
    ScaleRule,
    UnsupportedOp,
)
from qat.core.registry import per_axis, register_op
from qat.kernels.fake_quant import UNBOUNDED
from qat.ops.reductions import MEAN
from qat.ops.spatial import Slide, builtin_padding, from_ndhwc, from_nhwc, padded, to_ndhwc, to_nhwc
from qat.tflite import graph
from qat.tflite.builder import Bounds, Builder
from qat.tflite.layout import Value
from qat.tflite.ops.common import Padding
from qat.tflite.ops.pooling import AveragePool2d, MaxPool2d

Window = tuple[int, int]  # start and stop
Axes = Sequence[int | None]  # for an image's height and width; None is left as it is


class Pool(Op):
    rule = ScaleRule.SAME

    def __init__(self, name: str, rank: int, averages: bool) -> None:
        super().__init__(name)
        self.rank = self.spatial_rank = rank
        self.averages = self.rounds = averages
        self.takes_maximum = not averages

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (source,), bounds = job.operands, job.spec.activation_range
        if self.rank < 3:
            x, axes = to_nhwc(builder, source, self.rank), (None, *range(self.rank))[-2:]
            return from_nhwc(self.pool(builder, x, job.settings, axes, bounds), source, self.rank)
        # Each plane by itself, and then across the planes.
        x = to_ndhwc(builder, source)
        batch, depth, *plane, channels = x.shape
        x = builder.reshape(x, (batch * depth, *plane, channels))
        x = self.pool(builder, x, job.settings, (1, 2), UNBOUNDED)
        plane = list(x.shape[1:3])
        x = builder.reshape(x, (batch, depth, math.prod(plane), channels))
        x = self.pool(builder, x, job.settings, (0, None), bounds)
        return from_ndhwc(x, (x.shape[1], *plane), source)

    def pool(
        self, builder: Builder, x: graph.Tensor, settings: Any, axes: Axes, bounds: Bounds
    ) -> graph.Tensor:
        """Pool an image by the settings of two of the op's axes."""
        raise NotImplementedError

    def emit(
        self,
        builder: Builder,
        x: graph.Tensor,
        slides: Sequence[Slide],
        mode: Padding,
        bounds: Bounds,
    ) -> graph.Tensor:
        rows, columns = slides
        if self.rank == 3 and rows.is_still and columns.is_still:
            return builder.clamp(x, bounds)
        operator = (AveragePool2d if self.averages else MaxPool2d)(
            padding=int(mode),
            stride_h=rows.stride,
            stride_w=columns.stride,
            filter_height=rows.extent,
            filter_width=columns.extent,
        )
        shape = (x.shape[0], rows.windows, columns.windows, x.shape[3])
        return builder.emit_clamped(operator, [x], shape, x.quantization, bounds)

    def emit_tiles(
        self, builder: Builder, x: graph.Tensor, windows: Sequence[list[Window]], bounds: Bounds
    ) -> graph.Tensor:
        """Uneven windows: pool each evenly covered block, and join the blocks."""
        bands = []
        for top, rows in _even_runs(windows[0]):
            tiles = []
            for left, columns in _even_runs(windows[1]):
                window = range(top, top + rows.size), range(left, left + columns.size)
                block = builder.slice(x, [range(x.shape[0]), *window, range(x.shape[3])])
                tiles.append(self.emit(builder, block, (rows, columns), Padding.VALID, bounds))
            bands.append(builder.concatenate(tiles, 2))
        return builder.concatenate(bands, 1)


def _along(setting: Sequence[int], axes: Axes, neutral: int) -> list[int]:
    return [neutral if axis is None else setting[axis] for axis in axes]


def _even_runs(windows: list[Window]) -> list[tuple[int, Slide]]:
    """Split an axis's windows into runs of one size and stride, each with where it starts."""
    runs: list[tuple[int, Slide]] = []
    for start, stop in windows:
        if runs:
            origin, run = runs[-1]
            stride = start - origin if run.windows == 1 else run.stride
            if stop - start == run.extent and start - origin == stride * run.windows > 0:
                runs[-1] = origin, Slide(stop - origin, run.extent, stride, 0, run.windows + 1)
                continue
        runs.append((start, Slide(stop - start, stop - start, 1, 0, 1)))
    return runs


class PoolSettings(NamedTuple):
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    ceil_mode: bool
    count_include_pad: bool


class AdaptivePoolSettings(NamedTuple):
    output_size: tuple[int, ...]  # in which None keeps an axis


class SlidingPool(Pool):
    def is_fitted_to_size(self, settings: PoolSettings) -> bool:
        return settings.ceil_mode

    def compute(self, call: Call[PoolSettings]) -> Tensor:
        kernel, stride, padding, ceil_mode, counts_padding = call.settings
        options = (ceil_mode, counts_padding) if self.averages else (1, ceil_mode)
        return getattr(F, self.name)(call.operands[0], kernel, stride, padding, *options)

    def pool(
        self, builder: Builder, x: graph.Tensor, settings: PoolSettings, axes: Axes, bounds: Bounds
    ) -> graph.Tensor:
        kernel, stride, padding, ceil_mode, counts_padding = settings
        each = _along(kernel, axes, 1), _along(stride, axes, 1), _along(padding, axes, 0)
        slides = [
            _slide(*axis, ceil_mode=ceil_mode) for axis in zip(x.shape[1:3], *each, strict=True)
        ]

        if counts_padding:  # the runtime's own padding is never counted
            x = builder.pad(x, [(0, 0), *((s.before, s.before) for s in slides), (0, 0)])
            slides = [s._replace(size=s.size + 2 * s.before, before=0) for s in slides]
        if self.averages and builtin_padding(slides) is None:
            return self.emit_tiles(builder, x, [_clipped_windows(s) for s in slides], bounds)
        x, mode = padded(builder, x, slides, fill=-math.inf)
        return self.emit(builder, x, slides, mode, bounds)

    def _call(self, input: Tensor, size: Any, stride: Any, padding: Any, *flags: bool) -> Call:
        size, stride, padding = (per_axis(x, self.rank) for x in (size, stride or size, padding))
        return Call(self, (input,), PoolSettings(size, stride, padding, *flags))

    def parse_max(
        self,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Call:
        if return_indices or per_axis(dilation, self.rank) != (1,) * self.rank:
            raise UnsupportedOp("with dilation or return_indices")
        return self._call(input, kernel_size, stride, padding, ceil_mode, False)

    def parse_average(
        self,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Call:
        if divisor_override is not None:
            raise UnsupportedOp("with divisor_override")
        return self._call(input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def _slide(size: int, extent: int, stride: int, before: int, ceil_mode: bool) -> Slide:
    count = (size + 2 * before - extent + (stride - 1 if ceil_mode else 0)) // stride + 1
    # PyTorch drops a last window that would start beyond the input.
    return Slide(size, extent, stride, before, min(count, math.ceil((size + before) / stride)))


def _clipped_windows(slide: Slide) -> list[Window]:
    starts = [index * slide.stride - slide.before for index in range(slide.windows)]
    return [(max(start, 0), min(start + slide.extent, slide.size)) for start in starts]


class AdaptivePool(Pool):
    def is_fitted_to_size(self, settings: AdaptivePoolSettings) -> bool:
        return True

    def compute(self, call: Call[AdaptivePoolSettings]) -> Tensor:
        return getattr(F, self.name)(call.operands[0], call.settings.output_size)

    def pool(
        self,
        builder: Builder,
        x: graph.Tensor,
        settings: AdaptivePoolSettings,
        axes: Axes,
        bounds: Bounds,
    ) -> graph.Tensor:
        windows = []
        for size, count in zip(x.shape[1:3], _along(settings.output_size, axes, 0), strict=True):
            count = count or size
            windows.append([(i * size // count, -(-(i + 1) * size // count)) for i in range(count)])
        return self.emit_tiles(builder, x, windows, bounds)

    def parse(self, input: Tensor, output_size: Any, return_indices: bool = False) -> Call:
        if return_indices:
            raise UnsupportedOp("with return_indices")
        sizes = per_axis(output_size, self.rank)
        if self.averages and sizes == (1,) * self.rank:
            # A global average is far narrower than its input, and MEAN can have its own range.
            return MEAN.parse(input, tuple(range(-self.rank, 0)), keepdim=True)
        return Call(self, (input,), AdaptivePoolSettings(sizes))


ADAPTIVE_AVERAGES = {n: AdaptivePool(f"adaptive_avg_pool{n}d", n, True) for n in (1, 2, 3)}
for _rank, _adaptive in ADAPTIVE_AVERAGES.items():
    _max, _average = (SlidingPool(f"{k}_pool{_rank}d", _rank, k == "avg") for k in ("max", "avg"))
    register_op(getattr(F, _max.name), getattr(torch, _max.name))(_max.parse_max)
    register_op(getattr(F, _average.name))(_average.parse_average)
    for _op in AdaptivePool(f"adaptive_max_pool{_rank}d", _rank, False), _adaptive:
        register_op(getattr(F, _op.name))(_op.parse)
