"""Functions as tables in the file, which are the same on every runtime."""

from collections.abc import Callable

import torch
from torch import Tensor

from qat.numerics.scales import INT8_MAX, INT8_MIN, INT16_MAX, INT16_MIN, QuantParams
from qat.numerics.splines import fit_spline
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator


def tabulate(
    builder: Builder, x: graph.Tensor, output: QuantParams, function: Callable[[Tensor], Tensor]
) -> graph.Tensor:
    """Any function of an int8 tensor, or of an int16 one to within two steps of an int16 result.

    `function` gets float64. Where it has no value, the result is that at zero.
    """
    if x.dtype == "int8":
        return look_up(builder, x, output, function)
    if output.bits == 8:
        finer = QuantParams((output.scale / 128,), bits=16)
        return builder.requantize(tabulate(builder, x, finer, function), output)
    real = torch.arange(INT16_MIN, INT16_MAX + 1, dtype=torch.float64, device="cpu") * x.q.scale
    levels = function(real).double() / output.scale
    levels = levels.nan_to_num(levels[-INT16_MIN].nan_to_num().item())
    spline = fit_spline(levels.clamp(INT16_MIN, INT16_MAX))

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
    return builder.look_up(x, levels, output)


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
