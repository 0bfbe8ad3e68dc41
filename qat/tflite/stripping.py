"""What `export(strip=True)` leaves out of a file, and how the reader makes up for it."""

from collections.abc import Collection, Iterable, Sequence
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
    """For the stand-ins in `file`, the names of the tensors in the same places of `ours`."""
    names: dict[str, str] = {}
    for node, stored in zip(ours.nodes, file.nodes, strict=False):
        for own, others in (node.inputs, stored.inputs), (node.outputs, stored.outputs):
            for tensor, other in zip(own, others, strict=False):
                if other.name[:1] == "#" and other.name[1:].isdigit():
                    names.setdefault(other.name, tensor.name)
    return names
