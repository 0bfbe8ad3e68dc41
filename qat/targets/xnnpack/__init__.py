"""LiteRT's default interpreter: XNNPACK, and LiteRT's optimized kernels for what that declines."""

from dataclasses import replace

import numpy as np

from qat.targets.litert import LITERT, NEON_LSTMS
from qat.targets.registry import register_target
from qat.targets.tables import with_table_checks
from qat.targets.xnnpack import arm
from qat.targets.xnnpack.faster_forms import FASTER_FORMS
from qat.targets.xnnpack.faults import FAULTS
from qat.targets.xnnpack.kernels import KERNELS, sum_rounding
from qat.targets.xnnpack.limits import CHECKS, SCALE_ADJUSTMENTS
from qat.tflite.target import INT4_WEIGHTS, Missing, Target

_VARIES = "its rounding depends on the processor"

XNNPACK_ON_X86 = Target(
    name="xnnpack",
    title="LiteRT's default interpreter",
    interpreter=LITERT.interpreter._replace(
        options={"resolver": "AUTO"},
        example=("from ai_edge_litert.interpreter import Interpreter", "Interpreter({path!r})"),
    ),
    is_embedded=False,
    extra_arena=None,
    exact_on=(),
    exact_if_free_on=(),
    refuses_inexact=False,
    missing_kernels=(
        *LITERT.missing_kernels,
        Missing(("SOFTMAX",), ("int8",), reason=_VARIES),
    ),
    slow_kernels=(),
    checks=CHECKS,
    faults=FAULTS,
    faster_forms=(),
    kernels=KERNELS,
    sum_rounding=sum_rounding,
    multiplier_type=np.float32,
    rounds_int8_input_to_even=True,
    saturates_recurrent_product=False,
    scale_adjustments=SCALE_ADJUSTMENTS,
    aligns_weight_scales=frozenset(),
    bounds_int8_multipliers=True,
    needs_symmetric_matmul=True,
    has_per_channel_int4_dense=True,
    int4_row_alignment=2,
    rounds_float_to_int16_portably=False,
)
XNNPACK_ON_ARM = replace(
    XNNPACK_ON_X86,
    name="xnnpack on Arm",
    missing_kernels=(*XNNPACK_ON_X86.missing_kernels, *NEON_LSTMS),
    checks={**with_table_checks(CHECKS), **arm.CHECKS},
    kernels={**KERNELS, **arm.KERNELS},
    sum_rounding=arm.sum_rounding,
)
# They are exact only with aligned multipliers, which this target does not choose.
_INT4_CONVOLUTIONS = Missing(("CONV_2D", "DEPTHWISE_CONV_2D"), ("int8",), (INT4_WEIGHTS,), _VARIES)
XNNPACK = register_target(
    replace(
        XNNPACK_ON_X86,
        exact_on=(XNNPACK_ON_ARM,),
        missing_kernels=(*XNNPACK_ON_X86.missing_kernels, _INT4_CONVOLUTIONS),
        slow_kernels=(
            Missing(("HARD_SWISH",), ("int8",)),
            Missing(("DEPTHWISE_CONV_2D",), ("int8",)),  # if its window is large
            Missing(("MUL", "BATCH_MATMUL"), ("int16",)),
        ),
        faster_forms=FASTER_FORMS,
    )
)
