"""Finding the scales of a layer's weights and rounding to them, in one pass on the CPU.

No weight is clipped, so the gradient needs no mask. `WeightQuantizer` is the reference, and serves
every other case.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qat.kernels.fake_quant import is_eager
from qat.kernels.memory import flat_array
from qat.torch_compat.fsdp import to_numpy

_LAST = torch.channels_last


def serves(parameters: Sequence[Tensor | None]) -> bool:
    weight, bias, *norm = parameters
    return (
        all(
            p is not None and is_eager(p) and p.is_cpu and p.dtype == torch.float32
            for p in (weight, *norm, *([] if bias is None else [bias]))
        )
        and weight is not None
        and weight.numel() > 0
        and (weight.is_contiguous() or weight.is_contiguous(memory_format=_LAST))
    )


def round_rows(
    parameters: Sequence[Any],
    eps: float | None,
    input_scale: float,
    limit: int,
    scales: Tensor,
    channels_last: bool,
) -> Tensor:
    """`parameters` are the weight, the bias and any folded norm's four. Fills the NaN `scales`."""
    from qat.kernels import cpu_weights  # here, because Numba is slow to import

    weight, bias, *norm = parameters
    gains = np.empty(0, np.float32)
    shifts = np.zeros(len(scales), np.float32) if bias is None else to_numpy(bias)
    if norm:
        arrays = tuple(np.ascontiguousarray(to_numpy(p)) for p in norm)
        gains, shifts = cpu_weights.fold(shifts, arrays, eps)
    moves = channels_last and weight.dim() == 4 and not weight.is_contiguous(memory_format=_LAST)
    taps = weight.shape[2] * weight.shape[3] if moves else 1
    options = scales.numpy(), gains, shifts, input_scale or math.inf, float(limit), taps
    return _Round.apply(weight, options)


def _rows(weight: Tensor) -> np.ndarray:
    return flat_array(weight).reshape(weight.shape[0], -1)


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, options: tuple[Any, ...]) -> Tensor:
        from qat.kernels import cpu_weights

        ctx.moves = options[-1] > 1
        result = torch.empty_like(weight, memory_format=_LAST if ctx.moves else None)
        cpu_weights.round_rows(weight.numel(), _rows(weight), _rows(result), *options)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        from qat.kernels import cpu_weights

        is_plain = is_eager(gradient) and not torch.is_grad_enabled()
        if not ctx.moves:
            return gradient, None
        if not (is_plain and gradient.is_contiguous(memory_format=_LAST)):
            return gradient.contiguous(), None
        result = gradient.new_empty(gradient.shape)  # autograd's own copy is slower
        cpu_weights.transpose_rows(result.numel(), _rows(gradient), _rows(result), result.shape[1])
        return result, None
