"""Batch norm with its clamp and fake quantization, over [rows, channels] in memory.

Each way takes partial sums, and then a pass over the elements. Forwards, a launch between the two
moves the running statistics. Sums are never atomic, so that a run can be repeated.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from qat_triton_kernels.rounding import clamp, fake_quantized, narrow, observe
from qat_triton_kernels.sizes import cdiv

TILE = 2048
_PROGRAMS = 512  # that sum: a few for each multiprocessor


@triton.jit
def _tile(
    block: tl.tensor, rows: tl.tensor, channels: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of a block of rows in this program's channels, and which of them exist."""
    row = tl.cast(block, tl.int64) * SHAPE[0] + tl.arange(0, SHAPE[0])[:, None]
    c = _channels(SHAPE)[None, :]
    return row * channels + c, (row < rows) & (c < channels)


@triton.jit
def _channels(SHAPE: tl.constexpr) -> tl.tensor:
    return tl.program_id(1) * SHAPE[1] + tl.arange(0, SHAPE[1])


@triton.jit
def _row(table: tl.tensor, index: tl.tensor, channels: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    c = _channels(SHAPE)[None, :]
    return tl.load(table + index * channels + c, c < channels, other=0.0).to(tl.float32)


@triton.jit
def _store_sums(
    partial: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    channels: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    c = _channels(SHAPE)
    own = partial + 2 * tl.program_id(0) * channels + c
    tl.store(own, tl.sum(first, 0), c < channels)
    tl.store(own + channels, tl.sum(second, 0), c < channels)


@triton.jit
def _totals(
    partial: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    SHAPE: tl.constexpr,
    TYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    first, second = tl.zeros(SHAPE, TYPE), tl.zeros(SHAPE, TYPE)
    c = _channels(SHAPE)[None, :]
    for start in range(0, parts, SHAPE[0]):
        part = start + tl.arange(0, SHAPE[0])[:, None]
        own, inside = partial + 2 * part * channels + c, (part < parts) & (c < channels)
        first += tl.load(own, inside, other=0.0).to(TYPE)
        second += tl.load(own + channels, inside, other=0.0).to(TYPE)
    return tl.sum(first, 0), tl.sum(second, 0)


@triton.jit(do_not_specialize=["rows"])
def moments_kernel(
    x: tl.tensor, partial: tl.tensor, rows: tl.tensor, channels: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """Of the distances from the first row, or the squares of a large mean would hide the rest."""
    origin = _row(x, 0, channels, SHAPE)
    first, second = tl.zeros(SHAPE, tl.float32), tl.zeros(SHAPE, tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(rows, SHAPE[0]), tl.num_programs(0)):
        offset, inside = _tile(block, rows, channels, SHAPE)
        distance = tl.where(inside, tl.load(x + offset, inside).to(tl.float32) - origin, 0.0)
        first, second = first + distance, second + distance * distance
    _store_sums(partial, first, second, channels, SHAPE)


@triton.jit(do_not_specialize=["parts", "rows"])
def terms_kernel(
    x: tl.tensor,
    partial: tl.tensor,
    terms: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Rows of gain, shift, mean and inverse deviation. With no sums, from the running ones."""
    c = _channels(SHAPE)
    inside = c < channels
    mean = tl.load(running_mean + c, inside, other=0.0).to(tl.float64)
    variance = tl.load(running_variance + c, inside, other=1.0).to(tl.float64)
    if partial is not None:
        first, second = _totals(partial, parts, channels, SHAPE, tl.float64)
        count = tl.cast(rows, tl.float64)
        offset = first / count
        own = tl.load(x + c, inside, other=0.0).to(tl.float32).to(tl.float64) + offset
        spread = tl.abs(second / count - offset * offset)
        # One bad batch must not ruin the running statistics.
        moves = inside & (tl.abs(own + spread) < float("inf")) & (momentum != 0)
        unbiased = spread * count / (count - 1)
        tl.debug_barrier()  # several threads hold each channel, and all must have read it
        tl.store(running_mean + c, mean + momentum * (own - mean), moves)
        tl.store(running_variance + c, variance + momentum * (unbiased - variance), moves)
        mean, variance = own, spread
    inverse = 1 / tl.sqrt(variance + eps)
    gain = tl.load(weight + c, inside, other=0.0) * inverse
    tl.store(terms + c, gain, inside)
    tl.store(terms + channels + c, tl.load(bias + c, inside, other=0.0) - mean * gain, inside)
    tl.store(terms + 2 * channels + c, mean, inside)
    tl.store(terms + 3 * channels + c, inverse, inside)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["min_max", "qparams"])
def normalize_kernel(
    x: tl.tensor,
    result: tl.tensor,
    terms: tl.tensor,
    min_max: tl.tensor,
    qparams: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    offset, inside = _tile(tl.program_id(0), rows, channels, SHAPE)
    gain, shift = _row(terms, 0, channels, SHAPE), _row(terms, 1, channels, SHAPE)
    y = clamp(tl.load(x + offset, inside, other=0.0).to(tl.float32) * gain + shift, low, high)
    rounded, _ = fake_quantized(y, tl.load(qparams), tl.load(qparams + 1), tl.load(qparams + 2))
    tl.store(result + offset, narrow(rounded, x.dtype.element_ty), inside)
    observe(min_max, y, inside)


@triton.jit
def _passing(qparams: tl.tensor, low: tl.tensor, high: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The bounds between which neither the clamp nor the range stops the gradient."""
    scale = tl.load(qparams)
    least, greatest = (tl.load(qparams + 1) - 0.5) * scale, (tl.load(qparams + 2) + 0.5) * scale
    low = tl.where(scale > 0, tl.maximum(least, low), low)
    return low, tl.where(scale > 0, tl.minimum(greatest, high), high)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["qparams"])
def gradient_sums_kernel(
    gradient: tl.tensor,
    x: tl.tensor,
    terms: tl.tensor,
    qparams: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    least, greatest = _passing(qparams, low, high)
    gain, shift = _row(terms, 0, channels, SHAPE), _row(terms, 1, channels, SHAPE)
    mean = _row(terms, 2, channels, SHAPE)
    first, second = tl.zeros(SHAPE, tl.float32), tl.zeros(SHAPE, tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(rows, SHAPE[0]), tl.num_programs(0)):
        offset, inside = _tile(block, rows, channels, SHAPE)
        value = tl.load(x + offset, inside, other=0.0).to(tl.float32)
        upstream = tl.load(gradient + offset, inside, other=0.0).to(tl.float32)
        y = value * gain + shift
        passed = tl.where((y > least) & (y < greatest), upstream, 0.0)
        first, second = first + passed, second + passed * (value - mean)
    _store_sums(partial, first, second, channels, SHAPE)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["qparams"])
def gradients_kernel(
    gradient: tl.tensor,
    x: tl.tensor,
    terms: tl.tensor,
    qparams: tl.tensor,
    partial: tl.tensor,
    d_x: tl.tensor,
    d_weight: tl.tensor,
    d_bias: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    TRAINING: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Every program adds up the partial sums for itself, which costs less than a launch."""
    first, second = _totals(partial, tl.num_programs(0), channels, SHAPE, tl.float32)
    c, inverse = _channels(SHAPE)[None, :], _row(terms, 3, channels, SHAPE)
    of_bias, of_weight = first[None, :], second[None, :] * inverse
    stores = (c < channels) & (tl.program_id(0) == 0)
    tl.store(d_bias + c, of_bias, stores)
    tl.store(d_weight + c, of_weight, stores)

    least, greatest = _passing(qparams, low, high)
    gain, shift = _row(terms, 0, channels, SHAPE), _row(terms, 1, channels, SHAPE)
    mean, share = _row(terms, 2, channels, SHAPE), tl.div_rn(1.0, tl.cast(rows, tl.float32))
    height, slope = of_bias * share, of_weight * inverse * share
    for block in range(tl.program_id(0), tl.cdiv(rows, SHAPE[0]), tl.num_programs(0)):
        offset, inside = _tile(block, rows, channels, SHAPE)
        value = tl.load(x + offset, inside, other=0.0).to(tl.float32)
        upstream = tl.load(gradient + offset, inside, other=0.0).to(tl.float32)
        y = value * gain + shift
        passed = tl.where((y > least) & (y < greatest), upstream, 0.0)
        if TRAINING:  # the statistics take a line from each input's gradient
            passed -= height + slope * (value - mean)
        tl.store(d_x + offset, narrow(passed * gain, x.dtype.element_ty), inside)


def _plan(x: Tensor) -> tuple[tuple[int, int], tuple[int, int], int, int, int]:
    """The rows and channels, a tile's shape, the tiles down and across, and the partial sums."""
    channels = x.shape[1]
    rows, width = x.numel() // channels, 16 if channels <= 16 else 32
    down, across = cdiv(rows, TILE // width), cdiv(channels, width)
    return (
        (rows, channels),
        (TILE // width, width),
        down,
        across,
        min(down, cdiv(_PROGRAMS, across)),
    )


def launch_terms(
    x: Tensor, parameters: Sequence[Tensor], eps: float, training: bool, momentum: float
) -> Tensor:
    """Also moves the running statistics, which are the first two `parameters`."""
    sizes, shape, _, across, parts = _plan(x)
    terms, partial = x.new_empty((4, sizes[1]), dtype=torch.float32), None
    if training:
        partial = terms.new_empty(parts, 2, sizes[1])
        moments_kernel[(parts, across)](x, partial, *sizes, shape)
    terms_kernel[(1, across)](x, partial, terms, *parameters, parts, *sizes, momentum, eps, shape)
    return terms


def launch_normalize(
    x: Tensor, terms: Tensor, min_max: Tensor, qparams: Tensor, low: float, high: float
) -> Tensor:
    sizes, shape, down, across, _ = _plan(x)
    result = torch.empty_like(x)
    normalize_kernel[(down, across)](x, result, terms, min_max, qparams, *sizes, low, high, shape)
    return result


def launch_gradients(
    gradient: Tensor,
    x: Tensor,
    terms: Tensor,
    qparams: Tensor,
    bounds: tuple[float, float],
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the input, the weight and the bias."""
    sizes, shape, _, across, parts = _plan(x)
    given, partial = (gradient, x, terms, qparams), terms.new_empty(parts, 2, sizes[1])
    found = torch.empty_like(x), terms.new_empty(sizes[1]), terms.new_empty(sizes[1])
    gradient_sums_kernel[(parts, across)](*given, partial, *sizes, *bounds, shape)
    gradients_kernel[(parts, across)](*given, partial, *found, *sizes, *bounds, training, shape)
    return found
