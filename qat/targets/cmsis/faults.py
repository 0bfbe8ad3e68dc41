"""Where CMSIS-NN, as TensorFlow Lite Micro pins it, is wrong or fails, and the way round each."""

from qat.targets.cmsis.multipliers import depends_on_precision, relu_depends_on_precision
from qat.tflite import ops, rewrites
from qat.tflite.costs import ops_on_a_microcontroller, packing_pays
from qat.tflite.graph import Node
from qat.tflite.ops.common import Fusing, Padding, same_padding
from qat.tflite.ops.weighted import has_int4_weights
from qat.tflite.target import GROUPS, Fault

IGNORES_STATE = (
    "its fused LSTM ignores the state tensors, so the results are wrong. A recurrent_lowering of "
    "'unrolled' or 'loop' is right there"
)
_UINT16_VALUES = 2**16


def _passes_lstm_state(node: Node) -> bool:
    """MAXIMUM writes the fused op's variable tensors, and reads the cell afterwards."""
    source = node.inputs[0]
    if not node.output.is_variable:
        return source.is_variable
    return source.data is None or bool((source.data != source.q.zero_point).any())


def _is_int16_or_int4(node: Node) -> bool:
    return node.output.dtype == "int16" or has_int4_weights(node)


def _is_int16_and_int4(node: Node) -> bool:
    return node.output.dtype == "int16" and has_int4_weights(node)


def _has_scale_per_row(node: Node) -> bool:
    return _is_int16_or_int4(node) and len(node.inputs[1].q.scales) > 1


def _has_other_axes(node: Node) -> bool:
    rank, weights = len(node.output.shape), node.inputs[1]
    is_per_tensor_int8 = node.output.dtype == weights.dtype == "int8" and len(weights.q.scales) == 1
    return not 2 <= rank <= (2 if is_per_tensor_int8 else 4)


def _has_groups(node: Node) -> bool:
    return _is_int16_or_int4(node) and GROUPS in node.kernel.features


def _is_too_small_to_pack(node: Node) -> bool:
    """Whether the ops that get round a fault with int4 weights would take more than those save."""
    if not has_int4_weights(node):
        return False
    x, weights = node.inputs[:2]
    groups, bits = x.shape[3] // weights.shape[3], node.output.q.bits
    ops_needed = ops_on_a_microcontroller(weights.size, bits, groups)
    return ops_needed > 0 and not packing_pays(weights.size, ops_needed)


def _has_small_int4_groups(node: Node) -> bool:
    return node.output.dtype == "int8" and _is_too_small_to_pack(node)


def _has_small_int4_for_int16(node: Node) -> bool:
    return node.output.dtype == "int16" and _is_too_small_to_pack(node)


def _misses_end_of_row(node: Node) -> bool:
    """Helium's kernel for one row takes the first window past the end to lack one element."""
    (_, height, width, depth), (_, rows, taps, inputs) = (t.shape for t in node.inputs[:2])
    operator = node.operator
    assert isinstance(operator, ops.Conv2d)
    stride = operator.stride_w
    if node.output.dtype != "int8" or (height, rows, operator.dilation_w_factor) != (1, 1, 1):
        return False
    if taps == 1 or depth != inputs or stride * depth % 4:
        return False
    padding = (node.output.shape[2] - 1) * stride + taps - width
    return padding != 0 and not (stride == 1 and taps <= width)


def _has_clamp(node: Node) -> bool:
    assert isinstance(node.operator, Fusing)
    q = node.output.quantization
    return q is not None and node.operator.limits(node) != q.limits


def _misplaces_rows(node: Node) -> bool:
    """The kernel writes a stride of rows for each row that it reads, from a rolling buffer."""
    (_, weights, x, _), operator = node.inputs, node.operator
    assert isinstance(operator, ops.TransposeConv)
    for axis, stride in (1, operator.stride_h), (2, operator.stride_w):
        size, taps = node.output.shape[axis], weights.shape[axis]
        start = same_padding(size, taps, stride)[0] if operator.padding == Padding.SAME else 0
        overruns = taps < stride or start + size > (x.shape[axis] - 1) * stride + taps
        if overruns or (axis == 1 and start):
            return node.output.dtype == "int8"
    return False


def _is_gentle_and_imprecise(node: Node) -> bool:
    return 0 <= getattr(node.operator, "alpha", 0) <= 0.5 and relu_depends_on_precision(node)


def _is_steep_and_imprecise(node: Node) -> bool:
    return relu_depends_on_precision(node) and not _is_gentle_and_imprecise(node)


def _has_five_axes(node: Node) -> bool:
    return len(node.output.shape) > 4


def _has_five_int8_axes(node: Node) -> bool:
    return node.output.dtype == "int8" and _has_five_axes(node)


def _overflows_offsets(node: Node) -> bool:
    """The kernel for matrices counts in 16 bits, and Helium's reaches seven rows ahead."""
    x, order = node.inputs
    assert order.data is not None
    is_matrix = x.dtype == "int8" and order.data.tolist() in ([1, 0], [0, 1, 3, 2])
    return is_matrix and max(x.shape[-2], 7 * x.shape[-1]) >= _UINT16_VALUES


_DENSE, _CONV, _TRANSPOSED = ("FULLY_CONNECTED",), ("CONV_2D",), ("TRANSPOSE_CONV",)
# The portable kernels share this one.
NO_INT4_FOR_INT16 = Fault(
    (*_DENSE, *_CONV, "DEPTHWISE_CONV_2D"),
    _is_int16_and_int4,
    "there is no int16 kernel for int4 weights",
    None,
)
_IN_FLOAT32 = "it rounds the ratio of its scales to float32"
_NO_GROUPS = "it has no groups with int16 input or int4 weights"
_FOUR_AXES = "it takes at most four axes"
FAULTS = (
    Fault(("MAXIMUM",), _passes_lstm_state, IGNORES_STATE, None),
    Fault(
        _DENSE,
        _has_scale_per_row,
        "it takes one weight scale with int16 input or int4 weights",
        rewrites.dense_as_convolution,
    ),
    Fault(
        _DENSE,
        depends_on_precision,
        "it rounds the product of its scales to float32",
        rewrites.dense_as_convolution,
    ),
    Fault(
        _DENSE,
        _has_other_axes,
        "it takes two to four axes, and only two with one int8 weight scale",
        rewrites.dense_on_rows,
    ),
    Fault(_CONV, _has_small_int4_groups, _NO_GROUPS, rewrites.with_int8_weights),
    Fault(_CONV, _has_groups, _NO_GROUPS, rewrites.convolution_by_groups),
    Fault(
        _CONV,
        _misses_end_of_row,
        "on Helium it gets the end of a single row wrong",
        rewrites.convolution_down_a_column,
    ),
    Fault(
        ("DEPTHWISE_CONV_2D",),
        has_int4_weights,
        "it misreads int4 weights on Helium, and with an odd number of channels",
        rewrites.with_int8_weights,
    ),
    NO_INT4_FOR_INT16._replace(codes=_DENSE, rewrite=rewrites.dense_as_convolution),
    Fault(_CONV, _has_small_int4_for_int16, NO_INT4_FOR_INT16.reason, rewrites.with_int8_weights),
    NO_INT4_FOR_INT16._replace(codes=_CONV, rewrite=rewrites.with_unpacked_weights),
    Fault(("RELU", "LEAKY_RELU"), _is_gentle_and_imprecise, _IN_FLOAT32, rewrites.relu_as_maximum),
    Fault(("LEAKY_RELU",), _is_steep_and_imprecise, _IN_FLOAT32, None),
    Fault(_TRANSPOSED, _has_clamp, "it drops the fused activation", rewrites.with_separate_clamp),
    Fault(
        _TRANSPOSED,
        _misplaces_rows,
        "it misplaces rows with this padding or stride",
        rewrites.transposed_convolution_in_full,
    ),
    Fault(("TRANSPOSE",), _has_five_int8_axes, _FOUR_AXES, rewrites.transpose_on_four_axes),
    Fault(
        ("TRANSPOSE",),
        _overflows_offsets,
        "its offsets overflow in a matrix this large",
        rewrites.transpose_on_three_axes,
    ),
    Fault(("PAD", "PADV2"), _has_five_int8_axes, _FOUR_AXES, rewrites.pad_axis_by_axis),
    Fault(("MAXIMUM", "MINIMUM"), _has_five_axes, _FOUR_AXES, rewrites.elementwise_on_one_axis),
    Fault(("BATCH_MATMUL",), _has_five_axes, _FOUR_AXES, rewrites.matmul_on_three_axes),
)
