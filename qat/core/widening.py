"""int8 tensors that become int16 in a call where 256 levels would lose them.

One plan serves every length and every range, so it only says where that may happen. The int16
levels subdivide the int8 ones, and so need no range of their own.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qat.core.op import Call, FusedOpSpec, Row
from qat.numerics.scales import INT8_STEPS, INT16_MAX, INT16_MIN, QuantParams
from qat.tflite.layout import Shape

SUBDIVISIONS = 128


def subdivided(q: QuantParams) -> QuantParams:
    return q if q.bits == 16 else QuantParams((q.scale / SUBDIVISIONS,), bits=16)


def gives_int16(
    spec: FusedOpSpec, settings: Any, shape: Shape, operands: Sequence[Row | None], own: Row
) -> Any:
    """For a spec that `may_widen`. A tensor, if it depends on rows that are tensors."""
    verdict = spec.op.needs_int16(settings, shape, operands, own)
    for row in (operands[position] for position in spec.widened_operands):
        assert row is not None
        verdict = (row[2] > INT8_STEPS) | verdict
    return verdict


def widened_row(
    spec: FusedOpSpec, call: Call, operands: Sequence[Tensor | None], own: Tensor
) -> Tensor:
    """The qparams row that this call's result has, for a spec that `may_widen`."""
    verdict = gives_int16(spec, call.settings, tuple(call.operands[0].shape), operands, own)
    if verdict is False:
        return own
    ends = (own.new_full((), end) for end in (INT16_MIN, INT16_MAX))
    finer = torch.stack([own[0] / SUBDIVISIONS, *ends])
    return finer.where((own[2] <= INT8_STEPS) & verdict, own)
