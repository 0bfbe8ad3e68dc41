"""A prepared model as a graph, at the shapes of some arguments."""

import contextlib
from typing import NamedTuple

from torch import Tensor

from qat.batches import float_type, resized
from qat.deploy.parts import cut_to
from qat.errors import QatError, some_of
from qat.execute.interpreter import Interpreter
from qat.execute.lowered import Ends, Lowered
from qat.execute.modes.export import ExportMode, Recurrence
from qat.intercept.forward import Arguments
from qat.intercept.pytrees import plain_tensors
from qat.intercept.snapshot import on_copies
from qat.model.prepared import Prepared

USUAL_ENDS = Ends()


class Timeline(NamedTuple):
    """How a model streams: its time axes by name, and the frames that a call takes.

    With two `lengths`, its graphs at those are compared and rewritten. Otherwise `forward` itself
    takes one frame, and `results` has the time axes of those that are not the latest frame's.
    """

    arguments: dict[str, int]
    results: dict[str, int]
    lengths: tuple[int, int] | None = None
    frames: int | None = None  # as few as it can
    has_own_states: bool = False  # with no time axes, a call takes the example's shapes


def require_data(prepared: Prepared) -> None:
    is_all_float = any(not plan.required_ranges for plan in prepared.plans())
    if not (is_all_float or prepared.observer.table[:, 2].any()):
        raise QatError(
            "the model has seen no data, so it has no ranges. Train it, call qat.calibrate, or "
            "load a checkpoint of the prepared model."
        )


def lower(
    prepared: Prepared,
    arguments: Arguments,
    ends: Ends = USUAL_ENDS,
    timeline: Timeline | None = None,
    part: str = "",
) -> Lowered:
    """The graph of the model, or of a part of it. With a `timeline`, it streams."""
    if timeline is None or timeline.has_own_states:
        return _lower_whole(prepared, arguments, ends, timeline, part)
    if timeline.lengths is None:
        frame = resized(prepared, arguments, timeline.arguments, 1)
        return lower_roughly(prepared, frame, ends, Recurrence.CARRIED).finish()
    shorter, longer = (
        lower_roughly(prepared, sequence, ends, Recurrence.DEFERRED)
        for sequence in (
            resized(prepared, arguments, timeline.arguments, n) for n in timeline.lengths
        )
    )
    shorter.stream(longer.builder.graph, timeline.frames)
    return shorter.finish()


def _lower_whole(
    prepared: Prepared, arguments: Arguments, ends: Ends, timeline: Timeline | None, part: str
) -> Lowered:
    """One call of `forward`, with the states that the model itself carries."""
    is_timed = timeline is not None and bool(timeline.arguments)
    if timeline is not None and is_timed:
        arguments = resized(prepared, arguments, timeline.arguments, timeline.frames or 1)
    lowered = lower_roughly(prepared, arguments, ends, Recurrence.WHOLE, part).finish()
    plan, own = lowered.plan, lowered.own_states
    needed = [plan.feedback[result] for result in plan.states]
    needed = [name for name in needed if name in lowered.graph.inputs and name not in own]
    if lost := [repr(n) for n in needed if not part and (ends.states or n in plan.kept)]:
        raise QatError(
            f"the state {some_of(lost, 'state')} does not come back in the type, shape and scale "
            "that it goes in, so a file cannot carry it. Quantize the ops at both of its ends."
        )
    if is_timed or ends.states == "internal":  # the caller of the file does not handle them
        lowered.states = {name: output for name, (output, _) in own.items()}
        lowered.results = {
            k: x for k, x in lowered.results.items() if k not in lowered.states.values()
        }
    if timeline is not None and is_timed:
        lowered.frames, lowered.stepped = (
            timeline.frames or 1,
            (timeline.arguments, timeline.results),
        )
    return lowered


def lower_roughly(
    prepared: Prepared, arguments: Arguments, ends: Ends, recurrence: Recurrence, part: str = ""
) -> ExportMode:
    """The mode after one call, with every node and output in a graph that is still to be tidied."""
    root = prepared.root
    given = as_the_model_takes(prepared, arguments)
    with prepared.as_in_a_file(), on_copies(root, given) as arguments:
        with prepared.attributing_errors(arguments):
            plan = prepared.make_plan(arguments)
        plan = plan if ends.rolls_loops else plan.with_any_batch()
        if not plan.outputs:
            raise QatError(
                "every result of forward depends on the labels, so there is nothing to export. "
                "Return the predictions too, or make the labels optional."
            )
        prepared.observer.require_known(plan.required_ranges)
        shapes = {name: tuple(x.shape) for name, x in root.plain_tensors(arguments).items()}
        mode = ExportMode(prepared, plan, shapes, ends, recurrence)
        for name, x in root.leaves(arguments):
            if isinstance(x, Tensor) and name not in plan.modules[""].arguments:
                mode.masks.start(name, x)
        interpreter = Interpreter(mode, root)
        names = [name for name, _ in root.leaves(arguments)]  # before `forward` changes them
        with cut_to(prepared, part, interpreter, mode) if part else contextlib.nullcontext():
            result = interpreter.run_in_place(arguments)
        if not interpreter.followed_plan(result):
            raise QatError("forward took two different paths on the same input, in eval mode")
        mode.add_ends(names, plain_tensors(result))
        return mode


def as_the_model_takes(prepared: Prepared, arguments: Arguments) -> Arguments:
    given = prepared.root.without(prepared.training_inputs, arguments)
    return prepared.root.map(lambda _, x: x.to(float_type(prepared, x)), given, unpack=True)
