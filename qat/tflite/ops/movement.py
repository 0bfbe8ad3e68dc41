"""Operators that move raw values. The runtime mostly ignores a change of scale across them."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F

from qat.kernels.expressions import Expression
from qat.numerics.scales import QuantParams
from qat.tflite.graph import Node, Operator
from qat.tflite.ops.common import require_one_quantization

# TensorFlow Lite Micro's limit; LiteRT has none.
MAX_CONCATENATION_INPUTS = 10
MOST_AXES = 5
RAW_LEVELS = QuantParams((1.0,))  # which a RESHAPE may give their scales
FIVE_AXES = "five axes"  # a feature of a kernel


@dataclass(frozen=True)
class _Copying(Operator):
    only_moves = True

    def operations(self, node: Node) -> int:
        return 0


@dataclass(frozen=True)
class _Movement(_Copying):
    five_axes_version: ClassVar[int] = 4

    def version(self, node: Node) -> int:
        return max(super().version(node), self.five_axes_version * (len(node.output.shape) > 4))

    def features(self, node: Node) -> tuple[str, ...]:
        return (FIVE_AXES,) if len(node.output.shape) > 4 else ()

    def check(self, node: Node) -> None:
        require_one_quantization(node)
        node.require(len(node.output.shape) <= MOST_AXES, f"at most {MOST_AXES} axes")


@dataclass(frozen=True)
class Reshape(_Copying):
    code = "RESHAPE"
    host_inputs = (1,)
    int8_version = int16_version = 1

    def check(self, node: Node) -> None:
        if node.inputs[0].quantization != RAW_LEVELS:
            require_one_quantization(node)
        node.require(node.inputs[0].size == node.output.size, "as many elements out as in")

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0].reshape(node.output.shape)

    def expression(self, node: Node, *operands: Expression) -> Expression | None:
        return operands[0]


@dataclass(frozen=True)
class Transpose(_Movement):
    code = "TRANSPOSE"
    host_inputs = (1,)
    int16_version = 5

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x, order = values
        return x.permute(order.tolist())


@dataclass(frozen=True)
class Slice(_Movement):
    """Inputs are the tensor, the starts and the sizes."""

    code = "SLICE"
    host_inputs = 1, 2
    five_axes_version = 5
    int16_version = 4

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x, starts, _ = values
        spans = zip(starts.tolist(), node.output.shape, strict=True)
        return x[tuple(slice(start, start + size) for start, size in spans)]


@dataclass(frozen=True)
class StridedSlice(_Movement):
    """Inputs are the tensor, the starts, the stops and the steps, which are positive."""

    code = "STRIDED_SLICE"
    host_inputs = 1, 2, 3
    options_table = "StridedSliceOptions"
    int16_version = 1

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x, *spans = values
        return x[tuple(map(slice, *(span.tolist() for span in spans)))]


@dataclass(frozen=True)
class UpdateSlice(_Movement):
    """Inputs are the tensor, the block to write into a copy of it, and the starts."""

    code = "DYNAMIC_UPDATE_SLICE"
    host_inputs = (2,)
    int8_version = 1
    int16_version = 4

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x, block, starts = values[0].clone(), *values[1:]
        spans = zip(starts.tolist(), block.shape, strict=True)
        x[tuple(slice(start, start + size) for start, size in spans)] = block
        return x


@dataclass(frozen=True)
class Reverse(_Movement):
    """Inputs are the tensor and one axis."""

    code = "REVERSE_V2"
    host_inputs = (1,)
    int8_version = 3
    int16_version = five_axes_version = 1

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0].flip(values[1].tolist())


@dataclass(frozen=True)
class Gather(_Copying):
    """Inputs are a table and the numbers of its rows, which lie along `axis`."""

    code = "GATHER"
    options_table = "GatherOptions"
    int16_version = 4

    axis: int = 0

    def check(self, node: Node) -> None:
        require_one_quantization(node)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        table, rows = values  # indexing would take a negative number from the end
        picked = table.index_select(self.axis, rows.flatten().to(table.device, torch.int64))
        return picked.view(*table.shape[: self.axis], *rows.shape, *table.shape[self.axis + 1 :])

    def expression(self, node: Node, *operands: Expression) -> Expression | None:
        """Of an entry for each int8. A number that might be out of range is for `run` to refuse."""
        table, rows = node.inputs[0], operands[1]
        if table.data is None or table.shape != (256,) or rows.bounds() != (0, 255):
            return None
        return rows.look_up(table.data, 0)


@dataclass(frozen=True)
class Split(_Copying):
    """Inputs are the axis and the tensor. The parts are of one size."""

    code = "SPLIT"
    host_inputs = (0,)
    options_table = "SplitOptions"
    int16_version = 4

    num_splits: int = 1

    def run_all(self, node: Node, *values: torch.Tensor) -> list[torch.Tensor]:
        axis, x = values
        return list(x.chunk(self.num_splits, int(axis)))


@dataclass(frozen=True)
class Pad(_Movement):
    """Fills with real zero. The second input holds (before, after) for each axis."""

    code = "PAD"
    host_inputs = 1, 2

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x, amounts, *fill = values
        q = node.output.quantization
        value = float(fill[0]) if fill else q.zero_point if q else 0
        return F.pad(x, amounts.flip(0).flatten().tolist(), value=value)


@dataclass(frozen=True)
class PadV2(Pad):
    """Fills with its third input."""

    code = "PADV2"


@dataclass(frozen=True)
class MirrorPad(_Movement):
    """Reflects without repeating the edge."""

    code = "MIRROR_PAD"
    host_inputs = (1,)
    options_table = "MirrorPadOptions"
    five_axes_version = 1

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x, amounts = values
        for axis, (before, after) in enumerate(amounts.tolist()):
            last = x.shape[axis] - 1
            places = torch.arange(-before, last + after + 1, device=x.device).abs()
            x = x.index_select(axis, last - (last - places).abs())
        return x


@dataclass(frozen=True)
class BroadcastTo(_Movement):
    code = "BROADCAST_TO"
    host_inputs = (1,)

    def version(self, node: Node) -> int:
        return 3 if node.output.quantization else 2

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0].expand(node.output.shape)


@dataclass(frozen=True)
class Concatenation(_Copying):
    code = "CONCATENATION"
    options_table = "ConcatenationOptions"

    axis: int = 0

    def check(self, node: Node) -> None:
        require_one_quantization(node, len(node.inputs))

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return torch.cat(values, self.axis)
