"""Makes a file fail when it is resized to a shape that it would compute wrongly.

LiteRT lets a caller resize any axis, and has no op that asserts a shape. But a RESHAPE fails on
another number of elements, so all that follows one has the size that it was made for.
"""

import math
from collections.abc import Collection

import torch

from qat.tflite import ops
from qat.tflite.graph import Graph, Node, Operator, Tensor
from qat.tflite.ops.common import Padding

_SLIDING = ops.Conv2d, ops.DepthwiseConv2d, ops.MaxPool2d, ops.AveragePool2d
_FOR_ANY_SIZE: tuple[type[Operator], ...] = (
    *(ops.Transpose, ops.Concatenation, ops.Reverse, ops.Pad, ops.PadV2, ops.MirrorPad),
    *(ops.FullyConnected, ops.BatchMatMul, ops.SequenceLstm, ops.DepthToSpace, ops.SpaceToDepth),
    *(ops.Mean, ops.ArgMax, ops.ArgMin, ops.Softmax, ops.LogSoftmax, ops.L2Normalization),
    *(ops.Cast, ops.Equal, ops.Less, ops.LogicalAnd, ops.LogicalNot, ops.LogicalOr, ops.Select),
    ops.Prelu,
    *ops.FLOAT_ONLY.values(),
)


def guard_sizes(graph: Graph, fitted: Collection[Node], fixed: Collection[Tensor] = ()) -> None:
    """Put a RESHAPE after each input that needs one. `fitted` may be made for one size.

    `fixed` are the `fixed_inputs` from before passes that may have removed the cause.
    """
    unguarded, reshaped = _reaching(graph, fitted)
    for tensor in graph.inputs.values():
        if tensor.shape and (tensor in unguarded or (tensor in fixed and tensor not in reshaped)):
            _guard(graph, tensor)


def fixed_inputs(graph: Graph, fitted: Collection[Node]) -> set[Tensor]:
    """Those that the graph is right for at one size only."""
    return set.union(*_reaching(graph, fitted))


def _reaching(graph: Graph, fitted: Collection[Node]) -> tuple[set[Tensor], set[Tensor]]:
    """The inputs that reach an op for one size before any RESHAPE, and those that reach one."""
    behind = {tensor: {tensor} for tensor in graph.inputs.values()}  # with no RESHAPE between
    unguarded, reshaped = set[Tensor](), set[Tensor]()
    for node in graph.nodes:
        sources = set().union(*(behind.get(tensor, ()) for tensor in node.inputs))
        if isinstance(node.operator, ops.Reshape):
            reshaped |= sources
        else:
            behind.update(dict.fromkeys(node.outputs, sources))
            unguarded |= set() if _is_for_any_size(node, node in fitted) else sources
    return unguarded, reshaped


def _is_for_any_size(node: Node, is_fitted: bool) -> bool:
    operator = node.operator
    if is_fitted:
        return isinstance(operator, (ops.Transpose, ops.Quantize, ops.Mean, ops.Softmax))
    if isinstance(operator, _SLIDING):
        # SAME puts strided windows where PyTorch does only at some sizes.
        is_strided = max(operator.stride_h, operator.stride_w) > 1
        return not (is_strided and operator.padding == Padding.SAME)
    if isinstance(operator, ops.Gather):
        return node.inputs[0].data is not None  # a table
    if operator.elementwise:  # an axis that is resized to one would be broadcast to a constant's
        return all(t.data is None or t.size == math.prod(t.shape[-1:]) for t in node.inputs)
    return isinstance(operator, _FOR_ANY_SIZE)


def _guard(graph: Graph, tensor: Tensor) -> None:
    checked = Tensor(f"{tensor.name}/checked", tensor.shape, tensor.dtype, tensor.quantization)
    sizes = torch.tensor(tensor.shape, dtype=torch.int32, device="cpu")
    shape = Tensor(f"{tensor.name}/checked/shape", (len(sizes),), "int32", data=sizes)
    for node in graph.nodes:
        node.inputs = [checked if each is tensor else each for each in node.inputs]
    graph.nodes.insert(0, Node(ops.Reshape(), [tensor, shape], [checked], graph.nodes[0].target))
