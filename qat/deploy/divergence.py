"""Finding the layer at which a file stops computing what the model does."""

from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor

from qat.deploy.feeding import Feeder
from qat.tflite import graph
from qat.tflite.isolated import isolated
from qat.tflite.runtime import Runtime
from qat.tflite.stripping import lost_names
from qat.tflite.target import Target


def first_difference(
    target: Target,
    content: bytes,
    ours: graph.Graph,
    file: graph.Graph,
    feeder: Feeder,
    pieces: list[list[Tensor]],
    python: str | None = None,
) -> str | None:
    """Runs the file again with all its tensors kept, to name the layer."""
    from qat.tflite.reader import parse  # here, because training needs no LiteRT
    from qat.tflite.writer import with_names

    if names := lost_names(ours, file):
        content = with_names(content, names)
        file = parse(content).graph(file.nodes[0].target)

    def traces(runtime: Runtime) -> Iterator[dict[str, Tensor]]:
        for piece in pieces:
            feeder.call(runtime, piece)
            yield runtime.tensors()

    with isolated(target, content, keep_all=True, python=python) as child:
        return first_differing_layer(ours, file, traces(Runtime(child.ask)))


def first_differing_layer(
    ours: graph.Graph, file: graph.Graph, traces: Iterable[Mapping[str, Tensor]]
) -> str | None:
    """The name of the earliest tensor that the file quantizes or computes in another way.

    A trace holds the runtime's tensors after one call. Each layer gets its operands from there,
    so rounding in a float layer does not hide a real difference further on. With no such
    difference, the first float layer is the cause.
    """
    stored = {tensor.name: tensor for tensor in file.tensors()}
    for tensor in ours.inputs.values():
        if not _is_stored(tensor, stored):
            return tensor.name
    earliest = len(ours.nodes)
    for values in traces:
        differing = (i for i in range(earliest) if not _agrees(ours.nodes[i], stored, values))
        earliest = next(differing, earliest)
    suspects = ours.nodes[earliest:] or [
        node
        for node in ours.nodes
        if _is_float(node) and node.operator.code not in ("RESHAPE", "TRANSPOSE")
    ]
    return _layer_name(ours, suspects[0].output) if suspects else None


def _layer_name(ours: graph.Graph, tensor: graph.Tensor) -> str:
    """Where a layer's result is an output in another shape, the RESHAPE bears the layer's name."""
    layer = tensor.name.rpartition("/")[0]
    readers = (node for node in ours.readers()[tensor] if node and node.operator.code == "RESHAPE")
    return layer if any(node.output.name == layer for node in readers) else tensor.name


def _is_float(node: graph.Node) -> bool:
    return not any(tensor.quantization for tensor in (*node.inputs, *node.outputs))


def _is_stored(tensor: graph.Tensor, stored: Mapping[str, graph.Tensor]) -> bool:
    twin = stored.get(tensor.name)
    if twin is None or (twin.shape, twin.quantization) != (tensor.shape, tensor.quantization):
        return False
    return tensor.data is None or (twin.data is not None and twin.data.equal(tensor.data.cpu()))


def _agrees(
    node: graph.Node, stored: Mapping[str, graph.Tensor], values: Mapping[str, Tensor]
) -> bool:
    if not all(_is_stored(tensor, stored) for tensor in node.outputs):
        return False
    if any(tensor.is_variable for tensor in (*node.inputs, node.output)):
        # The runtime has overwritten the state that the node saw.
        return all(_is_stored(tensor, stored) for tensor in node.inputs)
    # The executor runs integers only, and XNNPACK keeps the weights that it unpacks to itself.
    is_unpacking = node.operator.code == "DEQUANTIZE" and node.inputs[0].data is not None
    if _is_float(node) or is_unpacking:
        # Their last operand is the result's shape, with -1 for a batch that can be resized.
        has_sizes = node.operator.code in ("RESHAPE", "SLICE")
        return all(_is_stored(t, stored) for t in (node.inputs[:-1] if has_sizes else node.inputs))
    operands = [values[t.name] if t.data is None else t.data.cpu() for t in node.inputs]
    results = zip(node.outputs, node.run(*operands), strict=True)
    return all(
        value.reshape(t.shape).equal(values[t.name]) for t, value in results if t.name in values
    )
