"""Arguments at the file's border, for a model that has parts outside the file."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from qat.errors import QatError
from qat.graph.passes.masks import mask_arguments
from qat.intercept.borders import REPLAY, Border, Hidden, Replay, replay_of
from qat.intercept.forward import Arguments, Interceptor
from qat.intercept.pytrees import Mapper
from qat.intercept.snapshot import on_copies
from qat.model.state import ModelState


def at_border(state: ModelState, arguments: Arguments) -> Arguments:
    """Arguments whose tensors are the file's inputs, and with which a call returns its outputs."""
    root = state.root
    if state.zones is None or replay_of(arguments):
        return arguments
    arguments = root.without(state.training_inputs, arguments)
    for refresh in False, True:  # the model may have been edited since it was planned
        with state.attributing_errors(arguments):
            plan = state.plan_for(arguments, refresh).plan
            assert plan.border is not None
            names = {*plan.modules[""].arguments, *mask_arguments(plan)}
            inputs = {place: name for place, name in plan.border.inputs.items() if name in names}
            given = _crossing(state, arguments, [n for n in inputs if inputs[n] == n])
        if given is not None:
            break
    else:
        raise QatError("forward took two different paths on the same input, in eval mode")
    border = Border(inputs, plan.border.outputs, plan.border.results, plan.border.notes)
    args, kwargs = root.map(lambda name, x: x if name in names else Hidden(x), arguments)  # type: ignore[arg-type, return-value]
    replay = Replay(border, given, root.plain_tensors(Arguments(args, kwargs)))
    return Arguments(args, {**kwargs, **given, REPLAY: replay})


def models_own(state: ModelState, arguments: Arguments) -> Arguments:
    """The other way: arguments that `forward` and its hooks can take.

    It sets the states that the model keeps, so the caller must take that back.
    """
    replay = replay_of(arguments)
    arguments = arguments if replay is None else replay.models_own(state.root, arguments)
    return state.kept.put_in_place(arguments)


def with_hidden(
    state: ModelState, arguments: Arguments, function: Callable[[Tensor], Tensor]
) -> Arguments:
    """With other values in the tensors that only code outside the file reads."""

    class Changer(Mapper):
        def map(self, tree: Any, name: str = "", owners: Any = ()) -> Any:
            is_hidden = isinstance(tree, Hidden)
            return Hidden(function(tree.tensor)) if is_hidden else super().map(tree, name, owners)

    return state.root.map_with(Changer(lambda _, x: x, replaced=(Changer, None)), arguments)


class _Complete(BaseException):
    """Ends the call. No `except Exception` of the model's may catch it."""


class _Recorder(Interceptor):
    def __init__(self, state: ModelState, names: list[str]) -> None:
        super().__init__(state)
        self.names, self.found = names, dict[str, Tensor]()

    def cross_inwards(self, path: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self.found.update({name: x.clone() for name, x in tensors.items() if name in self.names})
        if len(self.found) == len(self.names):
            raise _Complete
        return {}


def _crossing(
    state: ModelState, arguments: Arguments, names: list[str]
) -> dict[str, Tensor] | None:
    """The tensors that cross inwards under these names, or None if some never do."""
    if not names:
        return {}
    recorder = _Recorder(state, names)
    with state.as_in_a_file(), on_copies(state.root, arguments) as copies:
        try:
            recorder.intercept(recorder.enter, state.root, copies)
        except _Complete:
            return recorder.found
    return None
