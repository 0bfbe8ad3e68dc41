"""Putting the state on a model, and finding it again."""

from typing import NoReturn

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from qat.config import Config, assign_rules
from qat.errors import QatError
from qat.graph.passes.given_ranges import check_input_names
from qat.intercept.forward import Arguments
from qat.model import hooks, version_1
from qat.model.loss_calls import for_prediction
from qat.model.prepared import Prepared, own_state
from qat.model.pretrained import saved_state
from qat.model.replaced_forward import patch_again
from qat.model.sharing import PATCHED
from qat.model.state import patched_forward, refuse_torchscript
from qat.pickling import pickled_as
from qat.quantizers.learned_scales import PARAMETER, LearnedScales
from qat.torch_compat.modules import child_table, compiled_module, on_replication, parameter_table

_WRAPPERS = nn.parallel.DistributedDataParallel, nn.DataParallel, AveragedModel


def install(
    model: nn.Module, config: Config, example: Arguments | None = None, by_hand: bool = False
) -> None:
    """Prepare `model`, or raise and leave it exactly as it was."""
    refuse_torchscript(model)
    assign_rules(config, dict(model.named_modules()))
    prepared = Prepared(model, config, by_hand)
    if prepared.observer.learns_scales and example is None:
        raise QatError(
            f"range_estimator={config.range_estimator!r} needs example_inputs, so that its "
            "parameter exists before the optimizer is made"
            + (". A qat.nn module has none, so give that Config to qat.prepare." if by_hand else "")
        )
    has_hooks = patched_forward(model) is not None
    before = [(m, {k: vars(m)[k] for k in PATCHED if k in vars(m)}) for m in model.modules()]
    children = [(child_table(m), child_table(m).copy()) for m in model.modules()]
    prepared.attach()
    try:
        _start(prepared, example)
    except BaseException:
        for module, attributes in before:
            for key in PATCHED:
                vars(module).pop(key, None)
            vars(module).update(attributes)
        for table, earlier in children:
            table.update(earlier)
        parameter_table(model).pop(PARAMETER, None)
        raise
    if not has_hooks:
        model.register_state_dict_post_hook(hooks.save_state)
        model.register_load_state_dict_pre_hook(hooks.load_state)
        model.register_load_state_dict_post_hook(hooks.finish_load)
        on_replication(model, refuse_replicas)


def _start(prepared: Prepared, example: Arguments | None) -> None:
    model, observer = prepared.model, prepared.observer
    check_input_names(prepared.config, prepared.root)
    if example is not None:
        plan = prepared.plan_for(for_prediction(prepared, prepared.root.bound(example))).plan
    if observer.learns_scales:
        names = version_1.in_old_order(plan, version_1.old_names(plan, prepared.modules))
        observer.learned = LearnedScales(names, parameter_table(model))
        zeros = torch.zeros(len(names), device=prepared.device())
        model.register_parameter(PARAMETER, nn.Parameter(zeros))
    if stored := saved_state(model):
        if not observer.learned:  # the Config differs then, and that is warned of
            stored = stored._replace(learned={})
        stored, loaded = hooks.fit_stored(prepared, stored)
        if learned := observer.learned:
            learned.parameter.data.copy_(learned.as_tensor(stored.learned))
        prepared.restore(stored, loaded)


@pickled_as("refuse_replicas")
def refuse_replicas() -> NoReturn:
    raise QatError(
        "nn.DataParallel cannot run a prepared model on several devices, since its replicas would "
        "all call the original. Use DistributedDataParallel."
    )


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile`, DDP and the like."""
    if isinstance(model, torch.jit.ScriptModule):
        return model
    inner = model.module if isinstance(model, _WRAPPERS) else compiled_module(model)
    return model if inner is None else unwrapped(inner)


def prepared_state(model: nn.Module) -> Prepared:
    """The state of a prepared model, which may be wrapped."""
    if not isinstance(model, nn.Module):
        raise QatError(f"expected a torch.nn.Module, not {type(model).__name__}")
    forward = patched_forward(unwrapped(model))
    if forward is None:
        raise QatError("the model is not prepared. Call qat.prepare(model) before training it.")
    if (prepared := own_state(forward.module)) is None:
        raise QatError(
            f"this is module {forward.path!r} of a prepared model. Pass the whole model."
        )
    patch_again(forward)
    prepared.catch_up()
    return prepared
