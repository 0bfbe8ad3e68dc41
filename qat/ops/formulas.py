"""Functions whose decompositions in PyTorch are missing, or guard against what no integer is."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.fallbacks import MOST_PAIRS, register_fallback
from qat.core.registry import Function


def _spellings(name: str) -> list[Function]:
    return [getattr(torch, name), getattr(Tensor, name)]


@register_fallback(*_spellings("lerp"))
def _lerp(input: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    return input + weight * (end - input)


@register_fallback(*_spellings("logsumexp"), torch.special.logsumexp)
def _logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    top = input.amax(dim, True)
    result = (input - top).exp().sum(dim, True).log() + top
    return result if keepdim else result.squeeze(dim)


@register_fallback(*_spellings("logaddexp"))
def _logaddexp(input: Tensor, other: Tensor) -> Tensor:
    return input + F.softplus(other - input)


@register_fallback(*_spellings("hypot"))
def _hypot(input: Tensor, other: Tensor) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(torch.broadcast_tensors(input, other), -1), 2, -1)


register_fallback(*_spellings("fmax"))(torch.maximum)
register_fallback(*_spellings("fmin"))(torch.minimum)


def _has_tensor_bounds(input: Tensor, min: Any = None, max: Any = None) -> bool:
    return isinstance(min, Tensor) or isinstance(max, Tensor)


@register_fallback(*_spellings("clamp"), *_spellings("clip"), when=_has_tensor_bounds)
def _clamp(input: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    input = input if min is None else torch.maximum(input, min)
    return input if max is None else torch.minimum(input, max)


@register_fallback(F.cosine_similarity)
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """As a matrix product, whose terms are not rounded."""
    rank = max(x1.dim(), x2.dim())
    size = torch.broadcast_shapes(x1.shape, x2.shape)[dim]

    def unit(x: Tensor) -> Tensor:
        x = x.reshape((1,) * (rank - x.dim()) + x.shape)
        x = x if dim in (-1, rank - 1) else x.movedim(dim, -1)
        return F.normalize(x if x.shape[-1] == size else x.expand(*x.shape[:-1], size), dim=-1)

    return (unit(x1).unsqueeze(-2) @ unit(x2).unsqueeze(-1))[..., 0, 0]


def _has_few_pairs(x1: Tensor, x2: Tensor, *_: Any, **__: Any) -> bool:
    return x1.numel() * x2.shape[-2] <= MOST_PAIRS


@register_fallback(torch.cdist, when=_has_few_pairs)
def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Tensor:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


def _is_not_random(
    input: Tensor, lower: Any = 0, upper: Any = 0, training: bool = False, **_: Any
) -> bool:
    return not training


@register_fallback(F.rrelu, torch.rrelu, when=_is_not_random)
def _rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    return F.leaky_relu(input, (lower + upper) / 2, inplace)


@register_fallback(*_spellings("addbmm"))
def _addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(input, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), **factors)


@register_fallback(*_spellings("kthvalue"))
def _kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    last = [x.narrow(dim, k - 1, 1) for x in input.topk(k, dim, largest=False)]
    values, indices = [x if keepdim else x.squeeze(dim) for x in last]
    return torch.return_types.kthvalue((values, indices))


@register_fallback(*_spellings("median"))
def _median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(input.flatten(), 0).values
    return torch.return_types.median(_kthvalue(input, (input.shape[dim] + 1) // 2, dim, keepdim))


@register_fallback(torch.convolution, when=lambda *args, **kwargs: not kwargs)
def _convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    (stride, padding, dilation, transposed, more, groups), rank = settings, weight.dim() - 2
    if transposed:
        function = getattr(torch, f"conv_transpose{rank}d")
        return function(input, weight, bias, stride, padding, more, groups, dilation)
    return getattr(torch, f"conv{rank}d")(input, weight, bias, stride, padding, dilation, groups)


# Layers whose weights another layer computes.


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Any) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


@register_fallback(F.linear, for_computed_weights=True)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _scaled(input @ weight.mT, None, bias, -1)


@register_fallback(F.layer_norm, for_computed_weights=True)
def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    return _scaled(F.layer_norm(input, normalized_shape, eps=eps), weight, bias, normalized_shape)


@register_fallback(F.group_norm, for_computed_weights=True)
def _group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    shape = -1, *[1] * (input.dim() - 2)
    return _scaled(F.group_norm(input, num_groups, eps=eps), weight, bias, shape)
