"""A `forward` that returns the loss when it gets a whole batch, and predicts when it gets images.

The prediction is the model. So a call for the loss runs under the prediction's plan and moves its
ranges, and the code of the loss is never planned.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.errors import QatError
from qat.execute.interpreter import Interpreter
from qat.execute.modes.observe import ObserveMode
from qat.graph.plan import Plan
from qat.graph.planner import make_plan
from qat.intercept.forward import Arguments, Interceptor, PatchedForward, evaluating
from qat.intercept.pytrees import leaves, only_tensors, tensors_in
from qat.intercept.snapshot import taken_back
from qat.intercept.stand_ins import StandIns
from qat.model.state import ModelState
from qat.torch_compat.dynamo import graph_break


class LossCall(NamedTuple):
    # The batch's tensor that the model reads. None if `forward` calls itself for the prediction.
    input_name: str | None


class LossForward(PatchedForward):
    """Takes the prediction's arguments, and calls `forward` with the input back in its batch."""

    def __init__(self, root: PatchedForward, arguments: Arguments, input_name: str) -> None:
        vars(self).update(vars(root))
        self.batch, self.input_name = _first(root, arguments), input_name
        tensors = only_tensors(leaves(self.batch))
        self.prediction = _with_first(root, arguments, tensors.pop(input_name))
        self.labels = list(tensors.values())

    def call_original(self, arguments: Arguments) -> Any:
        given, name = _first(self, arguments), f"{self._positional_name(0)}.{self.input_name}"
        batch = StandIns(self, lambda n, x: given if n == name else x, Arguments((self.batch,), {}))
        try:
            return super().call_original(_with_first(self, arguments, batch.arguments.args[0]))
        finally:
            batch.write_back()


def find_loss_call(state: ModelState, arguments: Arguments) -> LossCall | None:
    """How a call of the model computes its loss, if it is such a call."""
    batch = _first(state.forwards[""], arguments)
    if isinstance(batch, Tensor) or not tensors_in(batch):
        return None
    key = type(batch).__name__, tuple(batch) if isinstance(batch, Mapping) else ()
    if key not in state.loss_calls:
        if torch.compiler.is_compiling():
            graph_break("call the prepared model once, or give qat.prepare an example")
        with warnings.catch_warnings(action="ignore"):
            state.loss_calls[key] = _examine(state, arguments)
    return state.loss_calls[key]


def for_prediction(state: ModelState, arguments: Arguments) -> Arguments:
    """The same arguments or, if they are for the loss, those of the prediction inside it."""
    root = state.root
    if (call := find_loss_call(state, arguments)) is None:
        return arguments
    if call.input_name is None:
        return _inner_call(state, arguments) or arguments
    return LossForward(root, arguments, call.input_name).prediction


def _examine(state: ModelState, arguments: Arguments) -> LossCall | None:
    if _prediction_plan(state, arguments):
        return None
    if inner := _inner_call(state, arguments):
        return LossCall(None) if isinstance(_first(state.root, inner), Tensor) else None
    for name, x in leaves(_first(state.root, arguments)):
        if isinstance(x, Tensor) and _predicts(state, LossForward(state.root, arguments, name)):
            return LossCall(name)
    return None


def _prediction_plan(state: ModelState, arguments: Arguments) -> Plan | None:
    """None if the call fails, is refused, or returns only scalars and losses."""
    try:
        plan = make_plan(state.trace(arguments), state.modules, state.config)
    except Exception:  # if this is no call for a loss, planning it raises the error again
        return None
    return plan if any(plan.nodes[index].shape for index in plan.outputs.values()) else None


def _predicts(state: ModelState, forward: LossForward) -> bool:
    """Whether the tensor reaches the first layer with weights just as it does when given alone."""
    if (plan := _prediction_plan(state, forward.prediction)) is None:
        return False
    run = Interpreter(ObserveMode(state, plan), forward)
    with _trial(state, forward.batch):
        run.run(forward.prediction)
    layers = [site for site in plan.sites if site.node.op and site.node.op.has_weights]
    return (layers or plan.sites[-1:])[0].index in run.matcher.matches


class _InnerCall(Interceptor):
    """Ends a call where the model calls itself."""

    arguments: Arguments | None = None

    def enter(self, forward: PatchedForward, arguments: Arguments) -> Any:
        if forward.path:
            return super().enter(forward, arguments)
        self.arguments = arguments
        raise QatError("the prediction's arguments are known")


def _inner_call(state: ModelState, arguments: Arguments) -> Arguments | None:
    root, probe = state.root, _InnerCall(state)
    with _trial(state, arguments):
        probe.intercept(root.call_original, root.map(lambda _, x: x.clone(), arguments))
    return probe.arguments


@contextmanager
def _trial(state: ModelState, arguments: Any) -> Iterator[None]:
    """For a call in evaluation mode that may fail, and is taken back."""
    model = state.model
    with torch.no_grad(), evaluating(model), taken_back(model, arguments), suppress(Exception):
        yield


def _first(root: PatchedForward, arguments: Arguments) -> Any:
    if arguments.args:
        return arguments.args[0]
    return arguments.kwargs.get(root.names[0]) if root.names else None


def _with_first(root: PatchedForward, arguments: Arguments, value: Any) -> Arguments:
    if arguments.args:
        return Arguments((value, *arguments.args[1:]), arguments.kwargs)
    return Arguments((), {**arguments.kwargs, root.names[0]: value})
