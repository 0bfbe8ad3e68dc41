"""A node's integer ops as one `torch.library` op, so that `torch.compile` cannot change a bit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qat.core.constants import NonFiniteConstant
from qat.core.op import Call
from qat.core.program import SPECS, make_job, make_program
from qat.numerics.scales import QuantParams


def dynamic_tensors(call: Call) -> list[Tensor | None]:
    """The call's dynamic settings, with None for those that are not tensors."""
    values = [getattr(call.settings, field) for field in call.op.dynamic_settings]
    return [value if isinstance(value, Tensor) else None for value in values]


def _run_program(
    key: str,
    likes: list[Tensor],
    operands: list[Tensor],
    operand_qparams: list[Tensor | None],
    parameters: list[Tensor | None],
    own_qparams: list[Tensor],
    dynamic: list[Tensor | None],
    weight_state: Tensor | None,
) -> list[Tensor]:
    """The dequantized results, shaped as `likes`, and then the qparams of the first.

    `own_qparams` are those of the output and of the inner tensors.
    """
    results, spec, unchanged = _allocate(key, likes)[:-1], SPECS[key], own_qparams[0].clone()
    if likes[0].numel() == 0:
        return [*results, unchanged]
    settings = spec.settings
    if dynamic:
        settings = settings._replace(**dict(zip(spec.op.dynamic_settings, dynamic, strict=True)))
    given = [None if row is None else QuantParams.from_row(row.tolist()) for row in operand_qparams]
    own = [QuantParams.from_row(row.tolist()) for row in own_qparams]
    job = make_job(spec, settings, parameters, own, weight_state)
    try:
        program = make_program(job, operands, given, is_reused=False)
    except NonFiniteConstant:  # a diverged model evaluates to NaN, as it does in float
        return [*(result.fill_(torch.nan) for result in results), unchanged]
    inputs = program.integers(operands) or program.integers([x.nan_to_num() for x in operands])
    assert inputs is not None
    for result, exact in zip(results, program(inputs), strict=False):
        result.copy_(exact.reshape(result.shape))
    return [*results, unchanged.new_tensor(program.output.row)]


def _allocate(key: str, likes: Sequence[Tensor], *_: Any) -> list[Tensor]:
    shapes = [*(like.shape for like in likes), (3,)]
    return [likes[0].new_empty(shape, dtype=torch.float32) for shape in shapes]


_library = torch.library.Library("qat", "FRAGMENT")
_library.define(
    "run_program(str key, Tensor[] likes, Tensor[] operands, Tensor?[] operand_qparams,"
    " Tensor?[] parameters, Tensor[] own_qparams, Tensor?[] dynamic, Tensor? weight_state)"
    " -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),  # it reads its qparams back from the device
)
_library.impl("run_program", _run_program, "CompositeExplicitAutograd")
torch.library.register_fake("qat::run_program", _allocate)
run_program = torch.ops.qat.run_program
