"""Makes slice assignments and writes through views functional.

The write itself still happens, so aliasing and gradients are PyTorch's own. But no op reads that
memory afterwards. It is handed the same values, put together by slices and joins from what was
written, and those are ops that the interceptor underneath can follow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qat.errors import QatError
from qat.intercept.pytrees import map_tensors, tensors_in
from qat.intercept.regions import Geometry, Piece, assemble, region_of
from qat.intercept.tags import READS_METADATA, TensorTags, name_of, values_read
from qat.intercept.writes import RESHAPES_IN_PLACE, written_by
from qat.torch_compat.checkpointing import open_regions
from qat.torch_compat.tensors import unintercepted

ASSIGNMENTS = {"__setitem__", "copy_", "fill_", "zero_"}  # they do not read what they overwrite
_MAY_VIEW = {
    *("__getitem__", "select", "narrow", "unbind", "split", "split_with_sizes", "tensor_split"),
    *("chunk", "permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "T"),
    *("mT", "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze"),
    *("unsqueeze", "expand", "expand_as", "broadcast_to", "unfold", "diagonal", "detach", "data"),
    *("contiguous", "to", "float", "type_as", "cpu", "cuda"),
}
_READS_LAYOUT = {"__len__", "__hash__", "stride", "is_contiguous", "data_ptr", "storage_offset"}


@dataclass(eq=False)
class _Memory:
    """A tensor and all its views."""

    root: Tensor
    frame: Geometry  # of the tensor whose boxes the pieces are
    pieces: list[Piece] = field(default_factory=list)  # none until it is written
    values: dict[_View, Tensor] = field(default_factory=dict)  # as read since the last write
    regions: int = 0  # how many checkpointed regions were open at the last write


@dataclass(eq=False)
class _View:
    memory: _Memory
    geometry: Geometry
    parent: _View | None = None
    replay: Callable[[Tensor], Tensor] = Tensor.clone  # makes it from its parent


class ViewWrites(TorchFunctionMode):
    """It lies over an interceptor, and so sees each of the user's calls first."""

    def __init__(self) -> None:
        super().__init__()
        self._views: TensorTags[_View] = TensorTags()
        self._is_busy = False

    def settle(self, tree: Any) -> None:
        """Put together the values of the tensors that enter or leave a module."""
        with self._own_calls():
            for view in filter(None, map(self._written, tensors_in(tree))):
                self._value(view)

    def stand_in(self, x: Tensor) -> Tensor:
        """What stands for `x` since `settle`."""
        view = self._written(x)
        return x if view is None else view.memory.values.get(view, x)

    def replaced(self, tree: Any) -> Any:
        if not any(map(self._written, tensors_in(tree))):
            return tree
        with self._own_calls():
            return map_tensors(lambda _, x: self._read(x), tree)

    @contextmanager
    def _own_calls(self) -> Iterator[None]:
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_busy or _reads_no_values(func):
            return func(*args, **kwargs)
        name, first = name_of(func), args[0] if args else None
        makes_view = isinstance(first, Tensor) and (name in _MAY_VIEW or name in RESHAPES_IN_PLACE)
        if name in ASSIGNMENTS and args:
            self._assign(name, *args, **kwargs)
            return None if name == "__setitem__" else first
        if makes_view and (result := self._view_of_written(func, args, kwargs)) is not None:
            return result

        targets = [] if makes_view else written_by(func, args, kwargs)
        targets = [x for x in targets if self._views.get(x) and name != "__set__"]
        read = [x for x in values_read(func, args, kwargs) if self._written(x)]
        if not (targets or read):
            parent = self._view(args[0]) if name in RESHAPES_IN_PLACE else None
            result = func(*args, **kwargs)
            if makes_view:
                self._note_views(func, args, kwargs, result, parent)
            return result
        copies = {x: self._read(x) if self._written(x) else x.clone() for x in (*read, *targets)}
        args, kwargs = map_tensors(lambda _, x: copies.get(x, x), (args, kwargs))
        result = func(*args, **kwargs)
        for target in targets:
            self._write(target, copies[target])
            result = target if result is copies[target] else result
        return result

    # Views

    def _view(self, x: Tensor) -> _View:
        if (view := self._views.get(x)) is None:
            with unintercepted():
                geometry = Geometry.of(x)
            self._views.set(x, view := _View(_Memory(x, geometry), geometry))
        return view

    def _written(self, x: Tensor) -> _View | None:
        view = self._views.get(x)
        return view if view and view.memory.pieces and view.geometry.shape.numel() else None

    def _view_of_written(self, function: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        """The result, if it is a view of memory that has been written. That reads no values."""
        if (parent := self._written(args[0])) is None:
            return None
        with unintercepted():
            result = function(*args, **kwargs)
        return result if self._note_views(function, args, kwargs, result, parent) else None

    def _note_views(
        self, function: Any, args: tuple[Any, ...], kwargs: Any, result: Any, parent: _View | None
    ) -> bool:
        (x, *rest), results = args, tensors_in(result)
        is_in_place = name_of(function) in RESHAPES_IN_PLACE

        def replay(position: int) -> Callable[[Tensor], Tensor]:
            return lambda y: tensors_in(function(y.clone(), *rest, **kwargs))[position]

        with unintercepted():
            if not results or not all(_share_memory(x, each) for each in results):
                return False
            for position, each in enumerate(results):
                if each is not x or is_in_place:
                    parent = parent or self._view(x)
                    view = _View(parent.memory, Geometry.of(each), parent, replay(position))
                    self._views.set(each, view)
        return True

    # Reading

    def _read(self, x: Tensor) -> Tensor:
        """A tensor of its own with the values of `x`, whose gradient goes to `x`."""
        if (view := self._written(x)) is None:
            return x
        with torch.no_grad():
            result = self._value(view).clone()
        with unintercepted():
            return _WithGradientOf.apply(result, x) if x.requires_grad else result

    def _value(self, view: _View) -> Tensor:
        memory = view.memory
        if len(open_regions()) > memory.regions:  # its second run would not know of the write
            raise QatError(
                "a checkpointed region reads a tensor that was written in part before it. Pass it "
                "a clone."
            )
        if view not in memory.values:
            with torch.no_grad():
                memory.values[view] = _assembled(view)
        return memory.values[view]

    # Writing

    def _assign(self, name: str, x: Tensor, *args: Any, **kwargs: Any) -> None:
        value = args[-1 if name == "__setitem__" else 0] if args else next(iter(kwargs.values()), 0)
        index = self.replaced(args[0]) if name == "__setitem__" else ...
        with unintercepted():
            target = x[index]
        if self._note_views(Tensor.__getitem__, (x, index), {}, target, self._view(x)):
            return self._write(target, _broadcast(self._typed(value, x), target.shape))
        whole = self._read(x) if self._written(x) else x.clone()
        if (mask := _as_mask(x, index, value)) is None:
            values = _broadcast(self._typed(value, x), target.shape)
            if found := _listed_axis(x, index):
                return self._write(x, _scattered_along(whole, *found, values))
            return self._write(x, _scattered(whole, lambda y: y[index], values))
        if isinstance(value, Tensor):
            return self._write(x, torch.where(mask, self._typed(value, x), whole))
        return self._write(x, whole.masked_fill(mask, value))

    def _typed(self, value: Any, like: Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return self._read(value).to(like.device, like.dtype)
        return torch.as_tensor(value, dtype=like.dtype, device=like.device)

    def _write(self, target: Tensor, value: Tensor) -> None:
        view = self._view(target)
        memory = view.memory
        if not view.geometry.shape.numel():
            return
        with torch.no_grad():
            if not memory.pieces:
                memory.frame = self._view(memory.root).geometry
                memory.pieces = [Piece(memory.frame.box, memory.root.clone())]
            _store(view, value.clone())
        memory.values, memory.regions = {}, len(open_regions())
        target.copy_(value)


def _assembled(view: _View) -> Tensor:
    frame, pieces = view.memory.frame, view.memory.pieces
    if region := region_of(view.geometry, frame):
        return region.to_view(assemble(region.box, pieces))
    if view.geometry.has_memory_of(frame):
        return frame.relaid(assemble(frame.box, pieces), view.geometry)
    assert view.parent is not None
    return view.replay(_assembled(view.parent))


def _store(view: _View, value: Tensor) -> None:
    memory, geometry, parent = view.memory, view.geometry, view.parent
    if region := region_of(geometry, memory.frame):
        is_whole = geometry.shape.numel() == memory.frame.shape.numel()
        earlier = [] if is_whole else memory.pieces
        memory.pieces = [*earlier, Piece(region.box, region.to_box(value))]
        return
    whole: _View | None = view
    while whole and not whole.geometry.has_memory_of(memory.frame):
        whole = whole.parent
    if whole and region_of(geometry, whole.geometry):  # a box after a reshape: go on in that shape
        memory.pieces, memory.frame = [Piece(whole.geometry.box, _assembled(whole))], whole.geometry
        return _store(view, value)
    assert parent is not None
    outer = parent.geometry
    if region := region_of(geometry, outer):
        pieces = Piece(outer.box, _assembled(parent)), Piece(region.box, region.to_box(value))
        return _store(parent, assemble(outer.box, pieces))
    if geometry.shape.numel() == outer.shape.numel():  # a reshape of a part
        return _store(parent, value.reshape(outer.shape))
    return _store(parent, _scattered(_assembled(parent), view.replay, value))


def _scattered(x: Tensor, pick: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """`x` with `values` in place of the elements that `pick` takes from it."""
    size = x.numel()
    places = torch.arange(size, device=x.device)
    picked = pick(places.view(x.shape)).flatten()
    places = places.index_put((picked,), torch.arange(size, size + len(picked), device=x.device))
    return torch.cat([x.flatten(), values.flatten()])[places].reshape(x.shape)


def _listed_axis(x: Tensor, index: Any) -> tuple[int, Any] | None:
    """The axis and the list, if the index is a list for one axis and takes all of the others."""
    *before, item = (index or (None,)) if isinstance(index, tuple) else (index,)
    is_tensor = isinstance(item, Tensor) and item.dim() == 1
    is_list = isinstance(item, list) and all(isinstance(each, int) for each in item)
    is_only = (is_list or is_tensor) and all(map(_takes_all, before))
    return (x.dim() - 1 if ... in before else len(before), item) if is_only else None


def _scattered_along(x: Tensor, axis: int, item: Any, values: Tensor) -> Tensor:
    """Its index does not grow with the other axes, so one of them may be time."""
    size = x.shape[axis]
    places = torch.arange(size, device=x.device)
    new = torch.arange(size, size + values.shape[axis], device=x.device)
    return torch.cat([x, values], axis).index_select(axis, places.index_put((places[item],), new))


def _takes_all(item: Any) -> bool:
    return item is ... or (isinstance(item, slice) and item == slice(None))


def _as_mask(x: Tensor, index: Any, value: Any) -> Tensor | None:
    """A mask that broadcasts to `x`, if the index is one and each place gets the same value."""
    *before, mask = (index or (None,)) if isinstance(index, tuple) else (index,)
    if not (isinstance(mask, Tensor) and mask.dtype == torch.bool):
        return None
    if not all(map(_takes_all, before)):
        return None
    after = 0 if ... in before else x.dim() - len(before) - mask.dim()
    if isinstance(value, Tensor) and value.dim() > after:
        return None
    return mask[(..., *[None] * after)].to(x.device)


def _broadcast(value: Tensor, shape: torch.Size) -> Tensor:
    while value.dim() > len(shape) and value.shape[0] == 1:
        value = value.squeeze(0)
    fits = (1,) * (len(shape) - value.dim()) + value.shape == shape
    return value.reshape(shape) if fits else value.expand(shape)


def _reads_no_values(function: Any) -> bool:
    is_getter = getattr(function, "__name__", "") == "__get__"
    name = name_of(function)
    is_attribute = is_getter and name not in _MAY_VIEW and name not in ("H", "mH", "real", "imag")
    return function in READS_METADATA or is_attribute or name in _READS_LAYOUT


def _share_memory(first: Tensor, second: Tensor) -> bool:
    if first.dtype != second.dtype or not first.layout == second.layout == torch.strided:
        return False
    return first.untyped_storage() is second.untyped_storage()


class _WithGradientOf(torch.autograd.Function):
    """In place, so that the tensor keeps what the interceptor knows of it."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, x: Tensor) -> Tensor:
        ctx.mark_dirty(values)
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient
