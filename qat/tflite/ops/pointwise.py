"""Functions of one element whose output range is free."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from qat.kernels.expressions import Expression
from qat.numerics import functions, tables
from qat.numerics.fixed_point import (
    apply_multiplier,
    high_multiply,
    rescale,
    saturate,
    shift_right,
    split_number,
)
from qat.tflite.graph import Node, Operator
from qat.tflite.ops.common import centered, less_zero_points, to_output


@dataclass(frozen=True)
class Pointwise(Operator):
    elementwise = True
    int8_version = 1


@dataclass(frozen=True)
class Abs(Pointwise):
    code = "ABS"
    int8_version = 2

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        ratio = node.inputs[0].q.scale / node.output.q.scale
        return to_output(node, rescale(centered(node, 0, values[0]).abs(), ratio))

    def expression(self, node: Node, *operands: Expression) -> Expression | None:
        (x,), q = less_zero_points(node, operands), node.output.q
        size, ratio, ends = (
            x.maximum(0 - x),
            node.inputs[0].q.scale / q.scale,
            (q.zero_point, q.limits),
        )
        return size.to_levels(*ends) if ratio == 1 else size.rescale(ratio, *ends)


@dataclass(frozen=True)
class LeakyRelu(Pointwise):
    code = "LEAKY_RELU"
    options_table = "LeakyReluOptions"
    int16_version = 2

    alpha: float = 0.0

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        x, source, result = (
            centered(node, 0, values[0]),
            node.inputs[0].q.scale,
            node.output.q.scale,
        )
        below = rescale(x, source * float(np.float32(self.alpha)) / result)
        return to_output(node, rescale(x, source / result).where(x >= 0, below))


@dataclass(frozen=True)
class Prelu(Operator):
    """The second input holds the slopes."""

    code = "PRELU"
    int8_version = 1

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        source, slope, result = (t.q.scale for t in (*node.inputs, node.output))
        x = centered(node, 0, values[0])
        below = rescale(x * centered(node, 1, values[1]), source * slope / result)
        return to_output(node, rescale(x, source / result).where(x >= 0, below))


@dataclass(frozen=True)
class HardSwish(Pointwise):
    code = "HARD_SWISH"
    uses_multiplier_type = True

    def check(self, node: Node) -> None:
        if node.output.quantization:
            fits = node.inputs[0].q.scale < 128 * node.output.q.scale
            node.require(fits, "an output scale above 1/128 of its input's")
            fits = self.fits_its_shifts(node.inputs[0].q.scale, node.output.q.scale)
            node.require(fits, "an input scale of at least 2**-21, and 1/256 of its output's")

    @staticmethod
    def fits_its_shifts(source: float, result: float) -> bool:
        """The kernel shifts 16-bit words, and gives garbage for a shift of more."""
        return source >= max(result / 256, 2**-21)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return self.compute(node, values[0], shift_right, "trunc")

    def compute(
        self,
        node: Node,
        values: torch.Tensor,
        shifted: Callable[[torch.Tensor, int], torch.Tensor],
        product_rounding: str,
    ) -> torch.Tensor:
        real, x = node.target.multiplier_type, 128 * centered(node, 0, values).long()
        fine = real(node.inputs[0].q.scale / 128)

        def times(divisor: float, shift: Callable[[int], int]) -> tuple[torch.Tensor, int]:
            mantissa, exponent = split_number(float(fine / real(divisor)))
            short = min((mantissa + 2**15) >> 16, 2**15 - 1)
            return high_multiply(saturate(x << shift(exponent), 16), short, 16), exponent

        gate, exponent = times(3 / 32768, lambda exponent: max(exponent - 1, 0))
        gate = saturate(2 * gate, 16) if exponent > 0 else shifted(gate, -exponent)
        scaled, exponent = times(node.output.q.scale, lambda _: 0)
        product = (((gate + 2**15) >> 1) * scaled).div(2**15, rounding_mode=product_rounding)
        return to_output(node, shifted(product, -exponent))


@dataclass(frozen=True)
class Knotted(Pointwise):
    """For int16, LiteRT interpolates between 513 knots, which it computes as it loads the file."""

    def real_function(self, node: Node) -> Callable[[torch.Tensor], torch.Tensor]:
        raise NotImplementedError

    def knots(self, node: Node, **arithmetic: Any) -> torch.Tensor:
        scales = node.inputs[0].q.scale, node.output.q.scale
        return tables.int16_knots(self.real_function(node), *scales, **arithmetic)

    def run_int16(self, node: Node, x: torch.Tensor) -> torch.Tensor:
        scales = node.inputs[0].q.scale, node.output.q.scale
        return tables.look_up(tables.int16_table(self.real_function(node), *scales), x).short()


@dataclass(frozen=True)
class Rsqrt(Knotted):
    """A negative input fails the call, and zero gives the greatest output."""

    code = "RSQRT"
    uses_multiplier_type = True
    int8_version = 2

    def real_function(self, node: Node) -> Callable[[torch.Tensor], torch.Tensor]:
        return tables.rsqrt_onto(node.output.q.scale)

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        if node.output.dtype == "int8":
            return fixed_point_rsqrt(node, values[0])
        return self.run_int16(node, values[0])


def fixed_point_rsqrt(node: Node, values: torch.Tensor) -> torch.Tensor:
    real, x = node.target.multiplier_type, centered(node, 0, values).long()
    mantissa, exponent = functions.inverse_square_root(x)
    root = apply_multiplier(torch.ones_like(x), mantissa, exponent + 20)
    product = np.sqrt(real(node.inputs[0].q.scale)) * real(node.output.q.scale)
    mantissa_out, exponent_out = split_number(1 / float(product))
    levels = apply_multiplier(root, mantissa_out, exponent_out - 20)
    return to_output(node, levels.masked_fill(x == 0, 2**16))


@dataclass(frozen=True)
class Tabulated(Pointwise):
    """The reference kernel computes these by a table."""

    function: ClassVar[Any]  # from `tables`

    def operations(self, node: Node) -> int:
        return 64 * node.output.size

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        table = tables.int8_table(self.function, node.inputs[0].q, node.output.q)
        return tables.look_up(table, values[0])


@dataclass(frozen=True)
class Exp(Tabulated):
    code = "EXP"
    int8_version = 2
    function = staticmethod(tables.exp)


@dataclass(frozen=True)
class Log(Tabulated):
    code = "LOG"
    int8_version = 2
    function = staticmethod(tables.log)


@dataclass(frozen=True)
class Elu(Tabulated):
    code = "ELU"
    function = staticmethod(tables.elu)


@dataclass(frozen=True)
class Gelu(Tabulated, Knotted):
    code = "GELU"
    options_table = "GeluOptions"
    int8_version = 2
    int16_version = 1

    approximate: bool = False

    def real_function(self, node: Node) -> Callable[[torch.Tensor], torch.Tensor]:
        return tables.tanh_gelu if self.approximate else tables.gelu

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        if node.output.dtype == "int16":
            return self.run_int16(node, values[0])
        table = tables.int8_table(self.real_function(node), node.inputs[0].q, node.output.q)
        return tables.look_up(table, values[0])


@dataclass(frozen=True)
class Round(Pointwise):
    """Of float, with ties to even."""

    code = "ROUND"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0].round()


@dataclass(frozen=True)
class Div(Pointwise):
    """Of float."""

    code = "DIV"

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        return values[0] / values[1]


def _not_executed(code: str, **more: str) -> type[Operator]:
    return dataclass(frozen=True)(type(code.title(), (Operator,), {"code": code, **more}))


# Those that we only ever write in float.
FLOAT_ONLY: dict[str, type[Operator]] = {
    **{c: _not_executed(c) for c in ("SIN", "COS", "FLOOR", "CEIL", "SQRT", "POW", "FLOOR_MOD")},
    "CUMSUM": _not_executed("CUMSUM", options_table="CumsumOptions"),
    "ROUND": Round,
    "DIV": Div,
}
