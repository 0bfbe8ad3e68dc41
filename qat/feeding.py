"""Batches of any size through a file whose shapes are fixed."""

from collections.abc import Callable

import torch
from torch import Tensor

from qat.errors import QatError
from qat.tflite import graph


def split_calls(ends: graph.Graph, inputs: list[Tensor]) -> list[list[Tensor]]:
    """The inputs in pieces of the graph's batch size, the last filled up with zeros."""
    columns = []
    for tensor, x in zip(ends.inputs.values(), inputs, strict=True):
        if x.shape[1:] != tensor.shape[1:] or x.dim() != len(tensor.shape):
            raise QatError(
                f"the file takes {tensor.name} as {list(tensor.shape)}, and a batch has "
                f"{list(x.shape)}. Export the model at the shapes to be verified."
            )
        if x.shape != tensor.shape:
            x = torch.cat([x, x.new_zeros(-len(x) % tensor.shape[0], *x.shape[1:])])
        x = tensor.q.quantize(x) if tensor.quantization else x
        columns.append(x.reshape(-1, *tensor.shape))
    count = max(map(len, columns))
    return [[column[index % len(column)] for column in columns] for index in range(count)]


def run_calls(
    runtime: Callable[[list[Tensor]], list[Tensor]],
    file: graph.Graph,
    calls: list[list[Tensor]],
    expected: list[Tensor],
) -> list[Tensor]:
    """The file's real outputs for a whole batch, shaped as `expected`."""
    results = []
    pieces = zip(*map(runtime, calls), strict=True)
    for tensor, parts, like in zip(file.outputs.values(), pieces, expected, strict=True):
        values = torch.stack(parts).flatten()
        if not len(values) - tensor.size < like.numel() <= len(values):
            raise QatError(
                f"the output {tensor.name} does not follow the batch axis. Verify with batches of "
                "the size that the file was exported at."
            )
        values = values[: like.numel()].reshape(like.shape)
        results.append(tensor.q.dequantize(values) if tensor.quantization else values)
    return results
