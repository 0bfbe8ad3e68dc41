"""`prepare`, `calibrate` and `freeze`."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from qat.batches import as_arguments, each_batch
from qat.checks.signal import check_signal
from qat.config import Config
from qat.errors import QatError, QatWarning
from qat.intercept.forward import evaluating
from qat.model.install import install, prepared_state, unwrapped
from qat.model.sharded import with_whole_weights
from qat.quantizers.calibration import Calibration

Model = TypeVar("Model", bound=nn.Module)


def prepare(model: Model, example_inputs: Any = None, config: Config | None = None) -> Model:
    """Make a model quantization-aware, in place.

    Its class, attributes, parameters and `state_dict` keys stay. `train()` then rounds in float,
    and `eval()` runs the file's integer ops.

    Args:
        model: A float model, or a wrapper such as `DistributedDataParallel` around one.
        example_inputs: Arguments to trace `forward` with. They give structure, never ranges.
            Without them, the model is traced, and may be refused, on its first call.
        config: The settings. The default is `Config()`.

    Returns:
        The same `model`.

    Raises:
        QatError: The model is already prepared, a rule matches nothing, or an op cannot be
            quantized. The model is then as it was.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 4), nn.ReLU())
        >>> qat.prepare(model, torch.randn(1, 8), qat.Config(target="portable")) is model
        True
        >>> model(torch.randn(16, 8)).sum().backward()  # train as usual
    """
    if not isinstance(model, nn.Module):
        raise QatError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if isinstance(example_inputs, Config):
        raise QatError("the second argument is example_inputs. Pass the Config as config=.")
    if not isinstance(config, (Config, type(None))):
        raise QatError(f"config must be a qat.Config, not {type(config).__name__}")
    example = None if example_inputs is None else as_arguments(example_inputs)
    install(unwrapped(model), config or Config(), example)
    return model


@with_whole_weights
def calibrate(model: nn.Module, batches: Iterable[Any], *, check: bool = True) -> None:
    """Set each range from what the float model reaches on all the batches.

    Followed by `export`, it is post-training quantization. Weights, batch-norm statistics and the
    model's mode do not change.

    Args:
        model: A prepared model.
        batches: An iterable of real batches, which is read once.
        check: Whether to look for layers that lose the signal on the last batches. See
            docs/checks.md.

    Raises:
        QatError: The model is not prepared or cannot be quantized, or no batch has finite values.

    Warns:
        QatWarning: A layer loses the signal.

    Example:
        >>> model = qat.prepare(nn.Linear(8, 2))
        >>> qat.calibrate(model, [torch.randn(16, 8) for _ in range(4)])
        >>> model.eval()(torch.randn(1, 8)).shape  # computed in integers
        torch.Size([1, 2])
    """
    prepared = prepared_state(model)
    before = prepared.observed.recent.total
    calibration = prepared.calibration = Calibration(prepared.observer)
    try:
        with torch.no_grad(), evaluating(prepared.model):
            for arguments in each_batch(prepared, batches):
                prepared.model(*arguments.args, **arguments.kwargs)
    finally:
        prepared.calibration = None
    calibration.apply()
    if check:
        recent = prepared.observed.recent
        for message in check_signal(prepared, recent.calls[: recent.total - before], None).warnings:
            warnings.warn(message, QatWarning, stacklevel=3)


def freeze(model: nn.Module, ranges: bool = True, batch_norm: bool = True) -> None:
    """Stop the updates of ranges and of batch-norm statistics, for the last epochs.

    It outlasts `model.train()` and is kept in checkpoints. Passing False starts updates again.

    Args:
        model: A prepared model.
        ranges: Whether the ranges stay as they are.
        batch_norm: Whether batch norms use their running statistics, and leave them as they are.

    Raises:
        QatError: The model is not prepared.

    Example:
        >>> model = qat.prepare(nn.Linear(8, 2))
        >>> qat.calibrate(model, [torch.rand(16, 8)])
        >>> qat.freeze(model)
        >>> _ = model.train()(100 * torch.rand(16, 8))  # is clipped, and moves no range
        >>> round(qat.summary(model).layers[0].high)
        1
    """
    prepared = prepared_state(model)
    prepared.observer.freeze(bool(ranges))
    prepared.norm_frozen = bool(batch_norm)
    if ranges:
        prepared.follower = None
