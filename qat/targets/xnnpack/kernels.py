"""Where the default interpreter's arithmetic differs from that of the reference kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qat.kernels.integer import Rounding
from qat.numerics import tables, xnnpack
from qat.numerics.fixed_point import round_away
from qat.targets import litert
from qat.tflite.graph import Node
from qat.tflite.ops.common import centered, rescaling, to_output

Kernel = Callable[..., Tensor | None]
KERNELS: dict[str, Kernel] = {}


def _int8(*codes: str) -> Callable[[Kernel], Kernel]:
    """Registers a kernel that is given the operator too. XNNPACK takes no int16 node."""

    def register(kernel: Kernel) -> Kernel:
        def run(node: Node, *values: Tensor) -> Tensor | None:
            return kernel(node.operator, node, *values) if node.output.dtype == "int8" else None

        KERNELS.update(dict.fromkeys(codes, run))
        return kernel

    return register


def sum_rounding(node: Node) -> Rounding:
    return Rounding.FLOAT32 if node.output.dtype == "int8" else litert.sum_rounding(node)


def _scale_ratio(node: Node, index: int = 0) -> float:
    return xnnpack.ratio(node.inputs[index].q.scale, node.output.q.scale)


def _product_multiplier(node: Node) -> float:
    return xnnpack.ratio(node.inputs[0].q.scale, node.output.q.scale, node.inputs[1].q.scale)


@_int8("ADD", "SUB")
def _add(operator: Any, node: Node, first: Tensor, second: Tensor) -> Tensor | None:
    factors = _scale_ratio(node, 0), operator.sign * _scale_ratio(node, 1)
    if not all(2**-10 <= abs(factor) < 256 for factor in factors):
        return None
    levels = xnnpack.weighted_sum(centered(node, 0, first), centered(node, 1, second), factors)
    return operator.activate(node, to_output(node, levels))


@_int8("MUL")
def mul(
    operator: Any, node: Node, first: Tensor, second: Tensor, rounding: Rounding = Rounding.FLOAT32
) -> Tensor | None:
    if not 2**-16 <= (multiplier := _product_multiplier(node)) < 256:
        return None
    product = centered(node, 0, first) * centered(node, 1, second)
    return operator.activate(node, rescaling(multiplier, node.output.q, rounding)(product))


@_int8("BATCH_MATMUL")
def _matmul(operator: Any, node: Node, first: Tensor, second: Tensor) -> Tensor:
    rescale = rescaling(_product_multiplier(node), node.output.q, Rounding.FLOAT32)
    return operator.product(node, first, second, rescale)


@_int8("MEAN")
def _mean(operator: Any, node: Node, x: Tensor, axes: Tensor) -> Tensor:
    return _reduce(node, x, axes, xnnpack.ratio(1, operator.count(node)))


def _sum(node: Node, x: Tensor, axes: Tensor) -> Tensor | None:
    if not node.output.quantization:
        return None
    if node.output.dtype == "int8":
        return _reduce(node, x, axes, 1)
    sums = centered(node, 0, x).sum(dim=axes.reshape(-1).tolist())
    return to_output(node, round_away(sums.float() * _scale_ratio(node)))


def _reduce(node: Node, x: Tensor, axes: Tensor, share: float) -> Tensor:
    sums, count = x.sum(dim=axes.reshape(-1).tolist()), node.inputs[0].size // node.output.size
    return xnnpack.reduce(sums, count, share, node.inputs[0].q, node.output.q)


KERNELS["SUM"] = _sum


@_int8("QUANTIZE")
def _requantize(_: Any, node: Node, x: Tensor) -> Tensor | None:
    if node.inputs[0].dtype != "int8" or not 2**-8 <= _scale_ratio(node) <= 128:
        return None
    return to_output(node, xnnpack.rescale_coarsely(centered(node, 0, x), _scale_ratio(node)))


@_int8("LEAKY_RELU")
def _leaky_relu(operator: Any, node: Node, x: Tensor) -> Tensor | None:
    slopes = _scale_ratio(node), xnnpack.ratio(_scale_ratio(node), 1, operator.alpha)
    if not all(2**-8 <= abs(slope) <= 128 for slope in slopes):
        return None
    x = centered(node, 0, x)
    above, below = (xnnpack.rescale_coarsely(x, slope) for slope in slopes)
    return to_output(node, above.where(x >= 0, below))


_TABULATED = {"LOGISTIC": xnnpack.logistic, "TANH": tables.tanh, "ELU": tables.elu}


@_int8(*_TABULATED)
def _look_up(operator: Any, node: Node, x: Tensor) -> Tensor:
    table = xnnpack.table(_TABULATED[operator.code], node.inputs[0].q, node.output.q)
    return tables.look_up(table, x)


@_int8("LOG_SOFTMAX")
def _log_softmax(_: Any, node: Node, values: Tensor) -> Tensor:
    x, scale, gain = values.cpu(), node.inputs[0].q.scale, 1 / node.output.q.scale
    peak = x.amax(dim=-1, keepdim=True).long()
    terms = tables.exp(torch.arange(256, dtype=torch.float32, device="cpu") * -scale)[peak - x]
    total = torch.from_numpy(terms.numpy().cumsum(-1)[..., -1])  # in the kernel's order
    offset = peak.float() * scale + tables.log(total.flatten()).view(peak.shape)
    return to_output(node, (x.float() * (scale * gain) - offset * gain).round()).to(values.device)


@_int8("RESIZE_BILINEAR")
def _resize_bilinear(operator: Any, node: Node, x: Tensor, _: Tensor) -> Tensor:
    """Positions are float32, and shares have 11 bits."""
    x = x.long()
    for axis in 1, 2:
        size, count = x.shape[axis], node.output.shape[axis]
        ends = int(operator.align_corners and count > 1)
        stride = xnnpack.ratio(size - ends, count - ends)
        places = torch.arange(count, dtype=torch.float32, device="cpu") * stride
        places = (places + operator.half_pixel_centers * (stride / 2 - 0.5)).clamp(0, size - 1)
        lower = places.long().to(x.device)
        share = (places.frac() * 2048).round().to(x).reshape(-1, *[1] * (3 - axis))
        upper = x.index_select(axis, (lower + 1).clamp(max=size - 1))
        x = x.index_select(axis, lower) * (2048 - share) + upper * share
    return ((x + 2**21) >> 22).to(torch.int8)
