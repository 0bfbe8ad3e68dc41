"""PyTorch's shapes over tensors that may be stored in another order."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from qat.numerics.scales import QuantParams
from qat.tflite.graph import Tensor

Shape = tuple[int, ...]
Order = tuple[int, ...]
# (size, stride in PyTorch's element order) for each stored axis, outermost first. Axes of size
# one are dropped and neighbours are merged, so equal storage orders give equal layouts.
Layout = tuple[tuple[int, int], ...]


def plain_order(rank: int) -> Order:
    return tuple(range(rank))


def with_last(axis: int, rank: int) -> Order:
    """The order that moves `axis` to the end."""
    return (*(other for other in range(rank) if other != axis), axis)


def channels_last_order(rank: int) -> Order:
    return with_last(1, rank) if rank > 2 else plain_order(rank)


def permuted(items: Sequence[int], order: Order) -> Shape:
    return tuple(items[axis] for axis in order)


def inverse(order: Order) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


def layout_of(shape: Shape, order: Order) -> Layout:
    return _merged((shape[axis], math.prod(shape[axis + 1 :])) for axis in order)


def transposed_layout(layout: Layout, shape: Shape, order: Order) -> Layout | None:
    """After a TRANSPOSE of a tensor of `shape`. None if its axes cut unevenly across `layout`."""
    rest, groups = list(layout), []
    for size in shape:
        group = []
        while size > 1:
            whole, stride = rest.pop(0)
            part = min(whole, size)
            if max(whole, size) % part:
                return None
            group.append((part, stride * whole // part))
            rest[:0] = [(whole // part, stride)] if whole > part else []
            size //= part
        groups.append(group)
    return _merged(each for axis in order for each in groups[axis])


def _merged(axes: Iterable[tuple[int, int]]) -> Layout:
    layout: list[tuple[int, int]] = []
    for size, stride in axes:
        if size == 1:
            continue
        if layout and layout[-1][1] == size * stride:
            size *= layout.pop()[0]
        layout.append((size, stride))
    return tuple(layout)


def refined(layout: Layout, other: Layout) -> Layout:
    """`layout` with its axes split wherever `other` has a boundary, if that divides them."""
    result = []
    for size, stride in layout:
        top = size * stride
        for cut in sorted({step for _, step in other} | {stride}, reverse=True):
            if stride <= cut < top and top % cut == cut % stride == 0:
                result.append((top // cut, cut))
                top = cut
    return (*result,)


@dataclass(frozen=True)
class Value:
    """A PyTorch tensor of `shape`, stored in `tensor`.

    Reshaping changes only `shape`, so it costs nothing until an op needs a particular order.
    """

    tensor: Tensor
    shape: Shape
    layout: Layout

    @classmethod
    def stored(cls, tensor: Tensor, order: Order | None = None) -> Self:
        """The value whose axes, taken in `order`, are those of `tensor`."""
        order = order or plain_order(len(tensor.shape))
        shape = permuted(tensor.shape, inverse(order))
        return cls(tensor, shape, layout_of(shape, order))

    @classmethod
    def held(cls, tensor: Tensor, shape: Shape, order: Order) -> Self:
        """The value of `shape` whose axes lie in `order` in the memory of `tensor`."""
        return cls(tensor, shape, layout_of(shape, order))

    @property
    def quantization(self) -> QuantParams | None:
        return self.tensor.quantization

    def reshaped(self, shape: Sequence[int]) -> Self:
        return replace(self, shape=tuple(shape))

    def held_in(self, tensor: Tensor) -> Self:
        return replace(self, tensor=tensor)

    def is_in(self, order: Order) -> bool:
        return self.layout == layout_of(self.shape, order)

    def order(self) -> Order | None:
        """An order that it is in, unless a reshape has cut across its stored axes."""
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]

        def position(axis: int) -> int:
            homes = (
                i for i, (n, step) in enumerate(self.layout) if step <= strides[axis] < n * step
            )
            return next(homes, -1)

        order = tuple(sorted(plain_order(len(self.shape)), key=position))
        usual = plain_order(len(order)), channels_last_order(len(order))
        return next((each for each in (*usual, order) if self.is_in(each)), None)

    def nearest_order(self) -> Order:
        """The order that it is in, or else the usual one that is closer."""
        rank, plane = len(self.shape), math.prod(self.shape[2:])
        size, stride = self.layout[-1] if self.layout else (1, 1)
        reaches_channels = plane <= stride or (stride > 1 and plane < size * stride)
        is_last = rank > 2 and reaches_channels and stride < plane * self.shape[1]
        return self.order() or (channels_last_order(rank) if is_last else plain_order(rank))

    def transposed(self, axes: Order) -> Self:
        """PyTorch's `permute`, which costs nothing either. The value must be in some order."""
        order, shape = self.order(), permuted(self.shape, axes)
        assert order is not None
        return type(self)(self.tensor, shape, layout_of(shape, permuted(inverse(axes), order)))


def cheapest_order(values: Sequence[Value]) -> Order:
    """The order for an op that works in any. Channels-last wins once any operand has it."""
    rank = max(len(value.shape) for value in values)
    plain, last = plain_order(rank), channels_last_order(rank)
    computed = [v for v in values if len(v.shape) == rank and v.tensor.data is None]
    if any(value.is_in(last) and not value.is_in(plain) for value in computed):
        return last
    if any(not value.is_in(last) for value in computed):
        is_plain = any(value.is_in(plain) for value in computed)
        return plain if is_plain else computed[0].nearest_order()
    # Either order is free. Follow the stored shape, which saves a RESHAPE.
    return plain if all(value.tensor.shape == value.shape for value in computed) else last
