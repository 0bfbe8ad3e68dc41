"""Modules and methods that are outside the file, and the tensors that cross their borders.

A crossing is named after the call: `head.x` for an argument, `frontend.output` for a result.

Export and the checks need the file's part alone, which is no function that could be called. So they
call the whole model with a `Replay` among its arguments: the file's inputs are then arguments too,
and take the place of what crosses inwards, and the call ends with the file's last output.
"""

from __future__ import annotations

import copy
import functools
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qat.intercept.forward import Arguments, Interceptor, PatchedForward, current_interceptor
from qat.intercept.pytrees import Mapper, leaves, map_tensors, only_tensors
from qat.torch_compat.tensors import unintercepted

REPLAY = "_qat_replay"  # the keyword

_patching = threading.Lock()


@dataclass(frozen=True)
class Border:
    """Where a trace has found the file to start and end."""

    inputs: Mapping[str, str] = field(default_factory=dict)  # the input's name, by crossing
    outputs: tuple[str, ...] = ()  # crossings
    results: tuple[str, ...] = ()  # those of `forward` that are outputs too
    notes: tuple[str, ...] = ()


class Hidden:
    """A tensor among the arguments that only code outside the file reads."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Replay:
    def __init__(
        self, border: Border, crossing: Mapping[str, Tensor], own: Mapping[str, Tensor]
    ) -> None:
        """The file's inputs are some that cross inwards, and some of the model's `own`."""
        self.border, self.keywords = border, tuple(crossing)
        inputs = {**crossing, **own}.items()
        self._batch = next(((name, len(x)) for name, x in inputs if x.dim() > 1), None)

    def models_own(self, root: PatchedForward, arguments: Arguments) -> Arguments:
        """The arguments of `forward`, at the batch size that the file's inputs have by now."""
        name, old = self._batch or ("", 0)
        mapper = _Revealer(old, len(dict(root.leaves(arguments))[name]) if old else 0)
        kwargs = {k: x for k, x in arguments.kwargs.items() if k not in (REPLAY, *self.keywords)}
        return root.map_with(mapper, Arguments(arguments.args, kwargs))


def replay_of(arguments: Arguments) -> Replay | None:
    return arguments.kwargs.get(REPLAY)


class _Revealer(Mapper):
    def __init__(self, old_batch: int, new_batch: int) -> None:
        super().__init__(lambda _, x: x, replaced=(self, None))  # so that it enters every container
        self.old_batch, self.rows = old_batch, [i % old_batch for i in range(new_batch)]

    def map(self, tree: Any, name: str = "", owners: Any = ()) -> Any:
        if isinstance(tree, Hidden):
            x = tree.tensor
            return x[self.rows] if self.rows and x.shape[:1] == (self.old_batch,) else x.clone()
        is_list = type(tree) in (list, tuple) and all(isinstance(x, Hidden) for x in tree)
        is_alike = is_list and len({(x.tensor.dim(), x.tensor.dtype) for x in tree}) == 1
        if is_alike and len(tree) == self.old_batch:  # one tensor for each row, as of images
            return type(tree)(tree[row].tensor.clone() for row in self.rows)
        return super().map(tree, name, owners)


class Zones:
    """The modules and methods that are said to be outside (True) or inside, by path."""

    def __init__(self, stated: Mapping[str, bool], modules: Mapping[str, nn.Module]) -> None:
        self.stated, self.modules = dict(stated), modules
        self.methods = [path for path in stated if path not in modules]
        for path in filter(None, stated.keys() & modules.keys()):
            self.methods += [f"{path}.{name}" for name in _own_methods(modules[path])]
        self.methods = list(dict.fromkeys(self.methods))
        # For each module and method, itself or the nearest module around it that is stated.
        self.deciding: dict[str, str] = {}
        for path in *modules, *self.methods:
            if path in stated:
                self.deciding[path] = path
            elif path and (parent := path.rpartition(".")[0]) in self.deciding:
                self.deciding[path] = self.deciding[parent]

    def start(self) -> Passage:
        return Passage(self)


def _own_methods(module: nn.Module) -> list[str]:
    kinds = [kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.")]
    names = (name for kind in kinds for name, x in vars(kind).items() if inspect.isfunction(x))
    return [name for name in names if not (name.startswith("_") or hasattr(nn.Module, name))]


class _PatchedMethod:
    """Stands in for a method, as long as any call of the model runs."""

    def __init__(self, module: nn.Module, path: str, name: str) -> None:
        self.module, self.path, self.users = module, path, 0
        self.shadowed, self.__wrapped__ = vars(module).get(name), getattr(module, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run = current_interceptor()
        if run is None or run.owner is None or run.passage is None:
            return self.__wrapped__(*args, **kwargs)
        method = PatchedForward(run.owner, self.module, self.path, self.__wrapped__)
        return run.passage.call(run, method, Arguments(args, kwargs), PatchedForward.call_original)


class _Reached(BaseException):
    """Ends a replay. No `except Exception` of the model's may catch it."""


class Passage:
    """One call's way across the borders."""

    def __init__(self, zones: Zones) -> None:
        self.zones, self.is_outside = zones, False
        self.active: list[str] = []  # the calls under way
        self.replay: Replay | None = None
        self._counts: Counter[str] = Counter()
        self._given: dict[str, Tensor] = {}  # of a replay: the file's inputs,
        self._found: dict[str, Tensor] = {}  # and its outputs so far

    def fork(self) -> Passage:
        """One that goes on from here, for a region that runs again in the backward pass."""
        twin = copy.copy(self)
        twin.active, twin._counts = self.active.copy() or [""], self._counts.copy()
        return twin

    @contextmanager
    def patching_methods(self) -> Iterator[None]:
        patched = []
        with _patching:
            for path in self.zones.methods:
                owner, _, name = path.rpartition(".")
                module = self.zones.modules[owner]
                if not isinstance(method := vars(module).get(name), _PatchedMethod):
                    method = vars(module)[name] = _PatchedMethod(module, path, name)
                method.users += 1
                patched.append((vars(module), name, method))
        try:
            yield
        finally:
            with _patching:
                for attributes, name, method in patched:
                    method.users -= 1
                    if not method.users:
                        attributes.pop(name, None)
                        attributes.update({name: method.shadowed} if method.shadowed else {})

    def call_model(self, run: Interceptor, root: PatchedForward, arguments: Arguments) -> Any:
        self.active, self._counts, self._found = [""], Counter(), {}
        self.replay = replay = replay_of(arguments)
        try:
            if replay is not None:
                self._given, self.is_outside = only_tensors(root.leaves(arguments)), True
                arguments, self.is_outside = replay.models_own(root, arguments), False
            if self.zones.stated.get(""):
                mapped = functools.partial(root.map, arguments=arguments)
                arguments = self._cross(run, "", "", root.leaves(arguments), mapped) or arguments
            result = PatchedForward.call_original(root, arguments)
        except _Reached:
            result = None
        finally:
            self.active, self.is_outside = [], False
        if replay is None:
            return result
        results = only_tensors(leaves(result))
        if not replay.border.outputs and tuple(results) == replay.border.results:
            return result
        found = {**results, **self._found}
        wanted = *replay.border.outputs, *replay.border.results
        return {name: found[name] for name in wanted if name in found}

    def call(
        self,
        run: Interceptor,
        part: PatchedForward,
        arguments: Arguments,
        body: Callable[[PatchedForward, Arguments], Any],
    ) -> Any:
        """Within a stated module's own call, a part stays on the side that it is called from."""
        path, was_outside = part.path, self.is_outside
        deciding = self.zones.deciding.get(path)
        is_stated = deciding is not None and (deciding == path or deciding not in self.active)
        crosses = is_stated and self.zones.stated[deciding or ""] != was_outside
        if crosses:
            run.before_crossing()
            self._counts[path] += 1
        place = path if self._counts[path] < 2 else f"{path}#{self._counts[path]}"
        self.active.append(deciding if is_stated and deciding is not None else path)
        try:
            if not crosses:
                return body(part, arguments)
            mapped = functools.partial(part.map, arguments=arguments)
            changed = self._cross(run, path, place, part.leaves(arguments), mapped)
            result = body(part, changed or arguments)
            mapped = functools.partial(map_tensors, tree=result, name="output")
            changed = self._cross(run, path, place, leaves(result, "output"), mapped)
            return result if changed is None else changed
        finally:
            self.active.pop()
            self.is_outside = was_outside

    def _cross(
        self,
        run: Interceptor,
        path: str,
        place: str,
        named: Sequence[tuple[str, Any]],
        mapped: Callable[[Callable[[str, Tensor], Tensor]], Any],
    ) -> Any:
        """Change sides. Returns the values as the other side gets them, or None if they stay."""
        start = f"{place}." if place else ""
        tensors = {start + name: x for name, x in only_tensors(named).items()}
        inwards, new = self.is_outside, {}
        if run.views is not None:  # a tensor that was written in part crosses as its values
            new = {n: y for n, x in tensors.items() if (y := run.views.replaced(x)) is not x}
            tensors.update(new)
        if self.replay is not None and not inwards:
            self._collect(self.replay.border, tensors)
        if self.replay is None:
            with unintercepted():
                new |= (run.cross_inwards if inwards else run.cross_outwards)(path, tensors)
        elif inwards:
            inputs = self.replay.border.inputs
            new |= {name: self._given[inputs[name]] for name in tensors if name in inputs}
        self.is_outside = not inwards
        return mapped(lambda name, x: new.get(start + name, x)) if new else None

    def _collect(self, border: Border, tensors: Mapping[str, Tensor]) -> None:
        for name in filter(tensors.__contains__, border.outputs):
            self._found[name] = torch.clone(tensors[name])  # what comes next may write to it
        if len(self._found) == len(border.outputs) and not border.results:
            raise _Reached
