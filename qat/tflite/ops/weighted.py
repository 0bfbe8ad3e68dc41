"""Convolutions and the dense layer."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F

from qat.kernels.integer import Rescaling, Rounding
from qat.kernels.layer import Layer, Pair, Window
from qat.tflite.graph import Node
from qat.tflite.ops.common import Fusing, Padding, Windowed, centered, same_padding
from qat.tflite.target import GROUPS, INT4_WEIGHTS


def fixed_point_rounding(node: Node) -> Rounding:
    return Rounding.SHORT if node.output.dtype == "int16" else Rounding.TWICE


def multipliers(node: Node) -> torch.Tensor:
    """Each output channel's."""
    real: Any = np.float32 if node.target.sum_rounding(node).is_float32 else np.float64
    source = node.inputs[2 if isinstance(node.operator, TransposeConv) else 0]
    scales = np.array(node.inputs[1].q.scales, real)
    return torch.from_numpy(real(source.q.scale) * scales / real(node.output.q.scale))


def rescaling_of(operator: Fusing, node: Node, bias: torch.Tensor | None) -> Rescaling:
    rounding, q, limits = node.target.sum_rounding(node), node.output.q, operator.limits(node)
    return Rescaling.make(rounding, multipliers(node), bias, q.zero_point, limits, q.dtype)


def _weight_features(node: Node) -> tuple[str, ...]:
    return (INT4_WEIGHTS,) if node.inputs[1].dtype == "int4" else ()


@dataclass(frozen=True, kw_only=True)
class Convolution(Windowed):
    int8_version = 3
    int16_version = 4
    to_oihw: ClassVar[tuple[int, ...]]  # from the order of its weights

    dilation_h_factor: int = 1
    dilation_w_factor: int = 1

    def operations(self, node: Node) -> int:
        return node.output.size * node.inputs[1].size // node.output.shape[3]

    def version(self, node: Node) -> int:
        return 7 if node.inputs[1].dtype == "int4" else super().version(node)

    def features(self, node: Node) -> tuple[str, ...]:
        return _weight_features(node) + ((GROUPS,) if self.is_grouped(node) else ())

    def is_grouped(self, node: Node) -> bool:
        return node.inputs[0].shape[3] != node.inputs[1].shape[3]

    def check(self, node: Node) -> None:
        node.require(len(node.inputs) == 3, "a bias")
        if node.output.dtype == "int16":
            node.require(node.inputs[2].dtype == "int64", "an int64 bias with int16 input")
            node.require(
                bool(multipliers(node).max() < 128), "a multiplier below 128 with int16 input"
            )

    def layer(
        self,
        node: Node,
        weights: torch.Tensor,
        bias: torch.Tensor,
        padded: tuple[Pair, Pair] = ((0, 0), (0, 0)),
    ) -> Layer:
        """`padded` is what a PAD before the node adds, for a layer that stands for both."""
        source, oihw = node.inputs[0], weights.permute(self.to_oihw)
        strides = self.stride_h, self.stride_w
        dilations = self.dilation_h_factor, self.dilation_w_factor

        def padding(axis: int) -> Pair:
            extent = (oihw.shape[2 + axis] - 1) * dilations[axis] + 1
            own = same_padding(source.shape[1 + axis], extent, strides[axis])
            before, after = own if self.padding == Padding.SAME else (0, 0)
            return before + padded[axis][0], after + padded[axis][1]

        groups = source.shape[3] // oihw.shape[1]
        window = Window((padding(0), padding(1)), strides, dilations, groups)
        rescaling = rescaling_of(self, node, bias)
        if window == Window() and oihw.shape[2:] == (1, 1) and source.dtype == "int16":
            return Layer(oihw.flatten(1), source.q, rescaling)
        return Layer(oihw, source.q, rescaling, window)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x, weights, bias = values
        node.memo = node.memo or self.layer(node, weights, bias)
        return node.memo(x)


@dataclass(frozen=True, kw_only=True)
class Conv2d(Convolution):
    """Weights are OHWI. Fewer weight channels than input channels make it grouped."""

    code = "CONV_2D"
    options_table = "Conv2DOptions"
    to_oihw = 0, 3, 1, 2

    def version(self, node: Node) -> int:
        return max(super().version(node), 6 if self.is_grouped(node) else 1)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x, weights, bias = values
        if x.is_floating_point() and self == Conv2d() and weights.shape[1:3] == (1, 1):
            # Of whole numbers. float64 keeps a GPU from taking them for TF32.
            return F.linear(x.double(), weights.flatten(1).double(), bias.double()).float()
        return super().run(node, *values)


@dataclass(frozen=True, kw_only=True)
class DepthwiseConv2d(Convolution):
    """Weights are 1HWO."""

    code = "DEPTHWISE_CONV_2D"
    options_table = "DepthwiseConv2DOptions"
    to_oihw = 3, 0, 1, 2
    int16_version = 5

    depth_multiplier: int = 1

    def is_grouped(self, node: Node) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class FullyConnected(Fusing):
    """Weights are OI. Unlike the convolutions, LiteRT's rescales in float64 and rounds once."""

    code = "FULLY_CONNECTED"
    options_table = "FullyConnectedOptions"
    int8_version = 4
    int16_version = 7

    keep_num_dims: bool = False

    def version(self, node: Node) -> int:
        if node.inputs[1].dtype == "int4":
            return 13 if node.output.dtype == "int16" else 10
        return max(super().version(node), 5 if self.keep_num_dims else 1)

    def operations(self, node: Node) -> int:
        return node.output.size * node.inputs[1].shape[1]

    def features(self, node: Node) -> tuple[str, ...]:
        return _weight_features(node)

    def layer(self, node: Node, weights: torch.Tensor, bias: torch.Tensor | None = None) -> Layer:
        return Layer(weights, node.inputs[0].q, rescaling_of(self, node, bias))

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        node.memo = node.memo or self.layer(node, *values[1:])
        return node.memo(values[0].reshape(-1, values[1].shape[1]))


@dataclass(frozen=True, kw_only=True)
class TransposeConv(Windowed):
    """Inputs are the output's shape, OHWI weights, the tensor and the bias."""

    code = "TRANSPOSE_CONV"
    options_table = "TransposeConvOptions"

    def version(self, node: Node) -> int:
        return 4 if self.fused_activation_function else 3

    def operations(self, node: Node) -> int:
        return node.inputs[2].size * node.inputs[1].size // node.inputs[1].shape[3]

    def features(self, node: Node) -> tuple[str, ...]:
        return _weight_features(node)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        _, weights, x, bias = values
        strides = self.stride_h, self.stride_w
        source = centered(node, 2, x).permute(0, 3, 1, 2).double()
        sums = F.conv_transpose2d(source, weights.permute(3, 0, 1, 2).double(), stride=strides)
        amounts = []
        for axis in 2, 1:
            size = node.output.shape[axis]
            before, _ = same_padding(size, weights.shape[axis], strides[axis - 1])
            before *= self.padding == Padding.SAME
            amounts += [-before, before + size - sums.shape[axis + 1]]
        return rescaling_of(self, node, bias)(F.pad(sums, amounts).permute(0, 2, 3, 1).round())


def has_int4_weights(node: Node) -> bool:
    return INT4_WEIGHTS in node.kernel.features
