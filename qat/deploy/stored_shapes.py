"""Batches, and the model's graph, at the shapes that a stored file has."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from qat.batches import for_the_file, resized
from qat.deploy.feeding import Feeder
from qat.deploy.lowering import lower
from qat.deploy.streaming import find_timeline
from qat.errors import QatError
from qat.execute.lowered import Ends, Lowered, file_order
from qat.intercept.forward import Arguments
from qat.model.prepared import Prepared


def with_batch_axes(
    prepared: Prepared, batches: Iterable[Arguments], feeder: Feeder
) -> Iterator[tuple[Arguments, dict[str, int]]]:
    """Each batch at full length, with its batch axes.

    An output that merges the batch with an earlier axis cannot be put together from pieces. A
    time-major batch is then handed to the model itself in pieces.
    """
    root = prepared.root
    for batch in batches:
        arguments = root.map(lambda _, x: x, for_the_file(prepared, batch), unpack=True)
        axes, given = prepared.batch_axes(arguments), root.plain_tensors(arguments)
        first = next((t for t in feeder.inputs if 0 < axes.get(t.name, 0) < len(t.shape)), None)
        if first is None or all(len(t.shape) > 2 for t in feeder.outputs):
            yield arguments, axes
            continue
        size, total = (x.shape[axes[first.name]] for x in (first, given[first.name]))
        for index in range(math.ceil(total / size)):
            parts = {name: given[name].split(size, axis)[index] for name, axis in axes.items()}
            yield root.map(parts.get, arguments, unpack=True), axes


def lower_like(
    feeder: Feeder,
    prepared: Prepared,
    arguments: Arguments,
    axes: dict[str, int],
    metadata: dict[str, Any],
) -> Lowered:
    """The model's graph at the file's batch size and, if it streams, frames a call."""
    given, moved_ranks = prepared.root.plain_tensors(arguments), metadata["channels_last_ranks"]
    sizes = {
        t.name: dict(zip(file_order(len(t.shape), moved_ranks), t.shape, strict=True))
        for t in (*feeder.inputs, *feeder.states)
        if t.name in given
    }
    stated = ((given[n].shape[a], sizes[n][a]) for n, a in axes.items() if a in sizes.get(n, ()))
    total, batch = next(stated, None) or (
        min((given[n].shape[a] for n, a in axes.items()), default=1),
        1,
    )
    # An axis may hold a multiple of the batch, as in [batch * bands, ...].
    for name, x in given.items():
        own = sizes.get(name, {})
        folded = (a for a, size in own.items() if x.shape[a : a + 1] == (size * total / batch,))
        if (axis := axes.get(name, next(folded, None))) is not None:
            size = own.get(axis, max(1, x.shape[axis] * batch // total))
            arguments = resized(prepared, arguments, {name: axis}, size)
    float_io = all(tensor.quantization is None for tensor in (*feeder.inputs, *feeder.outputs))
    io = metadata.get("io", "float" if float_io else "int")  # early files do not say
    outputs = dict(metadata.get("outputs", ())) or None
    is_fixed = not any(tensor.free_axes for tensor in feeder.inputs)
    ends = Ends(
        io,
        bool(moved_ranks),
        outputs,
        metadata.get("written_for"),
        metadata.get("states"),
        rolls_loops=is_fixed,
    )
    timeline = None
    if stream := feeder.stream:
        timed = zip(feeder.inputs, stream.inputs, strict=True)
        times = {
            t.name: file_order(len(t.shape), moved_ranks)[a] for t, a in timed if a is not None
        }
        timeline = find_timeline(prepared, arguments, times, stream.frames, ends)
    lowered = lower(prepared, arguments, ends, timeline)
    for kind in "inputs", "outputs":
        wanted = [tensor.shape for tensor in (*getattr(feeder, kind), *feeder.states)]
        found = [tensor.shape for tensor in getattr(lowered.graph, kind).values()]
        if wanted != found:
            raise QatError(
                f"the file's {kind} have shapes {wanted}, and the model's on these batches have "
                f"{found}. Export the model at the shapes to be verified."
            )
    return lowered
