"""On a GPU, a layer norm and its fake quantization in one launch, with PyTorch's backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qat.kernels.extremes import blank_rows
from qat.kernels.fake_quant import is_eager, masked
from qat.kernels.fast_paths import gpu, on_gpu


def serves(x: Tensor, parameters: Sequence[Tensor | None], qparams: Tensor) -> bool:
    if not (on_gpu(x) and x.numel() and x.shape[-1] <= gpu().WIDEST_LAYER_NORM):
        return False
    given = [p for p in parameters if p is not None]
    return all(p.shape == x.shape[-1:] for p in given) and all(
        is_eager(p) and (p.dtype, p.device) == (torch.float32, x.device) and p.is_contiguous()
        for p in (x, qparams, *given)
    )


def fake_quantize_layer_norm(
    x: Tensor, parameters: Sequence[Tensor | None], eps: float, qparams: Tensor, seen: Tensor | None
) -> tuple[Tensor, Tensor]:
    """What `fake_quantize` returns for a layer norm over the last axis, where it `serves`."""
    min_max = blank_rows(1, x) if seen is None else seen
    statistics = (x.new_empty((*x.shape[:-1], 1)) for _ in range(2))
    computed = x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.bool), *statistics
    gpu().layer_norm(x, (*parameters, qparams, min_max, *computed), float(eps))
    return _LayerNorm.apply(x, *parameters, computed), min_max


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, computed: tuple[Tensor, ...]
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, *computed[1:])
        return computed[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, passes, *statistics = ctx.saved_tensors
        arguments = x, x.shape[-1:], *statistics, weight, bias, ctx.needs_input_grad[:3]
        return *torch.ops.aten.native_layer_norm_backward(
            masked(gradient, passes), *arguments
        ), None
