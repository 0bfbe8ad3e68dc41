"""The steps around every integer op: into integers, from sums to a result, and back to float."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from qat.kernels.fast_paths import gpu_integer, on_cpu, on_gpu
from qat.kernels.memory import flat_array, laid_out_as
from qat.numerics import fixed_point, xnnpack
from qat.numerics.resident import resident
from qat.numerics.scales import QuantParams


class Rounding(IntEnum):
    TWICE = 0  # the runtimes' usual fixed-point product
    SHORT = 1  # for 64-bit sums
    FLOAT64 = 2  # LiteRT's dense layer
    FLOAT32 = 3  # XNNPACK
    TIES_UP = 4  # once, by a float32 multiplier: some of XNNPACK's kernels for Arm

    @property
    def is_float32(self) -> bool:
        """Whether the multiplier is computed in float32."""
        return self in (Rounding.FLOAT32, Rounding.TIES_UP)


class Rescaling(NamedTuple):
    """From sums to a result. The tensors have one entry, or one for each index of the last axis."""

    rounding: Rounding
    multipliers: Tensor  # float64
    terms: Tensor  # int64 rows: bias, mantissa and exponent
    zero_point: int
    limits: tuple[int, int]
    dtype: torch.dtype

    @classmethod
    def make(
        cls,
        rounding: Rounding,
        multipliers: Tensor,
        bias: Tensor | None,
        zero_point: int,
        limits: tuple[int, int],
        dtype: torch.dtype,
    ) -> "Rescaling":
        multipliers = multipliers.to("cpu", torch.float64)
        bias = multipliers.new_zeros(1) if bias is None else bias.cpu()
        multipliers, bias = torch.broadcast_tensors(multipliers, bias.long())
        terms = torch.stack([bias, *fixed_point.split_multiplier(multipliers)])
        return cls(rounding, multipliers.contiguous(), terms, zero_point, limits, dtype)

    def __call__(self, sums: Tensor) -> Tensor:
        """`sums` hold whole numbers, in any type."""
        has_kernel = (on_cpu(sums) or on_gpu(sums)) and self.rounding is not Rounding.TIES_UP
        if not (has_kernel and sums.numel()):
            return self.reference(sums)
        sums = sums.contiguous() if self.terms.shape[1] > 1 else sums
        result = torch.empty_like(sums, dtype=self.dtype)
        sums, options = laid_out_as(result, sums), (int(self.rounding), self.zero_point)
        if on_gpu(sums):
            gpu_integer().rescale(sums, result, *self._on(sums.device), *options, self.limits)
            return result
        from qat.kernels.cpu import integer as cpu_integer  # here, because Numba is slow to import

        arrays = flat_array(sums), flat_array(result), self.multipliers.numpy(), self.terms.numpy()
        cpu_integer.rescale(sums.numel(), *arrays, *options, *self.limits)
        return result

    def _on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return resident(self.multipliers, device), resident(self.terms, device)

    def reference(self, sums: Tensor) -> Tensor:
        real, (bias, *split) = self._on(sums.device)
        sums = sums.long() + bias
        if self.rounding is Rounding.TWICE:
            levels = fixed_point.apply_multiplier(sums, *split)
        elif self.rounding is Rounding.SHORT:
            levels = fixed_point.apply_short_multiplier(sums, *split)
        elif self.rounding is Rounding.FLOAT64:
            levels = fixed_point.round_away(sums * real)
        elif self.rounding is Rounding.TIES_UP:
            levels = (sums * real + 0.5).floor()
        else:
            levels = xnnpack.rescale(sums, real.float())
        return (levels + self.zero_point).clamp_(*self.limits).to(self.dtype)


def integers_of(x: Tensor, q: QuantParams, is_finite: bool = False) -> Tensor | None:
    """`q.quantize(x)`, or None if `x` is not all finite. A GPU is waited for unless `is_finite`."""
    is_fused = x.dtype == torch.float32 and x.numel() > 0
    if not (is_fused and on_cpu(x)):
        if not (is_finite or x.isfinite().all()):
            return None
        return gpu_integer().quantize(x, q) if is_fused and on_gpu(x) else q.quantize(x)
    from qat.kernels.cpu import integer as cpu_integer

    result = torch.empty_like(x, dtype=q.dtype)
    arrays = flat_array(laid_out_as(result, x)), flat_array(result)
    return (
        None
        if cpu_integer.quantize(x.numel(), *arrays, q.scale, q.zero_point, *q.limits)
        else result
    )


def levels_of(x: Tensor, q: QuantParams) -> Tensor | None:
    """`integers_of` a float32 tensor on the CPU, less the zero point and in int16."""
    from qat.kernels.cpu import integer as cpu_integer

    result = torch.empty_like(x, dtype=torch.int16)
    arrays = flat_array(laid_out_as(result, x)), flat_array(result)
    low, high = (limit - q.zero_point for limit in q.limits)
    return None if cpu_integer.quantize(x.numel(), *arrays, q.scale, 0, low, high) else result


def reals_of(integers: Tensor, scale: float, zero_point: int) -> Tensor:
    """`scale * (integers - zero_point)` in float32."""
    if on_gpu(integers) and integers.numel():
        return gpu_integer().dequantize(integers, scale, zero_point)
    if not (on_cpu(integers) and integers.numel()):
        return (integers.float() - zero_point) * scale
    from qat.kernels.cpu import integer as cpu_integer

    result = torch.empty_like(integers, dtype=torch.float32)
    arrays = flat_array(laid_out_as(result, integers)), flat_array(result)
    cpu_integer.dequantize(result.numel(), *arrays, scale, zero_point)
    return result


def look_up(table: Tensor, operands: Sequence[Tensor], qparams: Sequence[QuantParams]) -> Tensor:
    """Entries of a flat table, by one operand or by two int8 ones of one shape.

    On a GPU an operand may be finite float32 values, which are then quantized.
    """
    first = operands[0]
    if on_gpu(first):
        return gpu_integer().look_up(table, operands, qparams)
    if not on_cpu(first):
        index = first.long() - qparams[0].limits[0]
        return table[256 * index + operands[1] + 128 if len(operands) > 1 else index]
    from qat.kernels.cpu import integer as cpu_integer

    result = torch.empty_like(first, dtype=table.dtype)
    arrays = [flat_array(laid_out_as(result, x)) for x in operands]
    factor = 256 * (len(operands) - 1)
    numbers = factor, len(table) // 2 + factor // 2
    cpu_integer.look_up(
        result.numel(), flat_array(table), arrays[0], arrays[-1], flat_array(result), *numbers
    )
    return result
