"""Which of the kept rows a check takes: fewer, the larger the model."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qat.batches import float_type, for_the_file
from qat.errors import ForwardError
from qat.intercept.forward import Arguments
from qat.model.prepared import Prepared
from qat.model.recent import FLAG_TYPES, first_rows

# Counts and not seconds, so that every machine comes to the same findings.
_MOST_ACTIVATIONS = 2**21
_MOST_NODES = 150  # over all calls, since each has a cost in Python


def rows_to_check(prepared: Prepared, calls: Sequence[Arguments]) -> Iterator[Arguments]:
    """The first call, or one row of it, and as much of the others as the budget allows."""
    root, activations, nodes = prepared.root, 0.0, 0
    for kept in calls:
        call = copied(prepared, kept)
        if any(x.isnan().any() for x in root.plain_tensors(call).values()):
            continue
        try:
            axes, plan = prepared.batch_axes(call), prepared.plan_for(call).plan
        except ForwardError:  # the model has been edited since
            continue
        if prepared.observer.unknown(plan.required_ranges):
            continue
        given = root.plain_tensors(call)
        sizes = {node.index: math.prod(node.shape) for node in plan.nodes}
        inputs = [node for node in plan.nodes if node.spec is None and node.name in given]
        if not all(given[node.name].isfinite().all() for node in inputs if node.has_kind):
            continue  # a mask may hold infinity, but no integer stands for it
        growth = sum(sizes.values()) / max(1, sum(sizes[node.index] for node in inputs))
        cost = growth * sum(given[node.name].numel() for node in inputs)
        left = _MOST_ACTIVATIONS - activations
        if cost > left and axes:
            count = min(given[name].shape[axis] for name, axis in axes.items())
            call = _cut(prepared, call, axes, max(1, int(count * left / cost)))
        yield call
        activations, nodes = activations + cost, nodes + len(plan.nodes)
        if activations >= _MOST_ACTIVATIONS or nodes >= _MOST_NODES:
            return


def as_exported(
    prepared: Prepared, calls: Sequence[Arguments], example: Arguments
) -> list[Arguments]:
    """The calls that have the example's flags and its length, or else all, changed to have them."""
    root = prepared.root
    like = copied(prepared, root.without(prepared.training_inputs, example))
    changed = [_made_like(prepared, call, like) for call in calls]
    same = [call for call, new in zip(calls, changed, strict=True) if new is call]
    return same or [new or call for call, new in zip(calls, changed, strict=True)]


def _made_like(prepared: Prepared, kept: Arguments, like: Arguments) -> Arguments | None:
    """`kept` itself if it needs no change, and None if its rows do not suit."""
    root, call = prepared.root, copied(prepared, kept)
    given, wanted = root.plain_tensors(call), root.plain_tensors(like)
    if any(name not in given or given[name].dim() != x.dim() for name, x in wanted.items()):
        return None
    try:
        axes = prepared.batch_axes(call)
        shapes = {name: list(x.shape) for name, x in wanted.items()}
        for name in axes.keys() & shapes.keys():
            shapes[name][axes[name]] = given[name].shape[axes[name]]
        growth = max(math.prod(shapes[name]) / max(1, given[name].numel()) for name in wanted)
        if growth <= 1 and _flags(prepared, call) == _flags(prepared, like):
            return kept
        if growth > 1 and all(given[name].numel() for name in wanted):
            for name in axes.keys() & shapes.keys():
                shapes[name][axes[name]] = math.ceil(shapes[name][axes[name]] / growth)
            given = {name: window(given[name], shape, 0) for name, shape in shapes.items()}
        new = root.map(lambda name, _: given[name], like, unpack=True)
    except ForwardError:
        return None
    return new if can_take(prepared, new) else None


def _flags(prepared: Prepared, arguments: Arguments) -> dict[str, object]:
    root = prepared.root
    named = {**root.defaults, **dict(root.leaves(arguments))}
    return {name: x if isinstance(x, FLAG_TYPES) else type(x) for name, x in named.items()}


def window(x: Tensor, shape: Sequence[int], turn: int) -> Tensor:
    """The `turn`th window of that shape, going round where `x` ends."""
    for axis, size in enumerate(shape):
        positions = torch.arange(turn * size, (turn + 1) * size, device=x.device)
        x = x.index_select(axis, positions % x.shape[axis])
    return x


def can_take(prepared: Prepared, arguments: Arguments) -> bool:
    """Whether `forward` runs on arguments that a check has put together."""
    try:
        prepared.try_in_float(arguments)
    except Exception:
        return False
    return True


def copied(prepared: Prepared, arguments: Arguments) -> Arguments:
    """On the model's device and in its type. It is a copy, since `forward` may write to it."""
    weight = next(prepared.model.parameters(), None)

    def copy(_: str, x: Tensor) -> Tensor:
        device = x.device if weight is None else weight.device
        return x.to(device, float_type(prepared, x), copy=True)

    return for_the_file(prepared, prepared.root.map(copy, arguments))


def _cut(prepared: Prepared, call: Arguments, axes: dict[str, int], count: int) -> Arguments:
    """Some rows, or all of them if `forward` needs a batch of that size."""
    fewer = first_rows(prepared.root, call, axes, count)
    return fewer if can_take(prepared, fewer) else call
