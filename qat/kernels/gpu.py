"""The Triton back end, for CUDA and ROCm."""

import torch
from torch import Tensor

from qat.kernels.memory import elementwise_buffers, flat, laid_out_as
from qat_triton_kernels.fake_quant import launch_fake_quantize
from qat_triton_kernels.mask_gradient import launch_mask_gradient
from qat_triton_kernels.scale_gradient import launch_scale_gradient


def fake_quantize(
    x: Tensor, qparams: Tensor, axis: int | None, low: float, high: float
) -> tuple[Tensor, Tensor, Tensor]:
    x, result, passes, run = elementwise_buffers(x, axis)
    with torch.cuda.device_of(x):
        min_max = launch_fake_quantize(flat(x), flat(result), flat(passes), qparams, run, low, high)
    return result, passes, min_max


def mask_gradient(gradient: Tensor, passes: Tensor) -> Tensor:
    result = torch.empty_like(gradient)
    with torch.cuda.device_of(gradient):
        launch_mask_gradient(flat(gradient), flat(passes), flat(result))
    return result


def scale_gradient(
    gradient: Tensor, x: Tensor, qparams: Tensor, axis: int | None, low: float, high: float
) -> tuple[Tensor, Tensor]:
    x, result, _, run = elementwise_buffers(x, axis)
    buffers = flat(laid_out_as(x, gradient)), flat(x), flat(result)
    with torch.cuda.device_of(x):
        return result, launch_scale_gradient(*buffers, qparams, run, low, high)
