"""How each operator streams. One with no rule here is refused."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch

from qat.tflite import ops
from qat.tflite.graph import Operator, Tensor
from qat.tflite.ops.common import Padding, Windowed, same_padding
from qat.tflite.ops.pointwise import FLOAT_ONLY
from qat.tflite.ops.pooling import Pool2d
from qat.tflite.streaming.buffers import with_head, with_size
from qat.tflite.streaming.steps import (
    WHOLE_SEQUENCE,
    Step,
    growing_axes,
    numbers,
    whole_number,
)
from qat.tflite.streaming.values import Fixed, Frames, Moment, Obstacle, Scan

Results = Sequence[Frames | Fixed | Obstacle]  # one may fail alone, and never be read
Emit = Callable[[Tensor, int, str], Tensor]  # from a window, its results' count and a name's suffix

_HEAD = "/start"
_SEES_THE_END = (
    "it takes the last frame, which looks ahead into the padding after the sequence. Return "
    "every frame, or pad on the left alone"
)
# They compute each entry of an axis apart, or else the result's shape shows that they do not.
_ANY_AXIS = {
    *("TRANSPOSE", "SPLIT", "FULLY_CONNECTED", "BATCH_MATMUL", "PRELU", "CAST", "SELECT_V2"),
    *("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "ARG_MAX", "ARG_MIN", "QUANTIZE", "DEQUANTIZE"),
    *("LESS", "EQUAL", "LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT", "FLOOR_DIV"),
    *FLOAT_ONLY.keys() - {"CUMSUM"},
}
_ALONG_LAST_AXIS = {"SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION", "TOPK_V2"}
_ALONG_GIVEN_AXIS = {"REVERSE_V2", "CUMSUM"}


@functools.singledispatch
def stream(operator: Operator, step: Step) -> Results:
    """The results of a node with an operand or a result that grows with time."""
    code, x = operator.code, step.operands[0]
    if isinstance(x, Frames) and code in _ALONG_LAST_AXIS | _ALONG_GIVEN_AXIS:
        rank = len(x.tensor.shape)
        along = numbers(step.node.inputs[1])[0] if code in _ALONG_GIVEN_AXIS else -1
        if along % rank == x.axis:
            raise Obstacle("it works along time, over the whole sequence")
    elif code == "GATHER":
        if len(step.sequences) > 1:
            raise Obstacle(WHOLE_SEQUENCE)
    elif not (operator.elementwise or code in _ANY_AXIS):
        raise Obstacle(f"its {code} has no streaming form")
    return frame_by_frame(step)


def frame_by_frame(step: Step, rate: int = 1) -> list[Frames]:
    """Each frame of the operands gives `rate` frames of the results."""
    buffers, outputs, sequences = step.buffers, step.node.outputs, step.sequences
    axes = [step.time_axis(position) for position in range(len(outputs))]
    forms = {(x.length, x.count, x.repeats) for x in sequences}
    if len(forms) != 1:
        raise Obstacle(WHOLE_SEQUENCE)
    ((length, count, repeats),) = forms
    if any(t.shape[a] != length * repeats * rate for t, a in zip(outputs, axes, strict=True)):
        raise Obstacle(WHOLE_SEQUENCE)
    delay = max(x.delay for x in sequences)
    aligned = {
        position: buffers.delayed(x, delay)
        for position, x in enumerate(step.operands)
        if isinstance(x, Frames)
    }
    start = max(x.start for x in aligned.values())

    def emit(pieces: dict[int, Any], frames: int, suffix: str) -> list[Tensor]:
        size, positions = frames * repeats * rate, range(len(step.operands))
        inputs = [pieces.get(i) or step.fixed_operand(i, size) for i in positions]
        shapes = [with_size(t.shape, a, size) for t, a in zip(outputs, axes, strict=True)]
        return step.emit(inputs, shapes, suffix=suffix)

    tensors = emit({i: x.tensor for i, x in aligned.items()}, count, "")
    heads: Sequence[Tensor | None] = [None] * len(outputs)
    if (known := start * count - delay) > 0:
        heads = emit({i: buffers.head_at(x, start) for i, x in aligned.items()}, known, _HEAD)
    return [
        Frames(tensor, axis, length * rate, delay * rate, repeats, head, start)
        for tensor, axis, head in zip(tensors, axes, heads, strict=True)
    ]


def _sequence(step: Step, position: int = 0) -> Frames:
    x = step.operands[position]
    if not isinstance(x, Frames):
        raise Obstacle(WHOLE_SEQUENCE)
    return x


def _require_own_axis(x: Frames) -> None:
    if x.repeats > 1:
        raise Obstacle("it works along an axis that joins time with the batch or with channels")


def _each_piece(x: Frames, function: Callable[[Tensor], Tensor]) -> Frames:
    return replace(x, tensor=function(x.tensor), head=x.head and function(x.head))


def _slide(step: Step, x: Frames, extent: int, stride: int, emit: Emit, rate: int = 1) -> Frames:
    """Windows along time, with no padding. Each gives `rate` frames."""
    _require_own_axis(x)
    count = whole_number(Fraction(x.count, stride))
    delay = -(-(extent - stride + x.delay) // stride)
    tensor = emit(step.buffers.window(x, delay * stride - x.delay), count, "")
    head, known = None, x.start * count - delay
    if x.head is not None and known > 0:
        head = emit(step.buffers.cut(x, x.head, 0, (known - 1) * stride + extent), known, _HEAD)
    length = step.node.output.shape[x.axis]
    return with_head(Frames(tensor, x.axis, length, delay * rate, start=x.start), head)


@stream.register
def _reshape(_: ops.Reshape, step: Step) -> Results:
    x, axis, shape = _sequence(step), step.time_axis(), step.node.output.shape
    own = x.tensor.shape
    repeats, rest = divmod(math.prod(own[: x.axis]) * x.repeats, math.prod(shape[:axis]))
    if rest or shape[axis] % repeats:
        raise Obstacle("it cuts the sequence into a fixed number of parts")
    rate = Fraction(math.prod(own[x.axis + 1 :]), math.prod(shape[axis + 1 :]))
    whole_number(x.count * rate)
    x = step.buffers.delayed(x, x.delay + -x.delay % rate.denominator)

    def emit(piece: Tensor, suffix: str) -> Tensor:
        new = with_size(shape, axis, int(x.count_in(piece) * rate) * repeats)
        return step.emit([piece, step.builder.indices("shape", new)], [new], suffix=suffix)[0]

    tensor, head = emit(x.tensor, ""), x.head and emit(x.head, _HEAD)
    length, delay = shape[axis] // repeats, int(x.delay * rate)
    return [Frames(tensor, axis, length, delay, repeats, head, x.start)]


@stream.register
def _broadcast(_: ops.BroadcastTo, step: Step) -> Results:
    if step.sequences:
        return frame_by_frame(step)
    axis, count, shape = step.time_axis(), step.count_by_growth(), step.node.output.shape
    inputs = [step.fixed_operand(0), step.fixed_operand(1, whole_number(count))]
    (tensor,) = step.emit(inputs, [with_size(shape, axis, int(count))])
    return [Frames(tensor, axis, shape[axis])]


@stream.register(ops.Slice)
@stream.register(ops.StridedSlice)
def _slice(operator: Operator, step: Step) -> Results:
    x, node, twin, builder = _sequence(step), step.node, step.twin, step.builder
    if node.inputs[1].data is None:
        raise Obstacle(WHOLE_SEQUENCE)
    starts, sizes = numbers(node.inputs[1]), node.output.shape
    strides = numbers(node.inputs[3]) if len(node.inputs) > 3 else [1] * len(sizes)
    spans = [range(a, a + n * s, s) for a, n, s in zip(starts, sizes, strides, strict=True)]
    span, moved = spans[x.axis], numbers(twin.inputs[1])[x.axis] - starts[x.axis]
    growth = twin.inputs[0].shape[x.axis] - node.inputs[0].shape[x.axis]
    grows = bool(growing_axes(node.output, twin.output))
    if grows and len(span) == node.inputs[0].shape[x.axis]:
        return frame_by_frame(step)
    _require_own_axis(x)

    def block(piece: Tensor, frames: range) -> Tensor:
        return builder.slice(piece, [*spans[: x.axis], frames, *spans[x.axis + 1 :]])

    if grows and not moved:
        spans, whole = [range(n) for n in sizes], spans
        x = _each_piece(x, lambda piece: builder.slice(piece, _all_frames(whole, x, piece)))
        x = step.buffers.trimmed(x, span.start, len(span))

        def emit(window: Tensor, count: int, _: str) -> Tensor:
            return block(window, range(0, count * span.step, span.step))

        return [x if span.step == 1 else _slide(step, x, 1, span.step, emit)]
    if grows or moved not in (0, growth):
        raise Obstacle(WHOLE_SEQUENCE)
    if not moved:
        window, call, first = _opening(step, x, span.start, span[-1] + 1)
        return [Fixed(block(window, range(first, first + span.stop - span.start, span.step)), call)]
    end = x.length + step.frames_ahead(x)
    if step.calls.denominator > 1 or span[-1] >= end:
        raise Obstacle(_SEES_THE_END)
    window = step.buffers.window(x, end - span.start - x.count)
    return [Fixed(block(window, range(0, span.stop - span.start, span.step)), Moment.LATEST)]


def _all_frames(spans: Sequence[range], x: Frames, piece: Tensor) -> list[range]:
    return [range(piece.shape[a]) if a == x.axis else span for a, span in enumerate(spans)]


def _opening(step: Step, x: Frames, start: int, stop: int) -> tuple[Tensor, int, int]:
    """A window with some of the first frames, the call in which it has them, and from where."""
    call = max(x.first_whole_call, -(-(stop + x.delay) // x.count) - 1)
    past = call * x.count - x.delay
    return step.buffers.window(x, past), call, start


@stream.register(ops.Pad)
@stream.register(ops.MirrorPad)
def _pad(operator: Operator, step: Step) -> Results:
    x, builder, flat = _sequence(step), step.builder, numbers(step.node.inputs[1])
    amounts = list(zip(flat[::2], flat[1::2], strict=True))
    before, after = amounts[x.axis]
    if flat[2 * x.axis] != numbers(step.twin.inputs[1])[2 * x.axis]:
        raise Obstacle(WHOLE_SEQUENCE)
    fill = [step.fixed_operand(position) for position in range(2, len(step.operands))]
    amounts[x.axis] = 0, 0

    def pad_others(piece: Tensor) -> Tensor:
        shape = tuple(size + sum(pair) for size, pair in zip(piece.shape, amounts, strict=True))
        inputs = [piece, builder.indices("padding", amounts), *fill]
        return step.emit(inputs, [shape], suffix="/frames")[0] if shape != piece.shape else piece

    x = _each_piece(x, pad_others)
    if before or after:
        _require_own_axis(x)
    if after:
        step.require_open_end(x)
    if before and isinstance(operator, ops.MirrorPad):
        window, call, first = _opening(step, x, 1, before + 1)
        mirrored = builder.reverse(step.buffers.cut(x, window, first, first + before), x.axis)
        x = step.buffers.prefixed(x, [mirrored], call)
    elif before:
        level = numbers(fill[0])[0] if fill else None
        x = step.buffers.prefixed(x, [step.buffers.filled(x, before, level)])
    return [replace(x, length=x.length + after)]


@stream.register
def _concatenate(operator: ops.Concatenation, step: Step) -> Results:
    if operator.axis != step.time_axis():
        return frame_by_frame(step)
    if len(step.sequences) != 1:
        raise Obstacle("it joins whole sequences end to end")
    (x,) = step.sequences
    _require_own_axis(x)
    position = next(i for i, operand in enumerate(step.operands) if operand is x)
    if position + 1 < len(step.operands):
        step.require_open_end(x)
    parts = [part for part in step.operands[:position] if isinstance(part, Fixed)]
    call = max([x.first_whole_call, *(p.moment for p in parts if isinstance(p.moment, int))])
    pieces = []
    for index, part in enumerate(parts):
        if not isinstance(part.moment, int):
            pieces.append(step.fixed_operand(index))
        elif part.moment < call:
            pieces.append(step.buffers.held(part.tensor, part.moment))
        else:
            pieces.append(part.tensor)
    x = step.buffers.prefixed(x, pieces, call)
    return [replace(x, length=step.node.output.shape[x.axis])]


def _geometry(operator: Any, step: Step) -> tuple[dict[int, int], dict[int, int]]:
    """The window's extents and strides, by axis."""
    if isinstance(operator, Pool2d):
        extents = [operator.filter_height, operator.filter_width]
    else:
        dilations = (getattr(operator, f"dilation_{axis}_factor", 1) for axis in "hw")
        taps = step.node.inputs[1].shape[1:3]
        extents = [(n - 1) * dilation + 1 for n, dilation in zip(taps, dilations, strict=True)]
    return dict(enumerate(extents, 1)), {1: operator.stride_h, 2: operator.stride_w}


@stream.register
def _windowed(operator: Windowed, step: Step) -> Results:
    x, node, (extents, strides) = _sequence(step), step.node, _geometry(operator, step)
    if x.axis not in extents or extents[x.axis] == strides[x.axis] == 1:
        return frame_by_frame(step)
    constants = [step.fixed_operand(position) for position in range(1, len(node.inputs))]
    if step.time_axis() != x.axis:
        raise Obstacle(WHOLE_SEQUENCE)
    if operator.padding == Padding.SAME:
        x = _pad_as_same(step, x, extents, strides)

    def emit(window: Tensor, count: int, suffix: str) -> Tensor:
        valid = replace(operator, padding=int(Padding.VALID))
        shape = with_size(node.output.shape, x.axis, count)
        return step.emit([window, *constants], [shape], valid, suffix)[0]

    return [_slide(step, x, extents[x.axis], strides[x.axis], emit)]


def _pad_as_same(step: Step, x: Frames, extents: dict[int, int], strides: dict[int, int]) -> Frames:
    operator, source = step.node.operator, step.node.inputs[0]
    amounts = [(0, 0), *(same_padding(source.shape[a], extents[a], strides[a]) for a in (1, 2))]
    if isinstance(operator, ops.AveragePool2d) and any(map(any, amounts)):
        raise Obstacle("it leaves its padding out of the average. Use count_include_pad=True")
    (before, after), amounts[x.axis] = amounts[x.axis], (0, 0)
    if after:
        step.require_open_end(x)
    fill = -math.inf if isinstance(operator, ops.MaxPool2d) else 0
    x = _each_piece(x, lambda piece: step.builder.pad(piece, [*amounts, (0, 0)], fill))
    level = float(source.q.quantize(torch.tensor(float(fill)))) if source.quantization else fill
    return step.buffers.prefixed(x, [step.buffers.filled(x, before, level)] if before else [])


@stream.register
def _transposed(operator: ops.TransposeConv, step: Step) -> Results:
    """The frames that one input frame starts are complete with it and a few before it."""
    x, node, (extents, strides) = _sequence(step, 2), step.node, _geometry(operator, step)
    if x.axis not in extents or extents[x.axis] == strides[x.axis] == 1:
        return frame_by_frame(step)
    step.require_open_end(x)
    weights, bias, whole = step.fixed_operand(1), step.fixed_operand(3), node.output.shape
    is_same, rate = operator.padding == Padding.SAME, strides[x.axis]
    cropped = {a: same_padding(whole[a], extents[a], strides[a])[0] * is_same for a in (1, 2)}
    past = -(-extents[x.axis] // rate) - 1

    def emit(window: Tensor, count: int, suffix: str) -> Tensor:
        shape, spans = list(whole), [range(size) for size in whole]
        for axis in 1, 2:
            spans[axis] = range(cropped[axis], cropped[axis] + whole[axis])
            if axis == x.axis:
                spans[axis] = range(past * rate, (past + count) * rate)
            full = (window.shape[axis] - 1) * strides[axis] + extents[axis]
            shape[axis] = max(full, spans[axis].stop)
        inputs = [step.builder.indices("shape", shape), weights, window, bias]
        valid = replace(operator, padding=int(Padding.VALID))
        return step.builder.slice(step.emit(inputs, [tuple(shape)], valid, suffix)[0], spans)

    x = step.buffers.prefixed(x, [step.buffers.filled(x, past)] if past else [])
    y = _slide(step, x, past + 1, 1, emit, rate)
    return [step.buffers.trimmed(y, cropped[x.axis], y.length)]


@stream.register(ops.ResizeNearest)
@stream.register(ops.DepthToSpace)
def _resample(operator: Operator, step: Step) -> Results:
    x, shape = _sequence(step), step.node.output.shape
    rate = Fraction(shape[x.axis], step.node.inputs[0].shape[x.axis])
    if rate == 1 or (rate.denominator == 1 and not isinstance(operator, ops.ResizeBilinear)):
        return frame_by_frame(step, rate.numerator)
    if not isinstance(operator, ops.SpaceToDepth):
        raise Obstacle("it resizes time. Only 'nearest' by a whole factor can stream")

    def emit(window: Tensor, count: int, suffix: str) -> Tensor:
        window = step.buffers.cut(x, window, 0, count * rate.denominator)
        return step.emit([window], [with_size(shape, x.axis, count)], suffix=suffix)[0]

    return [_slide(step, x, rate.denominator, rate.denominator, emit)]


@stream.register
def _scan(operator: Scan, step: Step) -> Results:
    x, buffers, (y, *finals) = step.operands[0], step.buffers, step.node.outputs
    if not isinstance(x, Frames) or x.axis:
        return frame_by_frame(step)
    if operator.obstacle:
        raise Obstacle(operator.obstacle)
    _require_own_axis(x)
    first_call = x.first_whole_call
    x = buffers.delayed(x, first_call * x.count)
    states, inputs = [], [x.tensor]
    for index, (name, final) in enumerate(zip(operator.state_names, finals, strict=True)):
        states.append(buffers.new_state(name, final.shape, final))
        initial = buffers.filled(Frames(states[-1], 0, 0), final.shape[0])
        if not operator.given[index]:
            initial = step.builder.requantize(step.fixed_operand(1 + index), final.quantization)
        inputs.append(buffers.restarted(states[-1], initial, first_call))
    tensor, *latest = step.emit(inputs, [])
    buffers.states.update(zip(states, latest, strict=True))
    is_final = step.calls.denominator == 1 and step.frames_ahead(x) == 0
    results = [Fixed(t, Moment.LATEST) if is_final else Obstacle(_SEES_THE_END) for t in latest]
    return [replace(x, tensor=tensor, length=y.shape[0]), *results]
