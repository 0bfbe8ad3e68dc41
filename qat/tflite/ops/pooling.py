"""Pooling, which works on raw values and so keeps its input's quantization."""

import functools
from dataclasses import dataclass

import torch

from qat.kernels.expressions import Expression
from qat.tflite.graph import Node
from qat.tflite.ops.common import Padding, Windowed, require_one_quantization


@dataclass(frozen=True, kw_only=True)
class Pool2d(Windowed):
    options_table = "Pool2DOptions"

    filter_height: int = 1
    filter_width: int = 1

    def operations(self, node: Node) -> int:
        return node.output.size * self.filter_height * self.filter_width

    def check(self, node: Node) -> None:
        require_one_quantization(node)


@dataclass(frozen=True, kw_only=True)
class MaxPool2d(Pool2d):
    code = "MAX_POOL_2D"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        windows = self.windows(
            values[0], self.filter_height, self.filter_width, node.output.q.limits[0]
        )
        taps = (tap for row in windows.unbind(4) for tap in row.unbind(4))
        is_small = self.filter_height * self.filter_width <= 25  # where `amax` is far slower
        peaks = functools.reduce(torch.maximum, taps) if is_small else windows.amax(dim=(4, 5))
        return self.activate(node, peaks)

    def expression(self, node: Node, *operands: Expression) -> Expression | None:
        width, window = self.filter_width, (self.filter_height, self.stride_h, self.padding)
        if node.inputs[0].shape[2:] != (width, 1) or window != (1, 1, Padding.VALID):
            return None
        return operands[0].row_maxima(width).to_levels(0, self.limits(node))


@dataclass(frozen=True, kw_only=True)
class AveragePool2d(Pool2d):
    """Padding is not counted."""

    code = "AVERAGE_POOL_2D"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        (x,) = values
        sums, counts = (
            self.windows(terms, self.filter_height, self.filter_width).sum(dim=(4, 5))
            for terms in (x, torch.ones_like(x[:1, :, :, :1]))
        )
        means = sums.sign() * ((sums.abs() + counts // 2) // counts)
        return self.activate(node, means.to(x.dtype))
