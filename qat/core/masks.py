"""What the ops that apply an attention mask share with the planner and with export."""

from enum import Enum
from typing import NamedTuple, Protocol

from torch import Tensor

from qat.numerics.scales import QuantParams
from qat.tflite import graph
from qat.tflite.builder import Builder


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


class ConstantMasks(NamedTuple):
    """The `MaskInputs` of `eval()`, which has every mask's values."""

    builder: Builder

    def is_constant(self, x: Tensor) -> bool:
        return True

    def lower(self, x: Tensor, q: QuantParams | None) -> graph.Tensor:
        real = compact(x).float().cpu()
        return self.builder.constant("mask", q.quantize(real) if q else real, q)


def compact(x: Tensor, kept: tuple[int, ...] = ()) -> Tensor:
    """The least tensor that broadcasts to `x`, and has all of the `kept` axes."""
    for axis in range(x.dim()):
        if axis not in kept and x.shape[axis] > 1:
            first = x.narrow(axis, 0, 1)
            x = first if x.stride(axis) == 0 or (x == first).all() else x
    return x
