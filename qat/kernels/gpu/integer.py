"""The Triton back end of `eval()`. The callers' plain code is each function's reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qat.kernels.gpu.training import on_its_device
from qat.kernels.memory import laid_out_as
from qat.numerics.scales import QuantParams
from qat_triton_kernels import checking, conversion, integer_steps, products
from qat_triton_kernels.products import Ends, Pair
from qat_triton_kernels.rescale import launch_rescale

MOST_UNITS = integer_steps.MOST_UNITS
CHECKED_PIECE = checking.PIECE

rescale = on_its_device(launch_rescale)
integer_lstm = on_its_device(integer_steps.launch_integer_lstm)
integer_gru = on_its_device(integer_steps.launch_integer_gru)


@on_its_device
def quantize(x: Tensor, q: QuantParams) -> Tensor:
    result = torch.empty_like(x, dtype=q.dtype)
    conversion.launch_quantize(laid_out_as(result, x), result, q.row, q.zero_point)
    return result


@on_its_device
def dequantize(integers: Tensor, scale: float, zero_point: int) -> Tensor:
    result = torch.empty_like(integers, dtype=torch.float32)
    conversion.launch_dequantize(laid_out_as(result, integers), result, scale, zero_point)
    return result


@on_its_device
def look_up(table: Tensor, operands: Sequence[Tensor], qparams: Sequence[QuantParams]) -> Tensor:
    first, runs = operands[0], None
    result = torch.empty_like(first, dtype=table.dtype)
    if first.dim() == 2 and first.stride(1) == result.stride(1) == 1 and not first.is_contiguous():
        runs = first.shape[1], first.stride(0)  # such as the last step of a sequence
    else:
        first = laid_out_as(result, first)
    operands = first, *(laid_out_as(result, x) for x in operands[1:])
    numbers = [(q.scale, q.zero_point) for q in qparams]
    conversion.launch_look_up(table, operands, result, numbers, qparams[0].bits, runs)
    return result


@on_its_device
def check(
    pieces: Tensor, rows: Sequence[Tensor], operands: Sequence[Tensor]
) -> tuple[list[float], list[bool], list[float]]:
    """The values of the `rows`, which operands are not finite, and 1 for each changed piece."""
    count, operands, most = len(operands), list(operands) or [rows[0]], checking.MOST_OPERANDS
    groups = [operands[i : i + most] for i in range(0, len(operands), most)]
    lookers = checking.lookers_for(operands)
    room = rows[0].new_empty(len(groups) * lookers + len(pieces))
    answers = torch.cat([*rows, room])
    starts = [len(answers) - len(room) + i * lookers for i in range(len(groups))]
    for start, group in zip(starts, groups, strict=True):
        checking.launch_check(
            answers, start, lookers, group, pieces if group is groups[-1] else pieces[:0]
        )
    values = answers.tolist()
    found = [set(map(int, values[start : start + lookers])) for start in starts]
    not_finite = [any(bits >> (i % most) & 1 for bits in found[i // most]) for i in range(count)]
    return values[: starts[0]], not_finite, values[starts[-1] + lookers :]


class Convolution:
    """An integer convolution of NHWC tensors. `padding` is before and after each axis."""

    def __init__(
        self,
        oihw: Tensor,
        padding: tuple[Pair, Pair],
        strides: Pair,
        dilations: Pair,
        groups: int,
        rescaling: tuple[Tensor, Tensor, int] | None = None,
    ) -> None:
        self._channels, inputs, rows, columns = oihw.shape
        self._padding, self._groups, self._rescaling = padding, groups, rescaling
        self._window = (rows, columns), (padding[0][0], padding[1][0]), strides, dilations
        self._weights: tuple[Tensor, ...]
        if groups > 1 and inputs == 1:
            self._weights = (oihw.permute(2, 3, 0, 1).contiguous(),)
            self.reads = rows * columns * self._channels  # of inputs, for each pixel of the result
        else:
            sums = oihw.sum((1, 2, 3), dtype=torch.int32)
            self._weights = oihw.permute(0, 2, 3, 1).contiguous(), sums
            tiles = -(-self._channels // groups // products.TILE)
            self.reads = rows * columns * inputs * groups * tiles
        self.has_int8 = not oihw.is_cuda or torch.cuda.get_device_capability(oihw.device) >= (8, 0)
        self._latest: tuple[Any, tuple[int, ...], products.Launch] | None = None

    def __call__(self, x: Tensor, bits: int, ends: Ends, dtype: torch.dtype) -> Tensor:
        """Its sums if it has no rescaling, and else its results."""
        key, latest = (x.shape, bits, ends, self.has_int8), self._latest
        if latest is None or latest[0] != key:
            taps, _, strides, dilations = self._window
            axes = zip(x.shape[1:3], self._padding, taps, strides, dilations, strict=True)
            sizes = ((n + sum(pads) - (k - 1) * d - 1) // s + 1 for n, pads, k, s, d in axes)
            shape = len(x), *sizes, self._channels
            constants = self._weights, self._rescaling, self._window, ends, self._groups
            launch = products.Launch((x.shape, shape), *constants, bits, self.has_int8)
            latest = self._latest = key, shape, launch
        result = x.new_empty(latest[1], dtype=dtype)
        with torch.cuda.device_of(x):
            latest[2](x, result)
        return result
