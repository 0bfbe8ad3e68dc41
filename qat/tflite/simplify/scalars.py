"""Two ops in a row, each a QUANTIZE or arithmetic with one number, become one.

They do only if that gives the same integer for every input, which is tried.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from qat.numerics.scales import QuantParams
from qat.tflite import ops
from qat.tflite.graph import Graph, Node, Tensor
from qat.tflite.simplify.constraints import Constraints
from qat.tflite.simplify.editing import Links, has_variables


def merge_scalar_ops(graph: Graph, constraints: Constraints) -> None:
    links = Links(graph)
    for second in graph.nodes:
        middle = operand(second)
        first = links.writers.get(middle) if middle and links.only_reader(middle) else None
        if not (first and (x := operand(first))):
            continue
        wanted = on_levels(second, on_levels(first, every_level(x)))
        for node in _candidates(x, first, second):
            is_allowed = _keeps_types(node, first) and constraints.allow(node, first, second)
            if is_allowed and on_levels(node, every_level(x)).equal(wanted):
                links.remove(second)
                links.update(first, node)
                break
    graph.drop_unused_nodes()


def operand(node: Node) -> Tensor | None:
    """The one computed input of an integer QUANTIZE, or of an ADD, SUB or MUL with a number."""
    if not isinstance(node.operator, (ops.Add, ops.Mul, ops.Quantize)) or has_variables(node):
        return None
    if any(tensor.dtype not in ("int8", "int16") for tensor in (*node.inputs, *node.outputs)):
        return None
    computed = [tensor for tensor in node.inputs if tensor.data is None]
    are_numbers = all(tensor.size == 1 for tensor in node.inputs if tensor.data is not None)
    fits = len(computed) == 1 and are_numbers and computed[0].shape == node.output.shape
    return computed[0] if fits else None


def every_level(x: Tensor) -> torch.Tensor:
    least, greatest = x.q.limits
    return torch.arange(least, greatest + 1, device="cpu").to(x.q.dtype)


def on_levels(node: Node, levels: torch.Tensor) -> torch.Tensor:
    """For a node that has an `operand`."""
    inputs = [
        replace(t, shape=tuple(levels.shape)) if t.data is None else replace(t, shape=(1,))
        for t in node.inputs
    ]
    output = replace(node.output, shape=tuple(levels.shape))
    values = (levels if t.data is None else t.data.cpu().reshape(1) for t in inputs)
    return Node(node.operator, inputs, [output], node.target).run(*values)[0].to(output.q.dtype)


def _keeps_types(node: Node, first: Node) -> bool:
    """It runs in the first one's place, where a wider result could raise the peak."""
    is_uniform = len({tensor.dtype for tensor in (*node.inputs, node.output)}) == 1
    is_no_wider = node.output.q.bits <= first.output.q.bits
    return is_no_wider and (is_uniform or isinstance(node.operator, ops.Quantize))


def _candidates(x: Tensor, first: Node, second: Node) -> Iterator[Node]:
    """Those that compute the same real function."""
    codes = first.operator.code, second.operator.code
    if codes[1] == "QUANTIZE":
        yield replace(first, outputs=second.outputs, memo=None)
    elif codes[0] == "QUANTIZE":
        inputs = [x if tensor.data is None else tensor for tensor in second.inputs]
        yield replace(second, inputs=inputs, memo=None)
    if codes == ("MUL", "QUANTIZE"):  # a product with one step rounds as a QUANTIZE does
        yield from _with_number(replace(first, outputs=second.outputs), x, _number(first))
    elif codes == ("MUL", "MUL"):
        yield from _with_number(second, x, _number(first) * _number(second))
    elif codes == ("ADD", "ADD"):
        yield from _with_number(second, x, _number(first) + _number(second))


def _with_number(node: Node, x: Tensor, real: float) -> Iterator[Node]:
    for level in (x.q.limits[1], 1) if real else ():
        data = torch.tensor([level if real > 0 else -level], dtype=x.q.dtype, device="cpu")
        q = QuantParams((abs(real) / level,), bits=x.q.bits)
        number = Tensor(f"{node.output.name}/merged", (1,), x.dtype, q, data)
        yield replace(node, inputs=[x, number], memo=None)


def _number(node: Node) -> float:
    return next(float(t.q.dequantize(t.data)) for t in node.inputs if t.data is not None)
