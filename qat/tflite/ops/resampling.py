"""Resizing NHWC images, and trading their size against their depth."""

from dataclasses import dataclass

import torch

from qat.numerics import xnnpack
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

    def _positions(self, node: Node, axis: int) -> torch.Tensor:
        size, count = node.inputs[0].shape[axis], node.output.shape[axis]
        ends = int(self.align_corners and count > 1)
        step = (1024 * (size - ends) + (count - ends) // 2) // (count - ends)
        return torch.arange(count, device="cpu") * step + self.half_pixel_centers * (
            step // 2 - 512
        )

    def check(self, node: Node) -> None:
        super().check(node)
        inside = all(self._positions(node, a)[-1] < 1024 * node.inputs[0].shape[a] for a in (1, 2))
        fits = inside or node.is_for_xnnpack or not node.output.quantization
        node.require(fits, "a smaller image at this ratio")

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x = values[0].long()
        if node.is_for_xnnpack:
            return self._run_as_xnnpack(node, x)
        for axis in 1, 2:
            positions = self._positions(node, axis).to(x.device)
            lower = (positions >> 10).clamp(min=0)
            upper = ((positions + 1023) >> 10).clamp(max=x.shape[axis] - 1)
            share = (positions - (lower << 10)).reshape(-1, *[1] * (3 - axis))
            x = x.index_select(axis, lower) * (1024 - share) + x.index_select(axis, upper) * share
        return shift_right(x, 20).to(values[0].dtype)

    def _run_as_xnnpack(self, node: Node, x: torch.Tensor) -> torch.Tensor:
        """Positions are float32, and shares have 11 bits."""
        for axis in 1, 2:
            size, count = x.shape[axis], node.output.shape[axis]
            ends = int(self.align_corners and count > 1)
            step = xnnpack.ratio(size - ends, count - ends)
            places = torch.arange(count, dtype=torch.float32, device="cpu") * step
            places = (places + self.half_pixel_centers * (step / 2 - 0.5)).clamp(0, size - 1)
            lower = places.long().to(x.device)
            share = (places.frac() * 2048).round().to(x).reshape(-1, *[1] * (3 - axis))
            upper = x.index_select(axis, (lower + 1).clamp(max=size - 1))
            x = x.index_select(axis, lower) * (2048 - share) + upper * share
        return ((x + 2**21) >> 22).to(torch.int8)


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
