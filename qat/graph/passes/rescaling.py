"""Gains and offsets on each channel fold into the layer before them, as a batch norm does.

Only shapes decide this, and never the size of a batch or the length of a sequence.
"""

import math
from dataclasses import replace

from qat.core.op import FusedOpSpec
from qat.graph.plan import Context, Plan, PlanNode
from qat.graph.trace import COMPUTED
from qat.tflite.layout import Order, Shape, inverse, permuted, plain_order


def with_rescaling(
    layer: PlanNode, plan: Plan, readers: list[list[int]], context: Context
) -> tuple[PlanNode, list[PlanNode]]:
    """The layer with the gains and offsets after it, and the nodes that it has taken in."""
    if not (layer.spec and layer.spec.quantized):
        return layer, []
    if (axis := layer.spec.op.rescalable_axis(layer.spec, len(layer.shape))) is None:
        return layer, []
    shape, order = layer.shape, plain_order(len(layer.shape))
    channels = _extent(shape, axis)
    node, chain, found = layer, list[PlanNode](), (layer, list[PlanNode]())
    has_tensor = is_reshaped = False
    while later := _only_reader(node, plan, readers, context):
        (traced,), position = later.traced, later.inputs.index(node.index)
        is_reshaped |= traced.operand_shapes[position] != node.shape
        node, chain = later, [*chain, later]
        if not is_reshaped and (moves := _permutation(later)):
            shape, order, axis = later.shape, permuted(order, moves), moves.index(axis)
            channels = _extent(shape, axis)
            continue
        if not _rescales(later, position, channels, layer.spec):
            break
        # A number alone is left as it is, since it often differs between train() and eval().
        has_tensor |= len(traced.operands) > 1 or bool(traced.parameters)
        if has_tensor and not _is_plain_norm(layer, chain):
            found = _joined(layer, chain, shape, order), chain
    return found


def _extent(shape: Shape, axis: int) -> tuple[int, int]:
    """An axis's size and stride, by which it is known after a reshape."""
    return shape[axis], math.prod(shape[axis + 1 :])


def _only_reader(
    node: PlanNode, plan: Plan, readers: list[list[int]], context: Context
) -> PlanNode | None:
    (traced,) = node.traced
    rule = context.rules.get(traced.path)
    if rule and rule.output_range and traced.position in context.trace.visits[traced.path].results:
        return None
    if len(readers[node.index]) != 1 or node.index in plan.ends:
        return None
    reader = plan.nodes[readers[node.index][0]]
    is_alone = sum(index is not None for index in reader.inputs) == 1
    is_plain = reader.is_quantized and not (reader.problem or reader.traced[0].masking)
    return reader if is_alone and is_plain else None


def _permutation(node: PlanNode) -> Order | None:
    if not (node.spec and node.moves_input):
        return None
    rank = len(node.traced[0].operand_shapes[0])
    places = [node.spec.op.axis_after(node.spec.settings, axis) for axis in range(rank)]
    is_whole = len(node.shape) == rank and None not in places
    return inverse(tuple(place or 0 for place in places)) if is_whole else None


def _rescales(node: PlanNode, position: int, channels: tuple[int, int], layer: FusedOpSpec) -> bool:
    assert node.spec is not None
    (traced,), op = node.traced, node.spec.op
    if node.spec.bits != layer.bits or traced.operand_shapes[position] != node.shape:
        return False
    if op.is_channel_affine:
        return _extent(node.shape, 1) == channels
    constants = [shape for i, shape in enumerate(traced.own_shapes) if i != position]
    if op.affine_role(node.spec.settings, position) is None or None in constants:
        return False
    varying = [a - len(c) for c in filter(None, constants) for a, size in enumerate(c) if size > 1]
    return all(_extent(node.shape, len(node.shape) + axis) == channels for axis in varying)


def _is_plain_norm(layer: PlanNode, chain: list[PlanNode]) -> bool:
    """A batch norm whose statistics can be read ahead of its call, which is the quicker way."""
    (traced,), spec = chain[0].traced, chain[0].spec
    if len(chain) > 1 or COMPUTED in traced.parameters or not (spec and layer.spec):
        return False
    shapes = layer.shape, traced.operand_shapes[0]
    return spec.op.fuse_into(layer.spec, spec.settings, *shapes) is not None


def _joined(layer: PlanNode, chain: list[PlanNode], shape: Shape, order: Order) -> PlanNode:
    assert layer.spec is not None
    is_moved = order != plain_order(len(order))
    return replace(
        layer,
        spec=layer.spec._replace(is_rescaled=True, result_order=order if is_moved else ()),
        shape=shape,
        traced=(*layer.traced, *(node.traced[0] for node in chain)),
        range_names=(*layer.range_names, *(node.range_names[0] for node in chain)),
    )
