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
    """Make `model` quantization-aware, in place, and return it.

    Its class, attributes, parameters and `state_dict` keys stay. `example_inputs` is a tensor, a
    tuple of arguments or a dict of keyword arguments; it gives structure, never ranges. Without
    it, the model is traced, and may be refused, on its first call.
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
    """Set each range from what the float model reaches on all of `batches`.

    Weights, batch-norm statistics and the model's mode do not change. A batch is a tensor, a tuple
    or a dict; labels that `forward` does not take are left out. A layer that loses the signal on
    the last batches gets a `QatWarning`, unless `check` is False.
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
    """Stop updates of the ranges and of batch-norm statistics, for the last epochs.

    It outlasts `model.train()` and is kept in checkpoints. Passing False starts updates again.
    """
    prepared = prepared_state(model)
    prepared.observer.freeze(bool(ranges))
    prepared.norm_frozen = bool(batch_norm)
    if ranges:
        prepared.follower = None
