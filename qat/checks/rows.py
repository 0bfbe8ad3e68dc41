"""How many of the kept rows a check takes: fewer, the larger the model."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from qat.batches import float_type
from qat.errors import ForwardError
from qat.intercept.forward import Arguments
from qat.model.prepared import Prepared
from qat.model.recent import first_rows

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


def copied(prepared: Prepared, arguments: Arguments) -> Arguments:
    """On the model's device and in its type. It is a copy, since `forward` may write to it."""
    weight = next(prepared.model.parameters(), None)

    def copy(_: str, x: Tensor) -> Tensor:
        device = x.device if weight is None else weight.device
        return x.to(device, float_type(prepared, x), copy=True)

    return prepared.root.map(copy, arguments)


def _cut(prepared: Prepared, call: Arguments, axes: dict[str, int], count: int) -> Arguments:
    """Some rows, or all of them if `forward` needs a batch of that size."""
    fewer = first_rows(prepared.root, call, axes, count)
    try:
        with prepared.attributing_errors(fewer):
            prepared.trace(fewer)
    except ForwardError:
        return call
    return fewer
