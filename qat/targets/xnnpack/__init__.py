"""LiteRT's default interpreter: XNNPACK, and LiteRT's optimized kernels for what that declines."""

import numpy as np

from qat.targets.reference import REFERENCE
from qat.targets.registry import register_target
from qat.targets.xnnpack.kernels import KERNELS, sum_rounding
from qat.targets.xnnpack.limits import CHECKS, SCALE_ADJUSTMENTS
from qat.tflite.target import INT4_WEIGHTS, Missing, Target

_VARIES = "its rounding depends on the processor"

XNNPACK = register_target(
    Target(
        name="xnnpack",
        title="LiteRT's default interpreter",
        interpreter=REFERENCE.interpreter._replace(
            options={"resolver": "AUTO"},
            example=("from ai_edge_litert.interpreter import Interpreter", "Interpreter({path!r})"),
        ),
        is_embedded=False,
        missing_kernels=(
            *REFERENCE.missing_kernels,
            Missing(("SOFTMAX",), ("int8",), reason=_VARIES),
            Missing(("CONV_2D", "DEPTHWISE_CONV_2D"), ("int8",), (INT4_WEIGHTS,), _VARIES),
        ),
        checks=CHECKS,
        kernels=KERNELS,
        sum_rounding=sum_rounding,
        multiplier_type=np.float32,
        rounds_int8_input_to_even=True,
        saturates_recurrent_product=False,
        scale_adjustments=SCALE_ADJUSTMENTS,
        bounds_int8_multipliers=True,
        needs_symmetric_matmul=True,
        has_per_channel_int4_dense=True,
        int4_row_alignment=2,
        rounds_float_to_int16_portably=False,
    )
)
