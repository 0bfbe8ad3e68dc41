"""What the kernels that fake-quantize share."""

import triton
import triton.language as tl


@triton.jit
def block_offsets(block: tl.tensor, widest: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Each thread takes 128 bits at a time of the `widest` tensor, and no more elements of others.

    With longer runs of a narrower tensor, threads would trade elements through shared memory.
    """
    offsets = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return tl.max_contiguous(offsets, 128 // widest.dtype.element_ty.primitive_bitwidth)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """By comparisons, since minimum and maximum would drop NaN."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """Adding the float just below one half rounds ties away from zero, and nothing else wrongly."""
    magnitude = tl.floor(tl.abs(x) + 0.49999997)
    return tl.where(x < 0, -magnitude, magnitude)


@triton.jit
def fake_quantized(
    x: tl.tensor, scale: tl.tensor, lowest: tl.tensor, highest: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The result, and where the range did not clip it. A zero scale leaves `x` as it is."""
    rounds = tl.abs(x) < tl.where(scale == 0, 0.0, float("inf"))
    # Plain division is approximate on a GPU.
    level = nearest(tl.div_rn(tl.where(rounds, x, 0.0), tl.where(scale == 0, 1.0, scale)))
    kept = tl.minimum(tl.maximum(level, lowest), highest)
    return tl.where(rounds, kept * scale, x), ~rounds | (kept == level)


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16:
        # Rounded by hand, to nearest even, because Triton's interpreter truncates this cast.
        bits = value.to(tl.uint32, bitcast=True)
        rounded = tl.where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return value.to(dtype)


@triton.jit
def observe(min_max: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    """Widen the two floats at `min_max` to cover `x`, or make both NaN if it is not all finite.

    Floats that are not negative are ordered as signed integers are, and the others as unsigned
    ones backwards. A NaN lies beyond the infinity of its sign, so it stays. The order in which
    programs arrive changes nothing.
    """
    finite = tl.abs(x) < float("inf")
    below = tl.max(tl.where(inside, tl.where(finite, -x, float("inf")), -float("inf")))
    above = tl.max(tl.where(inside, tl.where(finite, x, float("inf")), -float("inf")))
    is_finite = above < float("inf")
    least = tl.where(is_finite, (-below).to(tl.int32, bitcast=True), -0x00400000)
    greatest = tl.where(is_finite, above.to(tl.int32, bitcast=True), 0x7FC00000)
    signed, unsigned = min_max.to(tl.pointer_type(tl.int32)), min_max.to(tl.pointer_type(tl.uint32))
    tl.atomic_min(signed, least, least >= 0, sem="relaxed")
    tl.atomic_max(unsigned, least.to(tl.uint32, bitcast=True), least < 0, sem="relaxed")
    tl.atomic_max(signed + 1, greatest, greatest >= 0, sem="relaxed")
    tl.atomic_min(unsigned + 1, greatest.to(tl.uint32, bitcast=True), greatest < 0, sem="relaxed")
