"""The runtime's operators: arithmetic, constraints and flatbuffer options side by side."""

# ruff: noqa: F401
from qat.tflite.graph import Operator
from qat.tflite.ops.activations import L2Normalization, Logistic, LogSoftmax, Relu, Softmax, Tanh
from qat.tflite.ops.arithmetic import (
    Add,
    BatchMatMul,
    Maximum,
    Mean,
    Minimum,
    Mul,
    ReduceMax,
    ReduceMin,
    Sub,
    Sum,
)
from qat.tflite.ops.control import While
from qat.tflite.ops.conversion import Dequantize, Quantize
from qat.tflite.ops.lstm import SequenceLstm
from qat.tflite.ops.movement import (
    BroadcastTo,
    Concatenation,
    Gather,
    MirrorPad,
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
from qat.tflite.ops.plain import (
    ArgMax,
    ArgMin,
    Bitcast,
    Cast,
    Equal,
    FloorDiv,
    Less,
    LogicalAnd,
    LogicalNot,
    LogicalOr,
    Select,
    ShiftedCast,
    TopK,
)
from qat.tflite.ops.pointwise import (
    FLOAT_ONLY,
    Abs,
    Div,
    Elu,
    Exp,
    Gelu,
    HardSwish,
    LeakyRelu,
    Log,
    Prelu,
    Round,
    Rsqrt,
)
from qat.tflite.ops.pooling import AveragePool2d, MaxPool2d
from qat.tflite.ops.resampling import DepthToSpace, ResizeBilinear, ResizeNearest, SpaceToDepth
from qat.tflite.ops.weighted import Conv2d, DepthwiseConv2d, FullyConnected, TransposeConv

OPERATORS: dict[str, type[Operator]] = {
    kind.code: kind for kind in (*globals().values(), *FLOAT_ONLY.values()) if hasattr(kind, "code")
}
