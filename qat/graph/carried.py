"""What a model keeps from one call to the next, found by tracing several calls in a row."""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.graph.trace import ancestors
from qat.graph.tracer import Tracer
from qat.intercept.forward import Arguments, PatchedForward, evaluating
from qat.intercept.pytrees import leaves, map_tensors, only_tensors
from qat.intercept.snapshot import module_state

_MOST_CALLS = 32  # for a value to pass through a chain of attributes


class Place(NamedTuple):
    """An attribute or a buffer."""

    path: str
    attribute: str

    def __str__(self) -> str:
        return f"{self.path}.{self.attribute}".lstrip(".")


class Carried(NamedTuple):
    leaves: tuple[str, ...]  # the tensors in it that are carried, such as `h.0`
    value: Any  # a copy, after the last call
    is_steady: bool  # whether those are float, and keep their shapes from call to call


_Leaf = tuple[Place, str]


def carried_state(
    root: PatchedForward, arguments: Arguments, training_inputs: tuple[str, ...]
) -> dict[Place, Carried]:
    """The places through which one call's input reaches a later call's result.

    The calls advance the model's state, so the caller must take them back.
    """
    tracer = Tracer(root, training_inputs)
    with torch.inference_mode(False), torch.no_grad(), evaluating(root.module):
        held: dict[_Leaf, Tensor] = {}
        for _ in range(_MOST_CALLS):
            starts = {tracer.start(leaf[1], x): leaf for leaf, x in held.items()}
            shapes = {leaf: x.shape for leaf, x in held.items()}
            ends, held = tracer.ends_of_call(root, arguments), _held(root, tracer)
            if held.keys() <= shapes.keys() or _grows(shapes, held):
                break
        found: dict[_Leaf, None] = {}
        while new := [starts.pop(x) for x in ancestors(tracer.nodes, ends) if x in starts]:
            found.update(dict.fromkeys(new))
            ends = [node for leaf in new if leaf in held and (node := tracer.node_of(held[leaf]))]
        modules, carried = dict(root.module.named_modules()), {}
        for place in dict.fromkeys(place for place, _ in (*held, *found) if _is_in(place, found)):
            value = module_state(modules[place.path]).get(place.attribute)
            own = [leaf for leaf in shapes if leaf[0] == place and leaf in found]
            is_steady = all(leaf in shapes for leaf in held if leaf[0] == place) and all(
                leaf in held and held[leaf].shape == shapes[leaf] and held[leaf].is_floating_point()
                for leaf in own
            )
            copy = map_tensors(lambda _, x: x.detach().clone(), value)
            carried[place] = Carried(tuple(name for _, name in own), copy, is_steady)
    return carried


def _is_in(place: Place, found: dict[_Leaf, None]) -> bool:
    return any(place == other for other, _ in found)


def _grows(before: dict[_Leaf, Any], now: dict[_Leaf, Tensor]) -> bool:
    """Whether the new tensors are only further entries of containers, as of a history."""
    return bool(before) and {place for place, _ in now} <= {place for place, _ in before}


def _held(root: PatchedForward, tracer: Tracer) -> dict[_Leaf, Tensor]:
    """The model's tensors that depend on an input."""
    held = {}
    for path, module in root.module.named_modules():
        for name, value in module_state(module).items():
            tensors = only_tensors(leaves(value, name))
            fresh = {key: x for key, x in tensors.items() if tracer.node_of(x)}
            # In a queue, what is read next may be older than the latest call.
            is_queue = bool(fresh) and isinstance(value, (list, deque, tuple))
            for key, x in (tensors if is_queue else fresh).items():
                held[Place(path, name), key] = x
    return held
