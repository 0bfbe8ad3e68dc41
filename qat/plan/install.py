"""Putting the state on a model, and finding it again."""

from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from qat.config import Config, assign_rules
from qat.errors import QatError
from qat.plan import checkpoint
from qat.plan.distributed import refuse_replicas
from qat.plan.learning import PARAMETER, Learned
from qat.plan.prepared import Prepared, owner_of, scope_of
from qat.plan.scope import Arguments

_SHADOWED = ("forward", "_qat")
_WRAPPERS = nn.parallel.DistributedDataParallel, nn.DataParallel, AveragedModel


def install(
    model: nn.Module, config: Config, example: Arguments | None = None, by_hand: bool = False
) -> None:
    """Prepare `model`, or raise and leave it exactly as it was."""
    assign_rules(config, dict(model.named_modules()))
    learns = config.range_estimator == "learned"
    if learns and example is None:
        raise QatError(
            "range_estimator='learned' needs example_inputs, so that its parameter exists before "
            "the optimizer is made"
        )
    previous = scope_of(model)
    before = [(m, {k: vars(m)[k] for k in _SHADOWED if k in vars(m)}) for m in model.modules()]
    prepared = Prepared(model, config, by_hand)
    prepared.attach()
    try:
        if example is not None:
            plan = prepared.plan_for(example)
    except BaseException:
        for module, attributes in before:
            for key in _SHADOWED:
                del vars(module)[key]
            vars(module).update(attributes)
        raise
    if learns:
        learned = prepared.ranges.learned = Learned(plan.learnable_names, model._parameters)
        zeros = torch.zeros(len(learned.places), device=prepared.device())
        model.register_parameter(PARAMETER, nn.Parameter(zeros))
    if previous is None:
        model.register_state_dict_post_hook(save_state)
        model.register_load_state_dict_pre_hook(load_state)
        model.register_load_state_dict_post_hook(mark_loaded)
        vars(model)["_replicate_for_data_parallel"] = refuse_replicas


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile`, DDP and the like."""
    inner = model.module if isinstance(model, _WRAPPERS) else model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def prepared_state(model: nn.Module) -> Prepared:
    """The state of a prepared model, which may be wrapped."""
    if not isinstance(model, nn.Module):
        raise QatError(f"expected a torch.nn.Module, not {type(model).__name__}")
    scope = scope_of(unwrapped(model))
    if scope is None:
        raise QatError("the model is not prepared. Call qat.prepare(model) before training it.")
    if scope.path:
        raise QatError(f"this is module {scope.path!r} of a prepared model. Pass the whole model.")
    owner_of(scope).catch_up()
    return owner_of(scope)


def _own_state(module: nn.Module) -> Prepared | None:
    """None for a `qat.nn` module that has since become part of a prepared model."""
    scope = scope_of(module)
    return owner_of(scope) if scope and owner_of(scope).model is module else None


# Pickled models name these hooks.


def save_state(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    if prepared := _own_state(module):
        start = prefix + checkpoint.PREFIX
        state_dict.pop(prefix + PARAMETER, None)  # its entries are stored by name
        state_dict.update({start + key: value for key, value in prepared.stored().items()})


def load_state(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    if not (prepared := _own_state(module)):
        return
    start = prefix + checkpoint.PREFIX
    keys = [key for key in state_dict if key.startswith(start)]
    names = [prefix + name for name, _ in module.named_parameters() if name != PARAMETER]
    if keys:
        stored = checkpoint.decode({k.removeprefix(start): state_dict.pop(k) for k in keys})
    elif names and all(name in state_dict for name in names):
        # A float checkpoint: the ranges describe weights that are about to be replaced.
        stored = checkpoint.Stored({}, prepared.ranges_frozen, prepared.norm_frozen)
    else:
        return
    if learned := prepared.ranges.learned:
        state_dict[prefix + PARAMETER] = learned.as_tensor(stored.learned)
    elif stored.learned:
        raise QatError(
            "the checkpoint has learned steps. Prepare the model with range_estimator='learned'."
        )
    prepared.restore(stored)


def mark_loaded(module: nn.Module, _: Any) -> None:
    """Loaded weights came with their own ranges, so they are no update of an average."""
    if (prepared := _own_state(module)) and prepared.follower:
        prepared.follower.mark(module)
