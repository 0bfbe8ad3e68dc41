"""What a call of a prepared model does: which pass runs, and what follows from it."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from qat.errors import QatError, QatWarning
from qat.plan.compiling import run_eagerly
from qat.plan.distributed import share_after_this_call
from qat.plan.evaluation import ExactPass
from qat.plan.float_pass import FloatPass
from qat.plan.inference import InferencePass
from qat.plan.scope import Arguments, Interceptor, Scope, describe
from qat.plan.sites import Plan
from qat.plan.structure import tensors_in
from qat.plan.training import FakeQuantPass
from qat.plan.undoing import snapshot

if TYPE_CHECKING:
    from qat.plan.prepared import Prepared

_UNSEEN = "the compiler hides some ops of the prepared model, such as `x.T` or `for row in x`"
_TRAINS_DIFFERENTLY = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


def dispatch(prepared: Prepared, scope: Scope, arguments: Arguments) -> Any:
    if prepared.scopes.get(scope.path) is not scope:
        prepared.attach()
    if not (scope.module.training and torch.compiler.is_compiling()):
        prepared.catch_up()
    if prepared.ranges.learned is not None and not torch.compiler.is_compiling():
        prepared.ranges.learned.check_optimizer(prepared.model)
    if scope.module.training:
        prepared.follower = None
        share_after_this_call()
    plan = _plan_for_part(prepared, scope) if scope.path else prepared.plan_for(arguments)
    if plan is None:
        return _run_in_float(prepared, scope, arguments)
    inputs = [x for x in tensors_in(arguments) if x.is_floating_point()]
    prepared.ranges.move_to(inputs[0].device if inputs else prepared.device())
    if scope.module.training:
        return _train(prepared, plan, scope, arguments)
    device_type = prepared.ranges.table.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return _evaluate(prepared, plan, scope, arguments)
    dtype = next(prepared.model.parameters(), prepared.ranges.table).dtype
    with torch.autocast(device_type, enabled=False):
        widened = scope.map(lambda _, x: x.to(dtype) if x.is_floating_point() else x, arguments)
        return _evaluate(prepared, plan, scope, widened)


def _plan_for_part(prepared: Prepared, scope: Scope) -> Plan | None:
    """The plan for a direct call of a submodule, or None if it runs in float."""
    if not prepared.latest_plans and prepared.last_arguments and not torch.compiler.is_compiling():
        device = prepared.device()
        prepared.plan_for(
            prepared.root.map(
                lambda _, x: torch.zeros_like(x, device=device), prepared.last_arguments
            )
        )
    if not prepared.latest_plans:
        _warn(
            f"{describe(scope.path)} was called before the model as a whole, so it runs in "
            "float. Call the model once, or give qat.prepare an example."
        )
    for plan in prepared.latest_plans.values():
        entry = plan.entries.get(scope.path)
        if entry is not None and entry.sites:
            if entry.calls > 1:
                _warn(
                    f"the model calls {describe(scope.path)} {entry.calls} times. A "
                    "direct call uses the ranges of the first."
                )
            return plan
    return None


def _run_in_float(prepared: Prepared, scope: Scope, arguments: Arguments) -> Any:
    interceptor = Interceptor(prepared)
    return interceptor.intercept(interceptor.enter, scope, arguments)


def _train(prepared: Prepared, plan: Plan, scope: Scope, arguments: Arguments) -> Any:
    if not torch.compiler.is_compiling():
        prepared.programs.clear()
    may_repeat = not plan.trained and not torch.compiler.is_compiling()
    undo = snapshot(prepared.model, prepared.ranges.table.device) if may_repeat else None
    kind = FloatPass if prepared.is_delayed else FakeQuantPass
    run = kind(prepared, plan, scope, strict=False)
    result = run.run(arguments)
    if not scope.path and _path_changed(prepared, run, arguments):
        return result
    losers = run.matcher.losers()
    new_losers = [key for key in losers if key not in plan.declined]
    if new_losers:
        plan.declined.update(new_losers)
        # A training-only use of a module was quantized before it could be known as one.
        if undo is not None and not run.checkpointed:
            undo()
            run = kind(prepared, plan, scope, strict=False)
            result = run.run(arguments)
            losers = run.matcher.losers()
    widen = prepared.config.range_estimator == "minmax"
    prepared.ranges.update(run.observations(losers), prepared.ranges_frozen, widen)
    if not scope.path and not (plan.trained and plan.unmet == run.unseeded):
        plan.trained, plan.unmet = True, run.unseeded
    return result


def _path_changed(prepared: Prepared, run: FakeQuantPass, arguments: Arguments) -> bool:
    """Record again at each new departure from the plan, since an attribute may have changed.

    If the plan stays the same, the departure is one that training alone makes.
    """
    plan, new = run.plan, run.matcher.departures() - run.plan.departures
    if not new:
        return False
    if torch.compiler.is_compiling():
        if any(isinstance(departure, int) for departure in new):
            run_eagerly(_UNSEEN)
        return False
    if prepared.plan_for(arguments, refresh=True) is not plan:
        return True
    plan.departures |= new
    met = {plan.sites[index].step.index for index in run.matcher.claims}
    for site in plan.sites:
        if site.index in new and site.last and site.step.index in met and site.step.rounds:
            _warn(
                f"train() skips a {site.key[1]} that eval() fuses into {site.step.name}, so "
                "that layer's output is not quantized in training. Apply it in both modes."
            )
    return False


def _evaluate(
    prepared: Prepared, plan: Plan, scope: Scope, arguments: Arguments, retry: bool = True
) -> Any:
    compiling = torch.compiler.is_compiling()
    run: FakeQuantPass
    if prepared.calibration is not None:
        run = FloatPass(prepared, plan, scope)
    elif not prepared.ranges.touched if compiling else prepared.ranges.unknown(plan):
        _warn(
            "eval() runs in float, because the model has seen no data on this path. "
            "Train it, or call qat.calibrate."
        )
        return _run_in_float(prepared, scope, arguments)
    elif any(m.training and isinstance(m, _TRAINS_DIFFERENTLY) for m in scope.module.modules()):
        run = FakeQuantPass(prepared, plan, scope, strict=True)
    elif compiling or torch.is_grad_enabled() or not _is_float32(prepared, arguments):
        run = ExactPass(prepared, plan, scope)
    else:
        run = InferencePass(prepared, plan, scope)

    result = run.run(arguments)
    if run.matcher.kept_to(plan.entries[scope.path].sites, None if scope.path else result):
        if prepared.calibration is not None:
            prepared.calibration.add(plan.range_names, run.observations([]), run.tails)
        return result
    if scope.path:
        _warn(f"a direct call of {describe(scope.path)} took a new path, and ran partly in float")
        return result
    if compiling:
        run_eagerly(_UNSEEN)
    if not retry:
        raise QatError("forward does not take the path that was recorded for these arguments")
    # Something other than its arguments, such as an attribute or a hook, changed the path.
    return _evaluate(
        prepared, prepared.plan_for(arguments, refresh=True), scope, arguments, retry=False
    )


def _is_float32(prepared: Prepared, arguments: Arguments) -> bool:
    tensors = next(prepared.model.parameters(), prepared.ranges.table), *tensors_in(arguments)
    return all(x.dtype == torch.float32 or not x.is_floating_point() for x in tensors)


def _warn(message: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(message, QatWarning, stacklevel=2)
