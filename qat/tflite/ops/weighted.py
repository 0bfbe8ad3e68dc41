"""Convolutions and the dense layer.

Products are summed in float64 or in integers. float32 loses bits past 2**24, and on a GPU it may
mean TF32 or Winograd.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from qat.numerics import xnnpack
from qat.numerics.fixed_point import (
    apply_multiplier,
    apply_short_multiplier,
    round_away,
    split_multiplier,
)
from qat.numerics.scales import Quantization
from qat.tflite.graph import Node
from qat.tflite.ops.common import Fusing, Padding, Windowed, centered, same_padding, to_output


@functools.lru_cache(maxsize=64)  # a recurrent layer asks again at every step
def _ratios(
    source: Quantization, weights: Quantization, result: Quantization, device: torch.device
) -> tuple[torch.Tensor, ...]:
    real = torch.tensor(weights.scales, dtype=torch.float64, device="cpu")
    real = (source.scale * real / result.scale).to(device)
    return real, *split_multiplier(real)


def _multipliers(node: Node, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Each output channel's multiplier, and its mantissa and exponent."""
    return _ratios(node.inputs[0].q, node.inputs[1].q, node.output.q, device)


def _float32_multipliers(node: Node, source: int) -> torch.Tensor:
    scales = np.array(node.inputs[1].q.scales, np.float32)
    return torch.from_numpy(node.inputs[source].q.scale * scales / node.output.q.scale)


def _check_for_xnnpack(node: Node, source: int = 0, takes_int4: bool = False) -> None:
    if node.is_for_xnnpack:
        node.require(takes_int4 or node.inputs[1].dtype != "int4", "int8 weights on this target")
        fits = bool(_float32_multipliers(node, source).max() < xnnpack.MULTIPLIER_LIMIT)
        node.require(fits, f"a multiplier below {xnnpack.MULTIPLIER_LIMIT} on this target")


def _rescaled(node: Node, sums: torch.Tensor, source: int = 0) -> torch.Tensor:
    if node.is_for_xnnpack:
        return to_output(
            node, xnnpack.rescale(sums, _float32_multipliers(node, source).to(sums.device))
        )
    _, *multipliers = _ratios(node.inputs[source].q, node.inputs[1].q, node.output.q, sums.device)
    apply = apply_short_multiplier if node.output.dtype == "int16" else apply_multiplier
    return to_output(node, apply(sums.long(), *multipliers))


@dataclass(frozen=True, kw_only=True)
class _Convolution(Windowed):
    int8_version = 3
    int16_version = 4

    dilation_h_factor: int = 1
    dilation_w_factor: int = 1

    def operations(self, node: Node) -> int:
        return node.output.size * node.inputs[1].size // node.output.shape[3]

    def version(self, node: Node) -> int:
        return 7 if node.inputs[1].dtype == "int4" else super().version(node)

    def check(self, node: Node) -> None:
        node.require(len(node.inputs) == 3, "a bias")
        _check_for_xnnpack(node)
        if node.output.dtype == "int16":
            node.require(node.inputs[2].dtype == "int64", "an int64 bias with int16 input")
            exponents = _multipliers(node, torch.device("cpu"))[2]
            node.require(int(exponents.max()) < 8, "a multiplier below 128 with int16 input")

    def extent(self, weights: torch.Tensor) -> tuple[int, int]:
        _, height, width, _ = weights.shape
        return (height - 1) * self.dilation_h_factor + 1, (width - 1) * self.dilation_w_factor + 1

    def finish(self, node: Node, sums: torch.Tensor) -> torch.Tensor:
        return self.activate(node, _rescaled(node, sums))


@dataclass(frozen=True, kw_only=True)
class Conv2d(_Convolution):
    """Weights are OHWI. Fewer weight channels than input channels make it grouped."""

    code = "CONV_2D"
    options_table = "Conv2DOptions"

    def version(self, node: Node) -> int:
        grouped = node.inputs[0].shape[3] != node.inputs[1].shape[3]
        return max(super().version(node), 6 if grouped else 1)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x, weights, bias = values
        if weights.shape[1:] == (1, 1, x.shape[3]) and self.stride_h == self.stride_w == 1:
            sums = F.linear(centered(node, 0, x).double(), weights.flatten(1).double())
            return self.finish(node, sums.long() + bias)
        padded = self.pad(centered(node, 0, x), *self.extent(weights))
        sums = F.conv2d(
            padded.permute(0, 3, 1, 2).double(),
            weights.permute(0, 3, 1, 2).double(),
            stride=(self.stride_h, self.stride_w),
            dilation=(self.dilation_h_factor, self.dilation_w_factor),
            groups=x.shape[3] // weights.shape[3],
        )
        # cuDNN may choose an FFT, whose error in float64 is far below one half.
        return self.finish(node, sums.permute(0, 2, 3, 1).round().long() + bias)


@dataclass(frozen=True, kw_only=True)
class DepthwiseConv2d(_Convolution):
    """Weights are 1HWO."""

    code = "DEPTHWISE_CONV_2D"
    options_table = "DepthwiseConv2DOptions"
    int16_version = 5

    depth_multiplier: int = 1

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x, weights, bias = values
        spread = centered(node, 0, x).int().repeat_interleave(weights.shape[3] // x.shape[3], dim=3)
        windows = self.windows(spread, *self.extent(weights))
        taps = windows[..., :: self.dilation_h_factor, :: self.dilation_w_factor]
        sums = bias.expand(taps.shape[:4]).clone()
        for row, row_weights in enumerate(weights[0].int()):
            for column, tap_weights in enumerate(row_weights):
                sums += taps[..., row, column] * tap_weights
        return self.finish(node, sums)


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

    def check(self, node: Node) -> None:
        _check_for_xnnpack(node, takes_int4=node.inputs[1].shape[1] % 2 == 0)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x, weights, *bias = values
        rows = centered(node, 0, x).reshape(-1, weights.shape[1])
        sums = F.linear(rows.double(), weights.double(), *(b.double() for b in bias))
        if node.target == "micro" or node.is_for_xnnpack:
            return self.activate(node, _rescaled(node, sums))
        levels = round_away(sums * _multipliers(node, x.device)[0])
        return self.activate(node, to_output(node, levels))


@dataclass(frozen=True, kw_only=True)
class TransposeConv(Windowed):
    """Inputs are the output's shape, OHWI weights, the tensor and the bias."""

    code = "TRANSPOSE_CONV"
    options_table = "TransposeConvOptions"

    def version(self, node: Node) -> int:
        return 4 if self.fused_activation_function else 3

    def operations(self, node: Node) -> int:
        return node.inputs[2].size * node.inputs[1].size // node.inputs[1].shape[3]

    def check(self, node: Node) -> None:
        _check_for_xnnpack(node, source=2)
        if node.is_for_xnnpack and self.padding == Padding.SAME:
            _, height, width, _ = node.inputs[1].shape
            covers = height >= self.stride_h and width >= self.stride_w
            node.require(covers, "a kernel as large as its stride on this target")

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
        sums = F.pad(sums, amounts).permute(0, 2, 3, 1).round().long() + bias
        return self.activate(node, _rescaled(node, sums, source=2))
