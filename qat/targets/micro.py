"""TensorFlow Lite Micro's portable kernels, and CMSIS-NN's, which round as they do."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from qat.numerics import tables
from qat.numerics.fixed_point import rescale, saturate
from qat.targets.cmsis.faults import FAULTS, IGNORES_STATE, NO_INT4_FOR_INT16
from qat.targets.cmsis.memory import extra_arena
from qat.targets.cmsis.multipliers import require_either_precision, require_either_ratio
from qat.targets.registry import register_target
from qat.tflite import ops
from qat.tflite.agreement.proofs import IN_FLOAT
from qat.tflite.graph import Node
from qat.tflite.ops.lstm import CARRIED_STATE, GATE_SCALE, LSTM_FEATURES, LstmCell
from qat.tflite.ops.movement import FIVE_AXES
from qat.tflite.ops.pointwise import fixed_point_rsqrt
from qat.tflite.ops.resampling import require_inside
from qat.tflite.ops.weighted import fixed_point_rounding
from qat.tflite.target import INT4_WEIGHTS, InterpreterSpec, Missing, Target

_INTEGERS = "int8", "int16"


def _logistic_or_tanh(node: Node, x: Tensor) -> Tensor | None:
    if node.output.dtype != "int8":
        return None
    table = tables.micro_int8_table(isinstance(node.operator, ops.Tanh), node.inputs[0].q)
    return tables.look_up(table, x)


def _softmax(node: Node, x: Tensor) -> Tensor | None:
    assert isinstance(node.operator, ops.Softmax)
    if node.output.dtype != "int16":
        return None
    return node.operator.run_int16(node, x, float32_tables=True)


class _LstmCell(LstmCell):
    """It is built from the runtime's own dense, MUL, LOGISTIC and TANH kernels."""

    rounds_products_twice = True

    def logistic_table(self) -> Tensor:
        return tables.int16_logistic(GATE_SCALE)

    def tanh_table(self, fraction_bits: int) -> Tensor:
        return tables.int16_tanh(2.0**-fraction_bits)

    def shifted(self, product: Tensor, bits: int) -> Tensor:
        return saturate(rescale(product, 2.0**-bits), 16)


_PORTABLE_KERNELS = Target(
    name="micro",
    title="TensorFlow Lite Micro",
    interpreter=InterpreterSpec(
        "Micro",
        {},
        "tflite_micro",
        "the tflite-micro package, which exists for Linux x86-64. Install it with: "
        "pip install tflite-micro",
        (
            "from tflite_micro import runtime",
            "runtime.Interpreter.from_file({path!r}, arena_size={arena})",
        ),
    ),
    is_embedded=True,
    extra_arena=None,
    exact_on=(),
    exact_if_free_on=(),
    refuses_inexact=False,
    missing_kernels=(
        Missing(("GELU", "POW"), (*_INTEGERS, "float32")),
        Missing(("TOPK_V2",), (*_INTEGERS, "int32", "float32")),
        Missing(("EXP", "LOG", "ELU"), _INTEGERS),
        Missing(("BITCAST",), ("int8", "int32")),
        Missing(("REDUCE_MAX", "REDUCE_MIN", "MIRROR_PAD", "GATHER"), ("int16",)),
        Missing(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), ("int16",)),
        Missing(("TRANSPOSE", "GATHER", "FLOOR_DIV", "FLOOR_MOD"), ("int32",)),
        Missing(("SUM", "CUMSUM", "REDUCE_MAX", "REDUCE_MIN"), ("int32",)),
        Missing(("STRIDED_SLICE",), (*_INTEGERS, "int32", "float32"), (FIVE_AXES,)),
        Missing(("TRANSPOSE_CONV", "GATHER"), _INTEGERS, (INT4_WEIGHTS,)),
        *(Missing((ops.SequenceLstm.code,), ("int8",), (each,)) for each in LSTM_FEATURES),
    ),
    slow_kernels=(),
    checks={"RESIZE_BILINEAR": require_inside},
    faults=(NO_INT4_FOR_INT16,),
    faster_forms=(),
    kernels={
        "LOGISTIC": _logistic_or_tanh,
        "TANH": _logistic_or_tanh,
        "SOFTMAX": _softmax,
        "RSQRT": fixed_point_rsqrt,
        ops.SequenceLstm.code: _LstmCell.run,
    },
    sum_rounding=fixed_point_rounding,
    multiplier_type=np.float64,
    rounds_int8_input_to_even=False,
    saturates_recurrent_product=True,
    scale_adjustments={},
    aligns_weight_scales=frozenset(),
    bounds_int8_multipliers=False,
    needs_symmetric_matmul=False,
    has_per_channel_int4_dense=False,
    int4_row_alignment=1,
    rounds_float_to_int16_portably=True,
)
_NO_LSTM_STATE = Missing((ops.SequenceLstm.code,), ("int8",), (CARRIED_STATE,), IGNORES_STATE)
_OWN_TABLES = Missing(("SOFTMAX",), ("int16",), reason=f"{IN_FLOAT} on the device to make tables")
MICRO_WITH_CMSIS = replace(
    _PORTABLE_KERNELS,
    name="micro with CMSIS-NN",
    extra_arena=extra_arena,
    missing_kernels=(*_PORTABLE_KERNELS.missing_kernels, _NO_LSTM_STATE, _OWN_TABLES),
    checks={
        **_PORTABLE_KERNELS.checks,
        "BATCH_MATMUL": require_either_precision,
        **dict.fromkeys(("RELU", "LEAKY_RELU"), require_either_ratio),
    },
    faults=FAULTS,
)
MICRO = register_target(replace(_PORTABLE_KERNELS, exact_on=(MICRO_WITH_CMSIS,)))
