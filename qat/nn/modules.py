"""PyTorch's modules, each prepared as a model of its own."""

import importlib
from typing import Any, SupportsIndex

from torch import Tensor, nn

from qat.config import Config
from qat.errors import QatError
from qat.model.install import install
from qat.model.own_configs import HAS_CONFIG
from qat.pickling import pickled_as


class SelfPrepared(nn.Module):
    def __init__(self, *args: Any, config: Config | None = None, **kwargs: Any) -> None:
        if not isinstance(config, (Config, type(None))):
            raise QatError(f"config must be a qat.Config, not {type(config).__name__}")
        if any(isinstance(each, Config) for each in args):  # it would pass for `bias=True`
            raise QatError("a qat.nn module takes its Config by keyword. Pass it as config=.")
        super().__init__(*args, **kwargs)
        install(self, config or Config(), by_hand=True)
        if config is not None:
            setattr(self, HAS_CONFIG, True)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced, name = super().__reduce_ex__(protocol), type(self).__name__
        is_ours = type(self).__module__.startswith("qat.nn.")
        return (new_module, (name,), *reduced[2:]) if is_ours else reduced


@pickled_as("new_module")
def new_module(name: str) -> nn.Module:
    """An empty `qat.nn` module, for a pickle to fill."""
    return object.__new__(getattr(importlib.import_module("qat.nn"), name))


class FakeQuantize(SelfPrepared):
    """Rounds a tensor over its observed range.

    Inside a prepared model it adds nothing, since every tensor there is already rounded.

    Args:
        *args, **kwargs: It takes none.
        config: Its settings, as for `qat.prepare`.

    Returns:
        A call gives the rounded values, in float.

    Raises:
        QatError: The `config` is not valid for it.

    Example:
        >>> rounding = qat.nn.FakeQuantize()
        >>> qat.calibrate(rounding, [torch.tensor([0.0, 255.0])])
        >>> rounding.eval()(torch.tensor([0.4, 7.6, 300.0]))
        tensor([  0.,   8., 255.])
    """

    def forward(self, input: Tensor) -> Tensor:
        return input


class Linear(SelfPrepared, nn.Linear):
    """`torch.nn.Linear` with quantized input, weights and output.

    Args:
        *args, **kwargs: Those of `torch.nn.Linear`.
        config: Its settings, as for `qat.prepare`.

    Returns:
        A call gives what PyTorch's does, rounded.

    Raises:
        QatError: The `config` is not valid for it.

    Example:
        >>> layer = qat.nn.Linear(8, 2, config=qat.Config(activations="int16"))
        >>> layer(torch.randn(16, 8)).shape
        torch.Size([16, 2])
    """


class Conv1d(SelfPrepared, nn.Conv1d):
    """`torch.nn.Conv1d` with quantized input, weights and output.

    Args:
        *args, **kwargs: Those of `torch.nn.Conv1d`.
        config: Its settings, as for `qat.prepare`.

    Returns:
        A call gives what PyTorch's does, rounded.

    Raises:
        QatError: The `config` is not valid for it.

    Example:
        >>> qat.nn.Conv1d(4, 8, 3)(torch.randn(2, 4, 10)).shape
        torch.Size([2, 8, 8])
    """


class Conv2d(SelfPrepared, nn.Conv2d):
    """`torch.nn.Conv2d` with quantized input, weights and output.

    Args:
        *args, **kwargs: Those of `torch.nn.Conv2d`.
        config: Its settings, as for `qat.prepare`.

    Returns:
        A call gives what PyTorch's does, rounded.

    Raises:
        QatError: The `config` is not valid for it.

    Example:
        >>> layer = qat.nn.Conv2d(3, 8, 3, padding=1, config=qat.Config(weights="int4"))
        >>> layer(torch.randn(2, 3, 6, 6)).shape
        torch.Size([2, 8, 6, 6])
    """


class Sigmoid(SelfPrepared, nn.Sigmoid):
    """`torch.nn.Sigmoid` with quantized input. Its int8 output is in steps of 1/256.

    Args:
        *args, **kwargs: Those of `torch.nn.Sigmoid`.
        config: Its settings, as for `qat.prepare`.

    Returns:
        A call gives what PyTorch's does, rounded.

    Raises:
        QatError: The `config` is not valid for it.

    Example:
        >>> steps = 256 * qat.nn.Sigmoid()(torch.randn(2, 4))
        >>> steps.equal(steps.round())
        True
    """


class Tanh(SelfPrepared, nn.Tanh):
    """`torch.nn.Tanh` with quantized input. Its int8 output is in steps of 1/128.

    Args:
        *args, **kwargs: Those of `torch.nn.Tanh`.
        config: Its settings, as for `qat.prepare`.

    Returns:
        A call gives what PyTorch's does, rounded.

    Raises:
        QatError: The `config` is not valid for it.

    Example:
        >>> steps = 128 * qat.nn.Tanh()(torch.randn(2, 4))
        >>> steps.equal(steps.round())
        True
    """


class Softmax(SelfPrepared, nn.Softmax):
    """`torch.nn.Softmax` with quantized input. Its int8 output is in steps of 1/256.

    Args:
        *args, **kwargs: Those of `torch.nn.Softmax`.
        config: Its settings, as for `qat.prepare`.

    Returns:
        A call gives what PyTorch's does, rounded.

    Raises:
        QatError: The `config` is not valid for it.

    Example:
        >>> steps = 256 * qat.nn.Softmax(dim=-1)(torch.randn(2, 4))
        >>> steps.equal(steps.round())
        True
    """
