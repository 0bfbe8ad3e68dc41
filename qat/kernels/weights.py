"""Finding the scales of a layer's weights and rounding to them, in one pass.

No weight is clipped, so the gradient needs no mask. `WeightQuantizer` is the reference, and serves
every other case.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qat.kernels.dampening import dampened
from qat.kernels.fake_quant import is_eager
from qat.kernels.fast_paths import gpu, on_cpu, on_gpu
from qat.kernels.memory import flat_array
from qat.torch_compat.fsdp import to_numpy

_LAST = torch.channels_last


def serves(parameters: Sequence[Tensor | None]) -> bool:
    weight, bias, *norm = parameters
    if weight is None or not (on_cpu(weight) or on_gpu(weight)):
        return False
    kind = weight.device, torch.float32
    return (
        all(
            p is not None and is_eager(p) and (p.device, p.dtype) == kind
            for p in (weight, *norm, *([] if bias is None else [bias]))
        )
        and weight.numel() > 0
        and (weight.is_contiguous() or weight.is_contiguous(memory_format=_LAST))
    )


def round_rows(
    parameters: Sequence[Any],
    eps: float | None,
    input_qparams: Tensor,
    input_bits: int,
    limit: int,
    scales: Tensor | None,
    channels_last: bool,
) -> tuple[Tensor, Tensor]:
    """The rounded weight and its scales, which are found unless they are given.

    `parameters` are the weight, the bias and any folded norm's four. Of `input_qparams`, only the
    scale is read.
    """
    weight, *vectors = parameters
    taps = taps_to_move(weight, channels_last)
    result = torch.empty_like(weight, memory_format=_LAST if taps > 1 else None)
    kernel: Callable[..., Tensor] = gpu().round_rows if on_gpu(weight) else _round_on_cpu
    options = eps or 0.0, input_qparams.to(weight.device), 2 ** (input_bits - 8), limit, taps
    scales = kernel(weight, result, scales, vectors, *options)
    return with_gradient(weight, result, scales, limit, taps), scales


def taps_to_move(weight: Tensor, channels_last: bool) -> int:
    """The size of the kernel if its rounded weights are to be laid out anew, else 1."""
    moves = channels_last and weight.dim() == 4 and not weight.is_contiguous(memory_format=_LAST)
    return weight.shape[2] * weight.shape[3] if moves else 1


def with_gradient(weight: Tensor, rounded: Tensor, scales: Tensor, limit: int, taps: int) -> Tensor:
    return _Rounded.apply(dampened(weight, scales, 0, limit), (rounded, taps > 1))


def _round_on_cpu(
    weight: Tensor,
    result: Tensor,
    scales: Tensor | None,
    vectors: Sequence[Any],
    eps: float,
    input_qparams: Tensor,
    to_int8_scale: float,
    limit: float,
    taps: int,
) -> Tensor:
    from qat.kernels.cpu import weights as cpu_weights  # here, because Numba is slow to import

    (bias, *norm), gains = vectors, np.empty(0, np.float32)
    scales = weight.new_full(weight.shape[:1], torch.nan) if scales is None else scales
    shifts = np.zeros(len(scales), np.float32) if bias is None else to_numpy(bias)
    if norm:
        arrays = tuple(np.ascontiguousarray(to_numpy(p)) for p in norm)
        gains, shifts = cpu_weights.fold(shifts, arrays, eps)
    input_scale = input_qparams.tolist()[0] * to_int8_scale or math.inf
    options = scales.numpy(), gains, shifts, input_scale, float(limit), taps
    cpu_weights.round_rows(weight.numel(), _rows(weight), _rows(result), *options)
    return scales


def _rows(weight: Tensor) -> np.ndarray:
    return flat_array(weight).reshape(weight.shape[0], -1)


class _Rounded(torch.autograd.Function):
    """Joins a result that is already computed to the weight."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, computed: tuple[Tensor, bool]) -> Tensor:
        result, ctx.moves = computed
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if not ctx.moves:
            return gradient, None
        is_plain = gradient.is_cpu and is_eager(gradient) and not torch.is_grad_enabled()
        if not (is_plain and gradient.is_contiguous(memory_format=_LAST)):
            return gradient.contiguous(), None
        from qat.kernels.cpu import weights as cpu_weights

        result = gradient.new_empty(gradient.shape)  # autograd's own copy is slower
        cpu_weights.transpose_rows(result.numel(), _rows(gradient), _rows(result), result.shape[1])
        return result, None
