"""PyTorch's modules, each prepared as a model of its own."""

import importlib
from typing import Any, SupportsIndex

from torch import Tensor, nn

from qat.config import Config
from qat.model.install import install
from qat.pickling import pickled_as


class SelfPrepared(nn.Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        install(self, Config(), by_hand=True)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced, name = super().__reduce_ex__(protocol), type(self).__name__
        is_ours = type(self).__module__.startswith("qat.nn.")
        return (new_module, (name,), *reduced[2:]) if is_ours else reduced


@pickled_as("new_module")
def new_module(name: str) -> nn.Module:
    """An empty `qat.nn` module, for a pickle to fill."""
    return object.__new__(getattr(importlib.import_module("qat.nn"), name))


class FakeQuantize(SelfPrepared):
    """Rounds a tensor to int8 over its observed range.

    Inside a prepared model it adds nothing, since every tensor there is already rounded.
    """

    def forward(self, input: Tensor) -> Tensor:
        return input


class Linear(SelfPrepared, nn.Linear):
    """`torch.nn.Linear` with int8 input, weights and output."""


class Conv1d(SelfPrepared, nn.Conv1d):
    """`torch.nn.Conv1d` with int8 input, weights and output."""


class Conv2d(SelfPrepared, nn.Conv2d):
    """`torch.nn.Conv2d` with int8 input, weights and output."""


class Sigmoid(SelfPrepared, nn.Sigmoid):
    """`torch.nn.Sigmoid` with int8 input, and output in steps of 1/256."""


class Tanh(SelfPrepared, nn.Tanh):
    """`torch.nn.Tanh` with int8 input, and output in steps of 1/128."""


class Softmax(SelfPrepared, nn.Softmax):
    """`torch.nn.Softmax` with int8 input, and output in steps of 1/256."""
