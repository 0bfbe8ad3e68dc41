"""Assembles a WHILE that runs a given number of turns."""

from dataclasses import replace

import torch

from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Tensor
from qat.tflite.layout import Shape


class Loop:
    """Add nodes to `body`, and then call `finish`. It sees only constants and what is carried."""

    def __init__(self, builder: Builder, turns: int) -> None:
        self.builder, self.body, self.turns = builder, builder.subgraph("body"), turns
        # By the body's inputs: their values at the first turn, and at the next.
        self._first: dict[Tensor, Tensor] = {}
        self._next: dict[Tensor, Tensor] = {}
        self._counters: dict[tuple[Shape | int, Shape | int], Tensor] = {}
        self.counter(turns, -1)

    def carry(self, first: Tensor) -> Tensor:
        """A tensor of the body, which stays the same unless it is given to `update`."""
        inner = self._like(first, "carried")
        self._first[inner], self._next[inner] = first, inner
        return inner

    def update(self, carried: Tensor, value: Tensor) -> None:
        # A runtime may overwrite one input of the body before it has read another.
        self._next[carried] = self.body.copy(value, value.shape) if value in self._first else value

    def counter(self, first: Shape | int, change: Shape | int) -> Tensor:
        if (key := (first, change)) not in self._counters:
            now = self._counters[key] = self.carry(self.builder.indices("counter", first))
            inputs = [now, self.body.indices("change", change)]
            self.update(now, self.body.emit(ops.Add(), inputs, now.shape, None, helper=True))
        return self._counters[key]

    def collect(self, piece: Tensor, axis: int, is_reversed: bool = False) -> Tensor:
        """What will hold each turn's `piece`, joined along `axis`."""
        size, ones = piece.shape[axis], (1,) * len(piece.shape)
        shape = (*piece.shape[:axis], size * self.turns, *piece.shape[axis + 1 :])
        builder, q = self.builder, piece.quantization
        # Padded from one element, so that the file need not hold the blank.
        zero = torch.zeros(ones, dtype=getattr(torch, piece.dtype), device="cpu")
        inputs = [
            builder.constant(f"{builder.scope}/zero", zero, q),
            builder.indices("padding", [(0, n - 1) for n in shape]),
        ]
        blank = builder.tensor(f"{builder.scope}/blank", shape, q, piece.dtype)
        whole = self.carry(builder.add(ops.Pad(), inputs, [blank]).output)
        first, change = [0] * len(shape), [0] * len(shape)
        first[axis], change[axis] = (shape[axis] - size, -size) if is_reversed else (0, size)
        inputs = [whole, piece, self.counter(tuple(first), tuple(change))]
        written = self._like(whole, "written")
        self.update(whole, self.body.add(ops.UpdateSlice(), inputs, [written]).output)
        return whole

    def finish(self) -> dict[Tensor, Tensor]:
        """The value of each carried tensor after the last turn."""
        builder, body, condition = self.builder, self.body.graph, self.builder.subgraph("condition")
        for number, (inner, value) in enumerate(self._next.items()):
            body.inputs[str(number)], body.outputs[str(number)] = inner, value
            condition.graph.inputs[str(number)] = self._like(inner, "carried")
        # With an axis, Vela would convert the truth value on the NPU, and crash for want of AND.
        more = condition.tensor(f"{builder.scope}/more", (), None, "bool")
        inputs = [condition.indices("zero", 0), condition.graph.inputs["0"]]
        condition.graph.outputs["more"] = condition.add(ops.Less(), inputs, [more]).output
        results = {inner: self._like(inner, "final") for inner in self._first}
        node = builder.add(ops.While(), [*self._first.values()], [*results.values()])
        node.subgraphs = condition.graph, body
        return results

    def _like(self, tensor: Tensor, name: str) -> Tensor:
        return replace(tensor, name=self.builder.unique(f"{self.builder.scope}/{name}"), data=None)
