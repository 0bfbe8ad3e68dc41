"""An int8 mean or sum as a layer whose weights are all equal.

Hardly any scale makes the runtimes agree on MEAN: XNNPACK adds the zero points in float32, and the
reference multiplier loses a bit to the division. A layer with weights can be aligned.
"""

import math
from collections.abc import Sequence

import torch

from qat.numerics.multipliers import EXCESS, nearest, neighbours
from qat.numerics.scales import INT8_MAX, QuantParams
from qat.tflite import graph, ops
from qat.tflite.builder import Bounds, Builder
from qat.tflite.layout import Shape, Value, cheapest_order

_MOST_WEIGHTS = 2**13  # bytes
_TALLEST_KERNEL = 64  # that Ethos-U takes
_LARGEST_MULTIPLIER = 127  # with room below XNNPACK's limit
_MOST_LANES = 32
_MOST_BUFFERED_TAPS = 9  # each takes about 500 bytes of a Cortex-M55's arena
_UNNOTICED_GAIN = 2**-9


def lower_as_weighted_sum(
    builder: Builder,
    x: Value,
    axes: Sequence[int],
    factor: float,
    output: QuantParams,
    bounds: Bounds,
) -> Value | None:
    """`factor` times the sums, with `axes` kept. None if no multiplier is small enough."""
    source = x.tensor.q
    found = _weight_and_output(source.scale * factor, output, output != builder.pinned)
    if found is None or (found[2] != output == builder.pinned and builder.target.exact_if_free_on):
        return None
    level, multiplier, own = found
    order, count = cheapest_order([x]), math.prod(x.shape[axis] for axis in axes)
    places = sorted(map(order.index, axes))
    channels = math.prod(x.shape[axis] for axis in order[places[-1] + 1 :])
    operator: graph.Operator
    shapes: Sequence[Shape]  # of the input, the weights and the output
    lanes = max(n for n in range(1, _MOST_LANES + 1) if channels % n == 0)
    is_block = places[-1] - places[0] < len(places) and channels > 1 and not builder.will_stream
    rows, height = x.tensor.size // (count * channels), x.shape[order[places[0]]]
    # Dilation does nothing along an axis of one tap, but keeps CMSIS-NN from buffering the window.
    dilation = 2 if builder.target.embedded_runtime and count > _MOST_BUFFERED_TAPS else 1
    if is_block and count <= _TALLEST_KERNEL and lanes > 1:
        # The channels are folded into the width, so that few of them need weights.
        channels, width = lanes, channels // lanes
        image, kernel = (rows, count, width, lanes), (1, count, 1, lanes)
        operator = ops.DepthwiseConv2d(dilation_w_factor=dilation)
        shapes = image, kernel, (rows, 1, width, lanes)
    elif is_block and count * channels <= _MOST_WEIGHTS:
        height = height if dilation == 1 else 1
        image = rows, height, count // height, channels
        operator = ops.DepthwiseConv2d(dilation_h_factor=dilation)
        shapes = image, (1, *image[1:]), (rows, 1, 1, channels)
    else:
        order = (*(a for a in order if a not in axes), *(a for a in order if a in axes))
        rows, channels = x.tensor.size // count, 1
        operator, shapes = ops.FullyConnected(), ((rows, count), (1, count), (rows, 1))

    scale = QuantParams((multiplier * (1 + EXCESS) * own.scale / source.scale,))
    weights = torch.full(shapes[1], level, dtype=torch.int8, device="cpu")
    bias = torch.zeros(channels, dtype=torch.int32, device="cpu")
    inputs = [
        builder.reshape(builder.arrange(x, order), shapes[0]),
        builder.constant(f"{builder.scope}.weight", weights, scale),
        builder.constant(f"{builder.scope}.bias", bias, QuantParams((scale.scale * source.scale,))),
    ]
    result = builder.emit_clamped(operator, inputs, shapes[2], own, bounds)
    result = builder.requantize(result, output) if output == builder.pinned else result
    return Value.held(result, tuple(1 if a in axes else n for a, n in enumerate(x.shape)), order)


def _weight_and_output(
    term: float, output: QuantParams, may_move: bool
) -> tuple[int, float, QuantParams] | None:
    """A weight and an aligned multiplier whose product takes one `term` to the output's steps."""
    output = output.widened_to(term / _LARGEST_MULTIPLIER)
    wanted = torch.tensor(term / output.scale, dtype=torch.float64, device="cpu")
    levels = torch.arange(1, INT8_MAX + 1, dtype=torch.float64, device="cpu")
    near = nearest(wanted / levels)
    error, best = (near * levels / wanted - 1).abs().min(0)
    if error <= _UNNOTICED_GAIN and not may_move:
        return int(levels[best]), float(near[best]), output
    below = neighbours(wanted / levels)[0]
    widening = wanted / (below * levels)
    least, best = widening.where(widening >= 1, math.inf).min(0)
    if least == math.inf:
        return None
    return int(levels[best]), float(below[best]), output.widened_to(output.scale * float(least))
