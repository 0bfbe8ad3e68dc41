"""Steps on plain int32 tensors, for targets whose int16 kernels are slow.

LiteRT's int32 kernels round nothing, so they are the same on every processor, and its compiler has
vectorized them. They do not saturate either: each caller bounds its own values.
"""

import math
from dataclasses import dataclass

import torch

from qat.numerics.fixed_point import INT32_MAX
from qat.numerics.scales import WHOLE_INT16, QuantParams
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator, Tensor
from qat.tflite.ops.common import Activation

Operand = Tensor | torch.Tensor | int  # a constant lies along the last axis

_LEAST_ROOT = 4
_HALF_TANGENT_ERROR = 1.03


def has_slow_int16(builder: Builder) -> bool:
    return builder.target.is_slow(ops.Mul.code, "int16")


@dataclass
class Int32:
    builder: Builder

    def _tensor(self, x: Operand) -> Tensor:
        if isinstance(x, Tensor):
            return x
        values = torch.as_tensor(x, device="cpu").reshape(-1)
        assert values.abs().max() <= INT32_MAX
        return self.builder.constant(f"{self.builder.scope}/integers", values.int())

    def emit(self, operator: Operator, *operands: Operand) -> Tensor:
        inputs = list(map(self._tensor, operands))
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in inputs))
        return self._add(operator, inputs, tuple(shape))

    def _add(self, operator: Operator, inputs: list[Tensor], shape: tuple[int, ...]) -> Tensor:
        name = f"{self.builder.scope}/{operator.code.lower()}"
        output = self.builder.tensor(name, shape, None, "int32")
        return self.builder.add(operator, inputs, [output]).output

    def plus(self, a: Operand, b: Operand) -> Tensor:
        return self.emit(ops.Add(), a, b)

    def minus(self, a: Operand, b: Operand) -> Tensor:
        return self.emit(ops.Sub(), a, b)

    def excess(self, a: Operand, b: Operand) -> Tensor:
        """`max(a - b, 0)`. A MAXIMUM that broadcasts takes ten times as long."""
        return self.emit(ops.Sub(fused_activation_function=int(Activation.RELU)), a, b)

    def times(self, a: Operand, b: Operand) -> Tensor:
        return self.emit(ops.Mul(), a, b)

    def over(self, a: Operand, b: Operand) -> Tensor:
        """Rounded down. It is slow, so it is for one number a row."""
        return self.emit(ops.FloorDiv(), a, b)

    def reduce(self, kind: type[ops.Mean], x: Tensor) -> Tensor:
        axes = self.builder.indices("axes", [len(x.shape) - 1])
        return self._add(kind(True), [x, axes], (*x.shape[:-1], 1))

    def mean(self, x: Tensor) -> Tensor:
        count = x.shape[-1]
        return self.over(self.plus(self.reduce(ops.Sum, x), count // 2), count)

    def over_root(self, numerator: int, x: Tensor) -> Tensor:
        """`numerator / sqrt(x)`, for one number a row that is at least 16.

        The root is the lowest of a few tangents, which one step of Newton's brings within 0.05%.
        """
        count = math.ceil(math.log2(math.sqrt(INT32_MAX) / _LEAST_ROOT)) + 1
        roots = _LEAST_ROOT * 2.0 ** torch.arange(count, device="cpu")
        slopes, offsets = (2 * _HALF_TANGENT_ERROR * roots), roots / 2 / _HALF_TANGENT_ERROR
        rough = self.reduce(ops.ReduceMin, self.plus(self.over(x, slopes.round()), offsets.round()))
        twice = self.plus(self.over(x, rough), rough)
        return self.over(self.plus(rough, 2 * numerator), twice)

    def high_bytes(self, x: Tensor, shift: int, q: QuantParams) -> Tensor:
        """`x >> shift`, which must fit `q`."""
        output = self.builder.tensor(self.builder.scope, x.shape, q)
        return self.builder.add(ops.ShiftedCast(shift), [x], [output]).output

    def high_half(self, x: Tensor) -> Tensor:
        """`x / 2**16`, rounded."""
        halves = self.high_bytes(self.plus(x, 2**15), 16, WHOLE_INT16)
        return self.builder.raw(halves)
