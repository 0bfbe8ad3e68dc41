"""The runtime's operators: arithmetic, constraints and flatbuffer options side by side."""

from qat.tflite.graph import Operator
from qat.tflite.ops.activations import Logistic, Relu, Softmax, Tanh
from qat.tflite.ops.arithmetic import Add, Maximum, Mean, Minimum, Mul, Sub
from qat.tflite.ops.control import Less, While
from qat.tflite.ops.conversion import Dequantize, Quantize
from qat.tflite.ops.lstm import SequenceLstm
from qat.tflite.ops.movement import (
    Concatenation,
    Gather,
    Pad,
    PadV2,
    Reshape,
    Reverse,
    Slice,
    Split,
    StridedSlice,
    Transpose,
    UpdateSlice,
)
from qat.tflite.ops.pooling import AveragePool2d, MaxPool2d
from qat.tflite.ops.weighted import Conv2d, DepthwiseConv2d, FullyConnected

OPERATORS: dict[str, type[Operator]] = {
    operator.code: operator
    for operator in (
        *(Logistic, Relu, Softmax, Tanh),
        *(Add, Maximum, Mean, Minimum, Mul, Sub),
        *(Dequantize, Quantize),
        *(Concatenation, Pad, PadV2, Reshape, Slice, Transpose),
        *(Gather, Reverse, Split, StridedSlice, UpdateSlice),
        *(Less, While, SequenceLstm),
        *(AveragePool2d, MaxPool2d),
        *(Conv2d, DepthwiseConv2d, FullyConnected),
    )
}
