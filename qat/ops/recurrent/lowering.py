"""A recurrent layer in whichever form has been chosen for it."""

from collections.abc import Sequence

from torch import Tensor

from qat.core.constants import require_finite
from qat.core.op import Lowering
from qat.ops.recurrent.cell import RecurrentSettings, Weights, form_at
from qat.ops.recurrent.fused_form import lower_fused
from qat.ops.recurrent.portable_form import lower_portable
from qat.tflite.builder import Builder
from qat.tflite.layout import Value


def checked_weights(builder: Builder, parameters: Sequence[Tensor | None]) -> Weights:
    for parameter in parameters:
        require_finite(builder, parameter)
    return Weights(*(p if p is None else p.detach().cpu().double() for p in parameters))  # type: ignore[arg-type]


def lower_recurrent(builder: Builder, job: Lowering[RecurrentSettings]) -> list[Value]:
    """The outputs and the final states."""
    (x, *states), weights = job.operands, checked_weights(builder, job.parameters)
    if job.spec.quantized:
        states = list(map(builder.convert, states, job.inner.values()))
    lower = lower_fused if form_at(job.spec, job.inner, x.shape[0]) == "fused" else lower_portable
    return lower(builder, job, x, states, weights)
