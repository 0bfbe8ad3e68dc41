"""Lowering an operator on two operands that broadcast."""

from collections.abc import Sequence

import torch

from qat.numerics.scales import QuantParams
from qat.tflite.builder import Bounds, Builder
from qat.tflite.graph import Operator
from qat.tflite.layout import Value, cheapest_order, permuted
from qat.tflite.ops.arithmetic import ADD_HEADROOM_BITS
from qat.tflite.ops.movement import BroadcastTo


def least_sum_scale(first: QuantParams, second: QuantParams) -> float:
    """The least output scale that ADD and SUB can reach from these inputs."""
    return max(first.scale, second.scale) * 2.0 ** (2 - ADD_HEADROOM_BITS[first.bits])


def broadcast_with(builder: Builder, x: Value, other: Sequence[int]) -> Value:
    """`x` in the shape that it has together with a tensor of shape `other`."""
    shape = tuple(torch.broadcast_shapes(x.shape, other))
    x = x.reshaped((1,) * (len(shape) - len(x.shape)) + x.shape)
    if x.shape == shape:
        return x
    inputs = [builder.arrange(x), builder.indices("shape", shape)]
    return Value.stored(builder.emit(BroadcastTo(), inputs, shape, x.quantization, helper=True))


def lower_broadcast(
    builder: Builder,
    operator: Operator,
    terms: Sequence[Value],
    output: QuantParams | None,
    bounds: Bounds,
) -> Value:
    shape = tuple(torch.broadcast_shapes(*(term.shape for term in terms)))
    terms = [term.reshaped((1,) * (len(shape) - len(term.shape)) + term.shape) for term in terms]
    spread = [term for term in terms if term.tensor.size > 1]
    if len({(term.shape, term.layout) for term in spread}) == 1:
        # Equal layouts and scalars combine as they lie, whatever order that is.
        like = spread[0]
        inputs = [
            builder.reshape(term.tensor, like.tensor.shape if term in spread else (1,))
            for term in terms
        ]
        result = builder.emit_clamped(operator, inputs, like.tensor.shape, output, bounds)
        return like.held_in(result)
    order = cheapest_order(terms)
    inputs = [builder.arrange(term, order) for term in terms]
    result = builder.emit_clamped(operator, inputs, permuted(shape, order), output, bounds)
    return Value.stored(result, order)
