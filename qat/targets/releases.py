"""Older releases, which apps and vendors' toolchains keep for years, and what each lacks.

A release runs a file if it loads it and computes each op rightly, on its default interpreter and on
its reference kernels. Its rounding may still differ by a step.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from qat.errors import QatError
from qat.targets.micro import MICRO
from qat.tflite import older_forms, ops, rewrites
from qat.tflite.agreement.proofs import equals_convolution
from qat.tflite.graph import Graph, Node
from qat.tflite.ops.weighted import has_int4_weights
from qat.tflite.target import Fault


class Release(NamedTuple):
    title: str
    version: str  # TensorFlow's number for it, which `min_runtime_version` uses
    faults: Sequence[Fault]  # those that the next release mends


def _of(*dtypes: str) -> Callable[[Node], bool]:
    return lambda node: node.output.dtype in dtypes


def _has_scale_per_row(node: Node) -> bool:
    weights = node.inputs[1].quantization
    return weights is not None and len(weights.scales) > 1


def _can_be_convolution(node: Node) -> bool:
    is_int8 = node.output.dtype == node.inputs[1].dtype == "int8"
    return is_int8 and _has_scale_per_row(node) and equals_convolution(node)


def _has_scale_per_row_and_other_axes(node: Node) -> bool:
    return _has_scale_per_row(node) and len(node.output.shape) != 2


def _has_activation(node: Node) -> bool:
    assert isinstance(node.operator, ops.TransposeConv)
    return bool(node.operator.fused_activation_function)


def _has_integer_activation(node: Node) -> bool:
    return bool(node.output.quantization) and _has_activation(node)


def _broadcasts_five_axes(node: Node) -> bool:
    return len(node.output.shape) > 4 and node.inputs[0].shape != node.inputs[1].shape


def _widens_int8(node: Node) -> bool:
    return (node.inputs[0].dtype, node.output.dtype) == ("int8", "int16")


def _has_knots(node: Node) -> bool:
    return node.output.dtype == "int16" and node.operator.code not in node.target.kernels


def _is_reference_float(node: Node) -> bool:
    """Only the reference kernels lack these, so files for other targets may have them."""
    resolver = node.target.interpreter.options.get("resolver")
    return node.output.dtype == "float32" and resolver == "BUILTIN_REF"


def _has_half_pixel_centers(node: Node) -> bool:
    assert isinstance(node.operator, ops.ResizeNearest)
    return node.operator.half_pixel_centers


_DENSE, _TRANSPOSED = ("FULLY_CONNECTED",), ("TRANSPOSE_CONV",)
_WEIGHTED = "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"
_INT8, _INT16, _INTEGERS = _of("int8"), _of("int16"), _of("int8", "int16")
_NO_KERNEL, _WRONG = "lacks that kernel", "computes it wrongly"

# These give wrong results without an error, and cost a RESHAPE or two, so every file avoids them.
_AS_CONVOLUTION = Fault(_DENSE, _can_be_convolution, _WRONG, rewrites.dense_as_convolution)
_ON_ROWS = Fault(_DENSE, _has_scale_per_row_and_other_axes, _WRONG, rewrites.dense_on_rows)

# Where only some nodes can be rewritten, a second entry has them all.
LITERT_RELEASES = (
    Release(
        "tflite-runtime 2.14",
        "2.14.0",
        (
            _ON_ROWS,
            Fault(_WEIGHTED, has_int4_weights, _NO_KERNEL, rewrites.with_int8_weights),
            Fault(("EXP", "LOG"), _INT8, _NO_KERNEL, older_forms.int8_function_as_table),
            Fault(("GELU", "RSQRT"), _has_knots, _NO_KERNEL, older_forms.interpolate_in_int32),
            Fault(("GELU", "RSQRT"), _INT16, _NO_KERNEL, None),
            Fault(("MUL",), _broadcasts_five_axes, _NO_KERNEL, rewrites.elementwise_on_one_axis),
            Fault(_TRANSPOSED, _has_integer_activation, _NO_KERNEL, rewrites.with_separate_clamp),
            Fault(_TRANSPOSED, _has_activation, _NO_KERNEL, None),
        ),
    ),
    Release(
        "LiteRT 1.4",
        "2.20.0",
        (
            Fault(("QUANTIZE",), _widens_int8, _NO_KERNEL, older_forms.quantize_from_int32),
            Fault(("DYNAMIC_UPDATE_SLICE",), _INT16, _NO_KERNEL, older_forms.move_as_int32),
            Fault(("CUMSUM",), _is_reference_float, _NO_KERNEL, None),
        ),
    ),
    Release(
        "LiteRT 2.1.6",
        "2.21.0",
        (
            Fault(("ELU",), _INT8, _NO_KERNEL, older_forms.int8_function_as_table),
            Fault(("ELU", "CEIL", "ROUND"), _is_reference_float, _NO_KERNEL, None),
            Fault(("REVERSE_V2", "DEPTH_TO_SPACE"), _INT8, _NO_KERNEL, older_forms.move_as_int32),
            Fault(("SUM",), _INTEGERS, _WRONG, None),
        ),
    ),
    Release("LiteRT 2.4.1", "2.21.0", ()),
)
MICRO_RELEASES = (
    Release(
        "TensorFlow Lite Micro of 2024-03-28",
        "",
        (
            Fault(_DENSE, _has_scale_per_row, _WRONG, None),
            Fault(("MAXIMUM", "MINIMUM", "RELU", "TRANSPOSE", "RSQRT"), _INT16, _NO_KERNEL, None),
            Fault(("DYNAMIC_UPDATE_SLICE", "REVERSE_V2", "REDUCE_MIN"), bool, _NO_KERNEL, None),
            Fault(("SUM",), _INT16, _WRONG, None),
            Fault(("RESIZE_NEAREST_NEIGHBOR",), _has_half_pixel_centers, _WRONG, None),
            Fault(_TRANSPOSED, _has_activation, _WRONG, None),
        ),
    ),
    Release("TensorFlow Lite Micro of 2026-10-23", "", ()),
)


class Need(NamedTuple):
    """The oldest release that runs a graph, and why the one before it does not."""

    release: Release
    cause: str

    def __str__(self) -> str:
        return f"{self.release.title} or later{f', since {self.cause}' if self.cause else ''}"


def oldest(graph: Graph, releases: Sequence[Release] = LITERT_RELEASES) -> Need:
    for index in reversed(range(1, len(releases))):
        if cause := next(_causes(graph, releases[index - 1]), None):
            return Need(releases[index], cause)
    return Need(releases[0], "")


def needs(signatures: Sequence[Graph]) -> list[Need]:
    """Of LiteRT, and of TensorFlow Lite Micro if that can run the file at all."""
    graph = Graph([node for each in signatures for node in each.nodes])
    is_embeddable = len(signatures) == 1 and not any(MICRO.missing(n.kernel) for n in graph.walk())
    return [oldest(graph), *([oldest(graph, MICRO_RELEASES)] if is_embeddable else [])]


def faults_to_avoid(version: str | None) -> list[Fault]:
    """In a file that must run from that version on. With None, only those that cost nothing."""
    since = () if version is None else LITERT_RELEASES[_position(version) :]
    return [_AS_CONVOLUTION, _ON_ROWS, *(fault for release in since for fault in release.faults)]


def require_version(graph: Graph, version: str | None) -> None:
    if version is not None:
        for release in LITERT_RELEASES[_position(version) :]:
            for cause in _causes(graph, release):
                raise QatError(
                    f"min_runtime_version={version!r} cannot be met: {cause}, and no other ops "
                    "give the same integers. With target='portable', most do."
                )


def _position(version: str) -> int:
    """Of the oldest release that may bear the latest known number up to `version`."""
    is_number = isinstance(version, str) and re.fullmatch(r"\d+\.\d+(\.\d+)?", version)
    versions = [_minor(release.version) for release in LITERT_RELEASES]
    if not (is_number and _minor(version) >= versions[0]):
        raise QatError(
            f"min_runtime_version={version!r} is not supported. Use TensorFlow's number for the "
            f"release as text, from {LITERT_RELEASES[0].version!r} up."
        )
    return versions.index(max(each for each in versions if each <= _minor(version)))


def _minor(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]


def _causes(graph: Graph, release: Release) -> Iterator[str]:
    return (
        f"{node.output.name} is {node.output.dtype} {node.operator.code} and {release.title} "
        f"{fault.reason}"
        for node in graph.walk()
        for fault in release.faults
        if fault.strikes(node)
    )
