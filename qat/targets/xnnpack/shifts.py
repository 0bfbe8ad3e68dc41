"""Writes a `ShiftedCast` as copies, which take a quarter of the time of LiteRT's RIGHT_SHIFT."""

from dataclasses import replace

from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Node, Operator, Tensor
from qat.tflite.layout import Shape
from qat.tflite.target import Fault


def _by_copying(builder: Builder, node: Node) -> Tensor:
    """Padding moves the wanted bytes of each word to the start of the next, which CAST keeps."""
    assert isinstance(node.operator, ops.ShiftedCast)
    (x,), count, skipped = node.inputs, node.output.size, node.operator.shift // 8
    if not skipped:
        return builder.add(ops.Cast(), [x], [replace(node.output)]).output

    def step(operator: Operator, dtype: str, shape: Shape, *inputs: Tensor) -> Tensor:
        output = builder.tensor(f"{builder.scope}/{operator.code.lower()}", shape, None, dtype)
        return builder.add(operator, inputs, [output]).output

    def reshaped(x: Tensor, *shape: int) -> Tensor:
        return step(ops.Reshape(), x.dtype, shape, x, builder.indices("shape", shape))

    x = reshaped(step(ops.Bitcast(), "int8", (count, 4), reshaped(x, count)), 4 * count)
    padding = builder.indices("padding", [(4 - skipped, skipped)])
    x = reshaped(step(ops.Pad(), "int8", (4 * count + 4,), x, padding), count + 1, 4)
    x = step(ops.Bitcast(), "int32", (count + 1,), x)
    narrow = builder.tensor(f"{builder.scope}/cast", x.shape, node.output.q)
    builder.add(ops.Cast(), [x], [narrow])
    inputs = [narrow, builder.indices("start", [1]), builder.indices("size", [-1])]
    return builder.emit(ops.Slice(), inputs, (count,), node.output.q, helper=True)


SHIFTED_CAST = Fault((ops.ShiftedCast.code,), bool, "no runtime has that operator", _by_copying)
