"""The scales of weights and the weights rounded to them, with a program for each row."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.rounding import fake_quantized

BLOCK_SIZE = 512
_OPTIONS = {"BLOCK": BLOCK_SIZE, "num_warps": 2, "enable_fp_fusion": False}


@triton.jit
def _sizes(row: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The greatest magnitude, and the sum of all."""
    peaks, totals = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length, BLOCK):
        j = start + tl.arange(0, BLOCK)
        magnitudes = tl.abs(tl.load(row + j, j < length, other=0.0))
        peaks, totals = tl.maximum(peaks, magnitudes), totals + magnitudes
    return tl.max(peaks), tl.sum(totals)


@triton.jit
def _scale(
    row: tl.tensor,
    length: tl.tensor,
    terms: tl.tuple,
    has_norm: tl.tensor,
    numbers: tl.tuple,
    CONSTANTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """As `qat.ops.folding.training_scales`. `qat.kernels.gpu.training` lists CONSTANTS."""
    bias, mean, variance, gamma, beta = terms
    eps, input_scale, limit = numbers
    max_abs, l1_norm = _sizes(row, length, BLOCK)
    gain = tl.where(has_norm, gamma * tl.div_rn(1.0, tl.sqrt_rn(variance + eps)), 1.0)
    shift, gain = (bias - mean) * gain + beta, tl.abs(gain)
    input_scale = tl.where(input_scale > 0, input_scale, float("inf"))
    worst_sum = tl.div_rn(tl.abs(shift), input_scale) + CONSTANTS[0] * (l1_norm * gain)
    scale = tl.maximum(tl.div_rn(max_abs * gain, limit), tl.div_rn(worst_sum, CONSTANTS[1]))
    scale = tl.div_rn(tl.maximum(scale, CONSTANTS[2]), gain)
    return tl.where(has_norm & ~(scale <= 2 * max_abs), tl.div_rn(max_abs, limit), scale)


@triton.jit
def _round(
    row: tl.tensor,
    result: tl.tensor,
    length: tl.tensor,
    taps: tl.tensor,
    scale: tl.tensor,
    limit: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The row goes from [n, taps] to [taps, n]."""
    inputs = length // taps
    for start in range(0, length, BLOCK):
        j = start + tl.arange(0, BLOCK)
        source = j if taps == 1 else j % inputs * taps + j // inputs
        x = tl.load(row + source, j < length, other=0.0)
        tl.store(result + j, fake_quantized(x, scale, -limit, limit)[0], j < length)


@triton.jit
def _entry(vector: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return tl.zeros((), tl.float32) if vector is None else tl.load(vector + channel)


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
    CONSTANTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One layer. With no CONSTANTS, the scales are given."""
    c = tl.program_id(0)
    first = c.to(tl.int64) * length
    if CONSTANTS is None:
        scale = tl.load(scales + c)
    else:
        norm = _entry(mean, c), _entry(variance, c), _entry(gamma, c), _entry(beta, c)
        terms = _entry(bias, c), norm[0], norm[1], norm[2], norm[3]
        has_norm = tl.full((), mean is not None, tl.int1)
        numbers = eps, tl.load(input_qparams) * to_int8_scale, limit
        scale = _scale(weight + first, length, terms, has_norm, numbers, CONSTANTS, BLOCK)
        tl.store(scales + c, scale)
    _round(weight + first, result + first, length, taps, scale, limit, BLOCK)


@triton.jit
def _entry_at(address: tl.tensor, channel: tl.tensor) -> tl.tensor:
    vector = tl.load(address)
    return tl.load(vector.to(tl.pointer_type(tl.float32)) + channel, vector != 0, other=0.0)


@triton.jit
def round_layers_kernel(
    layer_of_row: tl.tensor,
    layers: tl.tensor,
    numbers: tl.tensor,
    qparams: tl.tensor,
    results: tl.tensor,
    scales: tl.tensor,
    CONSTANTS: tl.constexpr,
    ROUNDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Many layers, as `qat.kernels.weight_table` describes them.

    With no CONSTANTS, each row takes the greatest of the scales that its group has been given.
    """
    index = tl.program_id(0)
    layer = tl.load(layer_of_row + index)
    own, given = layers + 12 * layer, numbers + 3 * layer
    c, length = index - tl.load(own + 6), tl.load(own + 7).to(tl.int32)
    row, limit = tl.load(own).to(tl.pointer_type(tl.float32)) + c * length, tl.load(given + 2)
    if CONSTANTS is None:
        size = tl.load(own + 8).to(tl.int32)
        scale = _sizes(scales + index - c % size, size, BLOCK)[0]
    else:
        terms = (
            _entry_at(own + 1, c),
            _entry_at(own + 2, c),
            _entry_at(own + 3, c),
            _entry_at(own + 4, c),
            _entry_at(own + 5, c),
        )
        source = tl.load(own + 9)
        input_scale = tl.load(qparams + 3 * source, source >= 0, other=0.0) * tl.load(given + 1)
        found = tl.load(given), input_scale, limit
        scale = _scale(row, length, terms, tl.load(own + 2) != 0, found, CONSTANTS, BLOCK)
        tl.store(scales + index, scale)
    if ROUNDS:
        result, taps = results + tl.load(own + 10) + c * length, tl.load(own + 11).to(tl.int32)
        _round(row, result, length, taps, scale, limit, BLOCK)


def launch_round_rows(
    weight: Tensor,
    result: Tensor,
    scales: Tensor,
    vectors: Sequence[Tensor | None],
    input_qparams: Tensor,
    taps: int,
    numbers: tuple[float, float, float],
    constants: tuple[float, ...] | None,
) -> None:
    """The last three are the kernel's arguments, in its order."""
    channels = scales.shape[0]
    sizes = weight.numel() // channels, taps
    round_rows_kernel[(channels,)](
        weight, result, scales, *vectors, input_qparams, *sizes, *numbers, constants, **_OPTIONS
    )


def launch_round_layers(
    tensors: Sequence[Tensor], constants: tuple[float, ...], has_groups: bool
) -> None:
    kernel = round_layers_kernel[tensors[0].shape]
    kernel(*tensors, constants, not has_groups, **_OPTIONS)
    if has_groups:
        kernel(*tensors, None, True, **_OPTIONS)
