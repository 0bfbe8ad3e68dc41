"""Which axis of each argument is the batch. In a sequence model, it is often not the first."""

import math

from qat.ops.attention import MATMUL
from qat.ops.recurrent.layer import Recurrent
from qat.plan.recording import Event, Recording


def sequence_batch(recording: Recording) -> tuple[int, dict[str, int]]:
    """The batch size of recurrence or attention, and its axis in the inputs that it comes from."""
    size, found = 0, dict[Event, int]()
    for event in reversed(recording.events):
        if isinstance(event.op, Recurrent):
            size, axes = event.shape[1], [1, 0, 0]
        elif event.op is MATMUL and len(event.shape) == 4:
            size, axes = event.shape[0], [0, 0]
        elif event.op and event in found:
            axes = [event.op.source_axis(event.settings, found[event])] * len(event.operands)
        else:
            continue
        for operand, shape, axis in zip(event.operands, event.operand_shapes, axes, strict=False):
            if isinstance(operand, Event) and shape[axis : axis + 1] == (size,):
                # The operand may have been reshaped on the way.
                before = math.prod(shape[:axis])
                for candidate, length in enumerate(operand.shape):
                    if length == size and math.prod(operand.shape[:candidate]) == before:
                        found.setdefault(operand, candidate)
    return size, {event.name: axis for event, axis in found.items() if event.is_input}
