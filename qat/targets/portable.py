"""The same integers on every runtime: the kernels that all have, at scales where all agree."""

from dataclasses import replace

from qat.targets.litert import LITERT
from qat.targets.registry import register_target
from qat.targets.runtimes import RUNTIMES
from qat.targets.xnnpack import XNNPACK_ON_X86
from qat.tflite.ops import SequenceLstm
from qat.tflite.target import Missing

_VARIES = "the runtimes round it differently"
_DISAGREEING = (
    Missing((SequenceLstm.code, "LOG_SOFTMAX", "RESIZE_BILINEAR"), ("int8",), reason=_VARIES),
    Missing(("FULLY_CONNECTED", "SUM", "SOFTMAX", "RSQRT"), ("int16",), reason=_VARIES),
)
_LACKING = dict.fromkeys(each for runtime in RUNTIMES for each in runtime.missing_kernels)

PORTABLE = register_target(
    replace(
        XNNPACK_ON_X86,
        name="portable",
        exact_on=RUNTIMES,
        refuses_inexact=True,
        missing_kernels=(*_DISAGREEING, *_LACKING),
        kernels=LITERT.kernels,
        sum_rounding=LITERT.sum_rounding,
        aligns_weight_scales=frozenset({4, 8}),
        has_per_channel_int4_dense=False,
    )
)
