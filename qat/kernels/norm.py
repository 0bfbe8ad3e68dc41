"""Batch norm, clamp, observation and rounding in one pass, which saves only its input.

It serves float32 on the CPU, with the channels last in memory. Elsewhere the parts run one by one.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qat.kernels.fake_quant import UNBOUNDED, fake_quantize, is_eager
from qat.kernels.memory import flat_array, laid_out_as, placeholder, prefer_huge_pages
from qat.torch_compat.fsdp import to_numpy

_NOT_QUANTIZED = torch.zeros(3, dtype=torch.float32, device="cpu")


class Normalized(NamedTuple):
    """A batch norm whose statistics are known, and whose result is still to be computed."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    terms: np.ndarray
    training: bool
    eps: float

    def rounded(
        self, qparams: Tensor = _NOT_QUANTIZED, bounds: tuple[float, float] = UNBOUNDED
    ) -> tuple[Tensor, Tensor]:
        """What `fake_quantize` returns for the norm's result."""
        return _Fused.apply(*self, qparams, bounds)

    def placeholder(self) -> Tensor:
        """The norm's result as autograd knows it, without the values."""
        return _Fused.apply(*self, None, UNBOUNDED)[0]

    def reference(self, qparams: Tensor, bounds: tuple[float, float]) -> tuple[Tensor, Tensor]:
        mean, inverse = torch.from_numpy(self.terms[2:])
        mean, variance = (None, None) if self.training else (mean, inverse**-2 - self.eps)
        y = F.batch_norm(self.x, mean, variance, self.weight, self.bias, self.training, 0, self.eps)
        return fake_quantize(y, qparams, None, bounds)


def normalize(
    x: Tensor, parameters: Any, eps: float, training: bool, momentum: float
) -> Normalized | None:
    """Take the statistics, and move the running ones. None if the kernel does not serve `x`.

    `parameters` are the running mean and variance, the weight and the bias.
    """
    if not (is_eager(x) and x.is_cpu and x.dtype == torch.float32 and x.dim() > 1):
        return None
    channels = x.shape[1]
    if not (x.numel() > channels and x.movedim(1, -1).is_contiguous()) or not all(
        p is not None and is_eager(p) and (p.dtype, p.shape) == (x.dtype, (channels,))
        for p in parameters
    ):
        return None
    from qat.kernels import cpu_norm  # here, because Numba is slow to import

    values = flat_array(x)
    # Distances from the first pixel, or the squares of a large mean would hide the variance.
    origin = values[None, :channels]
    sums = cpu_norm.moments(len(values), values, origin) if training else np.zeros((2, 0))
    arrays = [to_numpy(p) for p in parameters]
    count = len(values) // channels * training
    terms = cpu_norm.terms_from(sums, origin, count, *arrays, float(momentum), eps)
    return Normalized(x, parameters[2], parameters[3], terms, training, eps)


def _channels_last(x: Tensor) -> Tensor:
    """Its layout may have changed since the statistics were taken."""
    if x.dim() != 4 or x.is_contiguous(memory_format=torch.channels_last):
        return x
    return x.contiguous(memory_format=torch.channels_last)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        from qat.kernels import cpu_norm

        x, weight, bias, terms, *_, qparams, bounds = arguments
        ctx.save_for_backward(x, weight, bias)
        ctx.set_materialize_grads(False)
        ctx.rest = *arguments[3:6], _NOT_QUANTIZED if qparams is None else qparams, bounds
        if qparams is None:
            return placeholder(x), None
        x = _channels_last(x)
        result = torch.empty_like(x)
        prefer_huge_pages(result)
        min_max = cpu_norm.forward(
            x.numel(), flat_array(x), flat_array(result), terms, qparams.numpy(), *bounds
        )
        min_max = torch.from_numpy(min_max)
        ctx.mark_non_differentiable(min_max)
        return result, min_max

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        from qat.kernels import cpu_norm

        if gradient is None:
            return (None,) * 8
        saved, (terms, training, _eps, qparams, (low, high)) = ctx.saved_tensors, ctx.rest
        x = _channels_last(saved[0])
        if torch.is_grad_enabled() or not is_eager(gradient):  # as for a second derivative
            with torch.enable_grad():
                y = Normalized._make((*saved, *ctx.rest[:3])).reference(qparams, (low, high))[0]
            wanted = [each for each in saved if each.requires_grad]
            found = iter(torch.autograd.grad(y, wanted, gradient, create_graph=True))
            return *(next(found) if each.requires_grad else None for each in saved), *[None] * 5
        scale, lowest, highest = qparams.tolist()
        if scale:
            low, high = max(low, (lowest - 0.5) * scale), min(high, (highest + 0.5) * scale)
        result = torch.empty_like(x)
        prefer_huge_pages(result)
        arrays = flat_array(laid_out_as(x, gradient)), flat_array(x), flat_array(result)
        rows = cpu_norm.backward(x.numel(), *arrays, terms, low, high, training)
        return result, torch.from_numpy(rows[1]), torch.from_numpy(rows[0]), *[None] * 5
