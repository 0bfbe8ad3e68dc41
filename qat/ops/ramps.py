"""Functions as two 1x1 convolutions, for an NPU that has no GATHER. Each channel is one ramp."""

import torch
from torch import Tensor

from qat.numerics.ramps import Ramp, fit_ramps
from qat.numerics.scales import INT8_MAX, QuantParams
from qat.tflite import graph, ops
from qat.tflite.accelerator import leaves_to_cpu
from qat.tflite.builder import Builder
from qat.tflite.ops.common import Activation

_MOST_RAMPS = 512  # beyond which a table on the CPU is the lesser evil


def as_ramps(
    builder: Builder, x: graph.Tensor, levels: Tensor, output: QuantParams, tolerance: float
) -> graph.Tensor | None:
    """Or None, where a table serves better. `levels` has each input's result, the least first.

    Rounding adds up to three quarters of a step to `tolerance`.
    """
    if x.data is not None or not leaves_to_cpu(builder.target, ops.Gather.code, "int8"):
        return None
    levels = levels.double().cpu() - output.zero_point
    if (ramps := fit_ramps(levels, tolerance, _MOST_RAMPS)) is None:
        return None
    starts, widths, rises = torch.tensor(ramps or [Ramp(0, 1, 0)], device="cpu").T
    heights, wide = rises.abs(), QuantParams((output.scale,), bits=16)
    column = builder.requantize(x, QuantParams((x.q.scale,), bits=16))
    column = builder.reshape(column, (1, 1, x.size, 1))

    # The greatest weight, since the kernel bounds its multiplier.
    weights = torch.full((len(starts), 1), INT8_MAX, device="cpu")
    bias = -INT8_MAX * (starts + x.q.limits[0] - x.q.zero_point)
    slopes = heights.clamp(min=1).double() / widths / INT8_MAX
    rising = ops.Conv2d(fused_activation_function=int(Activation.RELU))
    lines = _convolve(builder, rising, column, weights, bias, slopes, wide)
    ends = builder.constant(f"{builder.scope}/heights", heights.short(), wide)
    parts = builder.emit(ops.Minimum(), [lines, ends], lines.shape, wide, helper=True)
    first, one = levels[:1].round().long(), levels.new_ones(1)
    total = _convolve(builder, ops.Conv2d(), parts, rises.sign()[None], first, one, wide)
    return builder.requantize(builder.reshape(total, x.shape or (1,)), output)


def _convolve(
    builder: Builder,
    operator: ops.Conv2d,
    x: graph.Tensor,
    weights: Tensor,
    bias: Tensor,
    multipliers: Tensor,
    q: QuantParams,
) -> graph.Tensor:
    scales = multipliers * q.scale / x.q.scale
    kinds = (QuantParams(tuple(each.tolist())) for each in (scales, scales * x.q.scale))
    each = zip(
        ("weight", "bias"), (weights.to(torch.int8)[:, None, None], bias), kinds, strict=True
    )
    constants = [builder.constant(f"{builder.scope}/{name}", d, own) for name, d, own in each]
    return builder.emit(operator, [x, *constants], (*x.shape[:3], len(bias)), q, helper=True)
