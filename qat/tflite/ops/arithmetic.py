"""Elementwise arithmetic on two tensors, and the mean."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from qat.kernels.batch_matmul import rescaled_product
from qat.kernels.expressions import Expression
from qat.kernels.integer import Rescaling, Rounding
from qat.numerics.fixed_point import (
    apply_multiplier,
    split_number,
)
from qat.tflite.graph import Node, Operator
from qat.tflite.ops.common import (
    Fusing,
    centered,
    less_zero_points,
    require_one_quantization,
    rescaling,
    to_output,
)

# Inputs are shifted up by this many bits before they are brought to a common scale.
ADD_HEADROOM_BITS = {8: 20, 16: 15}


def _common_scale(node: Node) -> float:
    return 2 * max(tensor.q.scale for tensor in node.inputs)


@dataclass(frozen=True, kw_only=True)
class Add(Fusing):
    code = "ADD"
    elementwise = True
    options_table = "AddOptions"
    sign: ClassVar[int] = 1

    pot_scale_int16: bool = False  # true would select another int16 kernel, on LiteRT alone

    def check(self, node: Node) -> None:
        if node.output.quantization:
            bits = ADD_HEADROOM_BITS[node.output.q.bits]
            fits = _common_scale(node) < 2**bits * node.output.q.scale
            node.require(fits, f"an output scale above 2**-{bits - 1} of its inputs'")

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        if not node.output.quantization:
            first, second = values
            return self.activate(node, first + second if self.sign > 0 else first - second)
        if len({tensor.q.scale for tensor in (*node.inputs, node.output)}) == 1:
            total = centered(node, 0, values[0]).add(centered(node, 1, values[1]), alpha=self.sign)
            return self.activate(node, to_output(node, total))  # what the code below comes to
        common, headroom = _common_scale(node), ADD_HEADROOM_BITS[node.output.q.bits]
        first, second = (
            rescaling(node.inputs[i].q.scale / common, None)(centered(node, i, x) << headroom)
            for i, x in enumerate(values)
        )
        multiplier = common / (2**headroom * node.output.q.scale)
        total = first.add(second, alpha=self.sign)
        return self.activate(node, rescaling(multiplier, node.output.q)(total))

    def expression(self, node: Node, *operands: Expression) -> Expression | None:
        combine = Expression.__add__ if self.sign > 0 else Expression.__sub__
        if not (q := node.output.quantization):
            return self.activate_int32(node, combine(*operands))
        terms, ends = less_zero_points(node, operands), (q.zero_point, self.limits(node))
        if all(tensor.q.scale == q.scale for tensor in node.inputs):
            return combine(*terms).to_levels(*ends)
        common, headroom = _common_scale(node), ADD_HEADROOM_BITS[q.bits]
        first, second = (
            (x * 2**headroom).rescale(tensor.q.scale / common)
            for x, tensor in zip(terms, node.inputs, strict=True)
        )
        return combine(first, second).rescale(common / (2**headroom * q.scale), *ends)


@dataclass(frozen=True, kw_only=True)
class Sub(Add):
    code = "SUB"
    options_table = "SubOptions"
    sign = -1
    int16_version = 5

    def version(self, node: Node) -> int:
        return max(super().version(node), 3 if len(node.output.shape) > 4 else 1)


@dataclass(frozen=True, kw_only=True)
class Mul(Fusing):
    code = "MUL"
    elementwise = True
    options_table = "MulOptions"
    int16_version = 4

    @staticmethod
    def multiplier(node: Node) -> float:
        return node.inputs[0].q.scale * node.inputs[1].q.scale / node.output.q.scale

    def version(self, node: Node) -> int:
        scales_up = node.output.quantization and self.multiplier(node) >= 1
        return max(super().version(node), 3 if scales_up else 1)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        if not node.output.quantization:
            return self.activate(node, values[0] * values[1])
        product = centered(node, 0, values[0]) * centered(node, 1, values[1])
        return self.activate(node, rescaling(self.multiplier(node), node.output.q)(product))

    def expression(self, node: Node, *operands: Expression) -> Expression | None:
        if not (q := node.output.quantization):
            return self.activate_int32(node, operands[0] * operands[1])
        first, second = less_zero_points(node, operands)
        return (first * second).rescale(self.multiplier(node), q.zero_point, self.limits(node))


@dataclass(frozen=True)
class Maximum(Operator):
    code = "MAXIMUM"
    elementwise = True
    int16_version = 4

    def version(self, node: Node) -> int:
        return max(super().version(node), 3 if len(node.output.shape) > 4 else 1)

    def check(self, node: Node) -> None:
        require_one_quantization(node, 2)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return torch.maximum(*values)

    def expression(self, node: Node, *operands: Expression) -> Expression | None:
        return operands[0].maximum(operands[1])


@dataclass(frozen=True)
class Minimum(Maximum):
    code = "MINIMUM"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return torch.minimum(*values)

    def expression(self, node: Node, *operands: Expression) -> Expression | None:
        return operands[0].minimum(operands[1])


@dataclass(frozen=True)
class Mean(Operator):
    """Inputs are the tensor and the axes. The division is folded into the multiplier."""

    code = "MEAN"
    host_inputs = (1,)
    options_table = "ReducerOptions"

    keep_dims: bool = False

    def operations(self, node: Node) -> int:
        return node.inputs[0].size

    def check(self, node: Node) -> None:
        node.require(node.inputs[0].size <= node.output.size * 2**23, "at most 2**23 terms")

    def count(self, node: Node) -> int:
        """Of the terms in each sum."""
        return node.inputs[0].size // node.output.size

    def sums(self, node: Node, x: torch.Tensor, axes: torch.Tensor) -> torch.Tensor:
        zero = self.count(node) * node.inputs[0].q.zero_point
        return x.sum(dim=axes.reshape(-1).tolist()) - zero

    def multiplier(self, node: Node) -> tuple[int, int]:
        """From the sums to the result, as a mantissa and an exponent."""
        mantissa, exponent = split_number(node.inputs[0].q.scale / node.output.q.scale)
        shift = min(31 + exponent, self.count(node).bit_length() - 1, 32)
        return (mantissa << shift) // self.count(node), exponent - shift

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return to_output(node, apply_multiplier(self.sums(node, *values), *self.multiplier(node)))

    def expression(self, node: Node, *operands: Expression) -> Expression | None:
        source, axes = node.inputs
        if axes.data is None or axes.data.flatten().tolist() not in ([-1], [len(source.shape) - 1]):
            return None
        return self.of_rows(node, operands[0], source.shape[-1])

    def of_rows(self, node: Node, x: Expression, width: int) -> Expression:
        sums, q = x.row_sums(width) - width * node.inputs[0].q.zero_point, node.output.q
        return sums.rescale(self.multiplier(node), q.zero_point, q.limits)


@dataclass(frozen=True)
class Sum(Mean):
    code = "SUM"
    int16_version = 2

    def multiplier(self, node: Node) -> tuple[int, int]:
        return split_number(node.inputs[0].q.scale / node.output.q.scale)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        if not node.output.quantization:
            return values[0].sum(dim=values[1].reshape(-1).tolist(), dtype=values[0].dtype)
        return super().run(node, *values)

    def of_rows(self, node: Node, x: Expression, width: int) -> Expression:
        if node.output.quantization:
            return super().of_rows(node, x, width)
        return x.row_sums(width).wrapped_to(torch.iinfo(getattr(torch, node.output.dtype)).bits)


@dataclass(frozen=True)
class ReduceMax(Mean):
    code = "REDUCE_MAX"

    def check(self, node: Node) -> None:
        require_one_quantization(node)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0].amax(values[1].reshape(-1).tolist())

    def of_rows(self, node: Node, x: Expression, width: int) -> Expression:
        return x.row_maxima(width)


@dataclass(frozen=True)
class ReduceMin(ReduceMax):
    code = "REDUCE_MIN"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0].amin(values[1].reshape(-1).tolist())

    def of_rows(self, node: Node, x: Expression, width: int) -> Expression:
        return ~(~x).row_maxima(width)


@dataclass(frozen=True)
class BatchMatMul(Operator):
    code = "BATCH_MATMUL"
    options_table = "BatchMatMulOptions"

    adj_y: bool = False  # whether the second input is stored transposed

    def operations(self, node: Node) -> int:
        return node.output.size * node.inputs[0].shape[-1]

    def check(self, node: Node) -> None:
        node.require(len(node.output.shape) <= 5, "at most five axes")

    def product(
        self, node: Node, a: torch.Tensor, b: torch.Tensor, rescale: Rescaling
    ) -> torch.Tensor:
        zeros, b = [tensor.q.zero_point for tensor in node.inputs], b.mT if self.adj_y else b
        return rescaled_product(a, zeros[0], b, zeros[1], rescale, node.output.shape)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        rounding = Rounding.SHORT if node.output.dtype == "int16" else Rounding.TWICE
        rescale = rescaling(Mul.multiplier(node), node.output.q, rounding)
        return self.product(node, values[0], values[1], rescale)
