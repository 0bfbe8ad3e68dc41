"""`qat inspect`: the ops, types, scales and bytes of any TFLite file."""

from collections import Counter
from collections.abc import Mapping

from tabulate import tabulate

from qat.targets import RUNTIMES, TARGETS, needs
from qat.tflite.agreement.report import describe_exactness, exactness, without_embedded
from qat.tflite.graph import Graph, Tensor
from qat.tflite.metadata import COLOR_SPACES, TensorMetadata
from qat.tflite.reader import StoredModel, StoredSubgraph
from qat.tflite.variables import ReadVariable


def describe_file(model: StoredModel) -> str:
    codes = Counter(op.code for subgraph in model.subgraphs for op in subgraph.operators)
    counts = ", ".join(f"{count} {shortened(code)}" for code, count in codes.items())
    constant_bytes = sum(map(len, set(model.constants.values())))
    return "\n\n".join(
        [
            *(_describe_subgraph(model, subgraph) for subgraph in model.subgraphs),
            *filter(
                None, map("\n".join, (_signatures(model), _variables(model), _metadata(model)))
            ),
            *_describe_exactness(model),
            f"{codes.total()} ops: {counts}\n"
            f"{len(model.content):,} bytes, of which {constant_bytes:,} are constants",
        ]
    )


def _describe_exactness(model: StoredModel) -> list[str]:
    """Only of our own files, whose every option is one that the proofs know."""
    target = TARGETS.get(str(model.metadata.get("target")))
    if target is None or not model.is_as_exported:
        return []
    numbers = [signature.subgraph for signature in model.signatures.values()] or [0]
    graphs = [model.graph(target, number) for number in numbers]
    verdicts = exactness(Graph([node for graph in graphs for node in graph.nodes]), RUNTIMES)
    lines = describe_exactness(without_embedded(verdicts, RUNTIMES) if numbers[1:] else verdicts)
    lines += [f"needs {need}" for need in needs(graphs)]
    return ["\n".join([f"Made for target {target.name!r}.", *(f"  {printable(x)}" for x in lines)])]


def _signatures(model: StoredModel) -> list[str]:
    lines = []
    for key, signature in model.signatures.items():
        lines.append(f"signature {shortened(key)}")
        for kind, ends in ("takes", signature.inputs), ("gives", signature.outputs):
            for name, tensor in ends.items():
                free = f", axis {tensor.free_axes[0]} is free" if tensor.free_axes else ""
                free = f", axes {tensor.free_axes} are free" if tensor.free_axes[1:] else free
                lines.append(f"  {kind} {shortened(name)}: {describe_type(tensor)}{free}")
    return lines


def _variables(model: StoredModel) -> list[str]:
    kept = [tensor for each in model.subgraphs for tensor in each.tensors if tensor.is_variable]
    reads = (
        op for each in model.subgraphs for op in each.operators if op.code == ReadVariable.code
    )
    kept += [tensor for op in reads for tensor in op.outputs]
    return [f"variable {shortened(tensor.name)}: {describe_type(tensor)}" for tensor in kept]


def _metadata(model: StoredModel) -> list[str]:
    lines = []
    for name, data in model.entries.items():
        text = data.rstrip(b"\0 ").decode(errors="replace")
        is_text = text and text.isprintable() and len(text) <= 60
        lines.append(f"metadata {shortened(name)}: {text if is_text else f'{len(data):,} bytes'}")
    if found := model.for_tools():
        for kind, tensors in ("input", found.inputs), ("output", found.outputs):
            facts = ((each.name, _facts(each, found.files)) for each in tensors)
            lines += [f"  {kind} {shortened(name)}: {text}" for name, text in facts if text]
    return lines


def _facts(tensor: TensorMetadata, files: Mapping[str, bytes]) -> str:
    facts = []
    if tensor.color_space in COLOR_SPACES.values():
        facts.append("RGB image" if tensor.color_space == COLOR_SPACES[3] else "grayscale image")
    for name, values in ("mean", tensor.mean), ("std", tensor.std):
        facts += [f"{name} {' '.join(f'{x:g}' for x in values)}"] if values else []
    if tensor.label_file:
        labels = files.get(tensor.label_file, b"").decode(errors="replace").splitlines()
        shown = (
            f"{len(labels):,} labels ({shortened(', '.join(labels[:30]))})" if labels else "labels"
        )
        facts.append(f"{shown} in {shortened(tensor.label_file)}")
    return ", ".join(facts)


def _describe_subgraph(model: StoredModel, subgraph: StoredSubgraph) -> str:
    rows = [
        ["input", *_columns(tensor), "", "", shortened(tensor.name)] for tensor in subgraph.inputs
    ]
    for operator in subgraph.operators:
        constants = [tensor for tensor in operator.inputs if tensor in model.constants]
        size = sum(len(model.constants[tensor]) for tensor in constants)
        largest = max(constants, key=lambda tensor: len(model.constants[tensor]), default=None)
        weights = f"{describe_type(largest)} {_scale(largest)}" if largest else ""
        first, *others = operator.outputs or [Tensor("", (), "none")]
        rows.append(
            [
                shortened(operator.code),
                *_columns(first),
                weights,
                f"{size:,}",
                shortened(first.name),
            ]
        )
        rows += [["", *_columns(tensor), "", "", shortened(tensor.name)] for tensor in others]
    rows += [
        ["output", *_columns(tensor), "", "", shortened(tensor.name)] for tensor in subgraph.outputs
    ]
    headers = "op", "result", "scale", "zero", "largest constant", "bytes", "name"
    return f"subgraph {shortened(subgraph.name)}\n{tabulate(rows, headers, disable_numparse=True)}"


def _columns(tensor: Tensor) -> list[str]:
    return [
        describe_type(tensor),
        _scale(tensor),
        str(tensor.q.zero_point) if tensor.quantization else "",
    ]


def describe_type(tensor: Tensor) -> str:
    return f"{tensor.dtype}[{','.join(map(str, tensor.shape))}]"


def _scale(tensor: Tensor) -> str:
    scales = tensor.q.scales if tensor.quantization else ()
    if len(scales) > 1:
        return f"{min(scales):.3g}..{max(scales):.3g}"
    return f"{scales[0]:.6g}" if scales else ""


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def shortened(text: str) -> str:
    """Converters join many names into one, and a file's text must not control the terminal."""
    return printable(text if len(text) <= 60 else f"{text[:57]}...")
