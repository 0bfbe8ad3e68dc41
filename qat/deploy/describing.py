"""From the labels and the normalization that `export` is given to the file's metadata."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qat.errors import QatError, unknown_name
from qat.tflite.graph import Graph, Tensor

if TYPE_CHECKING:
    from qat.tflite.metadata import Metadata


class Description(NamedTuple):
    """Each is for the one tensor that it fits, or is a mapping by the tensors' names."""

    labels: Any = None
    normalization: Any = None

    @property
    def is_given(self) -> bool:
        return any(each is not None for each in self)


def make_metadata(graph: Graph, description: Description) -> "Metadata":
    from qat.tflite.metadata import COLOR_SPACES, Metadata, TensorMetadata  # needs LiteRT

    labels, normalization = _labels(graph, description.labels), _normalization(graph, description)
    inputs, outputs, files = [], [], {}
    for name, tensor in graph.inputs.items():
        color_space = COLOR_SPACES.get(tensor.shape[-1]) if len(tensor.shape) == 4 else None
        inputs.append(TensorMetadata(name, color_space, *normalization.get(name, ((), ()))))
    for position, (name, tensor) in enumerate(graph.outputs.items()):
        file = ""
        if name in labels:
            file = "labels.txt" if len(labels) == 1 else f"labels_{position}.txt"
            files[file] = "".join(f"{label}\n" for label in labels[name]).encode()
        outputs.append(TensorMetadata(name, label_file=file, labels_values=tensor.dtype == "int32"))
    return Metadata(inputs, outputs, files)


def _labels(graph: Graph, given: Any) -> dict[str, list[str]]:
    if given is None:
        return {}
    found = {}
    for name, labels in given.items() if isinstance(given, Mapping) else [(None, given)]:
        texts = list(labels) if isinstance(labels, (list, tuple, np.ndarray)) else []
        if not (texts and all(isinstance(x, str) and re.fullmatch(r"[^\r\n]+", x) for x in texts)):
            raise QatError(f"labels must be a list of names, each on one line, not {labels!r:.80}")
        ends = _named(graph.outputs, name, "output")
        fitting = [n for n, t in ends.items() if t.shape[-1:] == (len(texts),)]
        fitting = fitting or [n for n, t in ends.items() if t.dtype == "int32"]
        if len(fitting) != 1:
            shapes = ", ".join(f"{n} is {list(t.shape)}" for n, t in ends.items())
            raise QatError(
                f"{len(texts)} labels must fit the last axis of one output, and {shapes}. Pass "
                "labels={output: [...]} to choose one, or channels_last=True for a feature map."
            )
        found[fitting[0]] = texts
    return found


def _normalization(graph: Graph, description: Description) -> dict[str, tuple[Any, Any]]:
    if (given := description.normalization) is None:
        return {}
    found = {}
    for key, pair in given.items() if isinstance(given, Mapping) else [(None, given)]:
        name, tensor = next(iter(_named(graph.inputs, key, "input").items()))
        try:
            mean, std = np.broadcast_arrays(*(np.asarray(x, np.float32).ravel() for x in pair))
        except (TypeError, ValueError):
            mean = std = np.zeros(0, np.float32)
        if not (mean.size and np.isfinite([mean, std]).all() and std.all()):
            raise QatError(
                f"normalization must be (mean, std), finite and with no std of 0: {pair!r}"
            )
        if (mean.size,) not in ((1,), tensor.shape[-1:]):
            raise QatError(
                f"normalization has {mean.size} channels, which must be the last axis, and {name} "
                f"is {list(tensor.shape)}. Export with channels_last=True."
            )
        found[name] = mean.tolist(), std.tolist()
    return found


def _named(ends: dict[str, Tensor], name: Any, kind: str) -> dict[str, Tensor]:
    if name is not None and name not in ends:
        raise unknown_name(kind, name, ends)
    return ends if name is None else {name: ends[name]}


def ignored_normalization(graph: Graph, description: Description) -> list[str]:
    """Android's tools hand pixels to a uint8 input as they are, whatever the metadata says."""
    messages = []
    for name, (mean, std) in _normalization(graph, description).items():
        tensor, pixels = graph.inputs[name], np.array([[0], [255]])
        if tensor.dtype != "uint8":
            continue
        taken = (pixels - tensor.q.zero_point) * tensor.q.scale
        if np.abs((pixels - np.array(mean)) / np.array(std) - taken).max() > tensor.q.scale:
            messages.append(
                f"Android's tools pass raw pixels to the uint8 input {name!r}, which reads them as "
                f"{taken[0, 0]:.3g} to {taken[1, 0]:.3g}, and not as the normalization says. "
                "Normalize inside forward, with Config.input_ranges, or export with io='float'."
            )
    return messages
