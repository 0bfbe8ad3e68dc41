"""ReLU, and the activations whose output range the runtime fixes."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import torch

from qat.kernels.expressions import Expression
from qat.numerics import fixed_point, functions, tables
from qat.numerics.resident import resident
from qat.numerics.scales import INT16_MIN, QuantParams
from qat.tflite.graph import Node, Operator
from qat.tflite.ops.common import centered, to_output

PROBABILITY = QuantParams((1 / 256,), -128)
SIGNED_UNIT = QuantParams((1 / 128,), 0)
INT16_UNIT = QuantParams((2.0**-15,), bits=16)

# SOFTMAX aborts the process when a row's exponentials, the largest being 1, add up to this.
SOFTMAX_SUM_LIMIT = 512


@dataclass(frozen=True)
class Relu(Operator):
    code = "RELU"
    elementwise = True

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        ratio = node.inputs[0].q.scale / node.output.q.scale
        levels = fixed_point.rescale(centered(node, 0, values[0]), ratio)
        return to_output(node, levels.clamp(min=0))


@dataclass(frozen=True)
class FixedRange(Operator):
    output_quantization: ClassVar[QuantParams] = PROBABILITY

    def operations(self, node: Node) -> int:
        return 64 * node.output.size  # a conventional price for a transcendental function

    def check(self, node: Node) -> None:
        wanted = INT16_UNIT if node.inputs[0].dtype == "int16" else self.output_quantization
        node.require(node.output.quantization in (None, wanted), f"the output {wanted}")


@dataclass(frozen=True)
class Logistic(FixedRange):
    code = "LOGISTIC"
    elementwise = True
    function = staticmethod(tables.logistic)
    int16_table = staticmethod(tables.int16_logistic)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        source = node.inputs[0].q
        if source.bits == 16:
            table = self.int16_table(source.scale)
        else:
            table = tables.int8_table(self.function, source, node.output.q)
        return tables.look_up(table, values[0]).to(source.dtype)


@dataclass(frozen=True)
class Tanh(Logistic):
    code = "TANH"
    output_quantization = SIGNED_UNIT
    function = staticmethod(tables.tanh)
    int16_table = staticmethod(tables.int16_tanh)


@dataclass(frozen=True)
class Softmax(FixedRange):
    """Over the last axis."""

    code = "SOFTMAX"
    options_table = "SoftmaxOptions"

    beta: float = 1.0

    def check(self, node: Node) -> None:
        super().check(node)
        if node.output.quantization:
            node.require(self.beta * node.inputs[0].q.scale > 2**-26, "an input scale over 2**-26")

    def may_abort(self, node: Node) -> bool:
        return node.output.dtype == "int8" and node.output.shape[-1] >= SOFTMAX_SUM_LIMIT

    def terms(self, node: Node, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The exponentials, and each row's sum with 19 fraction bits."""
        below_peak = x.amax(dim=-1, keepdim=True).long() - x
        exponentials = resident(_exponentials(self, node.inputs[0].q.scale), x.device)[below_peak]
        return exponentials, fixed_point.shift_right(exponentials, 12).sum(dim=-1, keepdim=True)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        if node.output.dtype == "int16":
            return self.run_int16(node, values[0], float32_tables=False)
        exponentials, total = self.terms(node, values[0])
        bits = fixed_point.bit_length(total)
        reciprocal = functions.reciprocal_of_one_plus((total << 32 >> bits) - 2**31)
        shares = fixed_point.high_multiply(exponentials, reciprocal)
        return to_output(node, fixed_point.shift_right(shares, bits + 3))

    def run_int16(self, node: Node, x: torch.Tensor, float32_tables: bool) -> torch.Tensor:
        x, (exp, reciprocal) = x.long(), tables.int16_softmax(float32_tables)
        multiplier = self.beta * node.inputs[0].q.scale / (10 / 65535)
        scaled = fixed_point.rescale(x - x.amax(dim=-1, keepdim=True), multiplier)
        terms = tables.look_up(exp, fixed_point.saturate(scaled + 32767, 16))
        total = terms.sum(dim=-1, keepdim=True)
        bits = fixed_point.bit_length(total)
        fraction = fixed_point.saturate((((total << (31 - bits)) + 2**13) >> 14) - 98304, 16)
        shares = terms * tables.look_up(reciprocal, fraction) + (1 << (bits - 2))
        return to_output(node, shares >> (bits - 1))

    def expression(self, node: Node, *operands: Expression) -> Expression | None:
        (x,), width, q = operands, node.output.shape[-1], node.output.q
        peaks, scale = x.row_maxima(width).spread(width), node.inputs[0].q.scale
        if q.bits == 16:
            return self._int16_expression(x - peaks, width, scale)
        if self.may_abort(node):
            return None
        below_peak = peaks - x
        total = below_peak.look_up(_short_exponentials(self, scale), 0).row_sums(width)
        bits, exponentials = total.bit_length(), below_peak.look_up(_exponentials(self, scale), 0)
        shares = exponentials.high_multiply(
            reciprocal_of_half_sum(total.normalized(bits)).spread(width)
        )
        # The last bit is shifted out by a multiplier, which rounds it.
        return (shares >> (bits + 2).spread(width)).rescale(0.5, q.zero_point, q.limits)

    def _int16_expression(self, from_peak: Expression, width: int, scale: float) -> Expression:
        (exp, reciprocal), limits = tables.int16_softmax(False), INT16_UNIT.limits
        scaled = from_peak.rescale(self.beta * scale / (10 / 65535), 32767, limits)
        terms = scaled.look_up(exp, INT16_MIN)
        total = terms.row_sums(width)
        bits = total.bit_length()
        fraction = (total.normalized(bits) >> 13).rescale(0.5, -98304, limits)
        shares = terms * fraction.look_up(reciprocal, INT16_MIN).spread(width)
        return (shares >> (bits - 2).spread(width)).rescale(0.5, 0, limits)

    def scaled_distances(self, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
        """Each distance below the peak with 26 fraction bits, and whether the kernel keeps it."""
        distance = torch.arange(256, device="cpu")
        multiplier = min(self.beta * scale * 2**26, fixed_point.INT32_MAX)
        mantissa, exponent = fixed_point.split_number(multiplier)
        kept = distance <= (31 * 2**26) >> exponent
        return fixed_point.apply_multiplier(-distance * kept, mantissa, exponent), kept


@functools.lru_cache(maxsize=256)
def _exponentials(softmax: Softmax, scale: float) -> torch.Tensor:
    scaled, kept = softmax.scaled_distances(scale)
    return functions.exp_of_negative(scaled, 5) * kept


@functools.lru_cache(maxsize=256)
def _short_exponentials(softmax: Softmax, scale: float) -> torch.Tensor:
    return fixed_point.shift_right(_exponentials(softmax, scale), 12)


def reciprocal_of_half_sum(half: Expression) -> Expression:
    """`functions.reciprocal_of_one_plus(a)`, from (1 + a) / 2. Only its last step can saturate."""
    x = half.high_multiply(round(-8 / 17 * 2**31)) + round(12 / 17 * 2**31)
    for _ in range(3):
        x += x.high_multiply(2**29 - half.high_multiply(x)) * 4
    return x + x.minimum(fixed_point.INT32_MAX - x)


@dataclass(frozen=True)
class LogSoftmax(FixedRange):
    """Over the last axis."""

    code = "LOG_SOFTMAX"
    output_quantization = QuantParams((1 / 16,), 127)

    def check(self, node: Node) -> None:
        super().check(node)
        if node.output.quantization:
            node.require(node.inputs[0].q.scale > 2**-26, "an input scale over 2**-26")

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        (x,), softmax = values, Softmax()
        below_peak = x.amax(dim=-1, keepdim=True).long() - x
        scaled, kept = (
            t.to(x.device)[below_peak] for t in softmax.scaled_distances(node.inputs[0].q.scale)
        )
        total = softmax.terms(node, x)[1].clamp(max=fixed_point.INT32_MAX)
        levels = fixed_point.shift_right(scaled - functions.log_of_sum(total), 22)
        return to_output(node, levels.where(kept, -255))


@dataclass(frozen=True)
class L2Normalization(FixedRange):
    """Over the last axis."""

    code = "L2_NORMALIZATION"
    options_table = "L2NormOptions"
    output_quantization = SIGNED_UNIT

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x = centered(node, 0, values[0]).long()
        mantissa, exponent = functions.inverse_square_root(x.square().sum(-1, keepdim=True))
        return to_output(node, fixed_point.apply_multiplier(x, mantissa, exponent + 7))
