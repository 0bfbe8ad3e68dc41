"""A MUL by a positive number that changes only the scale, and no integer, costs no op.

The tensors on one side of it take the other side's units. That spreads through the ops which do
not care about units, and ends in the scale of a constant or of weights, or in a softmax's beta.
"""

import math
from dataclasses import replace

from qat.numerics.scales import QuantParams
from qat.tflite import ops
from qat.tflite.graph import Graph, Node, Tensor
from qat.tflite.ops.common import Activation
from qat.tflite.simplify.constraints import Constraints
from qat.tflite.simplify.editing import Links, has_variables
from qat.tflite.simplify.scalars import every_level, on_levels, operand

_LAYERS = ops.Conv2d, ops.DepthwiseConv2d, ops.FullyConnected
# A factor on all their quantized inputs is the same factor on their results.
_HOMOGENEOUS = ops.Add, ops.Maximum, ops.Mean, ops.Quantize, ops.MaxPool2d, ops.AveragePool2d
_MOST_NODES = 32  # that one gain spreads through


def fold_gains(graph: Graph, constraints: Constraints) -> None:
    links = Links(graph)
    for node in graph.nodes:
        fold_gain(node, links, constraints)
    graph.drop_unused_nodes()


def fold_gain(node: Node, links: Links, constraints: Constraints, may_round: bool = False) -> None:
    """With `may_round`, for a lowering, a multiplier may change in its last bit."""
    x = operand(node) if isinstance(node.operator, ops.Mul) else None
    if x is None or x.q.zero_point != node.output.q.zero_point:
        return
    if not on_levels(node, every_level(x)).equal(every_level(x)):
        return
    y, most = node.output, math.inf if may_round else _MOST_NODES  # eval() must decide alike
    for start, other in (x, y), (y, x):
        factor = other.q.scale / start.q.scale
        changes = _Spreader(links, node, factor).changes(start, other, most)
        is_exact = may_round or math.frexp(factor)[0] == 0.5
        if changes is None or not (is_exact or all(n.operator.only_moves for n in changes)):
            continue
        if all(constraints.allow(new, old) for old, new in changes.items()):
            y.name = y.name if links.is_output(y) else x.name  # that of the layer which writes it
            links.remove(node)
            for old, new in changes.items():
                links.update(old, new)
            return


class _Spreader:
    """Multiplies the scales on one side of `gain` by `factor`."""

    def __init__(self, links: Links, gain: Node, factor: float) -> None:
        self.links, self.gain, self.factor = links, gain, factor
        self.scaled: dict[Tensor, Tensor] = {}

    def changes(self, start: Tensor, other: Tensor, most: float) -> dict[Node, Node] | None:
        """In them, `other` stands for `start`."""
        self.scaled[start], pending, nodes = other, [start], dict[Node, None]()
        while pending:
            tensor = pending.pop()
            for node in self.links.writers.get(tensor), *self.links.readers[tensor]:
                if node is None or has_variables(node) or len(nodes) > most:
                    return None  # the file's inputs and outputs keep their scales
                if node is not self.gain and node not in nodes:
                    nodes[node] = None
                    pending += self._spread_through(node)
        if other in self.scaled:
            return None
        changes = {node: new for node in nodes if (new := self._changed(node))}
        return changes if len(changes) == len(nodes) else None

    def _spread_through(self, node: Node) -> list[Tensor]:
        ends = dict.fromkeys([*node.inputs, *node.outputs] if _is_homogeneous(node) else ())
        new = [t for t in ends if t.quantization and t.data is None and t not in self.scaled]
        self.scaled.update({tensor: _times(tensor, self.factor) for tensor in new})
        return new

    def _changed(self, node: Node) -> Node | None:
        operator, scaled = node.operator, self.scaled
        inputs, outputs = ([scaled.get(t, t) for t in each] for each in (node.inputs, node.outputs))
        constants = [i for i, t in enumerate(inputs) if t.data is not None and t.quantization]
        before = self.factor if any(tensor in scaled for tensor in node.inputs) else 1.0
        after = self.factor if node.output in scaled else 1.0
        activation = getattr(operator, "fused_activation_function", Activation.NONE)
        if after != 1 and activation not in (Activation.NONE, Activation.RELU):
            return None
        if _is_homogeneous(node):
            factors = dict.fromkeys(constants, self.factor)
        elif isinstance(operator, ops.Mul) and len(constants) == 1:
            factors = {constants[0]: after / before}
        elif isinstance(operator, _LAYERS) and constants == [1, 2]:
            factors = {1: after / before, 2: after}
        elif isinstance(operator, ops.Softmax) and after == 1 and _takes_beta(node, before):
            operator, factors = replace(operator, beta=_float32(operator.beta / before)), {}
        elif isinstance(operator, ops.Cast) and after == 1:
            factors = {}
        else:
            return None
        for position, factor in factors.items():
            if factor != 1:
                inputs[position] = _times(inputs[position], factor)
                inputs[position].name += f"/for_{node.output.name}"
        return replace(node, operator=operator, inputs=inputs, outputs=outputs, memo=None)


def _is_homogeneous(node: Node) -> bool:
    is_kind = node.operator.only_moves or isinstance(node.operator, _HOMOGENEOUS)
    has_floats = any(t.dtype == "float32" for t in (*node.inputs, *node.outputs))
    return is_kind and not has_floats


def _takes_beta(softmax: Node, factor: float) -> bool:
    """With int16, some runtimes round beta times the scale to float32 and some do not."""
    return softmax.output.dtype == "int8" or math.frexp(factor)[0] == 0.5


def _float32(number: float) -> float:
    return QuantParams((number,)).scale


def _times(tensor: Tensor, factor: float) -> Tensor:
    scales = tuple(scale * factor for scale in tensor.q.scales)
    return replace(tensor, quantization=replace(tensor.q, scales=scales))
