"""Max, average and adaptive pooling over one or two axes."""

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
from qat.ops.reductions import MEAN
from qat.ops.spatial import Slide, builtin_padding, from_nhwc, padded, to_nhwc, two_axes
from qat.tflite import graph
from qat.tflite.builder import Bounds, Builder
from qat.tflite.layout import Value
from qat.tflite.ops.common import Padding
from qat.tflite.ops.pooling import AveragePool2d, MaxPool2d

Window = tuple[int, int]  # start and stop


class Pool(Op):
    rule = ScaleRule.SAME

    def __init__(self, name: str, rank: int, averages: bool) -> None:
        super().__init__(name)
        self.rank = self.spatial_rank = rank
        self.averages = self.rounds = averages
        self.takes_maximum = not averages

    def emit(
        self,
        builder: Builder,
        x: graph.Tensor,
        slides: Sequence[Slide],
        mode: Padding,
        bounds: Bounds,
    ) -> graph.Tensor:
        rows, columns = slides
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

    def lower(self, builder: Builder, job: Lowering[PoolSettings]) -> Value:
        (source,), bounds = job.operands, job.spec.activation_range
        kernel, stride, padding, ceil_mode, counts_padding = job.settings
        x = to_nhwc(builder, source, self.rank)
        axes = x.shape[1:3], two_axes(kernel, 1), two_axes(stride, 1), two_axes(padding, 0)
        slides = [_slide(*axis, ceil_mode=ceil_mode) for axis in zip(*axes, strict=True)]

        if counts_padding:  # the runtime's own padding is never counted
            x = builder.pad(x, [(0, 0), *((s.before, s.before) for s in slides), (0, 0)])
            slides = [s._replace(size=s.size + 2 * s.before, before=0) for s in slides]
        if self.averages and builtin_padding(slides) is None:
            result = self.emit_tiles(builder, x, [_clipped_windows(s) for s in slides], bounds)
        else:
            x, mode = padded(builder, x, slides, fill=-math.inf)
            result = self.emit(builder, x, slides, mode, bounds)
        return from_nhwc(result, source, self.rank)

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

    def lower(self, builder: Builder, job: Lowering[AdaptivePoolSettings]) -> Value:
        (source,), (wanted,) = job.operands, job.settings
        x = to_nhwc(builder, source, self.rank)
        windows = []
        for size, count in zip(x.shape[1:3], two_axes(wanted, 1), strict=True):
            count = count or size
            windows.append([(i * size // count, -(-(i + 1) * size // count)) for i in range(count)])
        return from_nhwc(
            self.emit_tiles(builder, x, windows, job.spec.activation_range), source, self.rank
        )

    def parse(self, input: Tensor, output_size: Any, return_indices: bool = False) -> Call:
        if return_indices:
            raise UnsupportedOp("with return_indices")
        sizes = per_axis(output_size, self.rank)
        if self.averages and sizes == (1,) * self.rank:
            # A global average is far narrower than its input, and MEAN can have its own range.
            return MEAN.parse(input, tuple(range(-self.rank, 0)), keepdim=True)
        return Call(self, (input,), AdaptivePoolSettings(sizes))


register_op(F.max_pool1d, torch.max_pool1d)(SlidingPool("max_pool1d", 1, False).parse_max)
register_op(F.max_pool2d, torch.max_pool2d)(SlidingPool("max_pool2d", 2, False).parse_max)
register_op(F.avg_pool1d)(SlidingPool("avg_pool1d", 1, True).parse_average)
register_op(F.avg_pool2d)(SlidingPool("avg_pool2d", 2, True).parse_average)
register_op(F.adaptive_max_pool1d)(AdaptivePool("adaptive_max_pool1d", 1, False).parse)
register_op(F.adaptive_max_pool2d)(AdaptivePool("adaptive_max_pool2d", 2, False).parse)
register_op(F.adaptive_avg_pool1d)(AdaptivePool("adaptive_avg_pool1d", 1, True).parse)
register_op(F.adaptive_avg_pool2d)(AdaptivePool("adaptive_avg_pool2d", 2, True).parse)
