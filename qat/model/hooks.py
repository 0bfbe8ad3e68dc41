"""The hooks by which `state_dict` and `load_state_dict` include the quantizer state."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qat.errors import QatError, QatWarning
from qat.model import checkpoint
from qat.model.loaded_ranges import LoadedRanges
from qat.model.prepared import Prepared, own_state
from qat.model.snapshot import snapshot_tensors
from qat.pickling import pickled_as
from qat.quantizers.learned_scales import PARAMETER
from qat.torch_compat.modules import refuses_unmatched_keys


@pickled_as("save_state")
def save_state(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    if prepared := own_state(module):
        state_dict.pop(prefix + PARAMETER, None)  # its entries are stored by name
        entries = checkpoint.encode(prepared.stored(), prepared.device())
        state_dict.update({prefix + checkpoint.PREFIX + key: x for key, x in entries.items()})


@pickled_as("load_state")
def load_state(
    module: nn.Module,
    state_dict: dict[str, Any],
    prefix: str,
    _metadata: Any,
    _strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """It runs before any weight is copied, so an error or a warning here has changed nothing."""
    if not (prepared := own_state(module)):
        return
    prepared.catch_up()
    prepared.observed.eval_training.forget()
    start, prepared.undo_refused_load = prefix + checkpoint.PREFIX, None
    keys = [key for key in state_dict if key.startswith(start)]
    names = [prefix + name for name, _ in module.named_parameters() if name != PARAMETER]
    observer, stored = prepared.observer, None
    if keys:
        stored = checkpoint.decode({key.removeprefix(start): state_dict.pop(key) for key in keys})
    elif names and all(name in state_dict for name in names):
        # A float checkpoint: the ranges describe weights that are about to be replaced.
        stored = checkpoint.Stored({}, {}, observer.is_frozen, prepared.norm_frozen)
    if stored is not None:
        stored, loaded = fit_stored(prepared, stored)
        if observer.learned:
            state_dict[prefix + PARAMETER] = observer.learned.as_tensor(stored.learned)

    # PyTorch copies what fits before it refuses the rest. Only then is a copy worth its memory.
    if missing or unexpected or errors or not _fits(module, state_dict, prefix):
        undo = _snapshot(prepared)

        def undo_if_refused() -> None:
            if errors or ((missing or unexpected) and refuses_unmatched_keys(finish_load)):
                undo()

        prepared.undo_refused_load = undo_if_refused
    if stored is not None:
        prepared.restore(stored, loaded)


@pickled_as("mark_loaded")
def finish_load(module: nn.Module, _: Any) -> None:
    if not (prepared := own_state(module)):
        return
    undo_if_refused, prepared.undo_refused_load = prepared.undo_refused_load, None
    if prepared.follower:  # loaded weights came with their ranges, and are no update of an average
        prepared.follower.mark(module)
    if undo_if_refused is not None:
        undo_if_refused()


def fit_stored(
    prepared: Prepared, stored: checkpoint.Stored
) -> tuple[checkpoint.Stored, LoadedRanges]:
    """What to restore. It raises or warns of anything that does not suit the model."""
    if stored.learned and not prepared.observer.learned:
        raise QatError(
            "the checkpoint has learned scales. Prepare the model with range_estimator='learned'."
        )
    if stored.config and (changes := checkpoint.config_changes(stored.config, prepared.config)):
        warnings.warn(
            f"the checkpoint was saved with another Config: {'; '.join(changes)}. This model keeps "
            "its own, so eval() will differ. To resume, prepare it with the checkpoint's settings.",
            QatWarning,
            stacklevel=2,
        )
    if prepared.observer.learned:  # only a plan can rename the scales of version 1
        prepared.replan()
    loaded = LoadedRanges(stored.is_single_path, is_checked=False, is_stored=True)
    return loaded.fit(stored, prepared.plans(), prepared.modules), loaded


def _fits(module: nn.Module, state_dict: Mapping[str, Any], prefix: str) -> bool:
    """Whether the keys and shapes are the model's own."""
    own = module.state_dict(prefix=prefix, keep_vars=True)
    own = {key: x for key, x in own.items() if not key.startswith(prefix + checkpoint.PREFIX)}
    given = {key for key in state_dict if key.startswith(prefix)} - {prefix + PARAMETER}
    return given == own.keys() and all(
        not isinstance(x, Tensor)
        or nn.parameter.is_lazy(x)
        or x.shape == getattr(state_dict[key], "shape", None)
        for key, x in own.items()
    )


def _snapshot(prepared: Prepared) -> Callable[[], None]:
    undo_tensors, stored, loaded = (
        snapshot_tensors(prepared.model),
        prepared.stored(),
        prepared.loaded,
    )
    ranges, learned = ({k: x.clone() for k, x in part.items()} for part in stored[:2])
    trained = [(history, history.is_trained) for history in prepared.histories()]

    def undo() -> None:
        with torch.no_grad():
            undo_tensors()
        prepared.restore(stored._replace(ranges=ranges, learned=learned), loaded)
        for history, is_trained in trained:
            history.is_trained = is_trained
        if prepared.follower:
            prepared.follower.mark(prepared.model)

    return undo
