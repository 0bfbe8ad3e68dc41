"""Runs an integer graph in PyTorch."""

from collections.abc import Sequence

import torch

from qat.numerics.resident import resident
from qat.tflite.graph import Graph, Tensor


def trace(graph: Graph, inputs: Sequence[torch.Tensor]) -> dict[Tensor, torch.Tensor]:
    """The last value of every input and computed tensor, on the device of the first input.

    Variable tensors start at real zero, as after a reset.
    """
    device = inputs[0].device
    values = dict(zip(graph.inputs.values(), inputs, strict=True))

    def value_of(tensor: Tensor, stays_on_host: bool) -> torch.Tensor:
        if tensor.data is not None:
            return tensor.data if stays_on_host else resident(tensor.data, device)
        if tensor.is_variable and tensor not in values:
            return tensor.q.quantize(torch.zeros(tensor.shape, device=device))
        return values[tensor]

    for node in graph.nodes:
        on_host = node.operator.host_inputs
        results = node.run(*(value_of(t, i in on_host) for i, t in enumerate(node.inputs)))
        for tensor, result in zip(node.operator.results(node), results, strict=True):
            values[tensor] = result.reshape(tensor.shape)
    return values


def execute(graph: Graph, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    values = trace(graph, inputs)
    return [values[tensor] for tensor in graph.outputs.values()]
