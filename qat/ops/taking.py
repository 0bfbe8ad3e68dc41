"""Picking elements by a list or a tensor of indices, which may depend on the input."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.masks import ConstantMasks
from qat.core.op import (
    Call,
    FakeQuantizer,
    Lowering,
    Movement,
    Op,
    ScaleRule,
    UnsupportedOp,
    is_real,
)
from qat.core.registry import register_decomposition, register_op
from qat.core.runs import runs_of
from qat.core.whole_numbers import has_int32_kernel
from qat.numerics.scales import INT8_MAX, WHOLE_INT16, QuantParams
from qat.ops.repeating import part
from qat.ops.shape import alias_of
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value
from qat.tflite.ops.movement import MAX_CONCATENATION_INPUTS, MOST_AXES
from qat.torch_compat.functions import is_sorting_sequences

_ALL = slice(None)
_MOST_SLICES = 64  # on a target that cannot gather


class TakeSettings(NamedTuple):
    is_indexed: tuple[bool, ...]  # for each item of the index; the others are whole slices
    wraps: bool = True  # whether an index may count from the end


class GatherSettings(NamedTuple):
    dim: int
    broadcasts: bool  # as `take_along_dim` does, whose indices may also count from the end


class PickSettings(NamedTuple):
    dim: int
    places: tuple[int, ...]


class Pick(Movement):
    """A list of numbers along one axis, as from BGR to RGB."""

    most_axes = 8
    is_listed = False

    def compute(self, call: Call[PickSettings]) -> Tensor:
        index: list[Any] = [*[_ALL] * call.settings.dim, list(call.settings.places)]
        return call.operands[0][tuple(index)]

    def axis_after(self, settings: PickSettings, axis: int) -> int | None:
        return None if axis == settings.dim else axis

    def lower(self, builder: Builder, job: Lowering[PickSettings]) -> Value:
        (x,), (dim, places) = job.operands, job.settings
        rows = torch.tensor(places, device="cpu") % x.shape[dim]
        return _taken(builder, job._replace(masks=ConstantMasks(builder)), x, dim, [rows])


class _Picking(Op):
    """The operands are a tensor and its indices."""

    rule = ScaleRule.SAME
    rounds = absorbs_clamp = False
    only_copies = has_indices = True
    most_axes = 8

    def data_operands(self, settings: Any) -> int:
        return 1

    def covered_values(self, call: Call) -> Tensor:
        """The range of a constant table covers the rows that this batch lacks, too."""
        return call.operands[0].detach()

    def fake_quantize_inputs(self, call: Call, quantizer: FakeQuantizer) -> Call:
        return call

    def fake_quantize_output(self, call: Call, quantizer: FakeQuantizer) -> Tensor:
        quantizer.cover(self.covered_values(call))
        return quantizer.fake_quantize(self.compute(call), observe=False)

    def lower_constant(
        self, builder: Builder, job: Lowering, position: int, constant: Tensor
    ) -> Value:
        data = constant.detach()
        if is_real(data):
            data = job.output.quantize(data.float()) if job.output else data.float()
        elif data.dtype != torch.bool:
            data = data.int()
        q = job.output if job.spec.quantized else None
        return Value.stored(builder.constant(f"{builder.scope}/table", data, q))

    def source(self, builder: Builder, job: Lowering) -> Value:
        return builder.convert(job.operands[0], job.output) if job.output else job.operands[0]


class Take(_Picking):
    def compute(self, call: Call[TakeSettings]) -> Tensor:
        x, indices = call.operands[0], list(call.operands[1:])
        if not call.settings.wraps:
            return x.index_select(len(call.settings.is_indexed) - 1, indices[0])
        return x[tuple([indices.pop(0) if each else _ALL for each in call.settings.is_indexed])]

    def check_call(self, call: Call, is_constant: Sequence[bool]) -> None:
        for index, is_known in zip(call.operands[1:], is_constant[1:], strict=True):
            if _is_mask(index) and not is_known:
                raise UnsupportedOp(
                    "indexing by a mask gives a shape that depends on the data, which a file's "
                    "cannot (torch.where keeps the shape)"
                )

    def lower(self, builder: Builder, job: Lowering[TakeSettings]) -> Value:
        x, given = self.source(builder, job), list(job.plain)
        items: list[Tensor | None] = []
        for is_indexed in job.settings.is_indexed:
            index = given.pop(0) if is_indexed else None
            items += index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index]
        axes = [axis for axis, item in enumerate(items) if item is not None]
        indices = [item for item in items if item is not None]
        if job.settings.wraps:
            indices = [_wrapped(index, x.shape[a]) for index, a in zip(indices, axes, strict=True)]
        else:
            indices = [indices[0].reshape(-1)]
        if axes[-1] - axes[0] >= len(axes):  # with slices between, the indices' axes come first
            order = (*axes, *(axis for axis in range(len(x.shape)) if axis not in axes))
            return _taken(builder, job, Value.stored(builder.arrange(x, order)), 0, indices)
        return _taken(builder, job, x, axes[0], indices)


class Gather(_Picking):
    def compute(self, call: Call[GatherSettings]) -> Tensor:
        (x, index), (dim, broadcasts) = call.operands, call.settings
        return x.take_along_dim(index, dim) if broadcasts else x.gather(dim, index)

    def lower(self, builder: Builder, job: Lowering[GatherSettings]) -> Value:
        x, (index,), (dim, broadcasts) = self.source(builder, job), job.plain, job.settings
        shape = list(index.shape)
        if broadcasts:
            shape = [n if a == dim else max(n, x.shape[a]) for a, n in enumerate(shape)]
            index = _wrapped(index, x.shape[dim])
        # Axes at either end along which the index is the same are copied whole.
        varies = job.masks.least_shape(index)
        axes = [a for a, n in enumerate(shape) if a == dim or varies[a] > 1 or n != x.shape[a]]
        axes = list(range(axes[0], axes[-1] + 1))
        indices = [
            index[tuple(_ALL if a in axes else 0 for a in range(len(shape)))]
            if axis == dim
            else torch.arange(shape[axis], device=index.device)
            .clamp(max=x.shape[axis] - 1)
            .view(-1, *[1] * (axes[-1] - axis))
            for axis in axes
        ]
        return _taken(builder, job, x, axes[0], indices)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _wrapped(index: Tensor, size: int) -> Tensor:
    return index + index.clamp(-1, 0) * -size


def _taken(
    builder: Builder, job: Lowering, x: Value, first: int, indices: Sequence[Tensor]
) -> Value:
    """`x` at indices of neighbouring axes, from `first` on."""
    before, after = x.shape[:first], x.shape[first + len(indices) :]
    sizes, rows = x.shape[first : first + len(indices)], indices[-1]
    for axis, index in enumerate(indices[:-1]):
        rows = rows + (index * math.prod(sizes[axis + 1 :])).to(rows.device)
    shape, x = (*before, *rows.shape, *after), x.reshaped((*before, math.prod(sizes), *after))
    if len(x.shape) > MOST_AXES:
        x, first = x.reshaped((math.prod(before), math.prod(sizes), math.prod(after))), 1
    order = x.nearest_order() if x.quantization else tuple(range(len(x.shape)))
    table, axis, rows = builder.arrange(x, order), order.index(first), rows.reshape(-1)
    can_gather = builder.target.has(ops.Gather.code, table.dtype)
    if job.masks.is_constant(rows) and table.quantization:
        runs = runs_of(rows.tolist())
        if len(runs) <= (MAX_CONCATENATION_INPUTS if can_gather else _MOST_SLICES):
            joined = builder.concatenate([part(builder, table, axis, run) for run in runs], axis)
            return Value.stored(joined, order).reshaped(shape)
    if table.quantization and not can_gather:
        result = _by_product(builder, job, table, axis, rows)
    else:
        result = _gathered(builder, table, axis, job.masks.value(rows, "int32").tensor)
    return Value.stored(result, order).reshaped(shape)


def _gathered(builder: Builder, table: graph.Tensor, axis: int, rows: graph.Tensor) -> graph.Tensor:
    def cast(x: graph.Tensor, dtype: str) -> graph.Tensor:
        result = builder.tensor(f"{builder.scope}/cast", x.shape, None, dtype)
        return x if x.dtype == dtype else builder.add(ops.Cast(), [x], [result]).output

    shape = (*table.shape[:axis], rows.size, *table.shape[axis + 1 :])
    if table.quantization:
        return builder.emit(ops.Gather(axis), [table, rows], shape, table.quantization)
    if table.dtype == "int32" and table.data is not None and table.data.abs().max() <= INT8_MAX:
        small = builder.constant(table.name, table.data.to(torch.int8), QuantParams((1.0,)))
        return builder.raw(_gathered(builder, small, axis, rows))
    # Among plain types, only floats can be gathered on every runtime.
    is_direct = table.dtype == "int32" and has_int32_kernel(builder, ops.Gather.code)
    source = table if is_direct else cast(table, "float32")
    result = builder.tensor(builder.scope, shape, None, source.dtype)
    return cast(builder.add(ops.Gather(axis), [source, rows], [result]).output, table.dtype)


def _by_product(
    builder: Builder, job: Lowering, table: graph.Tensor, axis: int, rows: Tensor
) -> graph.Tensor:
    """A one-hot matrix picks the rows, and has nothing to round."""
    before, size, after = table.shape[:axis], table.shape[axis], table.shape[axis + 1 :]
    is_picked = rows[:, None] == torch.arange(size, device=rows.device)
    picks = job.masks.value(is_picked[None].float(), WHOLE_INT16).tensor
    blocks = builder.reshape(table, (math.prod(before), size, math.prod(after)))
    shape = blocks.shape[0], len(rows), blocks.shape[2]
    product = builder.emit(ops.BatchMatMul(), [picks, blocks], shape, table.quantization)
    return builder.reshape(product, (*before, len(rows), *after))


PICK, TAKE, GATHER = Pick("pick"), Take("take"), Gather("gather")


def _is_advanced(item: Any) -> bool:
    return isinstance(item, (Tensor, list, tuple, range, np.ndarray))


def _holds_tensor(item: Any) -> bool:
    parts = item if isinstance(item, (list, tuple)) else ()
    return any(isinstance(each, Tensor) or _holds_tensor(each) for each in parts)


def _is_numbers(item: Any) -> bool:
    is_flat = isinstance(item, (list, tuple, range)) and len(item) > 0
    return is_flat and all(type(each) is int for each in item)


def has_advanced_index(index: Any) -> bool:
    return any(map(_is_advanced, index if isinstance(index, tuple) else (index,)))


def _items(input: Tensor, index: Any) -> list[Any]:
    """With whole slices for an ellipsis, and tensors for all lists but flat ones of numbers."""
    items = []
    for item in index if isinstance(index, tuple) else (index,):
        if _is_advanced(item) and not (isinstance(item, Tensor) or _is_numbers(item)):
            is_nested = item is index and any(not isinstance(n, int) for n in list(item)[:32])
            if _holds_tensor(item) or (is_nested and isinstance(item, list)):
                raise UnsupportedOp("with a list of anything but numbers as the index")
            item = torch.as_tensor(item, device="cpu")
        items.append(item)
    masks = [item for item in items if _is_mask(item)]
    used = sum(item is not None and item is not ... for item in items)
    rest = [_ALL] * (input.dim() - used - sum(mask.dim() - 1 for mask in masks))
    return [each for item in items for each in (rest if item is ... else [item])]


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and all(x is None for x in (item.start, item.stop, item.step))


def take_call(input: Tensor, index: Any) -> Call:
    """For an index of tensors, lists and whole slices."""
    items = _items(input, index)
    axes = [axis for axis, item in enumerate(items) if not _is_whole(item)]
    if len(axes) == 1 and _is_numbers(items[axes[0]]):
        return Call(PICK, (input,), PickSettings(axes[0], tuple(items[axes[0]])))
    items = [torch.tensor(item, device="cpu") if _is_numbers(item) else item for item in items]
    indices = [item for item in items if isinstance(item, Tensor)]
    if not all(each.numel() for each in indices):
        raise UnsupportedOp("with an empty index")
    if len(indices) > 1 and any(each.dim() == 0 for each in indices):
        raise UnsupportedOp("with a tensor of no axes beside other tensors as the index")
    if not all(isinstance(item, Tensor) or _is_whole(item) for item in items):
        raise UnsupportedOp("with this index")
    settings = TakeSettings(tuple([isinstance(item, Tensor) for item in items]))
    return Call(TAKE, (input, *indices), settings)


def _is_mixed(input: Tensor, index: Any) -> bool:
    if not (isinstance(index, tuple) and has_advanced_index(index)):
        return False
    if any(isinstance(x, bool) or _holds_tensor(x) for x in index):
        return False
    return not all(_is_advanced(x) or x is ... or _is_whole(x) for x in index)


@register_decomposition(Tensor.__getitem__, when=_is_mixed)
def _slice_then_take(input: Tensor, index: tuple[Any, ...]) -> Tensor:
    first: list[Any] = []
    second: list[Any] = []
    for item in _items(input, index):
        if _is_advanced(item):
            first += [_ALL] * (item.dim() if _is_mask(item) else 1)
            second.append(item)
        else:
            first.append(item)
            second += [_ALL] * (item is None or isinstance(item, slice))
    return input[tuple(first)][tuple(second)]


@register_op(torch.index_select, Tensor.index_select)
def _index_select(input: Tensor, dim: int, index: Tensor) -> Call:
    if is_sorting_sequences():  # by length, and back again. At full length, neither is needed.
        return alias_of(input)
    if not (input.dim() and index.numel()):
        raise UnsupportedOp("of a scalar, or with an empty index,")
    return Call(TAKE, (input, index), TakeSettings((*[False] * (dim % input.dim()), True), False))


@register_op(torch.gather, Tensor.gather)
def _gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Call:
    if sparse_grad or not (input.dim() and index.numel()):
        raise UnsupportedOp("of a scalar, with an empty index or with sparse_grad")
    return Call(GATHER, (input, index), GatherSettings(dim % input.dim(), False))


@register_op(torch.take_along_dim, Tensor.take_along_dim)
def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Call:
    if dim is None:
        raise UnsupportedOp("without dim")
    return Call(GATHER, (input, indices), GatherSettings(dim % input.dim(), True))


@register_decomposition(torch.take, Tensor.take)
def _take(input: Tensor, index: Tensor) -> Tensor:
    return input.flatten()[index]


def _has_counts(input: Any, repeats: Any = None, *args: Any, **kwargs: Any) -> bool:
    return isinstance(repeats, Tensor) and input.is_floating_point()


@register_decomposition(torch.repeat_interleave, Tensor.repeat_interleave, when=_has_counts)
def _repeat_each(input: Tensor, repeats: Tensor, dim: int | None = None, **kwargs: Any) -> Tensor:
    input, dim = (input.flatten(), 0) if dim is None else (input, dim)
    places = torch.arange(input.shape[dim], device=repeats.device)
    return input.index_select(dim, places.repeat_interleave(repeats, **kwargs))


@register_decomposition(F.one_hot, when=lambda input, num_classes=-1: num_classes > 0)
def _one_hot(input: Tensor, num_classes: int) -> Tensor:
    return (input[..., None] == torch.arange(num_classes, device=input.device)).long()
