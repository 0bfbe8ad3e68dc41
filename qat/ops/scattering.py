"""Writes at indices, and max pooling with its indices, as selections and products."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.fallbacks import MOST_PAIRS, register_fallback
from qat.core.registry import per_axis


def _around(x: Tensor, dim: int) -> Tensor:
    """With one axis before `dim` and one after it, since comparisons take at most four."""
    return x.reshape(math.prod(x.shape[:dim]), x.shape[dim], -1)


def _hits(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Whether an index names a place, as [before, place, index, after]."""
    places = torch.arange(input.shape[dim], device=index.device)
    return _around(index, dim).unsqueeze(1) == places.view(-1, 1, 1)


def _spans_the_rest(input: Tensor, dim: Any, index: Tensor, src: Any = None, **others: Any) -> bool:
    if others.keys() - {"value"} or not 0 < index.dim() == input.dim():
        return False
    sizes = [index.shape[a] == input.shape[a] for a in range(input.dim()) if a != dim % input.dim()]
    fits = index.numel() * input.shape[dim] <= MOST_PAIRS
    return fits and all(sizes) and (not isinstance(src, Tensor) or src.shape == index.shape)


@register_fallback(torch.scatter, Tensor.scatter, when=_spans_the_rest)
def _scatter(input: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None) -> Tensor:
    """Of two writes to one place, the later stays."""
    dim, src = dim % input.dim(), value if src is None else src
    turns = torch.arange(1, index.shape[dim] + 1, device=index.device)
    last = (_hits(input, dim, index) * turns.view(-1, 1)).amax(2).reshape(input.shape)
    written = src.gather(dim, (last - 1).clamp(min=0)) if isinstance(src, Tensor) else src
    return torch.where(last > 0, written, input)


@register_fallback(torch.scatter_add, Tensor.scatter_add, when=_spans_the_rest)
def _scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    dim %= input.dim()
    terms = torch.where(_hits(input, dim, index), _around(src, dim).unsqueeze(1), 0)
    return input + terms.sum(2).reshape(input.shape)


def _has_few_places(input: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> bool:
    return input.dim() > 0 and index.numel() * input.shape[dim] <= MOST_PAIRS


@register_fallback(torch.index_add, Tensor.index_add, when=_has_few_places)
def _index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    hits = index.view(-1, 1) == torch.arange(input.shape[dim], device=index.device)
    sums = (source.movedim(dim, -1) @ hits.to(source.dtype)).movedim(-1, dim)
    return input + (sums if alpha == 1 else sums * alpha)


def _tile(kernel_size: Any, stride: Any, padding: Any) -> tuple[int, ...] | None:
    """The size of windows that lie side by side."""
    kernel = per_axis(kernel_size, 2)
    return (
        kernel
        if per_axis(stride or kernel, 2) == kernel and not any(per_axis(padding, 2))
        else None
    )


def _pools_tiles(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = True,
) -> bool:
    tile = _tile(kernel_size, stride, padding)
    fits = tile and not (input.shape[-2] % tile[0] or input.shape[-1] % tile[1])
    return bool(fits) and per_axis(dilation, 2) == (1, 1)


@register_fallback(F.max_pool2d_with_indices, when=_pools_tiles)
def _max_pool_with_indices(input: Tensor, kernel_size: Any, *_: Any, **__: Any) -> Any:
    pooled, (height, width) = F.max_pool2d(input, kernel_size), per_axis(kernel_size, 2)

    def windows(x: Tensor) -> Tensor:
        return x.reshape(-1, height, pooled.shape[-1], width).transpose(1, 2).flatten(2)

    places = windows(torch.arange(math.prod(input.shape[-2:]), device=input.device))
    winners = windows(input).argmax(2).view(pooled.shape)
    return pooled, places[0, 0][winners] + places[..., 0]


def _unpools_tiles(
    input: Tensor,
    indices: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> bool:
    if (tile := _tile(kernel_size, stride, padding)) is None:
        return False
    size = [input.shape[-2] * tile[0], input.shape[-1] * tile[1]]
    return output_size is None or list(output_size[-2:]) == size


@register_fallback(F.max_unpool2d, when=_unpools_tiles)
def _max_unpool(input: Tensor, indices: Tensor, kernel_size: Any, *_: Any, **__: Any) -> Tensor:
    """Each index lies in its own window, as those of the matching max pool do."""
    (*others, rows, columns), (height, width) = input.shape, per_axis(kernel_size, 2)
    places = torch.arange(rows * height * columns * width, device=input.device)
    places = places.view(rows, height, columns, width)
    hits = (indices - places[:, 0, :, 0]).reshape(-1, 1, columns, 1) == places[0, :, :1]
    spread = torch.where(hits, input.reshape(-1, 1, columns, 1), 0)
    return spread.reshape(*others, rows * height, columns * width)
