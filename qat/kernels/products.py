"""Exact sums of products of integers: from a GPU's integer kernels, or else from float routines.

float64 serves every device. float32 is several times as fast, and exact while no partial sum can
pass 2**24; but on a GPU it may mean TF32, and outside oneDNN's direct convolution, Winograd.
"""

import platform
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.kernels.fast_paths import gpu_integer, on_cpu, on_gpu
from qat.kernels.integer import reals_of
from qat.numerics.scales import FLOAT32_WHOLE_MAX

MOST_TERMS = 2**16  # whose products an int32 can hold, whatever they are

_DENSE = (0, 0), (1, 1), (1, 1), 1  # as a convolution's geometry
_HAS_DIRECT = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


@dataclass
class Products:
    """A dense layer's, or with `geometry` a convolution's: padding, stride, dilation and groups."""

    weights: Tensor  # with the input channels on the second axis, as the input's must be
    zero_point: int
    geometry: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        self._pieces: list[Tensor] | None = None
        self._kernel: Any = None

    def __call__(self, x: Tensor) -> Tensor:
        """Whole numbers in some type. A convolution pads with real zero."""
        if on_gpu(x) and x.numel() and self.weights.shape[1:].numel() <= MOST_TERMS:
            return self._on_gpu(x)
        # The steps of a recurrent layer are int16, and too small to gain by two passes.
        is_small = x.dtype == torch.int16 and not self.geometry
        if is_small or not (on_cpu(x) and (_HAS_DIRECT or not self.geometry) and self._split()):
            return self.reference(x)
        if x.dtype == torch.int8:
            return self._in_float32(reals_of(x, 1.0, self.zero_point))
        low = x.to(torch.int8)  # so that both bytes lie from -128 to 128
        high = (x.float() - low) / 256
        return self._in_float32(low.float()).double().add_(self._in_float32(high), alpha=256)

    def reference(self, x: Tensor) -> Tensor:
        operands = x.double() - self.zero_point, self.weights.to(x.device, torch.float64)
        if not self.geometry:
            return F.linear(*operands)
        padding, stride, *rest = self.geometry
        # cuDNN may choose an FFT, whose error in float64 is far below one half.
        return F.conv2d(*operands, None, stride, padding, *rest).round_()

    def _on_gpu(self, x: Tensor) -> Tensor:
        if self._kernel is None:
            weights = self.weights.to(x.device, torch.int8)
            oihw = weights if self.geometry else weights[:, :, None, None]
            (rows, columns), *rest = self.geometry or _DENSE
            self._kernel = gpu_integer().Convolution(oihw, ((rows,) * 2, (columns,) * 2), *rest)
        dtype = torch.int32 if x.dtype == torch.int8 else torch.int64
        options = 8 * x.itemsize, gpu_integer().Ends(1.0, self.zero_point), dtype
        if self.geometry:
            return self._kernel(x.permute(0, 2, 3, 1), *options).permute(0, 3, 1, 2)
        return self._kernel(x.reshape(-1, 1, 1, x.shape[-1]), *options).view(*x.shape[:-1], -1)

    def _split(self) -> list[Tensor]:
        """The weights in as few parts, by input channel, as keep each part's sums exact."""
        if self._pieces is None:
            weights, self._pieces = self.weights.float(), []
            below, above = 128 + self.zero_point, 128 - self.zero_point
            is_grouped = bool(self.geometry) and self.geometry[3] > 1
            for count in (1,) if is_grouped else (1, 2, 3, 4, 6, 8, 16, 32):
                pieces = weights.chunk(count, 1)
                if all(_largest_sum(piece, below, above) < FLOAT32_WHOLE_MAX for piece in pieces):
                    layout = torch.channels_last if self.geometry else torch.contiguous_format
                    self._pieces = [piece.clone(memory_format=layout) for piece in pieces]
                    break
        return self._pieces

    def _in_float32(self, x: Tensor) -> Tensor:
        pieces = self._split()
        axis = 1 if self.geometry else -1
        parts = x.split([piece.shape[1] for piece in pieces], axis) if len(pieces) > 1 else [x]
        first, *others = (
            torch.mkldnn_convolution(part, piece, None, *self.geometry)
            if self.geometry
            else F.linear(part, piece)
            for part, piece in zip(parts, pieces, strict=True)
        )
        return sum((each.int() for each in others), first.int()) if others else first


def _largest_sum(weights: Tensor, below: int, above: int) -> float:
    """The greatest magnitude of any partial sum, for inputs from `-below` to `above`."""
    rows = weights.flatten(1).double()
    l1_norm, net = rows.abs().sum(1), rows.sum(1).abs()
    return float((l1_norm * (below + above) + net * abs(above - below)).max()) / 2


def matrix_product(a: Tensor, a_zero: int, b: Tensor, b_zero: int) -> Tensor:
    if on_cpu(a) and a.dtype == torch.int8 and a.shape[-1] * 255**2 < FLOAT32_WHOLE_MAX:
        return reals_of(a, 1.0, a_zero) @ reals_of(b, 1.0, b_zero)
    return (a.double() - a_zero) @ (b.double() - b_zero)
