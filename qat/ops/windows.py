"""Sliding windows as values of their own: unfold, and fold, which adds them up again."""

import itertools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.op import Call, Lowering, Movement, UnsupportedOp
from qat.core.registry import per_axis, register_decomposition, register_op
from qat.ops.indexing import select, transposed
from qat.ops.repeating import part
from qat.ops.spatial import to_nhwc
from qat.tflite.builder import Builder
from qat.tflite.layout import Value


class Patches(NamedTuple):
    kernel_size: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def extents(self) -> list[int]:
        return [d * (k - 1) + 1 for k, d in zip(self.kernel_size, self.dilation, strict=True)]

    @property
    def are_tiles(self) -> bool:
        """Whether they neither overlap nor leave gaps."""
        return list(self.kernel_size) == list(self.stride) == self.extents

    def counts(self, sizes: tuple[int, ...]) -> list[int]:
        axes = zip(sizes, self.padding, self.extents, self.stride, strict=True)
        return [(size + 2 * padding - extent) // step + 1 for size, padding, extent, step in axes]


class FrameSettings(NamedTuple):
    dimension: int
    size: int
    step: int


class Unfold(Movement):
    spatial_rank = 2

    def compute(self, call: Call[Patches]) -> Tensor:
        return F.unfold(call.operands[0], *call.settings)

    def lower(self, builder: Builder, job: Lowering[Patches]) -> Value:
        (given,), patches = job.operands, job.settings
        amounts = [(0, 0), *((each, each) for each in patches.padding), (0, 0)]
        x = builder.pad(to_nhwc(builder, given, 2), amounts)
        batch, channels = range(x.shape[0]), range(x.shape[3])
        (rows, columns), (height, width) = patches.counts(given.shape[-2:]), patches.kernel_size
        shape = (*given.shape[:-3], len(channels) * height * width, rows * columns)
        if patches.are_tiles:
            x = builder.slice(x, [batch, range(rows * height), range(columns * width), channels])
            sizes = len(batch), rows, height, columns, width, len(channels)
            tiles = Value.stored(x).reshaped(sizes)
            return tiles.transposed((0, 5, 2, 4, 1, 3)).reshaped(shape)
        axes = zip(patches.extents, patches.dilation, patches.stride, (rows, columns), strict=True)
        spans = [
            [range(start, start + count * step, step) for start in range(0, extent, dilation)]
            for extent, dilation, step, count in axes
        ]
        taps = [builder.slice(x, [batch, *span, channels]) for span in itertools.product(*spans)]
        joined = builder.concatenate([builder.reshape(tap, (*tap.shape, 1)) for tap in taps], 4)
        joined = builder.reshape(joined, (len(batch), rows, columns, shape[-2]))
        return Value.stored(joined, (0, 2, 3, 1)).reshaped(shape)


class Frames(Movement):
    """`Tensor.unfold`: windows along one axis, each laid along a new last one."""

    most_axes = 8

    def compute(self, call: Call[FrameSettings]) -> Tensor:
        return call.operands[0].unfold(*call.settings)

    def lower(self, builder: Builder, job: Lowering[FrameSettings]) -> Value:
        (x,), (axis, size, step) = job.operands, job.settings
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        count, block = (x.shape[axis] - size) // step + 1, math.gcd(size, step)
        used = (count - 1) * step + size
        x = select(builder, x, [*map(range, before), range(used), *map(range, after)])
        # Whole blocks move together, so frames of 400 samples every 160 take five slices.
        shape = math.prod(before), used // block, block, math.prod(after)
        blocks, hop = builder.arrange(x.reshaped(shape)), step // block
        spans = [range(start, start + count * hop, hop) for start in range(size // block)]
        joined = builder.concatenate([part(builder, blocks, 1, span) for span in spans], 2)
        frames = transposed(builder, Value.stored(joined), (0, 1, 3, 2))
        return frames.reshaped((*before, count, *after, size))


UNFOLD, FRAMES = Unfold("unfold"), Frames("Tensor.unfold")


def _patches(*settings: Any) -> Patches:
    return Patches(*[per_axis(setting, 2) for setting in settings])


@register_op(F.unfold)
def _unfold(
    input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Call:
    return Call(UNFOLD, (input,), _patches(kernel_size, dilation, padding, stride))


@register_op(Tensor.unfold)
def _frames(input: Tensor, dimension: int, size: int, step: int) -> Call:
    if not (input.dim() and size):
        raise UnsupportedOp("of a scalar, or into empty windows,")
    return Call(FRAMES, (input,), FrameSettings(dimension % input.dim(), size, step))


@register_decomposition(F.fold)
def fold(
    input: Tensor,
    output_size: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Tensor:
    patches, sizes = _patches(kernel_size, dilation, padding, stride), per_axis(output_size, 2)
    (rows, columns), (height, width) = patches.counts(sizes), patches.kernel_size
    if input.shape[-1] != rows * columns or input.shape[-2] % (height * width):
        raise RuntimeError(f"fold: {tuple(input.shape)} does not hold the windows of {sizes}")
    planes = input.shape[-2] // (height * width)
    if patches.are_tiles:
        tiles = input.reshape(-1, planes, height, width, rows, columns).permute(0, 1, 4, 2, 5, 3)
        image = tiles.reshape(-1, planes, rows * height, columns * width)
    else:  # each tap of the kernel puts one channel in its place
        down, across = (
            torch.eye(extent, dtype=input.dtype, device=input.device)[::step].contiguous()
            for extent, step in zip(patches.extents, patches.dilation, strict=True)
        )
        weight = torch.kron(down, across).view(-1, 1, *patches.extents)
        windows = input.reshape(-1, height * width, rows, columns)
        image = F.conv_transpose2d(windows, weight, stride=patches.stride)
    (top, left), (bottom, right) = patches.padding, image.shape[-2:]
    amounts = -left, sizes[1] + left - right, -top, sizes[0] + top - bottom
    image = F.pad(image, amounts) if any(amounts) else image
    return image.reshape(*input.shape[:-2], planes, *sizes)
