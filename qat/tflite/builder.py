"""Assembles a graph: names, constants, and the moves between storage orders."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence

import torch

from qat.numerics import xnnpack
from qat.numerics.scales import INT8_MAX, INT8_MIN, QuantParams, shift_safe_scale
from qat.tflite.agreement.search import Settled, settle
from qat.tflite.graph import Graph, Node, Operator, Tensor
from qat.tflite.layout import (
    Order,
    Shape,
    Value,
    inverse,
    layout_of,
    permuted,
    plain_order,
    refined,
)
from qat.tflite.ops.arithmetic import Add, BatchMatMul, Maximum, Minimum, Mul
from qat.tflite.ops.common import ACTIVATION_BOUNDS, Fusing
from qat.tflite.ops.conversion import Dequantize, Quantize
from qat.tflite.ops.movement import (
    MAX_CONCATENATION_INPUTS,
    MOST_AXES,
    RAW_LEVELS,
    Concatenation,
    Gather,
    Pad,
    PadV2,
    Reshape,
    Reverse,
    Slice,
    Split,
    StridedSlice,
    Transpose,
)
from qat.tflite.ops.plain import Cast
from qat.tflite.ops.pointwise import Round
from qat.tflite.target import Target

Bounds = tuple[float, float]


class Builder:
    """Appends to `graph`. A quantization of None means float32 throughout."""

    def __init__(self, target: Target) -> None:
        self.graph = Graph()
        self.target = target
        self.scope = ""  # names what is added next
        self.pinned: QuantParams | None = None  # which other tensors have too, and so cannot move
        # Whether some axis may be time, on whose length no form or constant may then depend.
        self.will_stream = False
        self.allows_float = False  # as a way to compute integers
        self._names: Counter[str] = Counter()
        self._made: dict[tuple[object, ...], Tensor] = {}
        self._joined: dict[Tensor, tuple[int, Sequence[Tensor]]] = {}  # the axis and the parts

    def subgraph(self, name: str) -> "Builder":
        inner = Builder(self.target)
        inner.scope, inner._names, inner.allows_float = self.scope, self._names, self.allows_float
        inner.graph.name = self.unique(f"{self.scope}/{name}")
        return inner

    def sibling(self) -> "Builder":
        """For a graph that takes this one's place, and keeps some of its tensors."""
        other = Builder(self.target)
        other._names = self._names.copy()
        return other

    def unique(self, name: str) -> str:
        self._names[name] += 1
        count = self._names[name]
        return name if count == 1 else self.unique(f"{name}_{count - 1}")

    def tensor(
        self, name: str, shape: Shape, quantization: QuantParams | None, plain: str = "float32"
    ) -> Tensor:
        """A tensor to be computed. `plain` is its type if it has no quantization."""
        dtype = str(quantization.dtype).removeprefix("torch.") if quantization else plain
        return Tensor(self.unique(name), shape, dtype, quantization)

    def input(
        self, name: str, shape: Shape, quantization: QuantParams | None, plain: str = "float32"
    ) -> Tensor:
        self.graph.inputs[name] = self.tensor(name, shape, quantization, plain)
        return self.graph.inputs[name]

    def constant(
        self, name: str, data: torch.Tensor, quantization: QuantParams | None = None
    ) -> Tensor:
        dtype = str(data.dtype).removeprefix("torch.")
        return Tensor(self.unique(name), tuple(data.shape), dtype, quantization, data)

    def weights(
        self, name: str, data: torch.Tensor, quantization: QuantParams | None, bits: int
    ) -> Tensor:
        tensor = self.constant(name, data, quantization)
        tensor.dtype = f"int{bits}" if quantization else tensor.dtype
        return tensor

    def indices(self, name: str, values: Sequence[object] | int) -> Tensor:
        data = torch.tensor(values, dtype=torch.int32, device="cpu")
        return self.constant(f"{self.scope}/{name}", data)

    def scalar(self, name: str, real: float, quantization: QuantParams | None) -> Tensor:
        data = torch.tensor([real], dtype=torch.float32, device="cpu")
        stored = quantization.quantize(data) if quantization else data
        return self.constant(f"{self.scope}/{name}", stored, quantization)

    def emit(
        self,
        operator: Operator,
        inputs: Sequence[Tensor],
        shape: Sequence[int],
        quantization: QuantParams | None,
        *,
        helper: bool = False,
    ) -> Tensor:
        """Add a node, or compute it now if it reads only constants.

        The output takes the scope's name; that of a `helper` has the operator's name added. Its
        scale may be a little off the given one, where the target's runtimes agree only then.
        """
        if quantization and (adjust := self.target.scale_adjustments.get(operator.code)):
            inputs, quantization = adjust(self, inputs, quantization)
        if quantization is None or all(tensor.data is not None for tensor in inputs):
            return self._emit(operator, inputs, shape, quantization, helper)
        settled = self.settle(operator, inputs, shape, quantization)
        if settled is None:
            return self._emit_otherwise(operator, inputs, shape, quantization)
        inputs = list(map(self._at_scale, inputs, settled.inputs))
        moves_back = quantization == self.pinned != settled.output
        result = self._emit(operator, inputs, shape, settled.output, helper or moves_back)
        return self.requantize(result, quantization) if moves_back else result

    def settle(
        self, operator: Operator, inputs: Sequence[Tensor], shape: Sequence[int], q: QuantParams
    ) -> Settled | None:
        """The scales that `emit` would give a node, so that the target's runtimes agree on it."""
        return settle(self._trial(operator, inputs, shape, q), q != self.pinned)

    def _trial(
        self, operator: Operator, inputs: Sequence[Tensor], shape: Sequence[int], q: QuantParams
    ) -> Node:
        output = Tensor(self.scope, tuple(shape), f"int{q.bits}", q)
        return Node(operator, list(inputs), [output], self.target)

    def _at_scale(self, tensor: Tensor, quantization: QuantParams | None) -> Tensor:
        if tensor.data is None or tensor.quantization == quantization:
            return self.requantize(tensor, quantization)
        return dataclasses.replace(tensor, name=self.unique(tensor.name), quantization=quantization)

    def _emit_otherwise(
        self,
        operator: Operator,
        inputs: Sequence[Tensor],
        shape: Sequence[int],
        quantization: QuantParams,
    ) -> Tensor:
        """For a node that the runtimes would round differently at any scale near its own."""
        x, *others = inputs
        if isinstance(operator, (Mul, BatchMatMul)) and x.dtype == "int8":  # int16 has one kernel
            *scales, fine = (
                QuantParams((q.scale / 128,), bits=16) for q in (x.q, others[0].q, quantization)
            )
            wide = self.emit(
                operator, list(map(self.requantize, inputs, scales)), shape, fine, helper=True
            )
            return self.requantize(wide, quantization)
        if others or not operator.elementwise or x.dtype != "int8":
            return self._emit(operator, inputs, shape, quantization, False)  # `export` reports it
        one = self.scalar("one", 1, QuantParams((1 / 255,), INT8_MIN))
        if isinstance(operator, Quantize):  # XNNPACK's has only eight fraction bits, unlike its MUL
            settled = settle(self._trial(Mul(), [x, one], shape, quantization), False)
            if settled and settled.output == quantization:
                inputs = [x, self._at_scale(one, settled.inputs[1])]
                return self._emit(Mul(), inputs, x.shape, quantization, helper=True)
        every = torch.arange(INT8_MIN, INT8_MAX + 1, dtype=torch.int8, device="cpu")
        node = self._trial(operator, [x], shape, quantization)
        return self.look_up(x, node.run(every)[0].to(torch.int8), quantization)

    def look_up(self, x: Tensor, levels: torch.Tensor, quantization: QuantParams) -> Tensor:
        """The entry of `levels` for each element of an int8 tensor, the least first."""
        if (key := (Gather, x)) not in self._made:
            inputs = [self.raw(x), self.indices("offset", [-INT8_MIN])]
            self._made[key] = self.emit(Add(), inputs, x.shape or (1,), None, helper=True)
        return self.entries(levels, quantization, self._made[key])

    def raw(self, x: Tensor) -> Tensor:
        """Its integers, in int32."""
        result = self.tensor(f"{self.scope}/cast", x.shape, None, "int32")
        self.add(Cast(), [x], [result])
        return result

    def whole_numbers(self, weights: Tensor) -> Tensor:
        """A constant's integers in float32. The file still holds them as they were."""
        if (key := (Dequantize, weights)) not in self._made:
            self._made[key] = self.requantize(
                dataclasses.replace(weights, quantization=RAW_LEVELS), None
            )
        return self._made[key]

    def entries(self, levels: torch.Tensor, quantization: QuantParams, rows: Tensor) -> Tensor:
        """The rows of a constant table. Without an int16 kernel, each byte has a table."""
        if not self.target.has(Gather.code, f"int{quantization.bits}"):
            scale, high, low = quantization.scale, levels >> 8, (levels & 255) + INT8_MIN
            parts = (high, QuantParams((256 * scale,))), (low, QuantParams((scale,), INT8_MIN))
            found = [self.entries(part.to(torch.int8), q, rows) for part, q in parts]
            terms = [self.requantize(part, quantization) for part in found]
            return self.emit(Add(), terms, terms[0].shape, quantization)
        table = self.constant(f"{self.scope}/table", levels, quantization)
        return self.emit(Gather(), [table, rows], (*rows.shape, *levels.shape[1:]), quantization)

    def _emit(
        self,
        operator: Operator,
        inputs: Sequence[Tensor],
        shape: Sequence[int],
        quantization: QuantParams | None,
        helper: bool,
    ) -> Tensor:
        name = f"{self.scope}/{operator.code.lower()}" if helper else self.scope
        plain = inputs[0].dtype if all(t.dtype in ("int32", "bool") for t in inputs) else "float32"
        output = self.tensor(name, tuple(shape), quantization, plain)
        data = [tensor.data for tensor in inputs if tensor.data is not None]
        if len(data) == len(inputs) and (quantization or operator.only_moves):
            node = Node(operator, list(inputs), [output], self.target)
            # Those that come from weights may be on a GPU, and the others are not.
            device = next((x.device for x in data if not x.is_cpu), data[0].device)
            on_host = operator.host_inputs
            values = (x if i in on_host else x.to(device) for i, x in enumerate(data))
            output.data = node.run(*values)[0].reshape(output.shape)
        else:
            self.add(operator, inputs, [output])
        return output

    def add(self, operator: Operator, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Node:
        self.graph.nodes.append(Node(operator, list(inputs), list(outputs), self.target))
        return self.graph.nodes[-1]

    def emit_clamped(
        self,
        operator: Operator,
        inputs: Sequence[Tensor],
        shape: Sequence[int],
        quantization: QuantParams | None,
        bounds: Bounds,
    ) -> Tensor:
        """Add a node whose output is clamped, by its own fused activation if it has that one."""
        for activation, fused_bounds in ACTIVATION_BOUNDS.items():
            if isinstance(operator, Fusing) and fused_bounds == bounds:
                fused = dataclasses.replace(operator, fused_activation_function=int(activation))
                return self.emit(fused, inputs, shape, quantization)
        return self.clamp(self.emit(operator, inputs, shape, quantization), bounds)

    def clamp(self, tensor: Tensor, bounds: Bounds) -> Tensor:
        """Clamp, except where the type itself saturates at the level nearest to the bound."""
        least, greatest = -math.inf, math.inf
        if quantization := tensor.quantization:
            scale, lowest, highest = quantization.row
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

    def convert(self, value: Value, quantization: QuantParams | None) -> Value:
        """The same real values at another quantization, or in float."""
        if value.quantization == quantization:
            return value
        key = Quantize, value.tensor, quantization
        if key not in self._made:
            source, operator = value.tensor, Quantize() if quantization else Dequantize()
            if source.quantization and quantization:
                safe = shift_safe_scale(source.q.max_abs, source.q.scale)
                if quantization.scale < safe:  # too far for one 32-bit shift
                    source = self.convert(value, quantization.widened_to(2 * safe)).tensor
            elif quantization and source.data is None:
                source = self._in_whole_steps(source, quantization)
            self._made[key] = self.emit(operator, [source], source.shape, quantization, helper=True)
        return value.held_in(self._made[key])

    def with_sign(self, x: Tensor, is_unsigned: bool) -> Tensor:
        """From uint8 to int8, or back. No runtime has anything to round."""
        result = self.tensor(f"{self.scope}/quantize", x.shape, x.q.with_sign(is_unsigned))
        self.add(Quantize(), [x], [result])
        return result

    def _in_whole_steps(self, real: Tensor, q: QuantParams) -> Tensor:
        """Rounded in float first, if the target's runtimes would each round it their own way."""
        if len({each.rounds_int8_input_to_even for each in self.target.exact_on}) < 2:
            return real
        steps = [real, self.scalar("steps", xnnpack.ratio(1, q.scale), None)]
        real = self.emit(Mul(), steps, real.shape, None, helper=True)
        real = self.emit(Round(), [real], real.shape, None, helper=True)
        inputs = [real, self.scalar("scale", q.scale, None)]
        return self.emit(Mul(), inputs, real.shape, None, helper=True)

    def requantize(self, tensor: Tensor, quantization: QuantParams | None) -> Tensor:
        return self.convert(Value.stored(tensor), quantization).tensor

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

    def own_copy(self, tensor: Tensor) -> Tensor:
        """One that a node writes, even if the tensor is a constant."""
        name, shape = f"{self.scope}/reshape", tensor.shape
        result = self.tensor(name, shape, tensor.quantization, tensor.dtype)
        self.add(Reshape(), [tensor, self.indices("shape", shape)], [result])
        return result

    def pad(self, tensor: Tensor, amounts: Sequence[tuple[int, int]], fill: float = 0) -> Tensor:
        if not any(map(any, amounts)):
            return tensor
        shape = [size + sum(pair) for size, pair in zip(tensor.shape, amounts, strict=True)]
        inputs = [tensor, self.indices("padding", amounts)]
        if (q := tensor.quantization) and q.level(fill) == q.zero_point:
            fill = 0  # XNNPACK takes only PAD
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
        whole = self.emit(Concatenation(axis), tensors, shape, tensors[0].quantization)
        self._joined[whole] = axis, tensors
        return whole

    def split(self, tensor: Tensor, axis: int, count: int) -> list[Tensor]:
        if count == 1:
            return [tensor]
        shape = (*tensor.shape[:axis], tensor.shape[axis] // count, *tensor.shape[axis + 1 :])
        parts = [
            self.tensor(f"{self.scope}/part", shape, tensor.quantization) for _ in range(count)
        ]
        self.add(Split(count), [self.indices("axis", axis), tensor], parts)
        return parts

    def slice(self, tensor: Tensor, spans: Sequence[range]) -> Tensor:
        """A block, given by a rising range on each axis."""
        shape = tuple(map(len, spans))
        if shape == tensor.shape:
            return tensor
        axis, parts = self._joined.get(tensor, (0, ()))
        span = spans[axis]
        for part in parts:
            if span[0] >= 0 and span[-1] < part.shape[axis]:  # no need to join the others
                return self.slice(part, [*spans[:axis], span, *spans[axis + 1 :]])
            span = range(span.start - part.shape[axis], span.stop - part.shape[axis], span.step)
        if len(spans) > (MOST_AXES if all(span.step == 1 for span in spans) else 4):
            for axis, span in enumerate(spans):
                if len(span) < tensor.shape[axis]:
                    before, after = math.prod(shape[:axis]), math.prod(tensor.shape[axis + 1 :])
                    rows = self.reshape(tensor, (before, tensor.shape[axis], after))
                    tensor = self.reshape(
                        self.slice(rows, [range(before), span, range(after)]),
                        (*shape[: axis + 1], *tensor.shape[axis + 1 :]),
                    )
            return tensor
        inputs = [tensor, self.indices("start", [span[0] for span in spans])]
        if all(span.step == 1 for span in spans):
            inputs.append(self.indices("size", shape))
            return self.emit(Slice(), inputs, shape, tensor.quantization, helper=True)
        inputs.append(self.indices("stop", [span[-1] + 1 for span in spans]))
        inputs.append(self.indices("step", [span.step for span in spans]))
        return self.emit(StridedSlice(), inputs, shape, tensor.quantization, helper=True)

    def reverse(self, tensor: Tensor, axis: int) -> Tensor:
        if tensor.shape[axis] == 1:
            return tensor
        inputs = [tensor, self.indices("axis", [axis])]
        return self.emit(Reverse(), inputs, tensor.shape, tensor.quantization, helper=True)

    def arrange(self, value: Value, order: Order | None = None) -> Tensor:
        """The tensor that holds `value` with its axes in `order`, by default PyTorch's."""
        rank = len(value.shape)
        order = order or plain_order(rank)
        if value.is_in(order):
            return self.reshape(value.tensor, permuted(value.shape, order))
        if stored := value.order():
            return self._transpose(self.arrange(value, stored), permuted(inverse(stored), order))
        # It was reshaped while out of order. One transpose may still do, or else two.
        wanted = layout_of(value.shape, order)
        have, want = refined(value.layout, wanted), refined(wanted, value.layout)
        if sorted(have) != sorted(want) or len(have) > MOST_AXES:
            have = value.layout
            want = tuple(sorted(have, key=lambda axis: -axis[1]))
        sizes, swaps = tuple(size for size, _ in have), tuple(map(have.index, want))
        moved = self._interleave(value.tensor, sizes, swaps) or self._transpose(
            self.reshape(value.tensor, sizes), swaps
        )
        is_done = have is not value.layout
        return self.arrange(
            Value.held(moved, value.shape, order if is_done else plain_order(rank)), order
        )

    def _interleave(self, tensor: Tensor, sizes: Shape, order: Order) -> Tensor | None:
        """A channel shuffle of what was just joined is the same parts joined on a new last axis."""
        axis, parts = self._joined.get(tensor, (0, ()))
        swaps_last_two = order == (*range(len(order) - 2), len(order) - 1, len(order) - 2)
        fits = len(parts) == sizes[-2] and all(part.shape[-1] == sizes[-1] for part in parts)
        if not (swaps_last_two and fits and axis == len(tensor.shape) - 1):
            return None
        key = Concatenation, tensor
        if key not in self._made:
            self._made[key] = self.concatenate(
                [self.reshape(part, (part.size, 1)) for part in parts], 1
            )
        return self._made[key]

    def _transpose(self, tensor: Tensor, order: Order) -> Tensor:
        if len(order) > MOST_AXES:
            return self.reshape(
                self.transpose_in_steps(tensor, order), permuted(tensor.shape, order)
            )
        key = Transpose, tensor, order
        if key not in self._made:
            inputs, shape = [tensor, self.indices("order", order)], permuted(tensor.shape, order)
            self._made[key] = self.emit(
                Transpose(), inputs, shape, tensor.quantization, helper=True
            )
        return self._made[key]

    def transpose_in_steps(
        self, tensor: Tensor, order: Order, most_axes: int = MOST_AXES
    ) -> Tensor:
        """With axes that stay together merged, and then one at a time while there are too many."""
        wanted = layout_of(tensor.shape, order)
        axes = sorted(wanted, key=lambda axis: -axis[1])
        if 1 < len(axes) <= most_axes:
            merged = self.reshape(tensor, tuple(size for size, _ in axes))
            return self._transpose(merged, tuple(map(axes.index, wanted)))
        for place, axis in enumerate(wanted):
            if (now := axes.index(axis)) > place:
                groups = axes[:place], axes[place:now], [axis], axes[now + 1 :]
                sizes = tuple(math.prod(size for size, _ in group) for group in groups)
                tensor = self._transpose(self.reshape(tensor, sizes), (0, 2, 1, 3))
                axes.insert(place, axes.pop(now))
        return tensor
