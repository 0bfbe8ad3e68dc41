"""Ranges that `eval()` needs and training does not show, such as those of a head's decoding.

Every few training calls, the batch also goes through the float model in evaluation mode. What that
reaches counts as seen by each training call until the next time. So these ranges move when the
others do, and checkpoints, averaged copies and ranks need no special care.
"""

import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from qat.errors import QatWarning
from qat.execute.interpreter import Interpreter
from qat.execute.mode import EvalOnly, PlanHistory
from qat.execute.modes.observe import ObserveMode
from qat.graph.plan import Plan
from qat.graph.trace import COMPUTED
from qat.intercept.forward import Arguments
from qat.intercept.own_eval import after_own_eval
from qat.intercept.pytrees import only_tensors
from qat.kernels.fast_paths import is_capturing
from qat.model.state import LIVE_STATES, ModelState

_INTERVAL = 8  # in calls, once training is under way
_CALLS_PER_WIDENING = 16  # the weights move fastest at first, so the interval starts at one


def before_call(state: ModelState, history: PlanHistory, arguments: Arguments) -> None:
    """The extra call comes first, so that what hooks keep is from the training call."""
    if torch.compiler.is_compiling():
        return
    if not history.is_trained:
        history.eval_only = EvalOnly()
    _refresh_if_due(state, history, arguments)


def after_call(
    state: ModelState, run: Interpreter, arguments: Arguments, seen: Collection[str]
) -> Tensor | None:
    """The rows of (min, max) that the call's ranges must also cover, if there are any."""
    history, matcher = run.history, run.matcher
    if unlike := matcher.with_other_settings():
        seen = [name for name in seen if name not in unlike]
    if torch.compiler.is_compiling():
        return _while_compiling(state, run, arguments, seen)
    is_first = not history.eval_only.calls
    _note_call(state, history, seen, matcher.with_adapters(), matcher.unplanned_paths())
    if is_first:
        _refresh_if_due(state, history, arguments)
    if not (ranges := history.eval_only.ranges):
        return None
    if is_capturing(state.observer.table):  # the extra call waits for the device
        warnings.warn(
            f"the range {min(ranges)!r} is reached only by eval(), so replays of a CUDA graph will "
            "not move it. Call qat.calibrate after training.",
            QatWarning,
            stacklevel=2,
        )
        return None
    return state.observer.as_rows(ranges)


def note_switches(state: ModelState, history: PlanHistory) -> None:
    """Remember how to come back to an evaluation call's path, in case an attribute chose it."""
    if history.switches is None and not torch.compiler.is_compiling():
        history.switches = _switches(state)


def is_switched_off(state: ModelState, history: PlanHistory) -> bool:
    """Whether evaluation took the path with other attributes than the modules have now."""
    return history.switches not in (None, _switches(state))


def _switches(state: ModelState) -> dict[str, dict[str, bool | str]]:
    return {
        path: {k: x for k, x in vars(module).items() if type(x) in (bool, str) and k != "training"}
        for path, module in state.modules.items()
    }


def _note_call(
    state: ModelState,
    history: PlanHistory,
    seen: Collection[str],
    adapted: Collection[str],
    unplanned: Collection[str],
) -> None:
    own = history.eval_only
    if not own.calls:
        # An adapter is merged by `eval()` itself, or by a `forward` that computes its weights.
        with after_own_eval(state.model) as rewritten:
            computing = {t.path for t in history.plan.traced if COMPUTED in t.parameters}
            own.modules |= rewritten | computing.intersection(unplanned)
    own.calls += 1
    own.modules.update(adapted)
    own.last_seen.update(dict.fromkeys(seen, own.calls))


def _refresh_if_due(state: ModelState, history: PlanHistory, arguments: Arguments) -> None:
    own, observer = history.eval_only, state.observer
    if own.calls < own.due or observer.table.is_meta or is_capturing(observer.table):
        return
    is_first, own.ranges = own.due == 1, {}
    own.due = own.calls + min(_INTERVAL, 1 + own.calls // _CALLS_PER_WIDENING)
    if observer.is_frozen and not is_first:  # which gives a range to any that has none
        return
    # A block that training drops at random is not missed before a whole interval has passed.
    seen = {name for name, call in own.last_seen.items() if own.calls - call < _INTERVAL}
    if names := _unlike_training(history.plan, seen, own.modules):
        own.ranges = _observe(state, history.plan, arguments, names)
    for other in _untrained(state, history):
        names = set(other.plan.required_ranges) - seen - own.ranges.keys()
        like, given = other.called_with, _tensors(state, arguments)
        if names and like and (filled := _filled(state, like, given, same_shapes=True)):
            switches = other.switches if other is history.displaced else None
            with suppress(Exception):  # the model may have left that path behind for good
                own.ranges |= _observe(state, other.plan, filled, names, switches)


def _unlike_training(plan: Plan, seen: Collection[str], modules: Collection[str]) -> set[str]:
    """The ranges that training misses, those downstream of them, and those inside `modules`."""
    missed = set(plan.required_ranges).difference(seen)
    if not (missed or modules):
        return set()
    readers = plan.readers()
    pending = [node.index for node in plan.nodes if node.observes in missed]
    affected = set(pending)
    while pending:
        index = pending.pop()
        new = {*readers[index], *(inner for _, inner in plan.nodes[index].inner)} - affected
        affected |= new
        pending += new
    return {
        node.observes
        for node in plan.nodes
        if node.observes
        and (node.index in affected or any(traced.path in modules for traced in node.traced))
    }


def _untrained(state: ModelState, history: PlanHistory) -> list[PlanHistory]:
    """The paths that only evaluation has taken, by a flag among the arguments or an attribute."""
    others = *state.latest.values(), history.displaced
    return [h for h in others if h and h is not history and h.called_with and not h.is_trained]


def _tensors(state: ModelState, arguments: Arguments) -> dict[str, Tensor]:
    return only_tensors(state.forwards[""].leaves(arguments))


def _filled(
    state: ModelState, like: Arguments, given: Mapping[str, Tensor], same_shapes: bool
) -> Arguments | None:
    """`like` with the given tensors in place of its own, if they are all there."""
    like = state.root.without(state.training_inputs, like)
    if any(isinstance(x, PackedSequence) for x in (*like.args, *like.kwargs.values())):
        return None
    for name, x in _tensors(state, like).items():
        if name not in given or (same_shapes and given[name].shape[1:] != x.shape[1:]):
            return None
    return state.root.map(lambda name, _: given[name], like)


def _observe(
    state: ModelState,
    plan: Plan,
    arguments: Arguments,
    names: Collection[str],
    switches: Mapping[str, Mapping[str, bool | str]] | None = None,
) -> dict[str, Tensor]:
    root, mode = state.root, ObserveMode(state, plan)
    mode.observations.summaries = None
    dtype = next(state.model.parameters(), state.observer.table).dtype

    def copy(_: str, x: Tensor) -> Tensor:
        return x.detach().to(dtype if x.is_floating_point() else x.dtype, copy=True)

    given = root.map(copy, state.kept.added(root, root.without(state.training_inputs, arguments)))
    with state.as_in_a_file():
        state.ignores_lengths = False
        for path, own in (switches or {}).items():
            vars(state.modules[path]).update(own)
        Interpreter(mode, root).run(given)
    return {name: x for name, x in mode.observations.by_range().items() if name in names}


# Compiled code cannot make a call only now and then, so it leaves that to an opaque op.

_SEPARATOR = "\n"


def _while_compiling(
    state: ModelState, run: Interpreter, arguments: Arguments, seen: Collection[str]
) -> Tensor | None:
    unplanned, histories = run.matcher.unplanned_paths(), list(state.latest.values())
    adapted = run.matcher.with_adapters()
    plans = [run.plan, *(history.plan for history in _untrained(state, run.history))]
    if not (unplanned or adapted or any(n not in seen for p in plans for n in p.required_ranges)):
        return None
    given = _tensors(state, arguments)
    lists = [list(given), list(seen), adapted, unplanned]
    return torch.ops.qat.eval_ranges(
        state.observer.table,
        [x.detach() for x in given.values()],
        id(state),
        next(index for index, history in enumerate(histories) if history is run.history),
        *["".join([name + _SEPARATOR for name in names]) for names in lists],
    )


def _eval_ranges(
    table: Tensor, tensors: list[Tensor], state_id: int, index: int, *lists: str
) -> Tensor:
    names, *call = (text.split(_SEPARATOR)[:-1] for text in lists)
    state = LIVE_STATES[state_id]
    history, given = list(state.latest.values())[index], dict(zip(names, tensors, strict=True))
    _note_call(state, history, *call)
    like = history.called_with or state.last_arguments
    if like and (arguments := _filled(state, like, given, same_shapes=False)):
        _refresh_if_due(state, history, arguments)
    return state.observer.as_rows(history.eval_only.ranges)


_library = torch.library.Library("qat", "FRAGMENT")
_library.define(
    "eval_ranges(Tensor table, Tensor[] tensors, int state_id, int index, str names, str seen,"
    " str adapted, str unplanned) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_library.impl("eval_ranges", _eval_ranges, "CompositeExplicitAutograd")
torch.library.register_fake("qat::eval_ranges", lambda table, *_: table.new_empty(len(table), 2))
