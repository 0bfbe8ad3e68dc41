"""An attention mask as export hands it to the op that applies it."""

from typing import NamedTuple

from torch import Tensor

from qat.tflite import graph


class Choice(NamedTuple):
    """A mask that the file computes: one of two constants, by a tensor of truth values."""

    condition: graph.Tensor
    if_true: Tensor
    if_false: Tensor


def compact(x: Tensor) -> Tensor:
    """The least tensor that broadcasts to `x`."""
    for axis in range(x.dim()):
        x = first if (x == (first := x.narrow(axis, 0, 1))).all() else x
    return x
