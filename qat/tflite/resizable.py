"""A graph whose batch the runtime can resize, worked out from the same graph at two sizes."""

from dataclasses import replace

import torch

from qat.errors import QatError
from qat.tflite.graph import Graph, Node, Tensor
from qat.tflite.ops import Reshape, Slice


def make_resizable(two: Graph, three: Graph, batch: int) -> None:
    """Give `two`, lowered at batch 2, the shapes for `batch`, and mark the axes that follow it."""
    twins = dict(zip(two.inputs.values(), three.inputs.values(), strict=True))
    for node, twin in zip(two.nodes, three.nodes, strict=False):
        scales = [[tensor.quantization for tensor in each.inputs] for each in (node, twin)]
        if node.operator != twin.operator or scales[0] != scales[1]:
            raise _refusal(node, "the graph is another one at another batch size")
        if node.subgraphs or any(tensor.is_variable for tensor in node.outputs):
            raise _refusal(node, "a recurrent layer's states have a fixed size")
        twins.update(zip(node.outputs, twin.outputs, strict=True))
        for position, (own, other) in enumerate(zip(node.inputs, twin.inputs, strict=True)):
            if own.data is not None and not (other.data is not None and own.data.equal(other.data)):
                node.inputs[position] = _open_ended(node, twin, position)
    if len(two.nodes) != len(three.nodes):
        raise _refusal(two.nodes[-1], "the graph is another one at another batch size")
    for tensor, other in twins.items():
        sizes = list(zip(tensor.shape, other.shape, strict=True))
        tensor.free_axes = tuple(axis for axis, (own, more) in enumerate(sizes) if own != more)
        tensor.shape = tuple(own + (more - own) * (batch - 2) for own, more in sizes)


def _open_ended(node: Node, twin: Node, position: int) -> Tensor:
    """The sizes of a RESHAPE or SLICE, with -1 for the one that follows the batch."""
    own, other = node.inputs[position].data, twin.inputs[position].data
    if own is not None and other is not None and position == len(node.inputs) - 1:
        if isinstance(node.operator, Reshape) and (own != other).sum() == 1:
            return _with_data(node.inputs[position], own.masked_fill(own != other, -1))
        if isinstance(node.operator, Slice):
            whole = own == own.new_tensor(node.inputs[0].shape)
            if (whole | (own == other)).all():
                return _with_data(node.inputs[position], own.masked_fill(own != other, -1))
    raise _refusal(node, "it has a constant that depends on the batch size")


def _with_data(tensor: Tensor, data: torch.Tensor) -> Tensor:
    return replace(tensor, data=data, name=f"{tensor.name}/open")


def _refusal(node: Node, cause: str) -> QatError:
    return QatError(
        f"dynamic_batch=True is prevented by the {node.operator.code} of {node.output.name}: "
        f"{cause}. Export at a fixed batch size."
    )
