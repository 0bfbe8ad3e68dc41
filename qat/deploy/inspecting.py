"""`qat inspect`: the ops, types, scales and bytes of any TFLite file."""

from collections import Counter

from tabulate import tabulate

from qat.targets import RUNTIMES, TARGETS
from qat.tflite.agreement.report import describe_exactness, exactness
from qat.tflite.checksum import is_intact
from qat.tflite.graph import Tensor
from qat.tflite.reader import StoredModel, StoredSubgraph


def describe_file(model: StoredModel) -> str:
    codes = Counter(op.code for subgraph in model.subgraphs for op in subgraph.operators)
    counts = ", ".join(f"{count} {_name(code)}" for code, count in codes.items())
    constant_bytes = sum(map(len, set(model.constants.values())))
    return "\n\n".join(
        [
            *(_describe_subgraph(model, subgraph) for subgraph in model.subgraphs),
            f"{codes.total()} ops: {counts}\n"
            f"{len(model.content):,} bytes, of which {constant_bytes:,} are constants",
            *_describe_exactness(model),
        ]
    )


def _describe_exactness(model: StoredModel) -> list[str]:
    """Only of our own files, whose every option is one that the proofs know."""
    target = TARGETS.get(str(model.metadata.get("target")))
    if target is None or not is_intact(model.content):
        return []
    lines = describe_exactness(exactness(model.graph(target), RUNTIMES))
    return [
        "\n".join([f"Made for target {target.name!r}.", *(f"  {_printable(x)}" for x in lines)])
    ]


def _describe_subgraph(model: StoredModel, subgraph: StoredSubgraph) -> str:
    rows = [["input", *_columns(tensor), "", "", _name(tensor.name)] for tensor in subgraph.inputs]
    for operator in subgraph.operators:
        constants = [tensor for tensor in operator.inputs if tensor in model.constants]
        size = sum(len(model.constants[tensor]) for tensor in constants)
        largest = max(constants, key=lambda tensor: len(model.constants[tensor]), default=None)
        weights = f"{_type(largest)} {_scale(largest)}" if largest else ""
        first, *others = operator.outputs or [Tensor("", (), "none")]
        rows.append(
            [_name(operator.code), *_columns(first), weights, f"{size:,}", _name(first.name)]
        )
        rows += [["", *_columns(tensor), "", "", _name(tensor.name)] for tensor in others]
    rows += [
        ["output", *_columns(tensor), "", "", _name(tensor.name)] for tensor in subgraph.outputs
    ]
    headers = "op", "result", "scale", "zero", "largest constant", "bytes", "name"
    return f"subgraph {_name(subgraph.name)}\n{tabulate(rows, headers, disable_numparse=True)}"


def _columns(tensor: Tensor) -> list[str]:
    return [_type(tensor), _scale(tensor), str(tensor.q.zero_point) if tensor.quantization else ""]


def _type(tensor: Tensor) -> str:
    return f"{tensor.dtype}[{','.join(map(str, tensor.shape))}]"


def _scale(tensor: Tensor) -> str:
    scales = tensor.q.scales if tensor.quantization else ()
    if len(scales) > 1:
        return f"{min(scales):.3g}..{max(scales):.3g}"
    return f"{scales[0]:.6g}" if scales else ""


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _name(text: str) -> str:
    """Converters join many names into one, and a file's text must not control the terminal."""
    printable = _printable(text)
    return printable if len(printable) <= 60 else f"{printable[:57]}..."
