"""PyTorch's modules, each prepared as a model of its own."""

from typing import Any

from torch import Tensor, nn

from qat.config import Config
from qat.plan.install import install


class SelfPrepared(nn.Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        install(self, Config(), by_hand=True)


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
