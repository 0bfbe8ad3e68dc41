"""Ops that pick or reorder values: indexing, splitting, stacking, transposing, expanding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.op import (
    Call,
    Lowering,
    Movement,
    UnsupportedOp,
)
from qat.core.registry import register_decomposition, register_op
from qat.ops.shape import alias_of
from qat.ops.taking import has_advanced_index, take_call
from qat.tflite.builder import Builder
from qat.tflite.layout import Value, cheapest_order, permuted
from qat.tflite.ops import BroadcastTo

_EVERYTHING = None, None, None


class IndexSettings(NamedTuple):
    # Each axis is indexed by a number, or by (start, stop, step). None adds an axis.
    items: tuple[int | tuple[int | None, ...] | None, ...]


class Dims(NamedTuple):
    dims: tuple[int, ...]


class ExpandSettings(NamedTuple):
    shape: Sequence[int]


class Index(Movement):
    most_axes = 8

    def compute(self, call: Call[IndexSettings]) -> Tensor:
        return call.operands[0][_as_index(call.settings)]

    def source_axis(self, settings: IndexSettings, axis: int) -> int:
        position = [i for i, item in enumerate(settings.items) if not isinstance(item, int)][axis]
        return sum(item is not None for item in settings.items[:position])

    def lower(self, builder: Builder, job: Lowering[IndexSettings]) -> Value:
        (x,), index = job.operands, _as_index(job.settings)
        items = [item for item in index if item is not None]
        spans = [range(size)[item] for size, item in zip(x.shape, items, strict=True)]
        spans = [range(span, span + 1) if isinstance(span, int) else span for span in spans]
        shape = torch.empty(x.shape, device="meta")[index].shape
        return select(builder, x, spans).reshaped(shape)


def select(builder: Builder, x: Value, spans: Sequence[range]) -> Value:
    """A block of `x`, with as many axes."""
    order = x.nearest_order()
    long_axes = [axis for axis in order if x.shape[axis] > 1]
    # Axes of size one may lie anywhere in the stored tensor, so it seldom needs a RESHAPE.
    fits = x.is_in(order) and [n for n in x.tensor.shape if n > 1] == [
        x.shape[a] for a in long_axes
    ]
    tensor = x.tensor if fits else builder.arrange(x, order)
    stored = [spans[long_axes.pop(0)] if size > 1 else range(1) for size in tensor.shape]
    return Value.held(builder.slice(tensor, stored), tuple(map(len, spans)), order)


def _as_index(settings: IndexSettings) -> tuple[Any, ...]:
    return tuple([slice(*item) if isinstance(item, tuple) else item for item in settings.items])


class Permute(Movement):
    most_axes = 8

    def compute(self, call: Call[Dims]) -> Tensor:
        return call.operands[0].permute(call.settings.dims)

    def source_axis(self, settings: Dims, axis: int) -> int:
        return settings.dims[axis]

    def axis_after(self, settings: Dims, axis: int) -> int:
        return settings.dims.index(axis)

    def lower(self, builder: Builder, job: Lowering[Dims]) -> Value:
        return transposed(builder, job.operands[0], job.settings.dims)


def transposed(builder: Builder, x: Value, axes: tuple[int, ...]) -> Value:
    return (Value.stored(builder.arrange(x)) if x.order() is None else x).transposed(axes)


class Flip(Movement):
    def compute(self, call: Call[Dims]) -> Tensor:
        return call.operands[0].flip(call.settings.dims)

    def lower(self, builder: Builder, job: Lowering[Dims]) -> Value:
        (x,) = job.operands
        order = x.nearest_order()
        tensor = builder.arrange(x, order)
        for axis in job.settings.dims:
            tensor = builder.reverse(tensor, order.index(axis))
        return Value.stored(tensor, order)


class Expand(Movement):
    dynamic_settings = ("shape",)  # it may hold the batch size

    def compute(self, call: Call[ExpandSettings]) -> Tensor:
        return call.operands[0].expand(call.settings.shape)

    def lower(self, builder: Builder, job: Lowering[ExpandSettings]) -> Value:
        (x,), shape = job.operands, tuple(job.settings.shape)
        x = x.reshaped((1,) * (len(shape) - len(x.shape)) + x.shape)
        if x.shape == shape:
            return x
        order = cheapest_order([x])
        stored = permuted(shape, order)
        inputs = [builder.arrange(x, order), builder.indices("shape", stored)]
        return Value.stored(builder.emit(BroadcastTo(), inputs, stored, x.quantization), order)


INDEX, PERMUTE, FLIP, EXPAND = Index("index"), Permute("permute"), Flip("flip"), Expand("expand")


@register_op(Tensor.expand, torch.broadcast_to, Tensor.broadcast_to)
def _expand(input: Tensor, *sizes: Any, size: Any = None) -> Call:
    sizes = tuple(size or (sizes[0] if isinstance(sizes[0], (tuple, list)) else sizes))
    shape = [input.shape[axis - len(sizes)] if n == -1 else n for axis, n in enumerate(sizes)]
    return Call(EXPAND, (input,), ExpandSettings(shape))


@register_op(Tensor.expand_as)
def _expand_as(input: Tensor, other: Tensor) -> Call:
    return _expand(input, other.shape)


@register_op(Tensor.__getitem__)
def _getitem(input: Tensor, index: Any) -> Call:
    if has_advanced_index(index):
        return take_call(input, index)
    items: list[Any] = []
    for item in index if isinstance(index, tuple) else (index,):
        parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
        if any(isinstance(part, (Tensor, bool)) for part in parts):
            raise UnsupportedOp("with a bool as the index, or a tensor as the end of a slice,")
        numbers = [part if part is None or part is ... else int(part) for part in parts]
        items.append(tuple(numbers) if isinstance(item, slice) else numbers[0])
    rest = input.dim() - len([item for item in items if item is not None and item is not ...])
    gap = items.index(...) if ... in items else len(items)
    items[gap : gap + 1] = [_EVERYTHING] * rest
    if all(item is None or item == _EVERYTHING for item in items):
        return alias_of(input)
    return Call(INDEX, (input,), IndexSettings(tuple(items)))


def _along(input: Tensor, dim: int, item: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * range(input.dim())[dim], item)


@register_op(torch.select, Tensor.select)
def _select(input: Tensor, dim: int, index: int) -> Call:
    return _getitem(input, _along(input, dim, index))


@register_op(torch.narrow, Tensor.narrow)
def _narrow(input: Tensor, dim: int, start: int, length: int) -> Call:
    start = start + input.shape[dim] if start < 0 else start
    if start + length > input.shape[dim]:
        raise UnsupportedOp("beyond the end")
    return _getitem(input, _along(input, dim, slice(start, start + length)))


@register_decomposition(torch.unbind, Tensor.unbind)
def _unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple([input.select(dim, index) for index in range(input.shape[dim])])


@register_decomposition(torch.split, Tensor.split, torch.split_with_sizes, Tensor.split_with_sizes)
def _split(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    size, *rest = *args, *(kwargs[key] for key in kwargs if key != "dim")
    dim = rest[0] if rest else kwargs.get("dim", 0)
    total = input.shape[dim]
    if isinstance(size, int):
        size = [min(size, total - start) for start in range(0, total, max(size, 1))] or [0]
    if sum(size) != total:
        raise RuntimeError(f"parts of sizes {list(size)} do not add up to {total}")
    return tuple([input.narrow(dim, sum(size[:i]), length) for i, length in enumerate(size)])


@register_decomposition(torch.chunk, Tensor.chunk)
def _chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    return _split(input, -(-input.shape[dim] // chunks), dim)


@register_decomposition(torch.stack)
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def _axes(input: Tensor, *given: Any) -> tuple[int, ...]:
    axes = given[0] if len(given) == 1 and not isinstance(given[0], int) else given
    return tuple([axis + input.dim() if axis < 0 else axis for axis in axes])


@register_op(torch.permute, Tensor.permute)
def _permute(input: Tensor, *axes: Any, dims: Any = None) -> Call:
    return Call(PERMUTE, (input,), Dims(_axes(input, *(axes or (dims,)))))


@register_op(
    *(getattr(o, n) for o in (torch, Tensor) for n in ("transpose", "swapaxes", "swapdims"))
)
def _transpose(input: Tensor, dim0: int, dim1: int) -> Call:
    if input.dim() == 0:
        return alias_of(input)
    axes = list(range(input.dim()))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return _permute(input, axes)


@register_op(torch.movedim, Tensor.movedim, torch.moveaxis, Tensor.moveaxis)
def _movedim(input: Tensor, source: Any, destination: Any) -> Call:
    moves = dict(zip(_axes(input, destination), _axes(input, source), strict=True))
    rest = [axis for axis in range(input.dim()) if axis not in moves.values()]
    return _permute(input, [moves[a] if a in moves else rest.pop(0) for a in range(input.dim())])


@register_op(torch.t, Tensor.t, Tensor.T.__get__)  # type: ignore[attr-defined]
def _reversed_axes(input: Tensor) -> Call:
    return _permute(input, range(input.dim())[::-1])


@register_op(Tensor.mT.__get__)  # type: ignore[attr-defined]
def _last_two(input: Tensor) -> Call:
    return _transpose(input, -2, -1)


@register_op(torch.flip, Tensor.flip)
def _flip(input: Tensor, *axes: Any, dims: Any = None) -> Call:
    return Call(FLIP, (input,), Dims(tuple(sorted(_axes(input, *(axes or (dims,)))))))
