"""A convolution or a dense layer with its rescaling, on integers or from float to float."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qat.kernels.fast_paths import gpu_integer, on_cpu, on_gpu
from qat.kernels.integer import Rescaling, Rounding, integers_of, levels_of, reals_of
from qat.kernels.memory import flat_array
from qat.kernels.products import MOST_TERMS, Products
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
        self._weights = weights
        self._kernel: Any = None
        self._geometry: tuple[Any, tuple[int, ...], np.ndarray] | None = None  # of the latest input
        if on_gpu(weights) and weights.shape[1:].numel() <= MOST_TERMS:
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

    @functools.cached_property
    def _for_cpu(self) -> Any:
        """The constants of the Numba kernel, or None if that does not serve."""
        weights, rescaling, groups = (
            self._weights,
            self._rescaling,
            (self._window or Window()).groups,
        )
        is_usual = self._source.bits == 8 and rescaling.rounding is not Rounding.TIES_UP
        if not (on_cpu(weights) and is_usual and weights.shape[1:].numel() <= MOST_TERMS):
            return None
        from qat.kernels.cpu import layer as cpu_layer  # here, because Numba is slow to import

        is_depthwise = weights.shape[:2] == (groups, 1) and groups >= cpu_layer.LEAST_DEPTHWISE
        if groups > 1 and not is_depthwise:
            return None
        ohwi = weights.permute(0, 2, 3, 1) if self._window else weights
        terms = rescaling.multipliers.numpy(), rescaling.terms.numpy()
        return cpu_layer.constants(ohwi.numpy(), is_depthwise, *terms)

    def input_of(self, x: Tensor, is_finite: bool = False) -> Tensor | None:
        """What a call takes in place of the float tensor `x`, or None if that is not all finite.

        That is `x` itself for a GPU's kernel, its levels in int16 for the CPU's, or else integers.
        """
        q = self._source
        if x.dtype != torch.float32:
            return integers_of(x, q, is_finite)
        if self._kernel is None:
            return levels_of(x, q) if self._for_cpu else integers_of(x, q, is_finite)
        reads = x.numel() // x.shape[-1] * self._kernel.reads
        if reads > max(_MOST_FLOAT_READS, 2 * x.numel()):
            return integers_of(x, q, is_finite)
        return x if is_finite or x.isfinite().all() else None

    def __call__(self, x: Tensor, scale: float | None = None) -> Tensor:
        """Takes integers, or what `input_of` gave. With the result's `scale`, it gives floats."""
        if self._kernel is not None and x.numel():
            return self._on_gpu(x, scale)
        if x.dtype != self._source.dtype:
            return self._on_cpu(x, scale)
        if self._uneven:
            x = F.pad(x, self._uneven, value=self._source.zero_point)
        products, rescaling = self._products, self._rescaling
        sums = products(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) if self._window else products(x)
        result = rescaling(sums if self._gain == 1 else sums.long() * self._gain)
        return result if scale is None else reals_of(result, scale, rescaling.zero_point)

    def _on_cpu(self, levels: Tensor, scale: float | None) -> Tensor:
        from qat.kernels.cpu import layer as cpu_layer

        window, rescaling = self._window or Window(), self._rescaling
        if levels.dim() > 4 or (window.groups > 1 and levels.stride(-1) != 1):
            levels = levels.contiguous()
        key, latest = (levels.shape, levels.stride()), self._geometry
        if latest is None or latest[0] != key:
            latest = self._geometry = key, *self._geometry_of(levels, window)
        _, shape, geometry = latest
        result = levels.new_empty(shape, dtype=rescaling.dtype if scale is None else torch.float32)
        zero, (low, high) = rescaling.zero_point, rescaling.limits
        numbers = int(rescaling.rounding), self._gain, low - zero, high - zero, 0 if scale else zero
        arrays = flat_array(levels), flat_array(result), geometry, self._for_cpu
        cpu_layer.run(4 * len(arrays[1]), *arrays, numbers, scale or 1.0)
        return result

    def _geometry_of(self, x: Tensor, window: Window) -> tuple[tuple[int, ...], np.ndarray]:
        """The result's shape, and what `cpu_layer.run` must know."""
        nhwc, outputs = _as_nhwc(x), len(self._weights)
        taps = self._weights.shape[2:] if self._window else (1, 1)
        axes = zip(nhwc.shape[1:3], window.padding, taps, *window[1:3], strict=True)
        sizes = [(n + sum(pads) - (k - 1) * d - 1) // s + 1 for n, pads, k, s, d in axes]
        steps, before = nhwc.stride(), [pads[0] for pads in window.padding]
        others = steps[0], steps[3] if x.shape[-1] > 1 else 1
        channels = x.shape[-1] if window.groups == 1 else 0, outputs
        rows = nhwc.shape[1:3], sizes, taps, before, *window[1:3], steps[1:3], others, channels
        shape = (len(x), *sizes) if self._window else x.shape[:-1]
        return (*shape, outputs), np.array(rows, np.int64)

    def _on_gpu(self, x: Tensor, scale: float | None) -> Tensor:
        q, rescaling = self._source, self._rescaling
        ends = gpu_integer().Ends(
            q.scale, q.zero_point, self._gain, scale or 1.0, rescaling.zero_point, *rescaling.limits
        )
        dtype = rescaling.dtype if scale is None else torch.float32
        if x.dim() == 4:
            return self._kernel(x, q.bits, ends, dtype)
        return self._kernel(_as_nhwc(x), q.bits, ends, dtype).view(*x.shape[:-1], -1)


def _as_nhwc(x: Tensor) -> Tensor:
    return x.flatten(0, -4) if x.dim() > 4 else x[(None,) * (4 - x.dim())]
