"""Batch norm, clamp, observation and rounding in one pass, which saves only its input.

It needs the channels last in memory, and on the CPU float32. Elsewhere the parts run one by one.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qat.kernels.extremes import blank_rows
from qat.kernels.fake_quant import FUSED_DTYPES, UNBOUNDED, fake_quantize, is_eager
from qat.kernels.fast_paths import gpu, on_cpu, on_gpu
from qat.kernels.memory import flat_array, laid_out_as, placeholder, prefer_huge_pages
from qat.numerics.resident import resident
from qat.torch_compat.fsdp import to_numpy

_NOT_QUANTIZED = torch.zeros(3, dtype=torch.float32, device="cpu")


class Normalized(NamedTuple):
    """A batch norm whose statistics are known, and whose result is still to be computed."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    terms: Any  # rows of gain, shift, mean and inverse deviation; a NumPy array on the CPU
    training: bool
    eps: float

    def rounded(
        self,
        qparams: Tensor | None = None,
        bounds: tuple[float, float] = UNBOUNDED,
        seen: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """What `fake_quantize` returns for the norm's result."""
        return _Fused.apply(*self, self.on_its_device(qparams), bounds, seen, True)

    def placeholder(self) -> Tensor:
        """The norm's result as autograd knows it, without the values."""
        return _Fused.apply(*self, self.on_its_device(None), UNBOUNDED, None, False)[0]

    def on_its_device(self, qparams: Tensor | None) -> Tensor:
        device = self.x.device
        return resident(_NOT_QUANTIZED, device) if qparams is None else qparams.to(device)

    def reference(self, qparams: Tensor, bounds: tuple[float, float]) -> tuple[Tensor, Tensor]:
        mean, inverse = torch.as_tensor(self.terms[2:], device=self.x.device)
        mean, variance = (None, None) if self.training else (mean, inverse**-2 - self.eps)
        y = F.batch_norm(self.x, mean, variance, self.weight, self.bias, self.training, 0, self.eps)
        return fake_quantize(y, qparams, None, bounds)


def normalize(
    x: Tensor, parameters: Any, eps: float, training: bool, momentum: float
) -> Normalized | None:
    """Take the statistics, and move the running ones. None if the kernel does not serve `x`.

    `parameters` are the running mean and variance, the weight and the bias.
    """
    has_kernel = x.dtype in FUSED_DTYPES if on_gpu(x) else on_cpu(x) and x.dtype == torch.float32
    if not (has_kernel and is_eager(x) and x.dim() > 1):
        return None
    channels = x.shape[1]
    kind = torch.float32, (channels,), x.device
    if not (x.numel() > channels and x.movedim(1, -1).is_contiguous()) or not all(
        p is not None and is_eager(p) and (p.dtype, p.shape, p.device) == kind and p.is_contiguous()
        for p in parameters
    ):
        return None
    if on_gpu(x):
        terms = gpu().norm_terms(x, parameters, float(eps), training, float(momentum))
        return Normalized(x, parameters[2], parameters[3], terms, training, eps)
    from qat.kernels.cpu import norm as cpu_norm  # here, because Numba is slow to import

    values = flat_array(x)
    # Distances from the first pixel, or the squares of a large mean would hide the variance.
    origin = values[None, :channels]
    sums = cpu_norm.moments(len(values), values, origin) if training else np.zeros((2, 0))
    arrays = [to_numpy(p) for p in parameters]
    count = len(values) // channels * training
    terms = cpu_norm.terms_from(sums, origin, count, *arrays, float(momentum), eps)
    return Normalized(x, parameters[2], parameters[3], terms, training, eps)


def _channels_last(x: Tensor) -> Tensor:
    """Its layout may have changed since the statistics were taken, as by a saved tensor's hook."""
    if x.dim() == 4:
        return x.contiguous(memory_format=torch.channels_last)
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        x, weight, bias, terms, *_, qparams, bounds, seen, has_values = arguments
        ctx.save_for_backward(x, weight, bias)
        ctx.set_materialize_grads(False)
        ctx.rest = arguments[3:8]
        if not has_values:
            return placeholder(x), None
        x = _channels_last(x)
        if on_gpu(x):
            min_max = blank_rows(1, x) if seen is None else seen.detach()
            ctx.mark_non_differentiable(min_max)
            return gpu().normalize(x, terms, min_max, qparams, *map(float, bounds)), min_max
        from qat.kernels.cpu import norm as cpu_norm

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
        if gradient is None:
            return (None,) * 10
        saved, (terms, training, _eps, qparams, (low, high)) = ctx.saved_tensors, ctx.rest
        x = _channels_last(saved[0])
        if torch.is_grad_enabled() or not is_eager(gradient):  # as for a second derivative
            with torch.enable_grad():
                y = Normalized._make((*saved, *ctx.rest[:3])).reference(qparams, (low, high))[0]
            wanted = [each for each in saved if each.requires_grad]
            found = iter(torch.autograd.grad(y, wanted, gradient, create_graph=True))
            return *(next(found) if each.requires_grad else None for each in saved), *[None] * 7
        if on_gpu(x):
            options = terms, qparams, (float(low), float(high)), training
            return *gpu().norm_gradients(laid_out_as(x, gradient), x, *options), *[None] * 7
        from qat.kernels.cpu import norm as cpu_norm

        scale, lowest, highest = qparams.tolist()
        if scale:
            low, high = max(low, (lowest - 0.5) * scale), min(high, (highest + 0.5) * scale)
        result = torch.empty_like(x)
        prefer_huge_pages(result)
        arrays = flat_array(laid_out_as(x, gradient)), flat_array(x), flat_array(result)
        rows = cpu_norm.backward(x.numel(), *arrays, terms, low, high, training)
        return result, torch.from_numpy(rows[1]), torch.from_numpy(rows[0]), *[None] * 7
