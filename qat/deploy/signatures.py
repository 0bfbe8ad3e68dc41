"""A file of several signatures: what each should give, from a call of the whole model."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from qat.checks.distance import float_results
from qat.deploy.comparing import evaluated, in_file_order, output_scales
from qat.deploy.feeding import Feeder
from qat.deploy.parts import find_part, watching
from qat.errors import QatError
from qat.execute.lowered import Lowered
from qat.intercept.forward import Arguments
from qat.model.prepared import Prepared

if TYPE_CHECKING:
    from qat.tflite.reader import StoredModel

Tensors = dict[str, Tensor]


def wanted_signatures(prepared: Prepared, signatures: Any, streaming: bool) -> dict[str, str]:
    """The argument of `export`, as a part's path by the name of its signature."""
    is_list = isinstance(signatures, (list, tuple))
    pairs = list(zip(signatures, signatures, strict=True)) if is_list else []
    pairs = list(signatures.items()) if isinstance(signatures, Mapping) else pairs
    if not (pairs and all(isinstance(k, str) and isinstance(v, str) and k for k, v in pairs)):
        raise QatError(
            "signatures must list submodules or methods by name, or map a signature's name to "
            f"each, not {signatures!r}"
        )
    if streaming:
        raise QatError("a streaming file has one signature. Let each part take its states.")
    root = prepared.model
    return {key: "" if find_part(prepared, path) == (root, None) else path for key, path in pairs}


def describe_signatures(parts: Mapping[str, str], lowered: Lowered) -> list[dict[str, Any]]:
    """What the file notes of each, in their order, for `signature_calls`."""
    return [
        {
            "part": parts[key],
            "from_model": each.model_inputs,
            "results": list(each.results.values()),
        }
        for key, each in lowered.signatures.items()
    ]


class SignatureCall(NamedTuple):
    selection: tuple[str, list[str], list[str]]  # its name, and those of its inputs and outputs
    feeder: Feeder
    pieces: list[list[Tensor]]
    expected: Tensors
    in_float: Tensors
    scales: list[float | None]


def signature_calls(
    prepared: Prepared, stored: "StoredModel", arguments: Arguments
) -> Iterator[SignatureCall]:
    """Each signature on the values that reach its part in `eval()`."""
    notes, ranks = stored.metadata["signatures"], stored.metadata["channels_last_ranks"]
    paths = {note["part"] for note in notes}
    taken, returned = _ends(prepared, paths, lambda: evaluated(prepared, arguments))
    in_float = _ends(prepared, paths, lambda: float_results(prepared, arguments))[1]
    given, batch = prepared.root.plain_tensors(arguments), stored.metadata["batch"]
    total = batch_size(prepared, arguments)
    for (key, signature), note in zip(stored.signatures.items(), notes, strict=True):
        file, path = stored.graph(prepared.target, signature.subgraph), note["part"]
        values = {**taken.get(path, {}), **{n: given[n] for n in note["from_model"] if n in given}}
        if not (
            set(signature.inputs) <= set(values) and set(note["results"]) <= set(returned[path])
        ):
            raise QatError(f"on these batches, {path!r} does not run as in the signature {key!r}")
        inputs = [in_file_order(values[name], ranks) for name in signature.inputs]
        feeder = Feeder(file, {}, prepared.target)
        pairs = zip(inputs, feeder.inputs, strict=True)
        axes = [_batch_axis(x.shape, total, tensor.shape, batch) for x, tensor in pairs]
        expected, real = (
            {f"{key} {name}": in_file_order(results[path][name], ranks) for name in note["results"]}
            for results in (returned, in_float)
        )
        selection = key, list(signature.inputs), list(signature.outputs)
        pieces = feeder.split(inputs, axes)
        yield SignatureCall(selection, feeder, pieces, expected, real, output_scales(file))


def batch_size(prepared: Prepared, arguments: Arguments) -> int:
    given, axes = prepared.root.plain_tensors(arguments), prepared.batch_axes(arguments)
    return next((given[name].shape[axis] for name, axis in axes.items()), 1)


def _batch_axis(shape: Any, total: int, in_file: tuple[int, ...], batch: int) -> int | None:
    sizes = enumerate(zip(shape, in_file, strict=False))
    return next((axis for axis, (n, own) in sizes if n != own and n * batch == own * total), None)


def _ends(
    prepared: Prepared, paths: set[str], call: Callable[[], Tensors]
) -> tuple[dict[str, Tensors], dict[str, Tensors]]:
    """What each part takes and returns. A trace may come first, so the last call counts."""
    taken: dict[str, Tensors] = {}
    returned: dict[str, Tensors] = {path: {} for path in paths}

    def keep(table: dict[str, Tensors], path: str, tensors: Tensors) -> None:
        table[path] = {name: x.clone() for name, x in tensors.items()}

    with contextlib.ExitStack() as stack:
        for path in filter(None, paths):
            enter, leave = (functools.partial(keep, table, path) for table in (taken, returned))
            stack.enter_context(watching(prepared, path, enter, leave))
        returned[""] = call()
    return taken, returned
