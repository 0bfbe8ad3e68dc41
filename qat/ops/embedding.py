"""Embedding: rows of a table, which is quantized as the output is."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from qat.config import Config
from qat.core.constants import require_finite
from qat.core.op import (
    Call,
    FakeQuantizer,
    FusedOpSpec,
    Lowering,
    Op,
    UnsupportedOp,
)
from qat.core.registry import register_op
from qat.quantizers.weights import WeightQuantizer
from qat.tflite.builder import Builder
from qat.tflite.layout import Value
from qat.tflite.ops.movement import Gather
from qat.tflite.target import INT4_WEIGHTS, Kernel


class EmbeddingSettings(NamedTuple):
    """They change only gradients."""

    padding_idx: int | None
    scale_grad_by_freq: bool
    sparse: bool


class Embedding(Op):
    """The parameter is the table."""

    absorbs_clamp = False
    takes_integers = has_weights = has_weight_matrix = True

    def compute(self, call: Call[EmbeddingSettings]) -> Tensor:
        (table,), (padding_idx, *options) = call.parameters, call.settings
        assert table is not None
        return F.embedding(call.operands[0], table, padding_idx, None, 2.0, *options)

    def specialize(self, spec: FusedOpSpec, config: Config) -> FusedOpSpec:
        return spec._replace(weight_quantizer=WeightQuantizer)  # there is no scale to learn

    def kernels(self, spec: FusedOpSpec) -> Sequence[Kernel]:
        return [Kernel("GATHER", "int8", (INT4_WEIGHTS,))] if spec.weight_bits == 4 else []

    def output_bits(self, spec: FusedOpSpec) -> int:
        return 8  # the output has the type of the table

    def covered_values(self, call: Call[EmbeddingSettings]) -> Tensor:
        """The range covers the rows that this batch lacks, too."""
        assert call.parameters[0] is not None
        return call.parameters[0].detach()

    def fake_quantize_output(
        self, call: Call[EmbeddingSettings], quantizer: FakeQuantizer
    ) -> Tensor:
        quantizer.cover(self.covered_values(call))
        return quantizer.fake_quantize(self.compute(call), observe=False)

    def lower(self, builder: Builder, job: Lowering[EmbeddingSettings]) -> Value:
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


@register_op(F.embedding)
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
        raise UnsupportedOp("with max_norm")
    settings = EmbeddingSettings(padding_idx, scale_grad_by_freq, sparse)
    return Call(EMBEDDING, (input,), settings, (weight,))
