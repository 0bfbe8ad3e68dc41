"""Where a view lies in another tensor, and a tensor as the pieces that were written to it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from qat.core.runs import runs_of

Box = tuple[range, ...]


class Geometry(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, x: Tensor) -> Self:
        return cls(x.shape, x.stride(), int(x.storage_offset()))

    @property
    def box(self) -> Box:
        return tuple(map(range, self.shape))

    @property
    def order(self) -> list[int]:
        """Its axes as they lie in memory, the outermost first."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def is_dense(self) -> bool:
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return last + 1 == self.shape.numel() and all(self.strides)

    def has_memory_of(self, other: Self) -> bool:
        is_alike = (self.offset, self.shape.numel()) == (other.offset, other.shape.numel())
        return is_alike and self.is_dense and other.is_dense

    def relaid(self, x: Tensor, other: Self) -> Tensor:
        """Values in this shape, as `other` sees the same memory."""
        stored = _permuted(x, self.order).reshape([other.shape[axis] for axis in other.order])
        return _permuted(stored, _inverse(other.order))


class Region(NamedTuple):
    """A view that is a box of another tensor, with the axes perhaps in another order."""

    box: Box
    axes: list[int]  # of the box, in the view's order
    shape: torch.Size  # of the view

    def to_view(self, x: Tensor) -> Tensor:
        return _permuted(x, self.axes).reshape(self.shape)

    def to_box(self, x: Tensor) -> Tensor:
        return _permuted(x.reshape([len(self.box[a]) for a in self.axes]), _inverse(self.axes))


def region_of(view: Geometry, frame: Geometry) -> Region | None:
    rank, rest = len(frame.shape), view.offset - frame.offset
    box, long_axes = [range(1)] * rank, [a for a in frame.order if frame.shape[a] > 1]
    if rest < 0 or not all(frame.strides[axis] for axis in long_axes):
        return None
    for axis in long_axes:
        start, rest = divmod(rest, frame.strides[axis])
        box[axis] = range(start, start + 1)
    taken: list[int] = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size == 1:  # a batch of one must move as a larger one does
            alike = [a for a in range(rank) if (frame.shape[a], frame.strides[a]) == (1, stride)]
            taken += [a for a in alike if a not in taken][:1]
            continue
        home = next((a for a in long_axes if frame.strides[a] <= stride), None)
        if home is None or home in taken or stride % frame.strides[home]:
            return None
        start, step = box[home].start, stride // frame.strides[home]
        box[home] = range(start, start + (size - 1) * step + 1, step)
        taken.append(home)
    if rest or any(span[-1] >= size for span, size in zip(box, frame.shape, strict=True)):
        return None
    moved = iter(taken)
    return Region(tuple(box), [next(moved) if a in taken else a for a in range(rank)], view.shape)


class Piece(NamedTuple):
    box: Box
    values: Tensor


def assemble(box: Box, pieces: Sequence[Piece]) -> Tensor:
    """A box of the tensor that the pieces make, each written over those before it.

    It is built from the latest pieces alone, so a part keeps its own scale until it is read
    together with another.
    """
    pieces = [piece for piece in pieces if all(map(_meet, piece.box, box))]
    latest = pieces[-1]
    axis = next((a for a, span in enumerate(box) if not _holds(latest.box[a], span)), None)
    if axis is None:
        return latest.values[tuple(map(_slice_of, latest.box, box))]
    spans = _cut(box[axis], [piece.box[axis] for piece in pieces])
    parts = [assemble((*box[:axis], span, *box[axis + 1 :]), pieces) for span in spans]
    joined, places = torch.cat(parts, axis), [place for span in spans for place in span]
    if places == sorted(places):
        return joined
    index: list[Any] = [*[slice(None)] * axis, sorted(range(len(places)), key=places.__getitem__)]
    return joined[tuple(index)]


def _holds(outer: range, inner: range) -> bool:
    return all(place in outer for place in (*inner[:2], inner[-1]))


def _meet(first: range, second: range) -> bool:
    if first.step == second.step == 1:
        return max(first.start, second.start) < min(first.stop, second.stop)
    return any(place in first for place in second)


def _slice_of(outer: range, inner: range) -> slice:
    """Open at the ends, since the batch size must not show in it."""
    start, last = outer.index(inner[0]), outer.index(inner[-1])
    step = inner.step // outer.step if len(inner) > 1 else 1
    stop = None if last + step >= len(outer) else last + 1
    return slice(start or None, stop, step if step > 1 else None)


def _cut(span: range, others: Sequence[range]) -> list[range]:
    """`span` in parts, each wholly inside or outside each of the others."""
    if all(each.step == 1 for each in (span, *others)):
        ends = {end for each in others for end in (each.start, each.stop) if end in span}
        return [range(*pair) for pair in pairwise(sorted({span.start, *ends, span.stop}))]
    groups: dict[tuple[bool, ...], list[int]] = defaultdict(list)
    for place in span:
        groups[tuple(place in each for each in others)].append(place)
    return [run for places in groups.values() for run in runs_of(places)]


def _permuted(x: Tensor, axes: list[int]) -> Tensor:
    return x if axes == sorted(axes) else x.permute(axes)


def _inverse(axes: list[int]) -> list[int]:
    return [axes.index(axis) for axis in range(len(axes))]
