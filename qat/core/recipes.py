"""A function as a list of simpler calls, found by running it on stand-ins for its arguments.

Each ATen operator that it reaches becomes a step if the caller has a function for it, and is taken
apart by PyTorch's decomposition otherwise. Operators on constants alone stay as they are.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.signatures import (
    NotRecordable,
    Signature,
    Slot,
    Template,
    template_of,
    tensors_of,
)
from qat.errors import QatError
from qat.torch_compat import dispatch

# The function to call for an operator on these arguments, of which the flags say which are data.
Speller = Callable[[Any, tuple[Any, ...], dict[str, Any], list[bool]], Callable[..., Any] | None]

# These read only the shape and the type of a tensor.
_FACTORIES: dict[str, Any] = {
    **{f"{kind}_like": getattr(torch, f"{kind}_like") for kind in ("zeros", "ones", "full")},
    **{f"new_{kind}": getattr(Tensor, f"new_{kind}") for kind in ("zeros", "ones", "full")},
    **{"empty_like": torch.zeros_like, "new_empty": Tensor.new_zeros},
}
# A stand-in's strides and values are not those of the real argument.
_UNFAITHFUL = "as_strided", "_local_scalar_dense", "item", "is_nonzero", "nonzero", "unique"
_VIEWS = "view", "_unsafe_view", "_reshape_alias"


class Step(NamedTuple):
    function: Callable[..., Any]
    template: Template
    results: tuple[int, ...]  # their slots
    name: str  # of the operator
    is_data: bool
    is_pointwise: bool


class Recipe(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    container: type | None  # of several results
    overwritten: int | None = None  # the argument that takes the result, in an in-place spelling

    @property
    def data_steps(self) -> list[Step]:
        return [step for step in self.steps if step.is_data]

    def values(self, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
        """The tensor in each slot."""
        values = dict(enumerate(tensors))
        for step in self.steps:
            args, kwargs = arguments_of(step, values, tensors[0].device)
            results = tensors_of([step.function(*args, **kwargs)], {})
            for slot, result in zip(step.results, results, strict=True):
                values[slot] = result
        return values

    def __call__(self, *tensors: Tensor) -> Any:
        """The results, never in place."""
        values = self.values(tensors)
        results = [values[slot] for slot in self.results]
        return results[0] if self.container is None else self.container(results)


def arguments_of(step: Step, values: dict[int, Any], device: torch.device) -> tuple[Any, Any]:
    def value_of(x: Any) -> Any:
        if isinstance(x, Slot):
            return values[x.index]
        return device if isinstance(x, torch.device) else x

    return step.template.filled(value_of)


def record(signature: Signature, spell: Speller) -> Recipe | None:
    """None unless the steps give what the function does, and leave its arguments as it does."""
    with dispatch.undisturbed(), torch.random.fork_rng(devices=()):
        try:
            recipe = _Recorder(signature, spell).recipe()
            return recipe if _is_faithful(recipe, signature) else None
        except QatError:
            raise
        except Exception:  # whatever a function makes of stand-ins, it is then just not covered
            return None


def only_reads_metadata(signature: Signature) -> bool:
    """As `stride` does. Asking costs no pass over the stand-ins, which may be large."""

    def stop(*_: Any) -> None:
        raise NotRecordable

    with dispatch.undisturbed():
        blanks = [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in signature.tensors]
        try:
            with dispatch.watching(stop):
                return not tensors_of([_called(signature, blanks)], {})
        except Exception:
            return False


def _called(signature: Signature, tensors: Sequence[Tensor]) -> Any:
    args, kwargs = signature.template.filled(
        lambda x: tensors[x.index] if isinstance(x, Slot) else x
    )
    return signature.function(*args, **kwargs)


def _is_faithful(recipe: Recipe, signature: Signature) -> bool:
    theirs, ours = signature.examples(), signature.examples()
    expected, actual = tensors_of([_called(signature, theirs)], {}), tensors_of([recipe(*ours)], {})
    if recipe.overwritten is not None:
        actual = [ours[recipe.overwritten].copy_(actual[0])]
    return _sharing(expected, theirs) <= _sharing(actual, ours) and all(
        (x.shape, x.dtype) == (y.shape, y.dtype) and x.allclose(y, 1e-3, 1e-4, equal_nan=True)
        for x, y in zip([*expected, *theirs], [*actual, *ours], strict=True)
    )


def _sharing(results: Sequence[Tensor], arguments: Sequence[Tensor]) -> set[tuple[int, int]]:
    """A result that is a view must stay one, or a write to it would be lost."""
    return {
        (i, j)
        for i, x in enumerate(results)
        for j, y in enumerate(arguments)
        if x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
    }


class _Recorder:
    def __init__(self, signature: Signature, spell: Speller) -> None:
        self.signature, self.spell = signature, spell
        self.steps: list[Step] = []
        self.tensors = signature.examples()  # by slot
        self.slots = {id(x): slot for slot, x in enumerate(self.tensors)}
        self.data = {slot for slot, each in enumerate(signature.tensors) if each.is_data}
        self.unexpanded: dict[int, int] = {}
        self.open: list[Any] = []  # the operators that are being taken apart
        self.written: list[Tensor] = []

    def recipe(self) -> Recipe:
        given = self.tensors.copy()
        with dispatch.watching(self.run):
            result = _called(self.signature, given)
        results = [result] if isinstance(result, Tensor) else list(result)
        slots = tuple(self.slots[id(x)] for x in results)
        if self.data.isdisjoint(slots):
            raise NotRecordable
        is_written = any(x is result for x in self.written)
        target = next((i for i, x in enumerate(given) if x is result and is_written), None)
        container = None if isinstance(result, Tensor) else type(result)
        return Recipe(_needed(self.steps, slots), slots, container, target)

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, tensors = dispatch.operator_name(op), tensors_of(args, kwargs)
        if dispatch.is_mutating(op):
            return self.overwrite(op, args, kwargs)
        if name in _UNFAITHFUL or torch.Tag.nondeterministic_seeded in op.tags:
            raise NotRecordable
        if name in _FACTORIES:
            return self.add(_FACTORIES[name], op, args, kwargs, False)
        if name in _VIEWS:  # the real tensor may lie otherwise in memory
            op, args = torch.ops.aten.reshape.default, args[:2]
        is_data = [self.slot_of(x) in self.data for x in tensors]
        if not any(is_data):
            return self.add(op, op, args, kwargs, False)
        if name == "mul" and not isinstance(args[1], Tensor) and args[1] == 1 and self.open:
            return args[0]  # decompositions apply their factors whatever they are
        if function := self.spell(op, args, kwargs, is_data):
            return self.add(function, op, args, kwargs, True)
        if op in self.open or (decomposition := dispatch.decomposition(op)) is None:
            raise NotRecordable
        self.open.append(op)
        with dispatch.watching(self.run):
            result = decomposition(*args, **kwargs)
        self.open.pop()
        return result

    def overwrite(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """From here on, the tensor stands for the result of the same operator out of place."""
        if (plain := dispatch.out_of_place(op)) is None:
            raise NotRecordable
        target, result = args[0], self.run(plain, args, kwargs)
        self.slots[id(target)] = self.slot_of(result)
        self.written.append(target)
        return target.copy_(result)

    def slot_of(self, x: Tensor) -> int:
        if id(x) not in self.slots:  # made from Python's numbers
            options = {"dtype": x.dtype, "device": x.device}
            template = template_of([x.tolist()], options, lambda leaf: leaf)
            self.append(torch.tensor, template, [x], "tensor", False, False)
        return self.slots[id(x)]

    def add(
        self, function: Any, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_data: bool
    ) -> Any:
        name, is_pointwise = dispatch.operator_name(op), torch.Tag.pointwise in op.tags
        result, given = op(*args, **kwargs), tensors_of(args, kwargs)
        slots = [self.slot_of(x) for x in given]
        if is_pointwise:
            slots = self.before_broadcasting(slots)
        pending = iter(slots)
        described = template_of(
            args, kwargs, lambda x: Slot(next(pending)) if isinstance(x, Tensor) else x
        )
        # An operator may return its argument, which then keeps its own slot for other readers.
        results = tensors_of([result], {})
        results = [x.view(x.shape) if id(x) in self.slots else x for x in results]
        self.append(function, described, results, name, is_data, is_pointwise)
        if name == "expand":
            self.unexpanded[len(self.tensors) - 1] = self.unexpanded.get(slots[0], slots[0])
        return results[0] if isinstance(result, Tensor) else result

    def append(
        self, function: Any, template: Template, results: list[Tensor], *description: Any
    ) -> None:
        slots = tuple(range(len(self.tensors), len(self.tensors) + len(results)))
        self.tensors += results
        self.slots.update(zip(map(id, results), slots, strict=True))
        self.steps.append(step := Step(function, template, slots, *description))
        self.data.update(slots if step.is_data else ())

    def before_broadcasting(self, slots: list[int]) -> list[int]:
        """Decompositions expand their operands, which would make a bias as large as the data."""
        plain = [self.unexpanded.get(slot, slot) for slot in slots]
        shapes = [
            torch.broadcast_shapes(*(self.tensors[slot].shape for slot in each))
            for each in (plain, slots)
        ]
        return plain if shapes[0] == shapes[1] else slots


def _needed(steps: Sequence[Step], results: Sequence[int]) -> tuple[Step, ...]:
    wanted, kept = set(results), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.results):
            wanted.update(step.template.slots())
            kept.append(step)
    return tuple(reversed(kept))
