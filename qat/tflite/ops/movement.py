"""Operators that move raw values. The runtime mostly ignores a change of scale across them."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F

from qat.tflite.graph import Node, Operator
from qat.tflite.ops.common import require_one_quantization

# TensorFlow Lite Micro's limit; LiteRT has none.
MAX_CONCATENATION_INPUTS = 10


@dataclass(frozen=True)
class _Copying(Operator):
    def operations(self, node: Node) -> int:
        return 0


@dataclass(frozen=True)
class _Movement(_Copying):
    five_axes_version: ClassVar[int] = 4

    def version(self, node: Node) -> int:
        return self.five_axes_version if len(node.output.shape) > 4 else super().version(node)

    def check(self, node: Node) -> None:
        require_one_quantization(node)
        node.require(len(node.output.shape) <= 5, "at most five axes")


@dataclass(frozen=True)
class Reshape(_Copying):
    code = "RESHAPE"
    int8_version = 1

    def check(self, node: Node) -> None:
        require_one_quantization(node)
        node.require(node.inputs[0].size == node.output.size, "as many elements out as in")

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0].reshape(node.output.shape)


@dataclass(frozen=True)
class Transpose(_Movement):
    code = "TRANSPOSE"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x, order = values
        return x.permute(order.tolist())


@dataclass(frozen=True)
class Slice(_Movement):
    """Inputs are the tensor, the starts and the sizes."""

    code = "SLICE"
    five_axes_version = 5

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x, starts, _ = values
        spans = zip(starts.tolist(), node.output.shape, strict=True)
        return x[tuple(slice(start, start + size) for start, size in spans)]


@dataclass(frozen=True)
class Pad(_Movement):
    """Fills with real zero. The second input holds (before, after) for each axis."""

    code = "PAD"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x, amounts, *fill = values
        value = int(fill[0]) if fill else node.output.q.zero_point
        return F.pad(x, amounts.flip(0).flatten().tolist(), value=value)


@dataclass(frozen=True)
class PadV2(Pad):
    """Fills with its third input."""

    code = "PADV2"


@dataclass(frozen=True)
class Concatenation(_Copying):
    code = "CONCATENATION"
    options_table = "ConcatenationOptions"

    axis: int = 0

    def check(self, node: Node) -> None:
        require_one_quantization(node, len(node.inputs))

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return torch.cat(values, self.axis)
