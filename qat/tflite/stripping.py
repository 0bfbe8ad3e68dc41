"""What `export(strip=True)` leaves out of a file, and how the reader makes up for it."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from qat.numerics.scales import QuantParams
from qat.tflite.graph import Graph, Node, Tensor

STRIPPED = "stripped"  # a key of our own metadata
# The positions of the source and the bias. The weights are the second input.
_LAYERS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 2)),
    "TRANSPOSE_CONV": (2, 3),
}


class Stripping(NamedTuple):
    """Only the signatures' inputs and outputs keep their names."""

    bias_types: Collection[str]  # of the biases that lose their scales


def stand_in_name(index: int) -> str:
    """For a tensor or a subgraph that has no name in the file."""
    return f"#{index}"


def implied_bias(code: str, inputs: Sequence[Tensor]) -> tuple[Tensor, QuantParams] | None:
    """A layer's bias and the scales that its kernel takes it to have, if those are many.

    A kernel with one weight scale compares the bias's with it.
    """
    if code not in _LAYERS or len(inputs) <= _LAYERS[code][1]:
        return None
    (source, bias), weights = (inputs[i] for i in _LAYERS[code]), inputs[1].quantization
    if not (source.quantization and weights and len(weights.scales) > 1):
        return None
    return bias, QuantParams(tuple(source.q.scale * scale for scale in weights.scales))


def biases_to_strip(nodes: Iterable[Node], stripping: Stripping) -> set[Tensor]:
    """Those whose scales the reader will work out again to the last bit."""
    found = [each for n in nodes if (each := implied_bias(n.operator.code, n.inputs))]
    kept = {bias for bias, q in found if bias.quantization != q}
    return {bias for bias, _ in found if bias.dtype in stripping.bias_types} - kept


def lost_names(ours: Graph, file: Graph) -> dict[str, str]:
    """For the stand-ins in `file`, the names of the tensors in the same places of `ours`.

    The file may have further nodes, such as those that guard its size or resize its batch.
    """
    names: dict[str, str] = {}
    taken = {tensor.name for tensor in file.tensors()}
    lost = {name for name in taken if name[:1] == "#" and name[1:].isdigit()}
    for node, stored in _paired_nodes(ours, file) if lost else ():
        for own, others in (node.inputs, stored.inputs), (node.outputs, stored.outputs):
            for tensor, other in zip(own, others, strict=False):
                if other.name in lost and other.name not in names and tensor.name not in taken:
                    names[other.name] = tensor.name
                    taken.add(tensor.name)
    return names


def _paired_nodes(first: Graph, second: Graph) -> Iterator[tuple[Node, Node]]:
    a, b = (
        [(node.operator.code, node.output.shape, node.output.dtype) for node in graph.nodes]
        for graph in (first, second)
    )
    for i, j, count in difflib.SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks():
        yield from zip(first.nodes[i : i + count], second.nodes[j : j + count], strict=True)
