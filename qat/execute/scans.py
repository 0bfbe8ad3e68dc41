"""A stateful op as a placeholder, in a graph that will be rewritten to stream."""

from collections.abc import Callable, Sequence

from torch import Tensor

from qat.core.op import Lowering
from qat.core.program import lower_node
from qat.tflite import graph
from qat.tflite.builder import Builder
from qat.tflite.layout import Shape, Value
from qat.tflite.streaming.values import Scan


def lower_as_scan(
    builder: Builder,
    job: Lowering,
    operands: Sequence[Value | Tensor],
    shape: Shape,
    given: Sequence[bool],
    note_shape: Callable[[Shape], None],
) -> list[Value]:
    """The result, of `shape`, and the final states. `given` marks states that are arguments.

    `note_shape` is told the result's shape in one call of the file.
    """
    op, layer = job.spec.op, builder.scope

    def lower(later: Builder, inputs: Sequence[graph.Tensor]) -> list[graph.Tensor]:
        scope, later.scope = later.scope, layer
        results = lower_node(later, job, [Value.stored(tensor) for tensor in inputs])
        tensors = [later.arrange(value) for value in results]
        note_shape(results[0].shape)
        later.scope, later.pinned = scope, None
        return tensors

    inputs = [
        builder.arrange(x if isinstance(x, Value) else op.lower_constant(builder, job, i, x))
        for i, x in enumerate(operands)
    ]
    states = dict(zip(op.inner_tensors(job.spec), inputs[1:], strict=False))
    outputs = [builder.tensor(f"{layer}/frames", shape, job.output)]
    outputs += [
        builder.tensor(f"{layer}/{n}", t.shape, job.inner.get(n)) for n, t in states.items()
    ]
    names = tuple(f"{layer}_{name}" for name in states)
    scan = Scan(lower, names, tuple(given), op.streaming_obstacle(job.settings))
    builder.add(scan, inputs, outputs)
    return [Value.stored(tensor) for tensor in outputs]
