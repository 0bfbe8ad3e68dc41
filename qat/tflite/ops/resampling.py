"""Resizing NHWC images, and trading their size against their depth."""

from dataclasses import dataclass

import torch

from qat.numerics.fixed_point import shift_right
from qat.tflite.graph import Node, Operator
from qat.tflite.ops.common import require_one_quantization


@dataclass(frozen=True)
class _Resampling(Operator):
    def check(self, node: Node) -> None:
        require_one_quantization(node)


@dataclass(frozen=True)
class ResizeNearest(_Resampling):
    """The second input is the new size."""

    code = "RESIZE_NEAREST_NEIGHBOR"
    options_table = "ResizeNearestNeighborOptions"

    int16_version = 4

    half_pixel_centers: bool = False

    def version(self, node: Node) -> int:
        return max(super().version(node), 3 if self.half_pixel_centers else 1)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x = values[0]
        for axis in 1, 2:
            size, count = x.shape[axis], node.output.shape[axis]
            places = (
                torch.arange(count, dtype=torch.float32, device="cpu") + self.half_pixel_centers / 2
            )
            places = (places * (places.new_tensor(size) / count)).long().clamp(max=size - 1)
            x = x.index_select(axis, places.to(x.device))
        return x


@dataclass(frozen=True)
class ResizeBilinear(ResizeNearest):
    """Positions have 10 fraction bits."""

    code = "RESIZE_BILINEAR"
    options_table = "ResizeBilinearOptions"

    align_corners: bool = False

    def positions(self, node: Node, axis: int) -> torch.Tensor:
        size, count = node.inputs[0].shape[axis], node.output.shape[axis]
        ends = int(self.align_corners and count > 1)
        stride = (1024 * (size - ends) + (count - ends) // 2) // (count - ends)
        return torch.arange(count, device="cpu") * stride + self.half_pixel_centers * (
            stride // 2 - 512
        )

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x = values[0].long()
        for axis in 1, 2:
            positions = self.positions(node, axis).to(x.device)
            lower = (positions >> 10).clamp(min=0)
            upper = ((positions + 1023) >> 10).clamp(max=x.shape[axis] - 1)
            share = (positions - (lower << 10)).reshape(-1, *[1] * (3 - axis))
            x = x.index_select(axis, lower) * (1024 - share) + x.index_select(axis, upper) * share
        return shift_right(x, 20).to(values[0].dtype)


def require_inside(node: Node) -> None:
    """The integer kernel's rounded stride can carry its last position past the image."""
    operator, size = node.operator, node.inputs[0].shape
    assert isinstance(operator, ResizeBilinear)
    inside = all(operator.positions(node, axis)[-1] < 1024 * size[axis] for axis in (1, 2))
    node.require(inside or not node.output.quantization, "a smaller image at this ratio")


@dataclass(frozen=True)
class DepthToSpace(_Resampling):
    """Channels are ordered by row, column and output channel."""

    code = "DEPTH_TO_SPACE"
    options_table = "DepthToSpaceOptions"

    block_size: int = 1

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0].unflatten(3, (self.block_size, -1)).transpose(2, 3)


@dataclass(frozen=True)
class SpaceToDepth(DepthToSpace):
    code = "SPACE_TO_DEPTH"
    options_table = "SpaceToDepthOptions"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        batch, height, width, _ = node.output.shape
        return values[0].reshape(batch, height, self.block_size, width, -1).transpose(2, 3)
