"""States that a model keeps in its buffers and attributes.

Each call gets them as further keyword arguments, which are put in place around `forward`, and
returns their next values beside its result. So the trace, the plan and the file see a model that
takes and returns its states.
"""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from qat.graph.carried import Carried, Place
from qat.intercept.forward import KEPT, Arguments, PatchedForward, next_name, without_kept
from qat.intercept.pytrees import Mapper, leaves, map_tensors, tensors_in
from qat.intercept.stand_ins import StandIns
from qat.torch_compat.modules import buffer_table, parameter_table
from qat.torch_compat.tensors import unintercepted, write_count

_MOST_REMEMBERED_SHAPES = 4096

Values = dict[Place, Any]


class Model(Protocol):
    modules: dict[str, nn.Module]

    def as_in_a_file(self) -> contextlib.AbstractContextManager[None]: ...
    def run_in_float(self, forward: PatchedForward, arguments: Arguments) -> Any: ...


class _Absent:
    """The value of an attribute that `forward` has yet to set."""


class Kept(NamedTuple):
    names: dict[str, str]  # of the file's inputs, by leaf
    template: Any  # a value that has all those leaves
    first: Any  # the value when the state was found, if it held no values then, or else ...
    was_zero: bool


class KeptStates:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.places: dict[Place, Kept] = {}
        self.examined: set[Any] = set()  # the kinds of call in which states have been looked for
        self._zeros: dict[Any, Values] = {}  # by the shapes of the arguments and the states

    def adopt(self, carried: Mapping[Place, Carried], root: PatchedForward) -> None:
        for place, (own, template, _) in carried.items():
            taken = {
                *root.names,
                *(n for each in self.places.values() for n in each.names.values()),
            }
            names: dict[str, str] = {}
            for leaf in own:
                name = re.sub(r"\W", "_", f"{place.path}.{leaf}".lstrip("."))
                name = f"self_{name}" if name[0].isdigit() or name in root.names else name
                while name in taken or name in names.values():
                    name += "_"
                names[leaf] = name
            held = tensors_in(value := self._get(place))
            first = ... if any(x.numel() for x in held) else _copied(value)
            was_zero = not any(x.is_meta or x.any() for x in held)
            self.places[place] = Kept(names, template, first, was_zero)
        self._zeros = {}

    # Reading and writing the model

    def _table(self, place: Place) -> dict[str, Any]:
        module = self.model.modules[place.path]
        tables = buffer_table(module), parameter_table(module)
        return next((table for table in tables if place.attribute in table), vars(module))

    def _get(self, place: Place) -> Any:
        return self._table(place).get(place.attribute, _Absent)

    def _set(self, place: Place, value: Any) -> None:
        if value is _Absent:
            self._table(place).pop(place.attribute, None)
        else:
            self._table(place)[place.attribute] = value

    def _tensors(self, place: Place, value: Any) -> dict[str, Tensor]:
        """The states in a place's value by name, or none if some are missing."""
        names, found = self.places[place].names, dict(leaves(value, place.attribute))
        is_whole = all(isinstance(x := found.get(leaf), Tensor) and x.numel() for leaf in names)
        return {name: found[leaf] for leaf, name in names.items()} if is_whole else {}

    def _shapes(self, place: Place, value: Any) -> tuple[Any, ...]:
        return tuple(x.shape for x in self._tensors(place, value).values())

    def _mapped(self, place: Place, value: Any, function: Callable[[Tensor], Tensor]) -> Any:
        names = self.places[place].names
        return map_tensors(
            lambda leaf, x: function(x) if leaf in names else x, value, place.attribute
        )

    # Calls

    def is_due(self, arguments: Arguments) -> bool:
        return len(self.places) > 0 and KEPT not in arguments.kwargs

    def added(self, forward: PatchedForward, arguments: Arguments) -> Arguments:
        """The arguments with the states as the model has them now.

        Where it has none, or would discard them for their shapes, and then computes what it would
        from zeros, they are zeros. So a sequence's first call rounds as the file's does.
        """
        if not self.is_due(arguments):
            return arguments
        start = f"{forward.path}." if forward.path else ""
        values = {p: self._get(p) for p in self.places if f"{p.path}.".startswith(start)}
        given = [(n, x.shape, x.dtype, x.device) if isinstance(x, Tensor) else (n, _plain(x))
                 for n, x in forward.leaves(arguments)]  # fmt: skip
        key = forward.path, *given, *(self._shapes(*item) for item in values.items())
        if key not in self._zeros and not torch.compiler.is_compiling():
            if len(self._zeros) >= _MOST_REMEMBERED_SHAPES:
                self._zeros = {}
            self._zeros[key] = self._as_good_as_zeros(forward, arguments, values) or {}
        known = self._zeros.get(key, {})
        zeros = {p: self._mapped(p, x, torch.zeros_like) for p, x in known.items()}
        return self._with(arguments, {**values, **zeros})

    def _with(self, arguments: Arguments, values: Values) -> Arguments:
        states = {n: x for item in values.items() for n, x in self._tensors(*item).items()}
        return Arguments(arguments.args, {**arguments.kwargs, **states, KEPT: " ".join(states)})

    def advance(
        self, run: Callable[[Arguments], Any], forward: PatchedForward, arguments: Arguments
    ) -> Any:
        """A call that the user makes."""
        given = self.added(forward, arguments)
        results = run(given)
        # A model that writes to parts of a tensor is not compiled.
        is_as_written = forward.module.training or torch.compiler.is_compiling()
        for place in () if is_as_written else self.places:
            for name, x in self._tensors(place, self._get(place)).items():
                # Written in parts, each at its own scale, it is not yet what the file puts out.
                exact = results.get(next_name(name), x)
                if x is not exact and x.shape == exact.shape and x.is_contiguous():
                    with torch.inference_mode(x.is_inference()):
                        x.data.copy_(exact.detach())
        return results[""]

    def call(self, forward: PatchedForward, arguments: Arguments) -> dict[str, Any]:
        """`forward` with the states among `arguments` in their places."""
        given = arguments.kwargs
        places = [
            p
            for p, kept in self.places.items()
            if all(name in given for name in kept.names.values())
        ]
        with contextlib.ExitStack() as stack:
            for place in places:
                stack.enter_context(self._holding(forward, place, given))
            result = PatchedForward.call_original(forward, without_kept(arguments))
            with unintercepted():
                found = (self._tensors(place, self._get(place)) for place in places)
                return {"": result, **{next_name(n): x for each in found for n, x in each.items()}}

    @contextlib.contextmanager
    def _holding(
        self, forward: PatchedForward, place: Place, given: Mapping[str, Tensor]
    ) -> Iterator[None]:
        names, before = self.places[place].names, self._get(place)
        with unintercepted():
            own = [given[name] for name in names.values()]
            fits = self._shapes(place, before) == tuple(x.shape for x in own)
            value = before if fits else _copied(self.places[place].template)
            stand_ins = StandIns(
                forward,
                lambda leaf, x: given[names[leaf]] if leaf in names else x,
                Arguments((), {place.attribute: value}),
            )
        self._set(place, held := stand_ins.arguments.kwargs[place.attribute])
        compiling = torch.compiler.is_compiling()
        with unintercepted():
            contents = None if compiling else _contents(held, place, own)
        try:
            yield
        finally:
            with unintercepted():
                is_unused = not compiling and contents == _contents(held, place, own)
                stays = fits or is_unused or isinstance(before, nn.Parameter)
                if self._get(place) is held and stays:
                    stand_ins.write_back()
                    self._set(place, before)

    # Trials in float

    def _trial(
        self, forward: PatchedForward, arguments: Arguments, values: Values
    ) -> tuple[Any, Values] | None:
        """The result and the next values, or None if `forward` fails."""
        with self.model.as_in_a_file(), warnings.catch_warnings(action="ignore"):
            before = {place: self._get(place) for place in values}
            try:
                for place, value in values.items():
                    self._set(place, _copied(value))
                result = self.model.run_in_float(forward, arguments)
                return result, {place: _copied(self._get(place)) for place in values}
            except Exception:
                return None
            finally:
                for place, value in before.items():
                    self._set(place, value)

    def _as_good_as_zeros(
        self, forward: PatchedForward, arguments: Arguments, values: Values
    ) -> Values | None:
        """Zeros for the values that a call replaces by other shapes. None if zeros do not do."""
        generator = torch.Generator().manual_seed(0)

        def noise(x: Tensor) -> Tensor:
            values = torch.rand(x.shape, generator=generator, device="cpu")
            return values.to(x) if x.is_floating_point() else x

        arguments = forward.map(lambda _, x: noise(x), arguments)
        values = {place: self._mapped(place, value, noise) for place, value in values.items()}
        if (first := self._trial(forward, arguments, values)) is None:
            return {}
        zeros = {
            place: self._mapped(place, value, torch.zeros_like)
            for place, value in first[1].items()
            if self._shapes(place, value) not in ((), self._shapes(place, values[place]))
        }
        second = self._trial(forward, arguments, {**values, **zeros}) if zeros else first
        return zeros if second is not None and _are_close(first, second) else None

    def at_start(self, root: PatchedForward, arguments: Arguments, seen: Arguments) -> Arguments:
        """The arguments with states of zeros. The model's own suit the call last `seen`."""
        if not self.is_due(arguments):
            return arguments
        now = {place: self._get(place) for place in self.places}
        empty = {place: kept.first for place, kept in self.places.items() if kept.first is not ...}
        for values in *self._resized(root, now, seen, arguments), now:
            if found := self._trial(root, arguments, {**values, **empty}):
                zeros = {p: self._mapped(p, x, torch.zeros_like) for p, x in found[1].items()}
                return self._with(arguments, zeros)
        return self._with(arguments, now)  # on which `forward` will show its error

    def _resized(
        self, root: PatchedForward, values: Values, seen: Arguments, wanted: Arguments
    ) -> Iterator[Values]:
        """Guesses at the states for another batch size."""
        old, new = root.plain_tensors(seen), root.plain_tensors(wanted)
        pairs = (zip(old[n].shape, new[n].shape, strict=False) for n in old if n in new)
        for before, after in dict.fromkeys(x for each in pairs for x in each if x[0] != x[1]):
            for choice in 0, -1:

                def resized(x: Tensor, old: int = before, new: int = after, i: int = choice) -> Any:
                    axes = [axis for axis, size in enumerate(x.shape) if size == old]
                    axis = axes[i] if axes else None
                    return x.new_zeros([new if a == axis else n for a, n in enumerate(x.shape)])

                yield {place: self._mapped(place, x, resized) for place, x in values.items()}

    def with_own_start(self, root: PatchedForward, arguments: Arguments) -> list[Place]:
        """The places that are empty at first, if `forward` does not then start from zeros."""
        empty = [place for place, kept in self.places.items() if kept.first is not ...]
        values = {**self.values_in(arguments), **{p: self.places[p].first for p in empty}}
        is_zero = (
            not empty or self._as_good_as_zeros(root, without_kept(arguments), values) is not None
        )
        return [] if is_zero else empty

    def values_in(self, arguments: Arguments) -> Values:
        def value(place: Place, kept: Kept) -> Any:
            given = {leaf: arguments.kwargs.get(name) for leaf, name in kept.names.items()}
            known = {leaf: x for leaf, x in given.items() if x is not None}
            return map_tensors(known.get, kept.template, place.attribute)

        return {place: value(place, kept) for place, kept in self.places.items()}

    def put_in_place(self, arguments: Arguments) -> Arguments:
        """For a call that will be taken back: the model's own arguments, with it in that state."""
        for place, value in self.values_in(arguments).items() if KEPT in arguments.kwargs else ():
            if isinstance(own := self._get(place), nn.Parameter):  # no snapshot puts that back
                own.data = _copied(value)
            else:
                self._set(place, _copied(value))
        return without_kept(arguments)


def _plain(value: Any) -> Any:
    return value if isinstance(value, (type(None), bool, int, str)) else type(value)


def _copied(value: Any) -> Any:
    return Mapper(lambda _, x: x.detach().clone(), copies_empty=True).map(value)


def _contents(value: Any, place: Place, tensors: list[Tensor]) -> list[Any]:
    """What changes if the place is written. A tensor that counts no writes may have had some."""
    counts = [object() if x.is_inference() else write_count(x) for x in tensors]
    return [*((name, id(x)) for name, x in leaves(value, place.attribute)), *counts]


def _are_close(first: tuple[Any, Values], second: tuple[Any, Values]) -> bool:
    ours, theirs = (tensors_in([result, *values.values()]) for result, values in (first, second))
    return len(ours) == len(theirs) and all(map(is_close, ours, theirs))


def is_close(x: Tensor, y: Tensor) -> bool:
    """Up to the order of float sums."""
    if x.shape != y.shape or not (x.is_floating_point() and x.numel()):
        return x.equal(y)
    slack = 100 * torch.finfo(x.dtype).eps ** 0.8 * float(x.nan_to_num(0, 0, 0).abs().max())
    return bool(torch.isclose(x, y.to(x.dtype), 0, slack, equal_nan=True).all())
