"""Triton kernels that spare fake quantization a launch of PyTorch's before it."""

import torch
from torch import Tensor

from qat.kernels.extremes import blank_rows
from qat.kernels.gpu.training import on_its_device
from qat.kernels.memory import laid_out_as
from qat_triton_kernels import strided_mask
from qat_triton_kernels.rounded_sum import launch_rounded_sum

MOST_AXES = strided_mask.MOST_AXES


@on_its_device
def fake_quantize_sum(
    first: Tensor, second: Tensor, qparams: Tensor, min_max: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    result = torch.empty_like(first)
    passes = torch.empty_like(result, dtype=torch.bool)
    min_max = blank_rows(1, first) if min_max is None else min_max
    terms = laid_out_as(result, first), laid_out_as(result, second)
    launch_rounded_sum(*terms, result, passes, min_max, qparams)
    return result, passes, min_max


@on_its_device
def mask_gradient(gradient: Tensor, passes: Tensor) -> Tensor:
    result = torch.empty_like(passes, dtype=gradient.dtype)
    strided_mask.launch_strided_mask(gradient, passes, result)
    return result
