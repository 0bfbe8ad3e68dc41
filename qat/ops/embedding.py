"""Embedding: rows of an int8 table.

It is quantized as an int8 output is. For an int16 output, each row has a scale of its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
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
from qat.kernels.fake_quant import straight_through
from qat.numerics.scales import INT8_MAX, WEIGHT_SCALE_FLOOR, QuantParams
from qat.ops.block_scaling import as_int16, times
from qat.quantizers.weights import WeightQuantizer
from qat.tflite import graph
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

    def covered_values(self, call: Call[EmbeddingSettings]) -> Tensor:
        """The range covers the rows that this batch lacks, too."""
        assert call.parameters[0] is not None
        return call.parameters[0].detach()

    def fake_quantize_output(
        self, call: Call[EmbeddingSettings], quantizer: FakeQuantizer
    ) -> Tensor:
        quantizer.cover(self.covered_values(call))
        rows = self.compute(call)
        if quantizer.spec.bits == 16:
            levels, peaks = _by_rows(rows)
            rows = straight_through((levels * peaks / INT8_MAX).to(rows.dtype), rows)
        return quantizer.fake_quantize(rows, observe=False)

    def lower(self, builder: Builder, job: Lowering[EmbeddingSettings]) -> Value:
        (rows,), (weight,) = job.operands, job.parameters
        assert weight is not None
        require_finite(builder, weight)
        order = rows.nearest_order()  # so that numbers need no TRANSPOSE
        source, output = builder.arrange(rows, order), job.output

        def gathered(data: Tensor, q: QuantParams | None) -> graph.Tensor:
            table = builder.constant(f"{builder.scope}.weight", data, q)
            return builder.emit(Gather(), [table, source], (*source.shape, weight.shape[1]), q)

        if output and output.bits == 16:
            levels, peaks = _by_rows(weight)
            units = Value.stored(gathered(levels.to(torch.int8), QuantParams((1 / INT8_MAX,))))
            gains = builder.entries(output.quantize(peaks), output, source)
            result = times(builder, as_int16(builder, units).tensor, gains, output)
        else:
            data = output.quantize(weight.detach()) if output else weight.detach().float()
            result = gathered(data, output)
        return Value.stored(result, (*order, len(order)))


def _by_rows(table: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 levels of each row, and its greatest size."""
    table = table.detach().float()
    peaks = table.abs().amax(-1, keepdim=True)
    return (table / peaks.clamp(min=WEIGHT_SCALE_FLOOR) * INT8_MAX).round(), peaks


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
