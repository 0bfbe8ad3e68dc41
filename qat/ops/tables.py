"""Functions as tables in the file, which are the same on every runtime."""

from collections.abc import Callable

import torch
from torch import Tensor

from qat.numerics.scales import INT8_MAX, INT8_MIN, INT16_MAX, INT16_MIN, QuantParams
from qat.numerics.splines import Spline, fit_spline
from qat.ops.ramps import as_ramps
from qat.tflite import graph, ops
from qat.tflite.accelerator import leaves_to_cpu
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator

# Of ramps, in int16 steps, by the bits of the result. For int8, that is 1/32 of its own step.
_TOLERANCES = {16: 1.2, 8: 4.0}
_EXACT = 0.2  # so that each line rounds to the level itself


def tabulate(
    builder: Builder, x: graph.Tensor, output: QuantParams, function: Callable[[Tensor], Tensor]
) -> graph.Tensor:
    """Any function of an int8 tensor, or of an int16 one to within two steps of an int16 result.

    `function` gets float64. Where it has no value, the result is that at zero.
    """
    if x.dtype == "int8":
        return look_up(builder, x, output, function)
    fine = output if output.bits == 16 else QuantParams((output.scale / 128,), bits=16)
    levels = _levels(x, fine, function)
    result = as_ramps(builder, x, levels, fine, _TOLERANCES[output.bits])
    result = result or _as_spline(builder, x, fine, fit_spline(levels))
    return result if output.bits == 16 else builder.requantize(result, output)


def _levels(x: graph.Tensor, output: QuantParams, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Not rounded, for every int16 input."""
    real = torch.arange(INT16_MIN, INT16_MAX + 1, dtype=torch.float64, device="cpu") * x.q.scale
    levels = function(real).double() / output.scale
    return levels.nan_to_num(levels[-INT16_MIN].nan_to_num().item()).clamp(INT16_MIN, INT16_MAX)


def _as_spline(
    builder: Builder, x: graph.Tensor, output: QuantParams, spline: Spline
) -> graph.Tensor:
    def emit(operator: Operator, q: QuantParams | None, *inputs: graph.Tensor) -> graph.Tensor:
        return builder.emit(operator, inputs, x.shape or (1,), q, helper=True)

    def within(low: int, high: int) -> graph.Tensor:
        return builder.clamp(x, (low * x.q.scale, high * x.q.scale))

    x = within(*spline.domain)
    span = builder.requantize(x, QuantParams((x.q.scale * spline.width,), bits=16))
    index = builder.indices("offset", [spline.offset])
    for term in span, *(within(*window) for window in spline.windows):
        index = emit(ops.Add(), None, builder.raw(term), index)
    start = builder.entries(spline.starts, output, index)
    if not spline.slopes.any():
        return start
    slopes = QuantParams((output.scale / span.q.scale,), bits=16)
    rest = emit(ops.Sub(), x.q, x, builder.requantize(span, x.q))
    rise = emit(ops.Mul(), output, rest, builder.entries(spline.slopes, slopes, index))
    return builder.emit(ops.Add(), [start, rise], start.shape, output)


def look_up(
    builder: Builder, x: graph.Tensor, output: QuantParams, function: Callable[[Tensor], Tensor]
) -> graph.Tensor:
    """Any function of an int8 tensor, as rows of a table. It is rounded once, on every runtime."""
    real = x.q.dequantize(torch.arange(INT8_MIN, INT8_MAX + 1, device="cpu")).double()
    levels = output.quantize(function(real).nan_to_num(function(real * 0)[0].nan_to_num().item()))
    return entries_for(builder, x, levels, output)


def entries_for(
    builder: Builder, x: graph.Tensor, levels: Tensor, output: QuantParams
) -> graph.Tensor:
    """The very entry of `levels` for each element of an int8 tensor, the least first."""
    return as_ramps(builder, x, levels, output, _EXACT) or builder.look_up(x, levels, output)


def interpolate(
    builder: Builder,
    x: graph.Tensor,
    output: QuantParams,
    function: Callable[[Tensor], Tensor],
    sign: int = 0,
) -> graph.Tensor:
    """A smooth function of an int16 tensor, as a line on each of 256 spans.

    A `sign` says that the input has no other, so that the spans are half as wide.
    """
    if leaves_to_cpu(builder.target, ops.Gather.code, "int8"):
        return tabulate(builder, x, output, lambda real: function(real * (real * sign >= 0)))
    width = x.q.scale * (128 if sign else 256)
    spans = QuantParams((width,), {1: INT8_MIN, 0: 0, -1: INT8_MAX}[sign])
    span = builder.requantize(x, spans)
    middles = spans.dequantize(torch.arange(INT8_MIN, INT8_MAX + 1, device="cpu")).double()
    scale, lowest, highest = output.row
    left, middle, right = (
        function(middles + side * width / 2).nan_to_num(0).clamp(lowest * scale, highest * scale)
        for side in (-1, 0, 1)
    )
    slopes = (right - left) / width
    steepest = QuantParams((max(float(slopes.abs().max()), scale / width) / INT16_MAX,), bits=16)
    # Halfway between the chord and the curve, the error is least.
    start = builder.look_up(span, output.quantize((left + 2 * middle + right) / 4), output)
    slope = builder.look_up(span, steepest.quantize(slopes), steepest)
    rest = builder.emit(ops.Sub(), [x, builder.requantize(span, x.q)], x.shape, x.q, helper=True)
    rise = builder.emit(ops.Mul(), [rest, slope], start.shape, output, helper=True)
    return builder.emit(ops.Add(), [start, rise], start.shape, output)
