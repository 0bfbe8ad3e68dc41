"""Weight scales that give each channel an aligned multiplier, so that the runtimes agree on it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qat.core.op import FusedOpSpec
from qat.numerics.multipliers import EXCESS, following, nearest
from qat.numerics.scales import ACCUMULATOR_BUDGET, INT8_MAX, INT8_MIN, QuantParams, weight_limit
from qat.ops.float32 import float32_product, takes_float32_product
from qat.quantizers.weights import WeightQuantizer
from qat.tflite import graph, ops
from qat.tflite.builder import Builder

_UNNOTICED_GAIN = 2**-10  # a quarter of a step at the end of the range
# The errors of many weights average out, but for a few, some scales are far luckier than others.
_FEW_WEIGHTS = 32
_WIDER_CHOICES = {True: 8, False: 1}
# With so few int4 weights a channel, even training cannot bridge the gaps between multipliers.
_MOST_HELD_AS_INT8 = 48
_WIDEST_GAP = 1.6  # between aligned multipliers below 1/16
_USUAL_INPUT = 64  # steps from zero, on the high side
_UNNOTICED_NOISE = 0.25  # in steps of the output, whose own rounding has 0.29


def aligns(spec: FusedOpSpec) -> bool:
    return spec.bits == 8 and spec.weight_bits in spec.target.aligns_weight_scales


def aligns_in_training(spec: FusedOpSpec, fan_in: int) -> bool:
    """int4 weights have large multipliers, which lie too far apart to be moved afterwards."""
    return aligns(spec) and spec.weight_bits < 8 and fan_in > _MOST_HELD_AS_INT8


def held_as_int8(levels: Tensor, scales: Tensor, largest_sums: Tensor) -> tuple[Tensor, Tensor]:
    """The same weights as larger integers at finer scales, as far as the sums have room."""
    room = (ACCUMULATOR_BUDGET / largest_sums.view(len(scales), -1).amax(1)).floor()
    factors = room.clamp(1, INT8_MAX // weight_limit(4))
    return levels * factors[:, None], scales / factors


def nearest_scales(scales: Tensor, ratio: Tensor | float) -> Tensor:
    """`ratio` is the input's scale over the output's."""
    return nearest(scales * ratio) * (1 + EXCESS) / ratio


def aligned_weights(
    spec: FusedOpSpec,
    quantizer: WeightQuantizer,
    rows: Tensor,
    levels: Tensor,
    scales: Tensor,
    ratio: float,
) -> tuple[Tensor, Tensor]:
    """Levels and scales in place of those that training gives the real weights in `rows`.

    A channel keeps its levels if an aligned multiplier is very near. Otherwise it is rounded again,
    at whichever of a few nearby ones gives the least error.
    """
    near = nearest_scales(scales, ratio)
    if quantizer.bits < 8:
        return quantizer.integers(rows, near), near
    count = _WIDER_CHOICES[rows.shape[1] <= _FEW_WEIGHTS]
    choices = torch.cat([near[None], following(scales * ratio, count) * (1 + EXCESS) / ratio])
    noise = choices[1] * ratio * _USUAL_INPUT * math.sqrt(rows.shape[1] / 12)
    is_costly = (scales * ratio < 1 / 16) & (choices[1] > _WIDEST_GAP * scales)
    far = ((near / scales - 1).abs() > _UNNOTICED_GAIN).nonzero().flatten()
    needs_a_copy = spec.shares_weights and len(far) > 0
    if spec.target.exact_if_free_on and (
        needs_a_copy or torch.any(is_costly & (noise > _UNNOTICED_NOISE))
    ):
        return levels, scales

    real, tried = rows.reshape(len(scales), -1)[far], choices[:, far, None]
    errors = (real / tried).round_().clamp_(-quantizer.limit, quantizer.limit) * tried - real
    near[far] = tried[..., 0].gather(0, errors.square_().sum(2).argmin(0, keepdim=True))[0]
    levels = levels.reshape(len(scales), -1).index_copy(0, far, quantizer.integers(real, near[far]))
    return levels.reshape(rows.shape), near


def emit_convolution(
    builder: Builder,
    spec: FusedOpSpec,
    operator: graph.Operator,
    inputs: Sequence[graph.Tensor],
    shape: Sequence[int],
    output: QuantParams | None,
) -> graph.Tensor:
    """Aligned int4 convolutions agree only from zero up, so others are raised and lowered again."""
    if output and _is_dense(operator, inputs) and takes_float32_product(builder, *inputs[:2]):
        return float32_product(builder, inputs, output, spec.activation_range)
    if not (output and aligns(spec) and inputs[1].dtype == "int4" and output.zero_point > INT8_MIN):
        return builder.emit_clamped(operator, inputs, shape, output, spec.activation_range)
    (x, weights, bias), least = inputs, output.scale * output.row[1]
    assert bias.data is not None
    raised = bias.data - (least / torch.tensor(bias.q.scales).double()).round().to(bias.data)
    inputs, unsigned = (
        [x, weights, replace(bias, data=raised)],
        replace(output, zero_point=INT8_MIN),
    )
    terms = [
        builder.emit(operator, inputs, shape, unsigned, helper=True),
        builder.scalar("least", least, replace(output, zero_point=INT8_MAX)),
    ]
    return builder.emit_clamped(ops.Add(), terms, shape, output, spec.activation_range)


def _is_dense(operator: graph.Operator, inputs: Sequence[graph.Tensor]) -> bool:
    is_unstrided = isinstance(operator, ops.Conv2d) and operator.stride_h == operator.stride_w == 1
    return is_unstrided and inputs[1].shape[1:] == (1, 1, inputs[0].shape[3])
