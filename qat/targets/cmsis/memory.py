"""What CMSIS-NN takes from the arena beyond the portable kernels, in bytes.

Each size is the larger of those for the DSP extension (Cortex-M4) and for Helium (Cortex-M55).
"""

import math

from qat.tflite import ops
from qat.tflite.graph import Graph, Node
from qat.tflite.ops.lstm import Slot

_ALIGNMENT = 16
_BOOKKEEPING = 32  # of a buffer: its handle, and what planning borrows for it
_HELIUM_CHANNELS = 124  # that a depthwise convolution takes at once
_LSTM_OPTIONS = 256


def extra_arena(graph: Graph) -> int:
    """Kernels share their scratch space, since one runs at a time."""
    nodes = list(graph.walk())
    scratch = [size for size in map(_scratch, nodes) if size]
    kept = sum(map(_aligned, map(_kept, nodes))) + _BOOKKEEPING * len(scratch)
    return kept + _aligned(max(scratch, default=0))


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _kept(node: Node) -> int:
    """Sums of weights, worked out once."""
    if isinstance(node.operator, ops.SequenceLstm):
        cells = node.by_slot(node.inputs)[Slot.CELL].shape[-1]
        return _LSTM_OPTIONS + 8 * _aligned(4 * cells)
    is_dense = isinstance(node.operator, ops.FullyConnected) and node.output.dtype == "int8"
    return 4 * node.output.shape[-1] if is_dense else 0


def _scratch(node: Node) -> int:
    operator, dtype = node.operator, node.output.dtype
    if dtype not in ("int8", "int16"):
        return 0
    if isinstance(operator, ops.Conv2d):
        taps, depth = math.prod(node.inputs[1].shape[1:3]), node.inputs[0].shape[3]
        if dtype == "int16":
            return 4 * _aligned(2 * taps * depth)
        return 4 * _aligned(taps * depth)  # Arm Compiler's kernel needs it even for 1x1
    if isinstance(operator, ops.DepthwiseConv2d) and dtype == "int8":
        return _depthwise_scratch(operator, node)
    if isinstance(operator, ops.TransposeConv) and dtype == "int8":
        return _transposed_scratch(operator, node)
    if isinstance(operator, ops.FullyConnected):
        return 4 * node.inputs[1].shape[1] * (len(node.output.shape) > 2)
    return 4 * node.output.shape[-1] if operator.code in ("AVERAGE_POOL_2D", "BATCH_MATMUL") else 0


def _depthwise_scratch(operator: ops.DepthwiseConv2d, node: Node) -> int:
    (batch, *_, depth), weights = node.inputs[0].shape, node.inputs[1]
    taps = math.prod(weights.shape[1:3])
    if depth == 1 and operator.depth_multiplier > 1:  # run as a plain convolution
        return 4 * _aligned(taps) + weights.size
    factors = batch, operator.depth_multiplier, operator.dilation_h_factor
    is_optimized = max(*factors, operator.dilation_w_factor) == 1
    return taps * max(2 * depth, 4 * _HELIUM_CHANNELS) * is_optimized


def _transposed_scratch(operator: ops.TransposeConv, node: Node) -> int:
    weights, width = node.inputs[1], node.inputs[2].shape[2]
    outputs, rows, columns, depth = weights.shape
    if depth > 16 and max(operator.stride_h, operator.stride_w) <= 2:  # run as a plain convolution
        return 4 * _aligned(rows * columns * depth) + weights.size
    row = (width - 1) * operator.stride_w + max(columns, operator.stride_h)
    return 4 * row * outputs * max(rows, operator.stride_h)
