"""The scales of a layer's weights and the weights rounded to them, with a program for each row."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.rounding import fake_quantized

BLOCK_SIZE = 1024


@triton.jit
def _sizes(row: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The greatest magnitude, and the sum of all."""
    peaks, totals = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length, BLOCK):
        j = start + tl.arange(0, BLOCK)
        magnitudes = tl.abs(tl.load(row + j, j < length, other=0.0))
        peaks, totals = tl.maximum(peaks, magnitudes), totals + magnitudes
    return tl.max(peaks), tl.sum(totals)


@triton.jit(
    do_not_specialize_on_alignment=["bias", "mean", "variance", "gamma", "beta", "input_qparams"]
)
def round_rows_kernel(
    weight: tl.tensor,
    result: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    input_qparams: tl.tensor,
    length: tl.tensor,
    taps: tl.tensor,
    eps: tl.tensor,
    to_int8_scale: tl.tensor,
    limit: tl.tensor,
    FINDS_SCALES: tl.constexpr,
    INPUT_STEPS: tl.constexpr,
    BUDGET: tl.constexpr,
    FLOOR: tl.constexpr,
    MOVES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channel = tl.program_id(0)
    first = channel.to(tl.int64) * length
    if FINDS_SCALES:
        max_abs, l1_norm = _sizes(weight + first, length, BLOCK)
        gain, shift = tl.full((), 1, tl.float32), tl.zeros((), tl.float32)
        if bias is not None:
            shift = tl.load(bias + channel)
        if mean is not None:
            inverse = tl.div_rn(1.0, tl.sqrt_rn(tl.load(variance + channel) + eps))
            gain = tl.load(gamma + channel) * inverse
            shift = (shift - tl.load(mean + channel)) * gain + tl.load(beta + channel)
            gain = tl.abs(gain)
        input_scale = tl.load(input_qparams)
        input_scale = tl.where(input_scale > 0, input_scale * to_int8_scale, float("inf"))
        worst_sum = tl.div_rn(tl.abs(shift), input_scale) + INPUT_STEPS * (l1_norm * gain)
        scale = tl.maximum(tl.div_rn(max_abs * gain, limit), tl.div_rn(worst_sum, BUDGET))
        scale = tl.div_rn(tl.maximum(scale, FLOOR), gain)
        if mean is not None:
            scale = tl.where(scale <= 2 * max_abs, scale, tl.div_rn(max_abs, limit))
        tl.store(scales + channel, scale)
    else:
        scale = tl.load(scales + channel)

    inputs = length // taps
    for start in range(0, length, BLOCK):
        j = start + tl.arange(0, BLOCK)
        source = j % inputs * taps + j // inputs if MOVES else j
        x = tl.load(weight + first + source, j < length, other=0.0)
        tl.store(result + first + j, fake_quantized(x, scale, -limit, limit)[0], j < length)


def launch_round_rows(
    weight: Tensor,
    result: Tensor,
    scales: Tensor,
    vectors: Sequence[Tensor | None],
    input_qparams: Tensor,
    taps: int,
    numbers: tuple[float, float, float],
    constants: tuple[bool, int, float, float],
) -> None:
    """The last three are the kernel's arguments, in its order.

    With `taps`, each row goes from [n, taps] to [taps, n].
    """
    channels = scales.shape[0]
    length = weight.numel() // channels
    round_rows_kernel[(channels,)](
        *(weight, result, scales, *vectors, input_qparams, length, taps, *numbers, *constants),
        MOVES=taps > 1,
        BLOCK=BLOCK_SIZE,
        enable_fp_fusion=False,
    )
