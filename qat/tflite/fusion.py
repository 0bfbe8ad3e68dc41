"""A graph for the executor's fast path, in which a chain of integer operators is one kernel.

An operator joins a chain if it can write its arithmetic as an `Expression`, or if it is elementwise
and its inputs have so few bits that it can be run on all of them. Any other node stays as it is.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from qat.kernels.expressions import Expression
from qat.kernels.rows import RowKernel, fits_one_kernel, inputs_of
from qat.numerics.scales import INT8_MIN, QuantParams
from qat.tflite.graph import Graph, Node, Operator, Tensor
from qat.tflite.target import Target

_TYPES = {"int8": torch.int8, "int16": torch.int16, "int32": torch.int32}
_MOST_TABLE_BITS = 16


@dataclass(frozen=True)
class Fused(Operator):
    code = "FUSED"

    kernel: RowKernel

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        pairs = zip(values, node.inputs, strict=True)
        return self.kernel(*(x.to(_TYPES[tensor.dtype]) for x, tensor in pairs))


def fused(graph: Graph) -> Graph:
    """A new graph that gives the same outputs. It shares the tensors and the other nodes."""
    expressions: dict[Tensor, Expression] = {}
    stored = functools.cache(lambda tensor: Expression.input(tensor, tensor.size))
    for node in filter(_is_on_integers, graph.nodes):
        # If the chain would outgrow a kernel, a new one starts from its stored results.
        for read in (lambda tensor: expressions.get(tensor) or stored(tensor)), stored:
            expression = _expression(node, read)
            if expression and fits_one_kernel(expression):
                expressions[node.output] = expression
                break

    nodes, needed = [], set(graph.outputs.values())
    for node in reversed(graph.nodes):
        expression = expressions.get(node.output) if node.outputs else None
        if expression and node.output not in needed:
            continue
        if expression and expression.operands:
            kernel = RowKernel(expression, node.output.shape, _TYPES[node.output.dtype])
            nodes.append(Node(Fused(kernel), inputs_of(expression), node.outputs, node.target))
        else:  # which includes a mere reshape of a stored tensor
            nodes.append(node)
        needed.update(nodes[-1].inputs)
    return Graph(nodes[::-1], graph.inputs, graph.outputs, graph.name)


def _is_on_integers(node: Node) -> bool:
    """A variable may have changed by the end of a chain, which is when its inputs are read."""
    tensors = *node.inputs, *node.outputs
    is_plain = all(t.dtype in _TYPES and t.size and not t.is_variable for t in tensors)
    return is_plain and len(node.outputs) == 1


def _expression(node: Node, read: Callable[[Tensor], Expression]) -> Expression | None:
    operator = node.operator
    if not operator.elementwise and type(operator).expression is Operator.expression:
        return None
    tensors = [t for i, t in enumerate(node.inputs) if i not in operator.host_inputs]
    if len(tensors) > 1 and not operator.only_moves:
        found = [_broadcast(tensor, node.output, read) for tensor in tensors]
    else:
        found = list(map(read, tensors))
    if len(operands := [x for x in found if x]) < len(found):
        return None
    expression = operator.expression(node, *operands)
    if expression and not _has_own_kernel(node):
        return expression
    return _looked_up(node, operands) if operator.elementwise else None


def _broadcast(
    tensor: Tensor, result: Tensor, read: Callable[[Tensor], Expression]
) -> Expression | None:
    """None unless the tensor has the result's shape, or that of its rows or its columns."""
    if tensor.data is not None and tensor.size == 1:
        return Expression.number(int(tensor.data), result.size)
    if tensor.data is not None and tensor.shape[-1] == tensor.size == result.shape[-1]:
        return Expression.vector(tensor.data, result.size)
    if tensor.size == result.size:
        return read(tensor)
    if tensor.size * result.shape[-1] == result.size and tensor.shape[-1:] in ((), (1,)):
        return read(tensor).spread(result.shape[-1])
    return None


def _has_own_kernel(node: Node) -> bool:
    """Whether the target computes it otherwise, which depends on the node and not on its values."""
    if not (kernel := node.target.kernels.get(node.operator.code)):
        return False
    values = (
        t.data
        if i in node.operator.host_inputs
        else torch.zeros([1] * len(t.shape), dtype=_TYPES[t.dtype], device="cpu")
        for i, t in enumerate(node.inputs)
    )
    return kernel(node, *values) is not None


def _looked_up(node: Node, operands: list[Expression]) -> Expression | None:
    if not all(tensor.quantization for tensor in (*node.inputs, node.output)):
        return None
    sources = tuple(tensor.q for tensor in node.inputs)
    if sum(q.bits for q in sources) > _MOST_TABLE_BITS:
        return None
    table = _table(node.operator, node.target, sources, node.output.q)
    if len(operands) == 1:
        return operands[0].look_up(table, sources[0].limits[0])
    return (operands[0] * 256 + operands[1]).look_up(table, INT8_MIN * 256 + INT8_MIN)


@functools.lru_cache(maxsize=128)
def _table(
    operator: Operator, target: Target, sources: tuple[QuantParams, ...], result: QuantParams
) -> torch.Tensor:
    """The plain operator's result for every input, or pair of inputs."""
    levels = [torch.arange(q.limits[0], q.limits[1] + 1, device="cpu").to(q.dtype) for q in sources]
    every = [x.flatten() for x in torch.meshgrid(levels, indexing="ij")]
    *inputs, output = (Tensor("", every[0].shape, f"int{q.bits}", q) for q in (*sources, result))
    return Node(operator, inputs, [output], target).run(*every)[0]
