"""Assembles a graph: names, constants, and the moves between storage orders."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence

import torch

from qat.numerics.scales import INT8_STEPS, Quantization, shift_safe_scale
from qat.tflite.graph import Graph, Node, Operator, Tensor
from qat.tflite.layout import (
    Order,
    Shape,
    Value,
    channels_last_order,
    inverse,
    permuted,
    plain_order,
)
from qat.tflite.ops.arithmetic import Maximum, Minimum
from qat.tflite.ops.common import ACTIVATION_BOUNDS, Fusing
from qat.tflite.ops.conversion import Dequantize, Quantize
from qat.tflite.ops.movement import (
    MAX_CONCATENATION_INPUTS,
    Concatenation,
    Pad,
    PadV2,
    Reshape,
    Transpose,
)

Bounds = tuple[float, float]


class Builder:
    """Appends to `graph`. A quantization of None means float32 throughout."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.scope = ""  # names what is added next
        self._names: Counter[str] = Counter()
        self._made: dict[tuple[object, ...], Tensor] = {}

    def unique(self, name: str) -> str:
        self._names[name] += 1
        count = self._names[name]
        return name if count == 1 else self.unique(f"{name}_{count - 1}")

    def input(self, name: str, shape: Shape, quantization: Quantization | None) -> Tensor:
        self.graph.inputs[name] = self._variable(name, shape, quantization)
        return self.graph.inputs[name]

    def constant(
        self, name: str, data: torch.Tensor, quantization: Quantization | None = None
    ) -> Tensor:
        dtype = str(data.dtype).removeprefix("torch.")
        return Tensor(self.unique(name), tuple(data.shape), dtype, quantization, data)

    def indices(self, name: str, values: Sequence[object]) -> Tensor:
        data = torch.tensor(values, dtype=torch.int32, device="cpu")
        return self.constant(f"{self.scope}/{name}", data)

    def scalar(self, name: str, real: float, quantization: Quantization | None) -> Tensor:
        data = torch.tensor([real], dtype=torch.float32, device="cpu")
        stored = quantization.quantize(data) if quantization else data
        return self.constant(f"{self.scope}/{name}", stored, quantization)

    def emit(
        self,
        operator: Operator,
        inputs: Sequence[Tensor],
        shape: Sequence[int],
        quantization: Quantization | None,
        *,
        helper: bool = False,
    ) -> Tensor:
        """Add a node, or compute it now if it reads only constants.

        The output takes the scope's name; that of a `helper` has the operator's name added.
        """
        name = f"{self.scope}/{operator.code.lower()}" if helper else self.scope
        node = Node(operator, list(inputs), self._variable(name, tuple(shape), quantization))
        data = [tensor.data for tensor in inputs if tensor.data is not None]
        if len(data) == len(inputs):
            node.output.data = operator.run(node, *data)
        else:
            self.graph.nodes.append(node)
        return node.output

    def emit_clamped(
        self,
        operator: Operator,
        inputs: Sequence[Tensor],
        shape: Sequence[int],
        quantization: Quantization | None,
        bounds: Bounds,
    ) -> Tensor:
        """Add a node whose output is clamped, by its own fused activation if it has that one."""
        for activation, fused_bounds in ACTIVATION_BOUNDS.items():
            if isinstance(operator, Fusing) and fused_bounds == bounds:
                fused = dataclasses.replace(operator, fused_activation_function=int(activation))
                return self.emit(fused, inputs, shape, quantization)
        return self.clamp(self.emit(operator, inputs, shape, quantization), bounds)

    def clamp(self, tensor: Tensor, bounds: Bounds) -> Tensor:
        """Clamp, except where int8 itself saturates at the level nearest to the bound."""
        least, greatest = -math.inf, math.inf
        if quantization := tensor.quantization:
            scale, lowest, highest = quantization.grid
            # A hair over half a step: symmetric bounds lie exactly between two levels.
            least, greatest = (lowest + 0.501) * scale, (highest - 0.501) * scale
        low, high = bounds
        for operator, bound, bites in (
            (Maximum(), low, low > least),
            (Minimum(), high, high < greatest),
        ):
            if bites:
                inputs = [tensor, self.scalar("bound", bound, quantization)]
                tensor = self.emit(operator, inputs, tensor.shape, quantization, helper=True)
        return tensor

    def convert(self, value: Value, quantization: Quantization | None) -> Value:
        """The same real values at another quantization, or in float."""
        if value.quantization == quantization:
            return value
        key = Quantize, value.tensor, quantization
        if key not in self._made:
            source, operator = value.tensor, Quantize() if quantization else Dequantize()
            if source.quantization and quantization:
                safe = shift_safe_scale(INT8_STEPS, source.q.scale)
                if quantization.scale < safe:  # too far for one 32-bit shift
                    source = self.convert(value, quantization.widened_to(2 * safe)).tensor
            self._made[key] = self.emit(operator, [source], source.shape, quantization, helper=True)
        return value.held_in(self._made[key])

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.shape == shape:
            return tensor
        key = Reshape, tensor, shape
        if key not in self._made:
            self._made[key] = self.copy(tensor, shape)
        return self._made[key]

    def copy(self, tensor: Tensor, shape: Shape) -> Tensor:
        inputs = [tensor, self.indices("shape", shape)]
        return self.emit(Reshape(), inputs, shape, tensor.quantization, helper=True)

    def pad(self, tensor: Tensor, amounts: Sequence[tuple[int, int]], fill: float = 0) -> Tensor:
        if not any(map(any, amounts)):
            return tensor
        shape = [size + sum(pair) for size, pair in zip(tensor.shape, amounts, strict=True)]
        inputs = [tensor, self.indices("padding", amounts)]
        if fill:
            inputs.append(self.scalar("fill", fill, tensor.quantization))
        return self.emit(
            PadV2() if fill else Pad(), inputs, shape, tensor.quantization, helper=True
        )

    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        limit = MAX_CONCATENATION_INPUTS
        if len(tensors) > limit:
            parts = [tensors[start : start + limit] for start in range(0, len(tensors), limit)]
            return self.concatenate([self.concatenate(part, axis) for part in parts], axis)
        if len(tensors) == 1:
            return tensors[0]
        shape = list(tensors[0].shape)
        shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
        return self.emit(Concatenation(axis), tensors, shape, tensors[0].quantization)

    def arrange(self, value: Value, order: Order | None = None) -> Tensor:
        """The tensor that holds `value` with its axes in `order`, by default PyTorch's."""
        rank = len(value.shape)
        order = order or plain_order(rank)
        if value.is_in(order):
            return self.reshape(value.tensor, permuted(value.shape, order))
        for stored in plain_order(rank), channels_last_order(rank):
            if value.is_in(stored):
                return self._transpose(
                    self.arrange(value, stored), permuted(inverse(stored), order)
                )
        # It was reshaped while out of order, so first put the stored axes in PyTorch's order.
        sizes, strides = zip(*value.layout, strict=True)
        sorting = tuple(sorted(range(len(sizes)), key=lambda axis: -strides[axis]))
        plain = self._transpose(self.reshape(value.tensor, sizes), sorting)
        return self.arrange(Value.stored(plain).reshaped(value.shape), order)

    def _transpose(self, tensor: Tensor, order: Order) -> Tensor:
        key = Transpose, tensor, order
        if key not in self._made:
            inputs, shape = [tensor, self.indices("order", order)], permuted(tensor.shape, order)
            self._made[key] = self.emit(
                Transpose(), inputs, shape, tensor.quantization, helper=True
            )
        return self._made[key]

    def _variable(self, name: str, shape: Shape, quantization: Quantization | None) -> Tensor:
        return Tensor(self.unique(name), shape, "int8" if quantization else "float32", quantization)
