"""Embeddings as products with one-hot rows, for an NPU that has no GATHER. No integer changes.

Nor can it narrow an int32, so the file then takes its token numbers as int16.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch

from qat.numerics.scales import WHOLE_INT16, QuantParams
from qat.tflite import ops
from qat.tflite.accelerator import leaves_to_cpu
from qat.tflite.builder import Builder
from qat.tflite.graph import Node, Operator, Tensor
from qat.tflite.ops.common import Activation

_MOST_ROWS = 1024  # of a table, since every token reads them all


def multiply_one_hot_rows(builder: Builder) -> None:
    """For each input that is only reshaped and looked up."""
    if not leaves_to_cpu(builder.target, ops.Gather.code, "int8"):
        return
    graph, products = builder.graph, dict[Node, list[Node]]()
    readers = graph.readers()
    for tokens in graph.inputs.values():
        if tokens.dtype == "int32" and (nodes := _reshapes_and_look_ups(tokens, readers)):
            for tensor in (n.inputs[isinstance(n.operator, ops.Gather)] for n in nodes):
                tensor.dtype, tensor.quantization = "int16", WHOLE_INT16
            look_ups = [node for node in nodes if isinstance(node.operator, ops.Gather)]
            products.update({node: _in_place_of(builder, node) for node in look_ups})
    graph.nodes = [new for node in graph.nodes for new in (*products.get(node, ()), node)]


def _reshapes_and_look_ups(
    tokens: Tensor, readers: Mapping[Tensor, list[Node | None]]
) -> list[Node]:
    """All that read `tokens`, or none if any other op does."""
    found = []
    for node in readers[tokens]:
        if node and isinstance(node.operator, ops.Reshape):
            if not (later := _reshapes_and_look_ups(node.output, readers)):
                return []
            found += [node, *later]
        elif node and node.operator == ops.Gather() and _is_small_table(node.inputs[0]):
            found.append(node)
        else:
            return []
    return found


def _is_small_table(table: Tensor) -> bool:
    return table.data is not None and table.dtype == "int8" and table.shape[0] <= _MOST_ROWS


def _in_place_of(outer: Builder, node: Node) -> list[Node]:
    """The nodes that come before `node`, which turns into the last RESHAPE."""
    (table, tokens), builder, q = node.inputs, outer.subgraph("one_hot"), node.output.q
    assert table.data is not None
    builder.scope, count = node.output.name, table.shape[0]

    def add(operator: Operator, q: QuantParams, width: int, *inputs: Tensor) -> Tensor:
        name = f"{builder.scope}/{operator.code.lower()}"
        result = builder.tensor(name, (1, 1, tokens.size, width), q)
        return builder.add(operator, inputs, [result]).output

    def product(x: Tensor, weights: torch.Tensor, bias: torch.Tensor, scale: float) -> Tensor:
        q = QuantParams((scale,))
        constants = (
            builder.constant(f"{builder.scope}/weight", weights[:, None, None], q),
            builder.constant(f"{builder.scope}/bias", bias, q),
        )
        return add(ops.Conv2d(), replace(q, bits=16), len(bias), x, *constants)

    numbers = torch.arange(count, device="cpu")
    column = builder.reshape(tokens, (1, 1, tokens.size, 1))
    offsets = product(column, numbers.new_ones(count, 1, dtype=torch.int8), -numbers, 1)
    terms = builder.scalar("one", 1, WHOLE_INT16), add(ops.Abs(), WHOLE_INT16, count, offsets)
    one_hot = add(
        ops.Sub(fused_activation_function=int(Activation.RELU)), WHOLE_INT16, count, *terms
    )
    columns = table.data.cpu().reshape(count, -1).T.contiguous()
    levels = product(one_hot, columns, numbers.new_full((len(columns),), -q.zero_point), q.scale)
    rows = add(ops.Quantize(), q, len(columns), levels)
    node.operator, node.inputs = ops.Reshape(), [rows, builder.indices("shape", node.output.shape)]
    return builder.graph.nodes
