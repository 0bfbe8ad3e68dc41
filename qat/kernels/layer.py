"""A convolution or a dense layer with its rescaling, on integers or from float to float."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.kernels.fast_paths import gpu_integer, on_cpu, on_gpu
from qat.kernels.integer import Rescaling, Rounding, integers_of, levels_of
from qat.kernels.products import Products
from qat.numerics.scales import QuantParams

Pair = tuple[int, int]
# A GPU kernel divides a float each time that it reads it. Beyond about this many reads, that would
# cost more than a launch that quantizes them first.
_MOST_FLOAT_READS = 2**25


class Window(NamedTuple):
    padding: tuple[Pair, Pair] = (0, 0), (0, 0)  # with real zero, before and after each axis
    strides: Pair = 1, 1
    dilations: Pair = 1, 1
    groups: int = 1


class Layer:
    """With a window, tensors are NHWC and weights OIHW. Without one, the weights are a matrix.

    `gain` is a power of two by which the input's levels are multiplied, to give an int16 layer an
    int8 input.
    """

    def __init__(
        self,
        weights: Tensor,
        source: QuantParams,
        rescaling: Rescaling,
        window: Window | None = None,
        gain: int = 1,
    ) -> None:
        assert gain == 1 or rescaling.rounding is Rounding.SHORT
        self._source, self._rescaling, self._window, self._gain = source, rescaling, window, gain
        geometry: tuple[Any, ...] = ()
        self._uneven: tuple[int, ...] = ()  # the padding that `Products` cannot take, for `F.pad`
        if window:
            both = min(window.padding[0]), min(window.padding[1])
            geometry = both, *window[1:]
            uneven = [side - both[axis] for axis in (1, 0) for side in window.padding[axis]]
            self._uneven = (0, 0, *uneven) if any(uneven) else ()
        self._products = Products(weights, source.zero_point, geometry)
        self._kernel: Any = None
        if on_gpu(weights) and weights.shape[1:].numel() <= gpu_integer().MOST_TERMS:
            self._kernel = (
                None if rescaling.rounding is Rounding.TIES_UP else self._for_gpu(weights)
            )

    def _for_gpu(self, weights: Tensor) -> Any:
        rescaling, count = self._rescaling, len(weights)
        terms = (
            x.expand(*x.shape[:-1], count).contiguous().to(weights.device)
            for x in (rescaling.multipliers, rescaling.terms)
        )
        oihw = (weights if self._window else weights[:, :, None, None]).to(torch.int8)
        window = self._window or Window()
        return gpu_integer().Convolution(oihw, *window, (*terms, int(rescaling.rounding)))

    def input_of(self, x: Tensor, is_finite: bool = False) -> Tensor | None:
        """What a call takes in place of the float tensor `x`, or None if that is not all finite.

        That is `x` itself for a GPU's kernel, its levels in float32 on the CPU, or else integers.
        """
        q = self._source
        if x.dtype != torch.float32:
            return integers_of(x, q, is_finite)
        if self._kernel is None:
            takes_levels = on_cpu(x) and q.bits == 8 and self._products.takes_levels
            return levels_of(x, q) if takes_levels else integers_of(x, q, is_finite)
        reads = x.numel() // x.shape[-1] * self._kernel.reads
        if reads > max(_MOST_FLOAT_READS, 2 * x.numel()):
            return integers_of(x, q, is_finite)
        return x if is_finite or x.isfinite().all() else None

    def __call__(self, x: Tensor, scale: float | None = None) -> Tensor:
        """Takes integers, or what `input_of` gave. With the result's `scale`, it gives floats."""
        if self._kernel is not None and x.numel():
            return self._on_gpu(x, scale)
        is_levels = x.is_floating_point()
        if self._uneven:
            x = F.pad(x, self._uneven, value=0 if is_levels else self._source.zero_point)
        multiply = self._products.in_float32 if is_levels else self._products
        sums = multiply(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) if self._window else multiply(x)
        if self._gain != 1:
            sums = (sums if sums.is_floating_point() else sums.long()).mul_(self._gain)
        return self._rescaling(sums) if scale is None else self._rescaling.reals(sums, scale)

    def _on_gpu(self, x: Tensor, scale: float | None) -> Tensor:
        q, rescaling = self._source, self._rescaling
        ends = gpu_integer().Ends(
            q.scale, q.zero_point, self._gain, scale or 1.0, rescaling.zero_point, *rescaling.limits
        )
        dtype = rescaling.dtype if scale is None else torch.float32
        if (rank := x.dim()) == 4:
            return self._kernel(x, q.bits, ends, dtype)
        nhwc = x.flatten(0, -4) if rank > 4 else x[(None,) * (4 - rank)]
        return self._kernel(nhwc, q.bits, ends, dtype).view(*x.shape[:-1], -1)
