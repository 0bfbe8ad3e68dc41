"""Operators on plain integers and truth values: counters, masks and the numbers of rows."""

from dataclasses import dataclass

import torch

from qat.kernels.expressions import Expression
from qat.numerics.scales import INT8_MAX, INT8_MIN
from qat.tflite.graph import Node, Operator


@dataclass(frozen=True)
class Less(Operator):
    code = "LESS"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0] < values[1]


@dataclass(frozen=True)
class Equal(Operator):
    code = "EQUAL"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0] == values[1]


@dataclass(frozen=True)
class LogicalAnd(Operator):
    code = "LOGICAL_AND"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0] & values[1]


@dataclass(frozen=True)
class LogicalOr(Operator):
    code = "LOGICAL_OR"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0] | values[1]


@dataclass(frozen=True)
class LogicalNot(Operator):
    code = "LOGICAL_NOT"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return ~values[0]


@dataclass(frozen=True)
class FloorDiv(Operator):
    code = "FLOOR_DIV"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0] // values[1]

    def expression(self, node: Node, *operands: Expression) -> Expression | None:
        return operands[0] // operands[1] if node.output.dtype == "int32" else None


@dataclass(frozen=True)
class Cast(Operator):
    """Of raw values."""

    code = "CAST"
    int8_version = 3

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0].to(getattr(torch, node.output.dtype))

    def expression(self, node: Node, *operands: Expression) -> Expression | None:
        if (node.inputs[0].dtype, node.output.dtype) == ("int8", "int32"):
            return operands[0].to_levels(0, (INT8_MIN, INT8_MAX))  # for a GATHER to rely on
        return operands[0].wrapped_to(torch.iinfo(getattr(torch, node.output.dtype)).bits)


@dataclass(frozen=True)
class ShiftedCast(Operator):
    """A CAST of int32 that is first shifted down by whole bytes. Its target writes it as others."""

    code = "SHIFTED_CAST"
    elementwise = True

    shift: int = 0

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return (values[0] >> self.shift).to(node.output.q.dtype)

    def expression(self, node: Node, *operands: Expression) -> Expression | None:
        x, bits = operands[0] >> self.shift, node.output.q.bits
        return x if self.shift + bits >= 32 else x.wrapped_to(bits)


@dataclass(frozen=True)
class Bitcast(Operator):
    """The bytes of a wider type lie along a last axis, the lowest first."""

    code = "BITCAST"
    int8_version = int16_version = 1

    def operations(self, node: Node) -> int:
        return 0

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0].flatten().clone().view(getattr(torch, node.output.dtype))


@dataclass(frozen=True)
class Select(Operator):
    code = "SELECT_V2"
    int8_version = int16_version = 1

    def check(self, node: Node) -> None:
        same = all(tensor.quantization == node.output.quantization for tensor in node.inputs[1:])
        node.require(same, "the same scale and zero point in and out")

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return torch.where(values[0], values[1], values[2])


@dataclass(frozen=True)
class ArgMax(Operator):
    """Inputs are the tensor and the axis. The first of equals wins."""

    code = "ARG_MAX"
    options_table = "ArgMaxOptions"

    output_type: int = 2  # int32

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0].argmax(int(values[1])).int()


@dataclass(frozen=True)
class ArgMin(ArgMax):
    code = "ARG_MIN"
    options_table = "ArgMinOptions"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0].argmin(int(values[1])).int()


@dataclass(frozen=True)
class TopK(Operator):
    """Inputs are the tensor and k, and outputs the values and places. The first of equals wins."""

    code = "TOPK_V2"
    host_inputs = (1,)

    def run_all(self, node: Node, *values: torch.Tensor) -> list[torch.Tensor]:
        x, k = values
        ranked, places = x.sort(stable=True, descending=True)
        return [ranked[..., : int(k)], places[..., : int(k)].int()]
