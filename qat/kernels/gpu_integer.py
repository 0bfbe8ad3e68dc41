"""The Triton back end of `eval()`. The callers' plain code is each function's reference."""

from typing import Any

import torch
from torch import Tensor

from qat.kernels.gpu import _on_its_device as on_its_device
from qat.kernels.memory import laid_out_as
from qat.numerics.scales import QuantParams
from qat_triton_kernels import conversion, integer_steps, products
from qat_triton_kernels.rescale import launch_rescale

MOST_TERMS, MOST_UNITS = products.MOST_TERMS, integer_steps.MOST_UNITS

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
def look_up(table: Tensor, first: Tensor, second: Tensor) -> Tensor:
    result = torch.empty_like(first, dtype=table.dtype)
    first, second = laid_out_as(result, first), laid_out_as(result, second)
    conversion.launch_look_up(table.contiguous(), first, second, result)
    return result


class Convolution:
    """The sums of an integer convolution, in int32 for an int8 input and else in int64."""

    def __init__(self, oihw: Tensor, zero_point: int, geometry: tuple[Any, ...]) -> None:
        *steps, self.groups = geometry
        self.window: tuple[Any, ...] = tuple(oihw.shape[2:]), *steps
        self.zero_point, self.channels = zero_point, oihw.shape[0]
        self.is_depthwise = self.groups > 1 and oihw.shape[1] == 1
        order = (2, 3, 0, 1) if self.is_depthwise else (0, 2, 3, 1)
        self.weights = oihw.permute(order).contiguous()
        self.weight_sums = oihw.sum((1, 2, 3), dtype=torch.int32)
        self.has_int8 = not oihw.is_cuda or torch.cuda.get_device_capability(oihw.device) >= (8, 0)

    def __call__(self, nhwc: Tensor) -> Tensor:
        sizes = (
            (size + 2 * padding - (taps - 1) * dilation - 1) // stride + 1
            for size, taps, padding, stride, dilation in zip(
                nhwc.shape[1:3], *self.window, strict=True
            )
        )
        dtype = torch.int32 if nhwc.dtype == torch.int8 else torch.int64
        result = nhwc.new_empty((nhwc.shape[0], *sizes, self.channels), dtype=dtype)
        x, options = nhwc.contiguous(), (self.zero_point, self.window)
        with torch.cuda.device_of(x):
            if self.is_depthwise:
                products.launch_depthwise(x, self.weights, result, *options)
            else:
                tensors = x, self.weights, self.weight_sums, result
                products.launch_products(*tensors, *options, self.groups, self.has_int8)
        return result
