"""What a call of a prepared model does: which mode runs, and what follows from it."""

import functools
import warnings
from typing import Any

import torch

from qat.errors import QatError, QatWarning
from qat.execute.autocast import is_autocast_on
from qat.execute.interpreter import Interpreter
from qat.execute.mode import Mode, PlanHistory
from qat.execute.modes.fake_quant import FakeQuantMode
from qat.execute.modes.integer import IntegerMode
from qat.execute.modes.observe import ObserveMode
from qat.fastpaths import fast_paths_for
from qat.intercept.forward import Arguments, PatchedForward, describe
from qat.intercept.pytrees import tensors_in
from qat.intercept.stand_ins import call_with_type
from qat.model import eval_only
from qat.model.distributed import share_after_this_call
from qat.model.snapshot import snapshot
from qat.model.state import LIVE_STATES, ModelState
from qat.torch_compat.dynamo import graph_break, mark_static, require_support, run_while_tracing
from qat.torch_compat.modules import any_behaves_as_in_training

_UNSEEN = "the compiler hides some ops of the prepared model, such as `x.T` or `for row in x`"


def dispatch(state: ModelState, forward: PatchedForward, arguments: Arguments) -> Any:
    is_training, compiling = forward.module.training, torch.compiler.is_compiling()
    if compiling:
        require_support()
        _mark_tables_static(id(state))
        if state.zones is not None:
            graph_break("a part of the model is outside the file")
    if state.forwards.get(forward.path) is not forward:
        state.attach()
    if not (is_training and compiling):
        state.catch_up()
    if state.observer.learned is not None and not compiling:
        state.observer.learned.check_optimizer(state.model)
    if not compiling and (is_training or state.calibration is not None):
        state.observed.eval_training.forget()
    if is_training:
        state.follower = None
        share_after_this_call(state.model)
    history = _plan_for_part(state, forward) if forward.path else state.plan_for(arguments)
    if state.kept.is_due(arguments):
        return state.kept.advance(functools.partial(dispatch, state, forward), forward, arguments)
    if history is None:
        return state.run_in_float(forward, arguments)
    if not (forward.path or compiling) and (is_training or state.calibration is not None):
        state.keep_rows(arguments, is_training)
    if not (forward.path or compiling):
        history.called_with = state.last_arguments
    inputs = [x for x in tensors_in(arguments) if x.is_floating_point()]
    state.observer.move_to(inputs[0].device if inputs else state.device())
    if is_training:
        return _train(state, history, forward, arguments)
    device_type = state.observer.table.device.type
    if not is_autocast_on(device_type):
        return _evaluate(state, history, forward, arguments)
    dtype = next(state.model.parameters(), state.observer.table).dtype
    with torch.autocast(device_type, enabled=False):
        evaluate = functools.partial(_evaluate, state, history, forward)
        return call_with_type(evaluate, forward, arguments, dtype)


@run_while_tracing
def _mark_tables_static(state_id: int) -> None:
    observer = LIVE_STATES[state_id].observer
    mark_static(observer.table)
    mark_static(observer.windows)


def _plan_for_part(state: ModelState, forward: PatchedForward) -> PlanHistory | None:
    """The plan for a direct call of a submodule, or None if it runs in float."""
    if not torch.compiler.is_compiling():
        state.replan()
    if not state.latest:
        _warn(
            f"{describe(forward.path)} was called before the model as a whole, so it runs in "
            "float. Call the model once, or give qat.prepare an example."
        )
    for history in state.latest.values():
        own = history.plan.modules.get(forward.path)
        if own is not None and own.sites:
            if own.calls > 1:
                _warn(
                    f"the model calls {describe(forward.path)} {own.calls} times. A "
                    "direct call uses the ranges of the first."
                )
            return history
    return None


def _interpreter(
    state: ModelState,
    mode: Mode,
    history: PlanHistory,
    forward: PatchedForward,
    arguments: Arguments,
) -> Interpreter:
    tensors = next(state.model.parameters(), state.observer.table), *tensors_in(arguments)
    is_float32 = all(x.dtype == torch.float32 or not x.is_floating_point() for x in tensors)
    return Interpreter(
        mode, forward, history, fast_paths_for(mode, forward, state.programs, is_float32)
    )


def _training_mode(state: ModelState, history: PlanHistory) -> Mode:
    if state.is_delayed:
        return ObserveMode(state, history.plan, is_training=True)
    new = history.unreached if history.is_trained else range(len(history.plan.nodes))
    return FakeQuantMode(state, history.plan, is_training=True, new=new)


def _train(
    state: ModelState, history: PlanHistory, forward: PatchedForward, arguments: Arguments
) -> Any:
    undo = None
    if not forward.path:
        eval_only.before_call(state, history, arguments)
    if not torch.compiler.is_compiling():
        state.programs.clear()
        undo = None if history.is_trained else snapshot(state.model, arguments)
    given = state.before_changes(history, forward, arguments)
    run = _interpreter(state, _training_mode(state, history), history, forward, arguments)
    result = run.run(arguments)
    if not forward.path and _path_changed(state, run, given):
        return result
    rejected = run.matcher.rejected()
    newly_rejected = [key for key in rejected if key not in history.training_only]
    if newly_rejected:
        history.training_only.update(newly_rejected)
        # A training-only use of a module was quantized before it could be known as one.
        if undo is not None and not run.mode.is_checkpointed:
            undo()
            run = _interpreter(state, _training_mode(state, history), history, forward, arguments)
            result = run.run(arguments)
            rejected = run.matcher.rejected()
    seen = run.mode.observations.by_range(rejected)
    cover = None if forward.path else eval_only.after_call(state, run, arguments, seen)
    state.observer.update(run.mode.observations.in_table(seen), cover)
    unreached = run.mode.new if isinstance(run.mode, FakeQuantMode) else set()
    if not forward.path and not (history.is_trained and history.unreached == unreached):
        history.is_trained, history.unreached = True, unreached
    return result


def _path_changed(state: ModelState, run: Interpreter, arguments: Arguments) -> bool:
    """Trace again at each new divergence from the plan, since an attribute may have changed.

    If the plan stays the same, the divergence is one that training alone makes.
    """
    history, new = run.history, run.matcher.divergences() - run.history.divergences
    if not new:
        return False
    if torch.compiler.is_compiling():
        if any(isinstance(divergence, int) for divergence in new):
            graph_break(_UNSEEN)
        return False
    if _planned_again(state, history, arguments) is not history:
        return True
    history.divergences |= new
    reached = {run.plan.sites[index].node.index for index in run.matcher.matches}
    for site in run.plan.sites:
        if site.index in new and site.last and site.node.index in reached and site.node.rounds:
            _warn(
                f"train() skips a {site.key[1]} that eval() fuses into {site.node.name}, so "
                "that layer's output is not quantized in training. Apply it in both modes."
            )
    return False


def _evaluate(
    state: ModelState,
    history: PlanHistory,
    forward: PatchedForward,
    arguments: Arguments,
    retry: bool = True,
) -> Any:
    compiling, plan, observer = torch.compiler.is_compiling(), history.plan, state.observer
    may_train = torch.is_grad_enabled() and not compiling and state.calibration is None
    mode: Mode
    if state.calibration is not None:
        mode = ObserveMode(state, plan)
    elif not observer.has_data if compiling else observer.unknown(plan.required_ranges):
        _warn(
            "eval() runs in float, because the model has seen no data on this path. "
            "Train it, or call qat.calibrate."
        )
        if not may_train:
            return state.run_in_float(forward, arguments)
        mode = ObserveMode(state, plan)
    elif any_behaves_as_in_training(forward.module.modules()):
        mode = FakeQuantMode(state, plan)
    else:
        mode = IntegerMode(state, plan)
    training = state.observed.eval_training
    if may_train:
        mode.observations.summaries = None
        mode.observations.reads_values = observer.reads_values and training.has_stepped

    may_change = not compiling and history in state.changing_state
    undo = snapshot(state.model, arguments) if may_change else None
    run = _interpreter(state, mode, history, forward, arguments)
    result = run.run(arguments)
    if run.followed_plan(result):
        if not forward.path:
            eval_only.note_switches(state, history)
        if state.calibration is not None:
            seen = mode.observations
            state.calibration.add(plan.observed_ranges, seen.by_range(), seen.summaries or ())
        elif may_train:
            keep_rows = functools.partial(_keep_rows, state, forward, arguments)
            training.watch(state.model, mode.observations, result, keep_rows)
        return result
    if forward.path:
        _warn(f"a direct call of {describe(forward.path)} took a new path, and ran partly in float")
        return result
    if compiling:
        graph_break(_UNSEEN)
    if not retry:
        raise QatError(
            "forward does not take the path that was traced for these arguments. Something other "
            "than they chooses its ops, such as a counter or a cache. Make that an argument."
        )
    if undo is not None:
        undo()
    # Something other than its arguments, such as an attribute or a hook, changed the path.
    history = _planned_again(state, history, arguments)
    if state.kept.is_due(arguments):  # and on the new one, the model keeps a state
        return dispatch(state, forward, arguments)
    return _evaluate(state, history, forward, arguments, retry=False)


def _planned_again(state: ModelState, old: PlanHistory, arguments: Arguments) -> PlanHistory:
    new = state.plan_for(arguments, refresh=True)
    if new is not old:
        new.displaced = old if eval_only.is_switched_off(state, old) else old.displaced
        old.displaced = None
    return new


def _keep_rows(state: ModelState, forward: PatchedForward, arguments: Arguments) -> None:
    if not forward.path:
        state.keep_rows(arguments, is_training=True)


def _warn(message: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(message, QatWarning, stacklevel=2)
