"""Embedding: rows of a table, which is quantized as the output is."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from qat.ops.base import Call, Lowering, Op, Uncovered, spelled
from qat.ops.constants import require_finite
from qat.tflite.builder import Builder
from qat.tflite.layout import Value
from qat.tflite.ops.movement import Gather


class Embedding(Op):
    """The parameter is the table. Settings are the function's own, and change only gradients."""

    absorbs_clamp = False
    takes_integers = has_weights = True

    def compute(self, call: Call) -> Tensor:
        assert call.parameters[0] is not None
        return F.embedding(call.operands[0], call.parameters[0], *call.settings)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (rows,), (weight,) = job.operands, job.parameters
        assert weight is not None
        require_finite(builder, weight)
        data = job.output.quantize(weight.detach()) if job.output else weight.detach().float()
        table = builder.constant(f"{builder.scope}.weight", data, job.output)
        order = rows.nearest_order()  # so that numbers need no TRANSPOSE
        source = builder.arrange(rows, order)
        shape = (*source.shape, weight.shape[1])
        result = builder.emit(Gather(), [table, source], shape, job.output)
        return Value.stored(result, (*order, len(order)))


EMBEDDING = Embedding("embedding")


@spelled(F.embedding)
def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Call:
    if max_norm is not None:
        raise Uncovered("with max_norm")
    settings = padding_idx, None, norm_type, scale_grad_by_freq, sparse
    return Call(EMBEDDING, (input,), settings, (weight,))
