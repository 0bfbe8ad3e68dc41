"""A PAD goes into the convolutions or max pools that read it, where it is what SAME adds."""

from collections.abc import Sequence
from dataclasses import replace

from qat.tflite import ops
from qat.tflite.graph import Graph, Node, Tensor
from qat.tflite.layout import Shape
from qat.tflite.ops.common import Padding, Windowed, same_padding
from qat.tflite.simplify.constraints import Constraints
from qat.tflite.simplify.editing import Links, indices, is_move, numbers, reshape

Amounts = list[tuple[int, int]]  # before and after each axis


def fold_padding(graph: Graph, constraints: Constraints) -> None:
    links = Links(graph)
    for node in graph.nodes:
        if isinstance(node.operator, ops.Pad) and node.inputs[0].data is None:
            _join_or_fold(node, links, constraints)
    graph.drop_unused_nodes()


def _join_or_fold(pad: Node, links: Links, constraints: Constraints) -> None:
    """Moves between it and its readers are made again, for the smaller tensor."""
    x, end, amounts, changes = pad.inputs[0], pad.output, _amounts(pad), dict[Node, Node]()
    while (move := links.only_reader(end)) and is_move(move):
        if (moved := _after(move, amounts)) is None:
            return
        end, amounts = move.output, moved
        y = replace(end, shape=_unpadded(end.shape, amounts))
        is_reshape = isinstance(move.operator, ops.Reshape)
        changes[move] = (
            reshape(move, x, y)
            if is_reshape
            else replace(move, inputs=[x, move.inputs[1]], outputs=[y])
        )
        x = y
    for reader in links.readers[end]:
        if reader is None or end in reader.inputs[1:]:
            return
        if (new := _padding_itself(reader, x, amounts, _fill(pad))) is None:
            return
        changes[reader] = new
    if all(constraints.allow(new, old) for old, new in changes.items()):
        for old, new in changes.items():
            links.update(old, new)
        links.remove(pad)


def _amounts(pad: Node) -> Amounts:
    flat = numbers(pad.inputs[1])
    return list(zip(flat[::2], flat[1::2], strict=True))


def _fill(pad: Node) -> float:
    """As a raw value."""
    return numbers(pad.inputs[2])[0] if pad.inputs[2:] else _zero(pad.output)


def _zero(tensor: Tensor) -> int:
    return tensor.q.zero_point if tensor.quantization else 0


def _unpadded(shape: Shape, amounts: Amounts) -> Shape:
    return tuple(size - sum(pair) for size, pair in zip(shape, amounts, strict=True))


def _after(move: Node, amounts: Amounts) -> Amounts | None:
    """None for a RESHAPE that does more than add and drop axes of size one."""
    if isinstance(move.operator, ops.Transpose):
        return [amounts[axis] for axis in numbers(move.inputs[1])]
    axes = [each for each in zip(move.inputs[0].shape, amounts, strict=True) if each[0] > 1]
    if [size for size, _ in axes] != [size for size in move.output.shape if size > 1]:
        return None
    return [axes.pop(0)[1] if size > 1 else (0, 0) for size in move.output.shape]


def _padding_itself(node: Node, x: Tensor, amounts: Amounts, fill: float) -> Node | None:
    operator, rest = node.operator, node.inputs[1:]
    if isinstance(operator, ops.Pad) and _fill(node) == fill:
        both = [(a + c, b + d) for (a, b), (c, d) in zip(amounts, _amounts(node), strict=True)]
        return replace(node, inputs=[x, indices(f"{node.output.name}/amounts", both), *rest[1:]])
    if isinstance(operator, (ops.Conv2d, ops.DepthwiseConv2d)) and fill == _zero(x):
        dilations = operator.dilation_h_factor, operator.dilation_w_factor
        taps = zip(rest[0].shape[1:3], dilations, strict=True)
        extents = [(count - 1) * dilation + 1 for count, dilation in taps]
    elif isinstance(operator, ops.MaxPool2d) and x.quantization and fill == x.q.limits[0]:
        extents = [operator.filter_height, operator.filter_width]
    else:
        return None
    if operator.padding != Padding.VALID or not _is_same(node, operator, x, extents, amounts):
        return None
    same = replace(operator, padding=int(Padding.SAME))
    return replace(node, operator=same, inputs=[x, *rest], memo=None)


def _is_same(
    node: Node, operator: Windowed, x: Tensor, extents: Sequence[int], amounts: Amounts
) -> bool:
    """Where a file can be resized, it must be at every size."""
    strides, sizes = (operator.stride_h, operator.stride_w), x.shape[1:3]
    if any(amounts[0] + amounts[3]) or (max(strides) > 1 and not node.target.is_embedded):
        return False
    each = zip(sizes, extents, strides, amounts[1:3], node.output.shape[1:3], strict=True)
    return all(
        same_padding(size, extent, stride)[0] == before and windows == -(-size // stride)
        for size, extent, stride, (before, _), windows in each
    )
