"""The rules that hold for every graph. Those of one operator are in its own `check`.

A target adds its own. The runtimes test few of them, and compute garbage or abort on the rest.
"""

import math
from collections.abc import Sequence

import numpy as np

from qat.errors import QatError
from qat.tflite.graph import Graph, Node, Tensor

# The inputs that have the output's type, where that is not just the first.
_OPERANDS = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "DIV", "POW", "MAXIMUM", "MINIMUM"), slice(2)),
    **dict.fromkeys(("BATCH_MATMUL", "PRELU", "DYNAMIC_UPDATE_SLICE"), slice(2)),
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE", "CAST", "BITCAST", "ARG_MAX", "ARG_MIN"), slice(0)),
    "CONCATENATION": slice(None),
    "PADV2": slice(0, 3, 2),
    "SELECT_V2": slice(1, 3),
    "SPLIT": slice(1, 2),
    "TRANSPOSE_CONV": slice(2, 3),
}
# Each one's axis of output channels in its weights.
_WEIGHTED = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 0}
_BIAS_TYPES = {"float32": "float32", "int8": "int32", "int16": "int64"}


def validate(graph: Graph) -> None:
    for tensor in graph.tensors():
        _check_tensor(tensor)
    _check_order(graph)
    for node in graph.nodes:
        _check_node(node)
        check_kernel(node)
        if node.operator.code in _WEIGHTED:
            _check_weights(node)
        for subgraph in node.subgraphs:
            validate(subgraph)


def check_kernel(node: Node) -> None:
    """The rules of its operator, and those that its target adds."""
    node.operator.check(node)
    if check := node.target.checks.get(node.operator.code):
        check(node)


def _require(tensor: Tensor, condition: bool, rule: str) -> None:
    if not condition:
        raise QatError(f"{tensor.name}: a tensor in the file needs {rule}")


def _check_tensor(tensor: Tensor) -> None:
    countable = min(tensor.shape, default=0) >= 0 and tensor.size < 2**31
    _require(tensor, countable, f"under 2**31 elements, and its shape is {list(tensor.shape)}")
    if (data := tensor.data) is not None:
        _require(tensor, data.numel() == tensor.size, "as many values as its shape holds")
        held = "int8" if tensor.dtype == "int4" else tensor.dtype
        _require(tensor, str(data.dtype) == f"torch.{held}", f"{held} values")
        if tensor.dtype == "int4":
            _require(tensor, bool(((data >= -8) & (data < 8)).all()), "values from -8 to 7")
    if q := tensor.quantization:
        _require(tensor, all(0 < s < math.inf for s in q.scales), "positive, finite scales")
        if len(q.scales) != 1:
            may_be_weights = data is not None or len(tensor.shape) == 4
            fits = may_be_weights and tensor.shape[q.axis :][:1] == (len(q.scales),)
            _require(tensor, fits, "one scale, or as weights one for each channel")
        if tensor.dtype in ("int8", "uint8"):
            least, greatest = q.limits
            rule = f"a zero point from {least} to {greatest}"
            _require(tensor, least <= q.zero_point <= greatest, rule)
        elif tensor.dtype != "int32" or data is not None:  # a CAST keeps its input's
            _require(tensor, q.zero_point == 0, f"a zero point of 0 as {tensor.dtype}")


def _check_order(graph: Graph) -> None:
    written = {t for t in graph.tensors() if t.data is not None or t.is_variable}
    written.update(graph.inputs.values())
    for node in graph.nodes:
        for tensor in node.inputs:
            _require(tensor, tensor in written, "to be written before it is read")
        for tensor in node.outputs:
            _require(tensor, tensor.is_variable or tensor not in written, "to be written once")
            written.add(tensor)
    for tensor in graph.outputs.values():
        _require(tensor, tensor in written, "to be written before it is returned")


def _check_node(node: Node) -> None:
    code = node.operator.code
    if missing := node.target.missing(node.kernel):
        lack = missing.describe(node.output.dtype, node.target)
        raise QatError(
            f"{node.output.name}: {code} has {lack}. Give the layer other types, or choose another "
            "target."
        )
    # An empty constant is taken for a tensor that nothing writes. A scalar's shape is never read.
    used = (*node.inputs[: 1 if code == "RESHAPE" else None], *node.outputs)
    node.require(all(tensor.size for tensor in used), "tensors that are not empty")
    if code == "WHILE":
        condition, body = node.subgraphs
        ends = condition.inputs.values(), body.inputs.values(), body.outputs.values()
        forms = [[(t.dtype, t.size) for t in each] for each in (node.inputs, node.outputs, *ends)]
        node.require(forms.count(forms[0]) == len(forms), "the same types and sizes at each turn")
    elif code == "TOPK_V2":
        _require_one_type(node, [node.inputs[0], node.output])
    elif code in ("LESS", "EQUAL"):
        _require_one_type(node, node.inputs)
    else:
        _require_one_type(node, [*node.inputs[_OPERANDS.get(code, slice(1))], *node.outputs])


def _require_one_type(node: Node, tensors: Sequence[Tensor]) -> None:
    types = sorted({tensor.dtype for tensor in tensors})
    node.require(len(types) == 1, f"operands of one type, and has {' and '.join(types)}")


def _check_weights(node: Node) -> None:
    code, weights = node.operator.code, node.inputs[1]
    source, *biases = node.inputs[2:] if code == "TRANSPOSE_CONV" else node.inputs[::2]
    types = ("int4", "int8") if source.quantization else ("float32",)
    node.require(weights.dtype in types, f"{' or '.join(types)} weights with {source.dtype} input")
    if source.quantization:
        node.require(weights.q.zero_point == 0, "weights with a zero point of 0")
        along_outputs = len(weights.q.scales) == 1 or weights.q.axis == _WEIGHTED[code]
        node.require(along_outputs, "its weights' scales along the output channels")
    for bias in biases:
        wanted = _BIAS_TYPES.get(source.dtype)
        node.require(bias.dtype == wanted, f"a bias of {wanted} with {source.dtype} input")
        node.require(bias.size == weights.shape[_WEIGHTED[code]], "a bias for each channel")
        if source.quantization:
            products = source.q.scale * np.array(weights.q.scales)
            node.require(
                len(bias.q.scales) == len(products)
                and np.allclose(bias.q.scales, products, rtol=1e-6, atol=0),
                "a bias at the input's scale times the weights'",
            )
