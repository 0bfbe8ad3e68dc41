"""Which axis of each argument is the batch. In a sequence model, it is often not the first."""

import math

from qat.graph.trace import Trace, TraceNode


def sequence_batch(trace: Trace) -> tuple[int, dict[str, int]]:
    """The batch size as the ops tell it, and its axis in the inputs that it comes from."""
    told = {n: own for n in trace.nodes if n.op and (own := n.op.batch_axes(n.shape))}
    # A layer that runs over frequency has the batch times the frames as its own.
    size, found = math.gcd(*(size for size, _ in told.values())), dict[TraceNode, int]()
    for node in reversed(trace.nodes):
        if node in told:
            axes = told[node][1]
        elif node.op and node in found:
            axes = [node.op.source_axis(node.settings, found[node])] * len(node.operands)
        else:
            continue
        for operand, shape, axis in zip(node.operands, node.operand_shapes, axes, strict=False):
            if isinstance(operand, TraceNode) and shape[axis : axis + 1] == (size,):
                # The operand may have been reshaped on the way.
                before = math.prod(shape[:axis])
                for candidate, length in enumerate(operand.shape):
                    if length == size and math.prod(operand.shape[:candidate]) == before:
                        found.setdefault(operand, candidate)
    return size, {node.name: axis for node, axis in found.items() if node.is_input}
