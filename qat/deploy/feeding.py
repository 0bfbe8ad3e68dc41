"""Batches of any size, and sequences of any length, through a file whose shapes are fixed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.errors import QatError
from qat.tflite import graph
from qat.tflite.target import Target

Call = Callable[[Sequence[Tensor]], list[Tensor]]
Axes = Sequence[int | None]


class Stream(NamedTuple):
    """Of a streaming file: time axes, and how many states follow the other inputs and outputs."""

    inputs: Axes
    outputs: Axes
    states: int
    frames: int = 1  # of the inputs, in one call
    delays: Sequence[int] = ()  # how many frames of each output come before the sequence's first


class Feeder:
    def __init__(self, file: graph.Graph, metadata: Mapping[str, Any], target: Target) -> None:
        self.target = target
        self.stream = stream = Stream(**metadata["stream"]) if "stream" in metadata else None
        inputs, outputs = list(file.inputs.values()), list(file.outputs.values())
        count = stream.states if stream else 0
        self.inputs, self.states = inputs[: len(inputs) - count], inputs[len(inputs) - count :]
        self.outputs = outputs[: len(outputs) - count]

    def with_folded_axes(self, inputs: list[Tensor], batch_axes: Axes) -> Axes:
        """Also the axes that hold a multiple of the batch, such as [batch * bands, ...]."""
        ends = list(zip(self.inputs, inputs, batch_axes, strict=True))
        known = ((x.shape[a], t.shape[a]) for t, x, a in ends if a is not None and a < len(t.shape))
        total, batch = next(known, (1, 1))

        def folded(tensor: graph.Tensor, x: Tensor) -> int | None:
            sizes = enumerate(zip(x.shape, tensor.shape, strict=False))
            return next((a for a, (n, own) in sizes if n != own and n * batch == own * total), None)

        return [folded(tensor, x) if axis is None else axis for tensor, x, axis in ends]

    def split(self, inputs: list[Tensor], batch_axes: Axes) -> list[list[Tensor]]:
        """The inputs in pieces of the file's batch size, the last filled up with zeros."""
        columns, times = [], self.stream.inputs if self.stream else [None] * len(inputs)
        for tensor, x, batch, time in zip(self.inputs, inputs, batch_axes, times, strict=True):
            fixed = [axis for axis in range(x.dim()) if axis not in (batch, time)]
            if x.dim() != len(tensor.shape) or any(x.shape[a] != tensor.shape[a] for a in fixed):
                raise QatError(
                    f"the file takes {tensor.name} as {list(tensor.shape)}, and a batch has "
                    f"{list(x.shape)}. Export the model at the shapes to be verified."
                )
            pieces = [x]
            if batch is not None and batch != time:
                size, shape = tensor.shape[batch], list(x.shape)
                shape[batch] = -shape[batch] % size
                pieces = list(torch.cat([x, x.new_zeros(shape)], batch).split(size, batch))
            columns.append([self._stored_as(tensor, piece) for piece in pieces])
        count = max(map(len, columns))
        return [[column[index % len(column)] for column in columns] for index in range(count)]

    def call(self, runtime: Call, piece: list[Tensor]) -> list[Tensor]:
        """The file's outputs. A streaming file takes frame after frame, from zero states."""
        if self.stream is None:
            return runtime(piece)
        states = [self._stored_as(tensor, torch.zeros(tensor.shape)) for tensor in self.states]
        timed, frames = list(zip(piece, self.stream.inputs, strict=True)), []
        for time in range(0, self.length(piece), count := self.stream.frames):
            frame = [x if axis is None else x.narrow(axis, time, count) for x, axis in timed]
            results = runtime([*frame, *states])
            frames.append(results[: len(self.outputs)])
            states = results[len(self.outputs) :]
        columns = zip(zip(*frames, strict=True), self._timing(), strict=True)
        return [
            parts[-1] if axis is None else _frames(torch.cat(parts, axis), axis, delay, None)
            for parts, (axis, delay) in columns
        ]

    def length(self, inputs: Sequence[Tensor]) -> int:
        """The frames of the sequences that fill whole calls of a streaming file."""
        assert self.stream is not None
        timed = zip(inputs, self.stream.inputs, strict=True)
        length = min(x.shape[axis] for x, axis in timed if axis is not None)
        if length < self.stream.frames:
            raise QatError(f"a call takes {self.stream.frames} frames, and a batch has {length}")
        return length - length % self.stream.frames

    def reached(self, inputs: Sequence[Tensor], results: dict[str, Tensor]) -> dict[str, Tensor]:
        """The results without the frames at their end, for which a stream is still waiting."""
        if self.stream is None or not results:
            return results
        calls, kept = self.length(inputs) // self.stream.frames, dict(results)
        for name, tensor, (axis, delay) in zip(results, self.outputs, self._timing(), strict=True):
            if axis is not None:
                kept[name] = _frames(
                    kept[name], axis, 0, max(calls * tensor.shape[axis] - delay, 0)
                )
        return kept

    def _timing(self) -> list[tuple[int | None, int]]:
        """Each output's time axis and delay."""
        axes = self.stream.outputs if self.stream else [None] * len(self.outputs)
        return list(zip(axes, (self.stream and self.stream.delays) or [0] * len(axes), strict=True))

    def run(self, runtime: Call, pieces: list[list[Tensor]], likes: list[Tensor]) -> list[Tensor]:
        """The file's real outputs for a whole batch, shaped as `likes`."""
        results = []
        columns = zip(*(self.call(runtime, piece) for piece in pieces), strict=True)
        times = (axis for axis, _ in self._timing())
        for tensor, parts, like, time in zip(self.outputs, columns, likes, times, strict=True):
            if time is not None:  # a model may trim frames that the stream puts out
                parts = tuple(_frames(part, time, 0, like.shape[time]) for part in parts)
            values, sizes = parts[0], zip(parts[0].shape, like.shape, strict=False)
            for axis in [axis for axis, (own, wanted) in enumerate(sizes) if own != wanted][:1]:
                values = torch.cat(parts, axis)[(*[slice(None)] * axis, slice(like.shape[axis]))]
            if (
                values.numel() != like.numel()
                or 0 < like.numel() <= (len(parts) - 1) * parts[0].numel()
            ):
                raise QatError(
                    f"the output {tensor.name} does not follow the batch axis. Verify with batches "
                    "of the size that the file was exported at."
                )
            values = values.reshape(like.shape)
            results.append(tensor.q.dequantize(values) if tensor.quantization else values)
        return results

    def _stored_as(self, tensor: graph.Tensor, x: Tensor) -> Tensor:
        if tensor.quantization:
            return self.target.quantize(x, tensor.q)
        return x.to(getattr(torch, tensor.dtype))


def _frames(x: Tensor, axis: int, start: int, stop: int | None) -> Tensor:
    return x[(*[slice(None)] * axis, slice(start, stop))]
