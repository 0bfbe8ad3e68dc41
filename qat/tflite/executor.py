"""Runs an integer graph in PyTorch."""

from collections.abc import Sequence

import torch

from qat.kernels.fast_paths import on_cpu, on_gpu
from qat.numerics.resident import resident
from qat.tflite.fusion import fused
from qat.tflite.graph import Graph, Tensor


def trace(graph: Graph, inputs: Sequence[torch.Tensor]) -> dict[Tensor, torch.Tensor]:
    """The last value of every input and computed tensor, on the device of the first input.

    Operators run one by one. Variable tensors start at real zero, as after a reset.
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
    """The outputs that `trace` would give, in fewer passes."""
    if on_gpu(inputs[0]) or on_cpu(inputs[0]):
        graph.fused = graph.fused or fused(graph)
        graph = graph.fused
    values = trace(graph, inputs)
    return [values[tensor] for tensor in graph.outputs.values()]
