"""What convolutions and pooling share: the NHWC view of a tensor, and padding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from qat.tflite.builder import Builder
from qat.tflite.graph import Tensor
from qat.tflite.layout import Value
from qat.tflite.ops.common import Padding, same_padding

_NHWC, _NDHWC = (0, 2, 3, 1), (0, 2, 3, 4, 1)


def to_nhwc(builder: Builder, value: Value, rank: int) -> Tensor:
    """A value with `rank` spatial axes and perhaps no batch axis, as four axes."""
    *batch, channels = value.shape[:-rank]
    shape = (math.prod(batch), channels, *two_axes(value.shape[-rank:], 1))
    return builder.arrange(value.reshaped(shape), _NHWC)


def from_nhwc(tensor: Tensor, source: Value, rank: int) -> Value:
    """The reverse of `to_nhwc`, for a result computed from `source`."""
    _, *spatial, channels = tensor.shape
    shape = (*source.shape[: -rank - 1], channels, *spatial[-rank:])
    return Value.stored(tensor, _NHWC).reshaped(shape)


def to_ndhwc(builder: Builder, value: Value) -> Tensor:
    """The same for three spatial axes."""
    shape = math.prod(value.shape[:-4]), *value.shape[-4:]
    return builder.arrange(value.reshaped(shape), _NDHWC)


def from_ndhwc(tensor: Tensor, sizes: Sequence[int], source: Value) -> Value:
    """`tensor` has the channels last, and the spatial axes of `sizes` merged in any way."""
    batch, channels = source.shape[:-4], tensor.shape[-1]
    value = Value.held(tensor, (math.prod(batch), channels, *sizes), _NDHWC)
    return value.reshaped((*batch, channels, *sizes))


def two_axes(setting: Sequence[int], neutral: int) -> tuple[int, ...]:
    """One-dimensional ops run on an image of height one."""
    return (neutral, *setting)[-2:]


class Slide(NamedTuple):
    """Windows along an axis of `size` elements, the first starting at `-before`."""

    size: int
    extent: int
    stride: int
    before: int
    windows: int
    dilation: int = 1

    @property
    def amounts(self) -> tuple[int, int]:
        """The padding that the windows really touch."""
        end = (self.windows - 1) * self.stride + self.extent - self.before
        return max(self.before, 0), max(end - self.size, 0)

    @property
    def span(self) -> range:
        """What the windows cover of the axis, once it is padded by `amounts`."""
        start = max(-self.before, 0)
        return range(start, start + (self.windows - 1) * self.stride + self.extent)

    def fills(self, after: int) -> bool:
        """Whether these are all the windows that fit, with so much padding at the end."""
        room = self.before + self.size + after - self.extent
        return self.before >= 0 and self.windows == room // self.stride + 1

    @property
    def is_still(self) -> bool:
        """Whether each element is a window of its own."""
        return self[:5] == still(self.size)[:5]

    @property
    def is_same(self) -> bool:
        before, _ = same_padding(self.size, self.extent, self.stride)
        return self.before == before and self.windows == math.ceil(self.size / self.stride)


def still(size: int) -> Slide:
    return Slide(size, 1, 1, 0, size)


def builtin_padding(slides: Sequence[Slide]) -> Padding | None:
    """The runtime's padding mode that places the windows so, if there is one."""
    if all(slide.amounts == (0, 0) and slide.fills(0) for slide in slides):
        return Padding.VALID
    return Padding.SAME if all(slide.is_same for slide in slides) else None


def padded(
    builder: Builder, tensor: Tensor, slides: Sequence[Slide], fill: float = 0
) -> tuple[Tensor, Padding]:
    """The operator's input and padding mode, with an explicit PAD only where it takes one."""
    if (mode := builtin_padding(slides)) is not None:
        return tensor, mode
    amounts = [slide.amounts for slide in slides]
    if not builder.target.is_embedded:  # what no window touches now, one may in a resized file
        amounts = [
            (before, max(before, after) if slide.fills(before) else after)
            for slide, (before, after) in zip(slides, amounts, strict=True)
        ]
    tensor = builder.pad(tensor, [(0, 0), *amounts, (0, 0)], fill)
    spans = [range(size) for size in tensor.shape]
    for axis, (slide, (_, after)) in enumerate(zip(slides, amounts, strict=True), 1):
        if not slide.fills(after):
            spans[axis] = slide.span
    return builder.slice(tensor, spans), Padding.VALID
