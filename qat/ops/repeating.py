"""Ops that use values again or wrap them round: roll, repeat and repeat_interleave."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.op import Call, Lowering, Movement, UnsupportedOp
from qat.core.registry import register_op
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value
from qat.tflite.ops.movement import MAX_CONCATENATION_INPUTS, MOST_AXES


class RollSettings(NamedTuple):
    shifts: tuple[int, ...]
    dims: tuple[int, ...]  # none, to roll all elements as one row


class RepeatSettings(NamedTuple):
    counts: tuple[int, ...]


class InterleaveSettings(NamedTuple):
    repeats: int
    dim: int | None


def part(builder: Builder, x: graph.Tensor, axis: int, span: range) -> graph.Tensor:
    return builder.slice(x, [span if a == axis else range(n) for a, n in enumerate(x.shape)])


def repeated(
    builder: Builder, x: graph.Tensor, axis: int, count: int, interleaves: bool = False
) -> graph.Tensor:
    """The whole axis `count` times over, or each of its elements if it `interleaves`."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if count == 1 or (count <= MAX_CONCATENATION_INPUTS and (size == 1 or not interleaves)):
        return builder.concatenate([x] * count, axis)
    shape = (*before, size * count, *after)
    if len(shape) >= MOST_AXES:
        before, after = (math.prod(before),), (math.prod(after),)
    once, wide = ((*before, *((size, n) if interleaves else (n, size)), *after) for n in (1, count))
    inputs = [builder.reshape(x, once), builder.indices("shape", wide)]
    result = builder.emit(ops.BroadcastTo(), inputs, wide, x.quantization, helper=True)
    return builder.reshape(result, shape)


class Roll(Movement):
    def compute(self, call: Call[RollSettings]) -> Tensor:
        return call.operands[0].roll(*call.settings)

    def lower(self, builder: Builder, job: Lowering[RollSettings]) -> Value:
        (given,), (shifts, dims) = job.operands, job.settings
        x = given if dims else given.reshaped((given.tensor.size,))
        order = x.nearest_order()
        tensor = builder.arrange(x, order)
        for shift, dim in zip(shifts, dims or (0,), strict=True):
            axis, size = order.index(dim), x.shape[dim]
            if cut := -shift % size:
                parts = [part(builder, tensor, axis, s) for s in (range(cut, size), range(cut))]
                tensor = builder.concatenate(parts, axis)
        return Value.stored(tensor, order).reshaped(given.shape)


class Repeat(Movement):
    dynamic_settings = ("counts",)  # they may hold the batch size

    def compute(self, call: Call[RepeatSettings]) -> Tensor:
        return call.operands[0].repeat(call.settings.counts)

    def lower(self, builder: Builder, job: Lowering[RepeatSettings]) -> Value:
        (x,), (counts,) = job.operands, job.settings
        x = x.reshaped((1,) * (len(counts) - len(x.shape)) + x.shape)
        order = x.nearest_order()
        tensor = builder.arrange(x, order)
        for axis, dim in enumerate(order):
            tensor = repeated(builder, tensor, axis, counts[dim])
        return Value.stored(tensor, order)


class RepeatInterleave(Movement):
    def compute(self, call: Call[InterleaveSettings]) -> Tensor:
        return call.operands[0].repeat_interleave(*call.settings)

    def lower(self, builder: Builder, job: Lowering[InterleaveSettings]) -> Value:
        (x,), (count, dim) = job.operands, job.settings
        x = x.reshaped((x.tensor.size,)) if dim is None else x
        order = x.nearest_order()
        tensor = repeated(builder, builder.arrange(x, order), order.index(dim or 0), count, True)
        return Value.stored(tensor, order)


ROLL, REPEAT, INTERLEAVE = Roll("roll"), Repeat("repeat"), RepeatInterleave("repeat_interleave")


def _numbers(*given: Any) -> tuple[int, ...]:
    numbers = given[0] if len(given) == 1 and isinstance(given[0], (tuple, list)) else given
    if any(isinstance(number, Tensor) for number in numbers):
        raise UnsupportedOp("by a tensor")
    return tuple([int(number) for number in numbers])


@register_op(torch.roll, Tensor.roll)
def _roll(input: Tensor, shifts: Any, dims: Any = ()) -> Call:
    axes = [axis + input.dim() if axis < 0 else axis for axis in _numbers(dims)]
    return Call(ROLL, (input,), RollSettings(_numbers(shifts), tuple(axes)))


@register_op(Tensor.repeat)
def _repeat(input: Tensor, *counts: Any, repeats: Any = None) -> Call:
    numbers = _numbers(*(counts or (repeats,)))
    if 0 in numbers:
        raise UnsupportedOp("zero times")
    return Call(REPEAT, (input,), RepeatSettings(numbers))


@register_op(torch.tile, Tensor.tile)
def _tile(input: Tensor, *counts: Any, dims: Any = None) -> Call:
    numbers = _numbers(*(counts or (dims,)))
    return _repeat(input, (1,) * (input.dim() - len(numbers)) + numbers)


@register_op(torch.repeat_interleave, Tensor.repeat_interleave)
def _repeat_interleave(
    input: Tensor, repeats: Any, dim: int | None = None, *, output_size: int | None = None
) -> Call:
    if not (count := _numbers(repeats)[0]):
        raise UnsupportedOp("zero times")
    axis = dim + input.dim() if dim is not None and dim < 0 else dim
    return Call(INTERLEAVE, (input,), InterleaveSettings(count, axis))
