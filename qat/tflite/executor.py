"""Runs an integer graph in PyTorch."""

from collections.abc import Sequence

import torch

from qat.tflite.graph import Graph, Tensor


def trace(graph: Graph, inputs: Sequence[torch.Tensor]) -> dict[Tensor, torch.Tensor]:
    """The value of every input and computed tensor, on the device of the first input."""
    device = inputs[0].device
    values = dict(zip(graph.inputs.values(), inputs, strict=True))
    for node in graph.nodes:
        operands = [values[t] if t.data is None else t.data.to(device) for t in node.inputs]
        values[node.output] = node.operator.run(node, *operands).reshape(node.output.shape)
    return values


def execute(graph: Graph, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    values = trace(graph, inputs)
    return [values[tensor] for tensor in graph.outputs.values()]
