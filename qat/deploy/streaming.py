"""Which axis of a model's inputs is time, and whether the model can stream along it."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from qat.batches import resized
from qat.deploy.lowering import USUAL_ENDS, Timeline, as_the_model_takes, lower, lower_roughly
from qat.deploy.own_states import carries_its_states, find_own_timeline, runs_one_step
from qat.deploy.stepping import find_stepping_timeline
from qat.errors import ForwardError, QatError, unknown_name
from qat.execute.lowered import Ends, Lowered
from qat.execute.modes.export import Recurrence
from qat.graph.plan import Plan
from qat.intercept.forward import Arguments
from qat.model.prepared import Prepared
from qat.tflite.layout import Shape
from qat.tflite.streaming.rewrite import CannotStream
from qat.tflite.streaming.steps import common_stride

_LEAST_LENGTH = 4
_LOOP_HINT = (
    "Beside a Python loop over time, only the cells can carry a state. With nn.LSTM, nn.GRU or "
    "nn.RNN in the loop's place, convolutions and pooling stream too."
)


class _Candidate(NamedTuple):
    """Axes that `forward` lets vary, and what streaming along them comes to."""

    timeline: Timeline
    is_scanned: bool  # by a recurrent layer
    outcome: Lowered | CannotStream

    @property
    def is_causal(self) -> bool:
        found = self.outcome
        return isinstance(found, Lowered) and bool(found.states) and not any(found.delays.values())

    def is_batch(self, axes: Collection[tuple[str, int]]) -> bool:
        is_stateless = isinstance(self.outcome, Lowered) and not self.outcome.states
        return is_stateless and next(iter(self.timeline.arguments.items())) in axes

    def __str__(self) -> str:
        name, axis = next(iter(self.timeline.arguments.items()))
        return f"axis {axis} of {name!r}"


def find_timeline(
    prepared: Prepared,
    example: Arguments,
    time_axis: Any = None,
    frames: Any = None,
    ends: Ends = USUAL_ENDS,
) -> Timeline:
    """Refuses, by the layer's name, a model that cannot stream. The model must have ranges."""
    if frames is not None and not (type(frames) is int and frames > 0):
        raise QatError(f"frames_per_call is a whole number above 0, not {frames!r}")
    example = as_the_model_takes(prepared, example)
    with prepared.as_in_a_file(), prepared.attributing_errors(example):
        plan = prepared.make_plan(example)
    if carries_its_states(plan):
        return _own_timeline(prepared, plan, example, time_axis, frames)
    try:
        return _new_timeline(prepared, plan, example, time_axis, frames, ends)
    except QatError:
        if not runs_one_step(plan) or time_axis is not None or frames is not None:
            raise
    return Timeline({}, {}, has_own_states=True)


def _own_timeline(
    prepared: Prepared, plan: Plan, example: Arguments, time_axis: Any, frames: int | None
) -> Timeline:
    given, states = prepared.root.plain_tensors(example), plan.feedback.values()
    shapes = {name: tuple(x.shape) for name, x in given.items() if name not in states}
    choices = [
        x for each in _time_axes(shapes, time_axis, prepared.batch_axes(example)) for x in each
    ]
    is_required = time_axis is not None or frames is not None
    return find_own_timeline(prepared, plan, example, choices, frames, is_required)


def _new_timeline(
    prepared: Prepared, plan: Plan, example: Arguments, time_axis: Any, frames: Any, ends: Ends
) -> Timeline:
    """For a file with states that the model does not have."""
    may_step = frames in (None, 1) and any(node.is_stateful for node in plan.nodes)
    if may_step and plan.may_loop:
        try:
            return _stepping(prepared, example, time_axis)
        except QatError as error:  # another loop need not be over time
            if _has_cell_over_time(prepared, plan, example):
                raise QatError(f"{error} {_LOOP_HINT}") from None
    try:
        return _chosen(_candidates(prepared, plan, example, time_axis, frames, ends), time_axis)
    except QatError:
        with contextlib.suppress(QatError):
            if may_step and not plan.may_loop:
                return _stepping(prepared, example, time_axis)
        raise


def at_least_one_call(
    prepared: Prepared, example: Arguments, timeline: Timeline | None
) -> Arguments:
    """The example, or a longer one if it is too short to try the file on."""
    if timeline is not None and timeline.has_own_states:
        length = _LEAST_LENGTH * (timeline.frames or 1)
        return (
            resized(prepared, example, timeline.arguments, length)
            if timeline.arguments
            else example
        )
    if timeline is None or timeline.lengths is None:
        return example
    name, axis = next(iter(timeline.arguments.items()))
    length, frames = prepared.root.plain_tensors(example)[name].shape[axis], timeline.frames or 1
    if length % frames == 0 and length >= _LEAST_LENGTH * frames:
        return example
    return resized(prepared, example, timeline.arguments, timeline.lengths[0])


def _has_cell_over_time(prepared: Prepared, plan: Plan, example: Arguments) -> bool:
    """Whether a longer input would make `forward` call its recurrent layers more often."""
    calls = sum(node.is_stateful for node in plan.nodes)
    for name, x in prepared.root.plain_tensors(example).items():
        for axis, size in enumerate(x.shape):
            longer = resized(prepared, example, {name: axis}, 2 * size)
            with (
                contextlib.suppress(ForwardError),
                prepared.as_in_a_file(),
                prepared.attributing_errors(longer),
            ):
                if sum(node.is_stateful for node in prepared.make_plan(longer).nodes) > calls:
                    return True
    return False


def _stepping(prepared: Prepared, example: Arguments, time_axis: Any) -> Timeline:
    timeline = find_stepping_timeline(prepared, example)
    if time_axis not in (None, timeline.arguments, next(iter(timeline.arguments.values()))):
        raise QatError("the model loops over another axis than time_axis")
    return timeline


def _chosen(candidates: list[_Candidate], time_axis: Any) -> Timeline:
    if not candidates:
        axis = "any axis of its inputs" if time_axis is None else f"time_axis={time_axis}"
        raise QatError(
            f"the model cannot stream: forward takes no other length along {axis}, as when it "
            "flattens time into a dense layer. Export it without streaming."
        )
    scanned = [each for each in candidates if each.is_scanned]
    causal = [each for each in scanned or candidates if each.is_causal]
    likely = causal or scanned or candidates
    if len(likely) > 1 and not all(isinstance(each.outcome, QatError) for each in likely):
        raise QatError(
            f"the model leaves in doubt which axis is time: {' or '.join(map(str, likely))}. "
            "Pass time_axis."
        )
    if isinstance(likely[0].outcome, QatError):
        along = f" That is with {likely[0]} as time." if len(likely) > 1 else ""
        raise QatError(
            f"{likely[0].outcome}{along} Export it without streaming, or leave that part outside "
            "the file."
        )
    return likely[0].timeline._replace(frames=likely[0].outcome.frames)


def _candidates(
    prepared: Prepared, plan: Plan, example: Arguments, time_axis: Any, frames: Any, ends: Ends
) -> list[_Candidate]:
    states = {node.name for node in plan.nodes if node.spec is None and node.state}
    given = prepared.root.plain_tensors(example)
    shapes = {name: tuple(x.shape) for name, x in given.items() if name not in states}
    graph = lower_roughly(prepared, example, ends, Recurrence.DEFERRED).builder.graph
    stride, batch_axes = common_stride(graph), prepared.batch_axes(example)
    found: list[_Candidate] = []
    for choices in _time_axes(shapes, time_axis, batch_axes):
        first, axis = next(iter(choices[0].items()))
        trials = (
            _trial(prepared, example, Timeline(axes, {}, lengths, frames), ends)
            for axes in choices
            for lengths in _lengths(shapes[first][axis], stride, frames or 1)
        )
        candidate = next(filter(None, trials), None)
        if candidate and candidate.timeline.arguments not in [c.timeline.arguments for c in found]:
            found.append(candidate)
    batch = {(name, axis) for name, own in batch_axes.items() for axis in (0, own)}
    return [c for c in found if time_axis is not None or not c.is_batch(batch)]


def _time_axes(
    shapes: Mapping[str, Shape], time_axis: Any, batch_axes: Mapping[str, int]
) -> Iterator[list[dict[str, int]]]:
    """For each axis that may be time: with the inputs that match it there, and then alone."""
    if isinstance(time_axis, Mapping) and time_axis:
        yield [{name: _checked(shapes, name, axis) for name, axis in time_axis.items()}]
        return
    for name, shape in shapes.items():
        # A later axis that seems to be the batch may be time, as in [1, time, bands].
        axes = range(batch_axes.get(name) == 0, len(shape))
        for axis in axes if time_axis is None else [_checked(shapes, name, time_axis)]:
            alike = {n: axis for n, own in shapes.items() if own[axis : axis + 1] == (shape[axis],)}
            yield [alike, {name: axis}][: min(2, len(alike))]
        if time_axis is not None:
            return


def _checked(shapes: Mapping[str, Shape], name: str, axis: Any) -> int:
    if name not in shapes:
        raise QatError(f"time_axis matches nothing: {unknown_name('input', name, shapes)}")
    if type(axis) is not int or not -len(shapes[name]) <= axis < len(shapes[name]):
        raise QatError(f"time_axis={axis!r} is no axis of {name!r}, which is {list(shapes[name])}")
    return axis % len(shapes[name])


def _lengths(length: int, stride: int, frames: int) -> Iterator[tuple[int, int]]:
    """Pairs to lower at. Whole strides apart, the two have the same padding at their ends."""
    unit = frames * (stride if stride <= 4 * max(length, _LEAST_LENGTH) else 1)
    base = -(-max(length, _LEAST_LENGTH) // unit) * unit
    yield 2 * base, 3 * base
    yield length + 2 * unit, length + 4 * unit  # for a model that needs a certain remainder


def _trial(
    prepared: Prepared, example: Arguments, timeline: Timeline, ends: Ends
) -> _Candidate | None:
    steps = []
    for length in timeline.lengths or ():
        sequence = resized(prepared, example, timeline.arguments, length)
        try:
            with prepared.as_in_a_file(), prepared.attributing_errors(sequence):
                nodes = prepared.trace(sequence).nodes
        except ForwardError:
            return None
        steps.append([node.shape[0] for node in nodes if node.op and node.op.is_stateful])
    try:
        outcome: Lowered | CannotStream = lower(prepared, example, ends, timeline)
    except CannotStream as obstacle:
        outcome = obstacle
    return _Candidate(timeline, steps[0] != steps[1], outcome)
