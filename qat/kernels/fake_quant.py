"""Clamp, observe and fake-quantize in one pass, with a straight-through gradient."""

import functools
import importlib
import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from qat.kernels import reference
from qat.kernels.fast_paths import gpu, on_cpu, on_gpu

UNBOUNDED = (-math.inf, math.inf)
FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def fake_quantize(
    x: Tensor,
    qparams: Tensor,
    axis: int | None = None,
    bounds: tuple[float, float] = UNBOUNDED,
    log_scale: Tensor | None = None,
    seen: Tensor | None = None,
    may_overwrite: bool = False,
) -> tuple[Tensor, Tensor]:
    """Clamp `x` to `bounds` and fake-quantize it, as a whole or for each index of `axis`.

    `qparams` has a row of (scale, lowest, highest) for each channel.
    Returns the result, in the type and memory layout of `x`, and a [channels, 2] float32 tensor
    with the least and greatest clamped values: both NaN for a channel that is not all finite.
    Values that are not finite, and all values where the scale is zero, are clamped only.
    The gradient passes where neither `bounds` nor the ends of the range were hit. `log_scale` is a
    scalar whose value is not read: it takes the gradient for the logarithm of the scales.
    A GPU's kernel may widen the extremes in `seen`, and return that, to save clearing new ones.
    `may_overwrite` says that nothing else will read `x`, not even the backward pass.
    """
    learns = log_scale is not None and log_scale.requires_grad and x.numel()
    if not learns and axis is None and is_eager(x) and _takes_bits(x, qparams):
        result, bits, all_pass, min_max = _cpu_rounding().fake_quantize(
            x, qparams, *bounds, may_overwrite
        )
        if x.requires_grad and torch.is_grad_enabled() and not (all_pass and result is x):
            result = _WithBits.apply(
                x, (result.detach() if result is x else result, bits, all_pass)
            )
        return result, min_max
    qparams = qparams if qparams.dim() == 2 else qparams[None]
    if learns:
        result, min_max = _Learning.apply(x, log_scale, qparams, axis, bounds)
    elif not is_eager(x):
        result, _, min_max = torch.ops.qat.fake_quantize(x, qparams, axis, *bounds)
    else:
        result, passes, min_max = _forward(x.detach(), qparams, axis, *bounds, seen)
        if x.requires_grad and torch.is_grad_enabled():
            result = _Eager.apply((result, passes), x)
    return result, min_max


def is_eager(x: Tensor) -> bool:
    """Whether nothing is tracing, so a kernel can be called without the dispatcher's overhead."""
    return not torch.compiler.is_compiling() and type(x) in (Tensor, torch.nn.Parameter)


def _takes_bits(x: Tensor, qparams: Tensor) -> bool:
    is_row = qparams.shape in ((3,), (1, 3)) and qparams.dtype is torch.float32 and qparams.is_cpu
    return on_cpu(x) and not on_gpu(x) and is_row and x.dtype in FUSED_DTYPES and x.numel() > 0


class _WithBits(torch.autograd.Function):
    """As `_Eager`. It saves its mask even if all pass, as a checkpoint's second run may not."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, computed: tuple[Tensor, Any, bool]) -> Tensor:
        result, bits, all_pass = computed
        ctx.save_for_backward(torch.from_numpy(bits).clone())  # where memory profilers can see it
        ctx.strides = None if all_pass else result.stride()
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if ctx.strides is None:
            return gradient, None
        (bits,) = ctx.saved_tensors
        if is_eager(gradient) and not torch.is_grad_enabled():
            return _cpu_rounding().mask_gradient(gradient, bits, ctx.strides), None
        passes = _cpu_rounding().unpacked(bits, gradient.shape, ctx.strides)
        return torch.ops.qat.mask_gradient(gradient, passes), None


def serves_sum(first: Tensor, second: Tensor, qparams: Tensor) -> bool:
    if not (on_gpu(first) and is_eager(first) and is_eager(second) and first.numel()):
        return False
    is_alike = first.shape == second.shape and first.dtype == second.dtype
    is_there = first.device == second.device == qparams.device
    return is_alike and is_there and first.dtype in FUSED_DTYPES


def fake_quantize_sum(
    first: Tensor, second: Tensor, qparams: Tensor, seen: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`fake_quantize(first + second, qparams)` in one launch, where `serves_sum`."""
    terms = first.detach(), second.detach()
    result, passes, min_max = _gpu_rounding().fake_quantize_sum(*terms, qparams.contiguous(), seen)
    return _Eager.apply((result, passes), first, second), min_max


class _Eager(torch.autograd.Function):
    """Joins a result that is already computed to its input, or to the terms of that.

    One output costs less than three.
    """

    @staticmethod
    def forward(ctx: Any, computed: tuple[Tensor, Tensor], *terms: Tensor) -> Tensor:
        ctx.save_for_backward(computed[1])
        ctx.count = len(terms)
        return computed[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[masked(gradient, *ctx.saved_tensors)] * ctx.count


def masked(gradient: Tensor, passes: Tensor) -> Tensor:
    direct = is_eager(gradient) and not torch.is_grad_enabled()
    return (_mask_gradient if direct else torch.ops.qat.mask_gradient)(gradient, passes)


class _Learning(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        _: Tensor,
        qparams: Tensor,
        axis: int | None,
        bounds: tuple[float, float],
    ) -> tuple[Tensor, Tensor]:
        result, _, min_max = torch.ops.qat.fake_quantize(x, qparams, axis, *bounds)
        ctx.save_for_backward(x, qparams)
        ctx.mark_non_differentiable(min_max)
        ctx.options = axis, *bounds
        return result, min_max

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = torch.ops.qat.scale_gradient(gradient, *ctx.saved_tensors, *ctx.options)
        return *gradients, None, None, None


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """Exactly `value`, with the gradient of `surrogate`, and laid out in memory like it."""
    return _StraightThrough.apply(value, surrogate)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, surrogate: Tensor) -> Tensor:
        return torch.empty_like(surrogate, dtype=value.dtype).copy_(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def attached(value: Tensor, surrogate: Tensor) -> Tensor:
    """`straight_through` with no copy, for a new `value` that is laid out like `surrogate`."""
    if not is_eager(surrogate):
        return straight_through(value, surrogate)
    needs_gradient = surrogate.requires_grad and torch.is_grad_enabled()
    return _Attached.apply(surrogate, (value,)) if needs_gradient else value


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, computed: tuple[Tensor]) -> Tensor:
        return computed[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _backend(x: Tensor) -> ModuleType:
    if x.dtype not in FUSED_DTYPES:
        return reference
    return gpu() if on_gpu(x) else _cpu() if on_cpu(x) else reference


@functools.cache
def _cpu() -> ModuleType:
    """Imported on first use, since Numba takes longer to import than all the rest."""
    return importlib.import_module("qat.kernels.cpu.fake_quant")


@functools.cache
def _cpu_rounding() -> ModuleType:
    return importlib.import_module("qat.kernels.cpu.rounding")


@functools.cache
def _gpu_rounding() -> ModuleType:
    return importlib.import_module("qat.kernels.gpu.rounding")


def _allocate(
    x: Tensor, qparams: Tensor, axis: int | None, low: float, high: float
) -> tuple[Tensor, Tensor, Tensor]:
    min_max = qparams.new_full((qparams.shape[0], 2), torch.nan)
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool), min_max


def _forward(
    x: Tensor,
    qparams: Tensor,
    axis: int | None,
    low: float,
    high: float,
    seen: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    # The kernels index raw memory, so a wrong table must not reach them.
    expected, device = (1 if axis is None else x.shape[axis], 3), x.device
    if qparams.shape != expected or qparams.dtype != torch.float32 or qparams.device != device:
        raise ValueError(f"qparams must be float32, shaped {expected} and on {x.device}")
    if x.numel() == 0:
        return _allocate(x, qparams, axis, low, high)
    axis = None if axis is None else axis % x.dim()
    backend, arguments = _backend(x), (x, qparams.contiguous(), axis, low, high)
    if backend is not reference and on_gpu(x):
        return backend.fake_quantize(*arguments, seen)
    return backend.fake_quantize(*arguments)


def _mask_gradient(gradient: Tensor, passes: Tensor) -> Tensor:
    if gradient.stride() != passes.stride():
        has_kernel = on_gpu(gradient) and gradient.dtype in FUSED_DTYPES and gradient.numel() > 1
        if has_kernel and gradient.dim() <= _gpu_rounding().MOST_AXES:
            return _gpu_rounding().mask_gradient(gradient, passes)
        gradient = torch.empty_like(passes, dtype=gradient.dtype).copy_(gradient)
    return _backend(gradient).mask_gradient(gradient, passes)


def _scale_gradient(
    gradient: Tensor, x: Tensor, qparams: Tensor, axis: int | None, low: float, high: float
) -> tuple[Tensor, Tensor]:
    backend, axis = _backend(x), None if axis is None else axis % x.dim()
    return backend.scale_gradient(gradient, x, qparams.contiguous(), axis, low, high)


def _save_mask(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[1])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if gradient is not None:
        gradient = torch.ops.qat.mask_gradient(gradient, *ctx.saved_tensors)
    return gradient, None, None, None, None


# `Library` rather than `custom_op`, whose checks cost more than the kernel on small tensors.
_library = torch.library.Library("qat", "FRAGMENT")
_library.define(
    "fake_quantize(Tensor x, Tensor qparams, int? axis, float low, float high)"
    " -> (Tensor, Tensor, Tensor)"
)
_library.impl("fake_quantize", _forward, "CompositeExplicitAutograd")
torch.library.register_fake("qat::fake_quantize", _allocate)
torch.library.register_autograd("qat::fake_quantize", _backward, setup_context=_save_mask)

_library.define("mask_gradient(Tensor gradient, Tensor passes) -> Tensor")
_library.impl("mask_gradient", _mask_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    "qat::mask_gradient", lambda gradient, passes: torch.empty_like(passes, dtype=gradient.dtype)
)
torch.library.register_autograd(
    "qat::mask_gradient",
    lambda ctx, gradient: (torch.ops.qat.mask_gradient(gradient, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)

_library.define(
    "scale_gradient(Tensor gradient, Tensor x, Tensor qparams, int? axis, float low, float high)"
    " -> (Tensor, Tensor)"
)
_library.impl("scale_gradient", _scale_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    "qat::scale_gradient", lambda _, x, qparams, *__: (torch.empty_like(x), qparams.new_empty(()))
)
