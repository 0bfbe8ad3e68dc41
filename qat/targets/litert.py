"""LiteRT's reference kernels, whose arithmetic is that of the operators in `qat.tflite.ops`."""

from dataclasses import replace

import numpy as np

from qat.kernels.integer import Rounding
from qat.targets.tables import with_table_checks
from qat.tflite import ops
from qat.tflite.graph import Node
from qat.tflite.ops.resampling import require_inside
from qat.tflite.ops.weighted import fixed_point_rounding
from qat.tflite.target import GROUPS, INT4_WEIGHTS, InterpreterSpec, Missing, Target


def sum_rounding(node: Node) -> Rounding:
    is_dense = isinstance(node.operator, ops.FullyConnected)
    return Rounding.FLOAT64 if is_dense else fixed_point_rounding(node)


LITERT = Target(
    name="reference",
    title="LiteRT's reference interpreter",
    interpreter=InterpreterSpec(
        "LiteRt",
        {"resolver": "BUILTIN_REF"},
        "ai_edge_litert",
        "LiteRT. Install it with: pip install ai-edge-litert",
        (
            "from ai_edge_litert.interpreter import Interpreter, OpResolverType",
            "Interpreter({path!r}, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)",
        ),
    ),
    is_embedded=False,
    extra_arena=None,
    exact_on=(),
    exact_if_free_on=(),
    refuses_inexact=False,
    missing_kernels=(
        Missing(("TRANSPOSE_CONV", "GATHER"), ("int8", "int16"), (INT4_WEIGHTS,)),
        Missing(("CONV_2D", "DEPTHWISE_CONV_2D"), ("int16",), (GROUPS, INT4_WEIGHTS)),
    ),
    slow_kernels=(),
    checks={"RESIZE_BILINEAR": require_inside},
    faults=(),
    faster_forms=(),
    kernels={},
    sum_rounding=sum_rounding,
    multiplier_type=np.float32,
    rounds_int8_input_to_even=False,
    saturates_recurrent_product=False,
    scale_adjustments={},
    aligns_weight_scales=frozenset(),
    bounds_int8_multipliers=False,
    needs_symmetric_matmul=False,
    has_per_channel_int4_dense=True,
    int4_row_alignment=1,
    rounds_float_to_int16_portably=True,
)
_NEON = "its NEON kernel computes a projection or a layer norm otherwise"
NEON_LSTMS = tuple(
    Missing((ops.SequenceLstm.code,), ("int8",), (feature,), _NEON)
    for feature in ("a projection", "layer_norm")
)
LITERT_ON_ARM = replace(
    LITERT,
    name="reference on Arm",
    missing_kernels=(*LITERT.missing_kernels, *NEON_LSTMS),
    checks=with_table_checks(LITERT.checks),
)
