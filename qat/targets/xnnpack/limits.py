"""Scales and shapes at which the default interpreter's result would depend on the processor.

Lowering moves away from each, and the writer refuses what is left.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from qat.numerics import tables, xnnpack
from qat.numerics.multipliers import alignment
from qat.numerics.scales import QuantParams
from qat.targets.tables import has_margin
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Node, Tensor
from qat.tflite.ops.common import Fusing, Padding
from qat.tflite.ops.resampling import require_inside
from qat.tflite.ops.weighted import multipliers

Adjusted = tuple[Sequence[Tensor], QuantParams]

_MULTIPLIER_LIMIT = 256  # a layer with weights whose multiplier reaches this fails to load


def _aligned_scale(source: float, result: float) -> float:
    """The least scale from `source` up at which an int16 term is whole steps of its sum.

    LiteRT's scalar, NEON and AVX2 kernels for ADD and SUB each round in their own way, and the
    tensor's size decides which one an element meets. At such scales, none has anything to round.
    The kernels' headroom ends at 2**13 steps.
    """
    return result * 2 ** min(max(math.ceil(math.log2(source / result)), 0), 13)


def _adjust_difference(builder: Builder, terms: Sequence[Tensor], total: QuantParams) -> Adjusted:
    if total.bits == 8:
        return terms, total
    scales = [QuantParams((_aligned_scale(t.q.scale, total.scale),), bits=16) for t in terms]
    return list(map(builder.requantize, terms, scales)), total


def _adjust_sum(builder: Builder, inputs: Sequence[Tensor], total: QuantParams) -> Adjusted:
    if total.bits == 16:
        return _adjust_difference(builder, inputs, total)
    # XNNPACK leaves other ratios to a vector kernel that rounds otherwise, and wraps.
    terms, total = list(inputs), total.widened_to(max(tensor.q.scale for tensor in inputs) / 255)
    for index in range(2):
        while (q := terms[index].q).scale < total.scale * 1.001 * 2**-10:  # the sum may yet move
            scale = min(128 * q.scale, total.scale * 2**-9)  # QUANTIZE has a limit too
            terms[index] = builder.requantize(terms[index], q.widened_to(scale))
    return terms, total


def _adjust_product(_: Builder, inputs: Sequence[Tensor], output: QuantParams) -> Adjusted:
    """XNNPACK leaves a larger multiplier to a vector kernel that wraps."""
    least = inputs[0].q.scale * inputs[1].q.scale / 255
    return inputs, output.widened_to(least) if output.bits == 8 else output


def _adjust_logistic(builder: Builder, inputs: Sequence[Tensor], output: QuantParams) -> Adjusted:
    """At two input scales, the int16 LOGISTIC and TANH are kernels of another kind."""
    (x,) = inputs
    if x.dtype == "int16" and tables.special_scale(x.q.scale, True):
        x = builder.requantize(x, x.q.widened_to(x.q.scale * 1.002))
    return [x], output


def with_short_scale(q: QuantParams) -> QuantParams:
    """With 16 significant bits, so that its product with an int8 is exact in float32."""
    fraction, exponent = math.frexp(q.scale)
    return replace(q, scales=(math.ldexp(math.ceil(fraction * 2**16), exponent - 16),))


def _adjust_log_softmax(builder: Builder, inputs: Sequence[Tensor], q: QuantParams) -> Adjusted:
    """Arm fuses the kernel's products with its sums, which changes nothing if they are exact."""
    (x,) = inputs
    return [builder.requantize(x, with_short_scale(x.q))], q


def _check_sum(node: Node) -> None:
    if node.output.dtype == "int16":
        scales = [tensor.q.scale for tensor in node.inputs]
        is_aligned = all(scale == _aligned_scale(scale, node.output.q.scale) for scale in scales)
        node.require(is_aligned, "input scales of 2**n output steps on this target")
    elif node.output.dtype == "int8" and node.operator.code == "ADD":
        ratios = [xnnpack.ratio(tensor.q.scale, node.output.q.scale) for tensor in node.inputs]
        fits = all(2**-10 <= ratio < _MULTIPLIER_LIMIT for ratio in ratios)
        node.require(fits, "input scales of 1/1024 to 255 output steps on this target")


def _check_product(node: Node) -> None:
    if node.output.dtype == "int8":
        fits = bool(multipliers(node).max() < _MULTIPLIER_LIMIT)
        node.require(fits, f"a multiplier below {_MULTIPLIER_LIMIT} on this target")


def _check_mul(node: Node) -> None:
    """XNNPACK takes a tensor times itself for a square, and computes that in float."""
    _check_product(node)
    first, second = node.inputs
    may_be_square = first.quantization == second.quantization and first.data is second.data is None
    if may_be_square and node.output.dtype == "int8":
        node.require(has_margin(node.operator, first.q, node.output.q), "no square near a half")


def _check_logistic(node: Node) -> None:
    if node.output.dtype == "int16":
        special = tables.special_scale(node.inputs[0].q.scale, isinstance(node.operator, ops.Tanh))
        node.require(not special, "another input scale on this target")


def _check_matmul(node: Node) -> None:
    if node.output.dtype == "int8":
        node.require(node.inputs[1].q.zero_point == 0, "a second zero point of 0")
    _check_product(node)


def _check_weighted(node: Node) -> None:
    operator, weights = node.operator, node.inputs[1]
    if node.output.dtype != "int8":
        return
    _check_product(node)
    if weights.dtype == "int4" and not isinstance(operator, ops.FullyConnected):
        # XNNPACK leaves it to LiteRT's optimized kernels, of which some round negative ties up.
        is_aligned = not alignment(multipliers(node).double(), True).isnan().any()
        node.require(is_aligned, "aligned multipliers with int4 weights on this target")
        is_unsigned = (
            isinstance(operator, Fusing) and operator.limits(node)[0] >= node.output.q.zero_point
        )
        node.require(is_unsigned, "no negative result with int4 weights on this target")
    elif weights.dtype == "int4":
        is_aligned = weights.shape[1] % node.target.int4_row_alignment == 0
        node.require(is_aligned, "rows of whole bytes on this target")
    if isinstance(operator, ops.TransposeConv) and operator.padding == Padding.SAME:
        covers = weights.shape[1] >= operator.stride_h and weights.shape[2] >= operator.stride_w
        node.require(covers, "a kernel as large as its stride on this target")


def _check_resize(node: Node) -> None:
    if node.output.dtype != "int8":  # XNNPACK's own kernel clamps its positions
        require_inside(node)


SCALE_ADJUSTMENTS = {
    "ADD": _adjust_sum,
    "SUB": _adjust_difference,
    "MUL": _adjust_product,
    "LOG_SOFTMAX": _adjust_log_softmax,
    **dict.fromkeys(("LOGISTIC", "TANH"), _adjust_logistic),
}
CHECKS = {
    **dict.fromkeys(("ADD", "SUB"), _check_sum),
    **dict.fromkeys(("LOGISTIC", "TANH"), _check_logistic),
    **dict.fromkeys(
        ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"), _check_weighted
    ),
    "MUL": _check_mul,
    "BATCH_MATMUL": _check_matmul,
    "RESIZE_BILINEAR": _check_resize,
}
