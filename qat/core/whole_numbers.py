"""The same in int32, for float operators between a mask and an index that only see whole numbers.

The float operators are then left with no reader, and so are dropped from the file.
"""

from collections.abc import Callable, Sequence

import torch

from qat.numerics.scales import QuantParams
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Node, Operator, Tensor

Emit = Callable[..., Tensor]  # takes an operator, its inputs, and its output's shape and type

_LARGEST = 2**15  # of a constant, so that int32 holds what float32 held
_COMBINING = {"SUM": ops.Add(), "REDUCE_MAX": ops.Maximum(), "REDUCE_MIN": ops.Minimum()}
# How many of its inputs, from the first, hold values. The rest are shapes, axes and places.
_VALUES = {
    **dict.fromkeys(("RESHAPE", "BROADCAST_TO", "GATHER", "CUMSUM", *_COMBINING), 1),
    **dict.fromkeys(("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "FLOOR_DIV", "FLOOR_MOD"), 2),
    "CONCATENATION": None,
}


def has_int32_kernel(builder: Builder, code: str) -> bool:
    """On the target, and on each other runtime that its files should run on."""
    return all(each.has(code, "int32") for each in (builder.target, *builder.target.other_runtimes))


class _NotWhole(Exception):
    pass


class WholeNumbers:
    def __init__(self, builder: Builder, emit: Emit) -> None:
        self._builder, self._emit = builder, emit
        self._writers: dict[Tensor, Node] = {}
        self._found: dict[Tensor, Tensor] = {}

    def of(self, x: Tensor) -> Tensor | None:
        """`x` in int32, if it is known to hold whole numbers and the target can find them so."""
        self._writers = {node.output: node for node in self._builder.graph.nodes}
        try:
            return self._exact(x)
        except _NotWhole:
            return None

    def position(self, operator: Operator, x: Tensor, axes: Tensor) -> Tensor:
        """ARG_MAX or ARG_MIN along the middle of three axes, by the int8 kernel that all have."""
        kind = ops.ReduceMin if isinstance(operator, ops.ArgMin) else ops.ReduceMax
        extreme = self._reduced(kind(keep_dims=True), x, axes)
        found = self._emit(ops.Equal(), [x, extreme], x.shape, "bool")
        flags = self._emit(ops.Cast(), [found], x.shape, "int8", QuantParams((1.0,)))
        return self._emit(ops.ArgMax(), [flags, axes], x.shape[::2], "int32")

    def _exact(self, x: Tensor) -> Tensor:
        if x not in self._found:
            self._found[x] = x if x.dtype == "int32" else self._derived(x)
        return self._found[x]

    def _derived(self, x: Tensor) -> Tensor:
        if x.data is not None and x.data.equal(x.data.round()):
            return self._constant(x.data)
        if (node := self._writers.get(x)) is None:
            raise _NotWhole
        operator, code, inputs = node.operator, node.operator.code, node.inputs
        if code == "CAST" and inputs[0].dtype == "bool":
            return self._step(operator, inputs[0])
        if code in ("CAST", "FLOOR", "CEIL"):
            return self._exact(inputs[0])
        if code == "ROUND":
            return self._nearest(inputs[0])
        if code == "SELECT_V2":
            first, second = map(self._exact, inputs[1:])
            choice = self._step(ops.Cast(), inputs[0])
            change = self._step(ops.Mul(), choice, self._difference(first, second))
            return self._step(ops.Add(), second, change)
        if code not in _VALUES:
            raise _NotWhole
        values = list(map(self._exact, inputs[: _VALUES[code]]))
        inputs = [*values, *inputs[len(values) :]]
        if code == "SUB":
            return self._difference(*values)
        if code in _COMBINING:
            return self._reduced(operator, *inputs)
        if has_int32_kernel(self._builder, code):
            return self._emit(operator, inputs, x.shape, "int32")
        return self._without_kernel(code, inputs)

    def _nearest(self, x: Tensor) -> Tensor:
        """Rounding undoes a small term or a small floor, such as keeps a count from zero."""
        if x.data is not None and not (x.data % 1 == 0.5).any():
            return self._constant(x.data.round())
        node = self._writers.get(x)
        code = node and node.operator.code
        if node and code == "RESHAPE":
            return self._builder.reshape(self._nearest(node.inputs[0]), x.shape)
        if node and code in ("MAXIMUM", "MINIMUM"):
            return self._step(node.operator, *map(self._nearest, node.inputs))
        if node and code == "ADD" and node.inputs[1].data is not None:
            terms = self._exact(node.inputs[0]), self._nearest(node.inputs[1])
            return self._step(node.operator, *terms)
        return self._exact(x)

    def _reduced(self, operator: Operator, x: Tensor, axes: Tensor) -> Tensor:
        """Along the middle of three axes. With no kernel, half is combined with half."""
        if has_int32_kernel(self._builder, operator.code):
            return self._emit(operator, [x, axes], (x.shape[0], 1, x.shape[2]), "int32")
        combine, odd = _COMBINING[operator.code], []
        while (size := x.shape[1]) > 1:
            odd += [self._rows(x, size - 1, size)] if size % 2 else []
            half = size // 2
            x = self._step(combine, self._rows(x, 0, half), self._rows(x, half, 2 * half))
        for each in odd:
            x = self._step(combine, x, each)
        return x

    def _without_kernel(self, code: str, inputs: Sequence[Tensor]) -> Tensor:
        x, other = inputs[:2]
        if code == "CUMSUM":
            for shift in (2**power for power in range((x.shape[1] - 1).bit_length())):
                earlier = self._rows(x, 0, x.shape[1] - shift)
                x = self._step(
                    ops.Add(), x, self._builder.pad(earlier, [(0, 0), (shift, 0), (0, 0)])
                )
            return x
        if code not in ("FLOOR_DIV", "FLOOR_MOD") or other.data is None or (other.data <= 0).any():
            raise _NotWhole
        # DIV rounds towards zero, which is one too high where it leaves a negative rest.
        quotient = self._step(ops.FLOAT_ONLY["DIV"](), x, other)
        rest = self._difference(x, self._step(ops.Mul(), quotient, other))
        rest = self._step(
            ops.Minimum(), self._step(ops.Maximum(), rest, self._one(-1)), self._one(0)
        )
        floor = self._step(ops.Add(), quotient, rest)
        return (
            floor
            if code == "FLOOR_DIV"
            else self._difference(x, self._step(ops.Mul(), floor, other))
        )

    def _rows(self, x: Tensor, start: int, stop: int) -> Tensor:
        return self._builder.slice(x, [range(x.shape[0]), range(start, stop), range(x.shape[2])])

    def _difference(self, first: Tensor, second: Tensor) -> Tensor:
        if second.data is None:
            return self._step(ops.Add(), first, self._step(ops.Mul(), second, self._one(-1)))
        if first.data is None:
            return self._step(ops.Add(), first, self._constant(-second.data))
        return self._constant(first.data - second.data)

    def _step(self, operator: Operator, *inputs: Tensor) -> Tensor:
        shape = torch.broadcast_shapes(*(each.shape for each in inputs))
        return self._emit(operator, inputs, shape, "int32")

    def _one(self, number: int) -> Tensor:
        return self._constant(torch.tensor([number], device="cpu"))

    def _constant(self, data: torch.Tensor) -> Tensor:
        if not (data.abs() <= _LARGEST).all():
            raise _NotWhole
        return self._builder.constant("mask/constant", data.int())
