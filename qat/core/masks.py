"""What the ops that apply an attention mask share with the planner and with export."""

import math
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from qat.numerics.scales import QuantParams
from qat.tflite import graph
from qat.tflite.builder import Builder
from qat.tflite.layout import Shape, Value
from qat.tflite.ops.movement import BroadcastTo


class Intent(Enum):
    """How plainly an operand is meant as a mask or a bias of scores."""

    PLAIN = "it can be nothing else"
    WIDE = "before a softmax, since a range that held it would leave the scores few levels"
    FOLLOWING = "only between another mask and the softmax"


class MaskInputs(Protocol):
    """The tensors that a file computes from the masks among its arguments."""

    def is_constant(self, x: Tensor) -> bool: ...

    def lower(self, x: Tensor, q: QuantParams | None) -> graph.Tensor:
        """A tensor of the file that broadcasts to `x`, with as many axes."""

    def value(self, x: Tensor, kind: QuantParams | str) -> Value:
        """All of `x`, quantized or as a plain type."""

    def least(self, x: Tensor, dtype: str) -> graph.Tensor:
        """As `lower`, for a plain type."""

    def least_shape(self, x: Tensor) -> Shape:
        """With 1 for each axis along which `x` cannot vary."""

    def needs_table(self, x: Tensor) -> bool:
        """Whether the file has `x` as int32, and not as a constant or a choice between two."""

    def levels(self, x: Tensor, q: QuantParams) -> graph.Tensor:
        """As `lower`, for integers that are stored as they are."""


class ConstantMasks(NamedTuple):
    """The `MaskInputs` of `eval()`, which has every mask's values."""

    builder: Builder

    def is_constant(self, x: Tensor) -> bool:
        return True

    def lower(self, x: Tensor, q: QuantParams | None) -> graph.Tensor:
        real = compact(x).float().cpu()
        return self.builder.constant("mask", q.quantize(real) if q else real, q)

    def value(self, x: Tensor, kind: QuantParams | str) -> Value:
        least = self.least(x, kind) if isinstance(kind, str) else self.lower(x, kind)
        return spread(self.builder, least, x.shape)

    def least(self, x: Tensor, dtype: str) -> graph.Tensor:
        return self.builder.constant("mask", compact(x).to("cpu", getattr(torch, dtype)))

    def least_shape(self, x: Tensor) -> Shape:
        return tuple(compact(x).shape)

    def needs_table(self, x: Tensor) -> bool:
        return False

    def levels(self, x: Tensor, q: QuantParams) -> graph.Tensor:
        return self.builder.constant("mask", compact(x).to("cpu", q.dtype), q)


def compact(x: Tensor, kept: tuple[int, ...] = ()) -> Tensor:
    """The least tensor that broadcasts to `x`, and has all of the `kept` axes."""
    for axis in range(x.dim()):
        if axis not in kept and x.shape[axis] > 1:
            first = x.narrow(axis, 0, 1)
            x = first if x.stride(axis) == 0 or (x == first).all() else x
    return x


def spread(builder: Builder, x: graph.Tensor, shape: Sequence[int]) -> Value:
    """`x` broadcast to a shape with as many axes, or with none."""
    stored: Shape = tuple(shape) or (1,)
    if x.size == math.prod(stored):
        return Value.stored(builder.reshape(x, stored)).reshaped(shape)
    whole = builder.tensor(f"{builder.scope}/broadcast_to", stored, x.quantization, x.dtype)
    if x.data is None:
        builder.add(BroadcastTo(), [x, builder.indices("shape", stored)], [whole])
    else:
        whole.data = x.data.expand(stored)
    return Value.stored(whole)
