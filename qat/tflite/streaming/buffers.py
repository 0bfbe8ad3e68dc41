"""The states of a streaming graph, and the ways to reach earlier frames through them."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Tensor
from qat.tflite.layout import Shape
from qat.tflite.streaming.values import Frames


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def is_real_zero(tensor: Tensor) -> bool:
    zero = tensor.q.zero_point if tensor.quantization else 0
    return tensor.data is not None and bool((tensor.data == zero).all())


class Buffers:
    """Every state starts at its zero point. Any other start is chosen by counting the calls."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.states: dict[Tensor, Tensor] = {}  # and the value of each at the next call
        self._counter = builder.tensor("calls", (1,), None, "int32")
        self._is_early: dict[int, Tensor] = {}
        self._windows: dict[tuple[object, ...], Tensor] = {}

    def new_state(self, name: str, shape: Shape, like: Tensor) -> Tensor:
        """The caller enters its next value in `states`."""
        identifier = stem = re.sub(r"\W", "_", name)
        while (unique := self.builder.unique(identifier)) != identifier:
            identifier = f"{stem}_{len(self.states)}" if identifier == stem else f"{unique}_"
        return Tensor(identifier, shape, like.dtype, like.quantization)

    def restarted(self, state: Tensor, initial: Tensor, call: int) -> Tensor:
        """`initial` up to that call, and the state from then on."""
        if call == 0 and is_real_zero(initial):
            return state
        builder = self.builder
        if call not in self._is_early:
            self._is_early[call] = builder.tensor(f"calls/until_{call}", (1,), None, "bool")
            inputs = [self._counter, builder.indices("call", [call + 1])]
            builder.add(ops.Less(), inputs, [self._is_early[call]])
        if initial.data is not None and (initial.data == initial.data.flatten()[0]).all():
            initial = replace(initial, shape=(1,), data=initial.data.flatten()[:1])
        result = replace(state, name=builder.unique(f"{state.name}/restarted"))
        builder.add(ops.Select(), [self._is_early[call], initial, state], [result])
        return result

    def held(self, tensor: Tensor, call: int) -> Tensor:
        """What a tensor is in that call, from then on."""
        layer = self.builder.scope.partition("/")[0]
        state = self.new_state(f"{layer}_start", tensor.shape, tensor)
        self.states[state] = self.restarted(state, tensor, call)
        return self.states[state]

    def count_calls(self) -> None:
        """The count stops once it has passed every call that is asked about."""
        if self._is_early:
            builder, value = self.builder, self._counter
            builder.scope = value.name
            for operator, number in (ops.Minimum(), max(self._is_early)), (ops.Add(), 1):
                inputs = [value, builder.indices("number", [number])]
                value = builder.emit(operator, inputs, (1,), None, helper=True)
            self.states[self._counter] = value

    def cut(self, x: Frames, piece: Tensor, start: int, stop: int) -> Tensor:
        """Some frames of `piece`, which is laid out as `x` is."""
        rows, axis = self._by_frame(x, piece)
        spans = [range(start, stop) if a == axis else range(n) for a, n in enumerate(rows.shape)]
        shape = with_size(piece.shape, x.axis, (stop - start) * x.repeats)
        return self.builder.reshape(self.builder.slice(rows, spans), shape)

    def join(self, x: Frames, pieces: Sequence[Tensor]) -> Tensor:
        rows, axes = zip(*(self._by_frame(x, piece) for piece in pieces), strict=True)
        shape = with_size(pieces[0].shape, x.axis, sum(piece.shape[x.axis] for piece in pieces))
        return self.builder.reshape(self.builder.concatenate(rows, axes[0]), shape)

    def _by_frame(self, x: Frames, piece: Tensor) -> tuple[Tensor, int]:
        if x.repeats == 1:
            return piece, x.axis
        outer, inner = math.prod(piece.shape[: x.axis]), math.prod(piece.shape[x.axis + 1 :])
        return self.builder.reshape(piece, (outer * x.repeats, x.count_in(piece), inner)), 1

    def filled(self, x: Frames, count: int, level: float | None = None) -> Tensor:
        """Frames of one raw value, by default real zero."""
        q, dtype = x.tensor.quantization, getattr(torch, x.tensor.dtype)
        level = (q.zero_point if q else 0) if level is None else level
        shape = with_size(x.tensor.shape, x.axis, count * x.repeats)
        data = torch.full(shape, level, dtype=dtype, device="cpu")
        return self.builder.constant(f"{self.builder.scope}/fill", data, q)

    def window(self, x: Frames, past: int) -> Tensor:
        """This call's frames, after so many earlier ones. A negative number leaves some out."""
        if past <= 0:
            return self.cut(x, x.tensor, -past, x.count)
        key = x.tensor, x.head, x.start, past
        if key not in self._windows:
            layer = self.builder.scope.partition("/")[0]
            shape = with_size(x.tensor.shape, x.axis, past * x.repeats)
            earlier = state = self.new_state(f"{layer}_buffer", shape, x.tensor)
            if x.head is not None:
                known = x.count_in(x.head)
                blank = [self.filled(x, past - known)] if past > known else []
                initial = self.join(x, [*blank, self.cut(x, x.head, max(known - past, 0), known)])
                earlier = self.restarted(state, initial, x.start)
            self._windows[key] = self.join(x, [earlier, x.tensor])
            self.states[state] = self.cut(x, self._windows[key], x.count, x.count + past)
        return self._windows[key]

    def delayed(self, x: Frames, delay: int) -> Frames:
        """The same sequence at a delay that is no less than its own."""
        if delay == x.delay:
            return x
        tensor, known = self.window(x, delay - x.delay), x.start * x.count - delay
        head = self.cut(x, x.head, 0, known) if x.head is not None and known > 0 else None
        return with_head(replace(x, tensor=self.cut(x, tensor, 0, x.count), delay=delay), head)

    def without_head(self, x: Frames) -> Frames:
        return self.delayed(x, max(x.delay, x.start * x.count))

    def head_at(self, x: Frames, call: int) -> Tensor | None:
        """All frames before those of a call, which is no earlier than `x.start`."""
        known = call * x.count - x.delay
        if known <= 0 or call == x.start:
            return x.head
        return self.cut(x, self.window(x, known), 0, known)

    def prefixed(self, x: Frames, pieces: Sequence[Tensor], call: int | None = None) -> Frames:
        """The sequence with frames put before it, which are right in `call` at least."""
        if not pieces:
            return x
        call, added = x.first_whole_call if call is None else call, sum(map(x.count_in, pieces))
        own = self.head_at(x, call)
        head = self.join(x, [*pieces, *([] if own is None else [own])])
        return replace(x, length=x.length + added, delay=x.delay - added, head=head, start=call)

    def trimmed(self, x: Frames, dropped: int, length: int) -> Frames:
        """So many frames of the sequence, after the first few."""
        known = 0 if x.head is None else x.count_in(x.head)
        head = self.cut(x, x.head, dropped, known) if x.head and known > dropped else None
        return with_head(replace(x, length=length, delay=x.delay + dropped), head)


def with_head(x: Frames, head: Tensor | None) -> Frames:
    return replace(x, head=head, start=0 if head is None else x.start)
