"""`where` and `masked_fill` between ordinary values, which then share a scale."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.constants import require_finite
from qat.core.op import Call, FakeQuantizer, Lowering, Op, ScaleRule
from qat.ops.broadcasting import broadcast_with
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value


class Fill(NamedTuple):
    """The first operand is filled with a number, or else with the second."""

    number: float | None
    true_fills: bool


class Choice(Op):
    """The condition is the last operand. With no settings, the others are as `where` has them."""

    rule = ScaleRule.SAME
    rounds = absorbs_clamp = False
    only_copies = True

    def data_operands(self, settings: Fill | None) -> int:
        return 2 if settings is None or settings.number is None else 1

    def adds_values(self, settings: Fill | None) -> bool:
        return settings is not None and bool(settings.number)

    def compute(self, call: Call[Fill | None]) -> Tensor:
        (x, *others, condition), (number, true_fills) = call.operands, call.settings or _WHERE
        other: Any = others[0] if others else number
        return torch.where(condition, other, x) if true_fills else torch.where(condition, x, other)

    def fake_quantize_inputs(self, call: Call, quantizer: FakeQuantizer) -> Call:
        return call  # a constant is rounded with the result

    def lower_constant(
        self, builder: Builder, job: Lowering, position: int, constant: Tensor
    ) -> Value:
        require_finite(builder, constant)
        data, q = constant.detach().float().cpu(), job.output if job.spec.quantized else None
        stored = builder.constant(f"{builder.scope}/constant", q.quantize(data) if q else data, q)
        return Value.stored(stored)

    def lower(self, builder: Builder, job: Lowering[Fill | None]) -> Value:
        cases, (condition,), q = list(job.operands), job.plain, job.output
        number, true_fills = job.settings or _WHERE
        if number is not None:
            cases.append(Value.stored(builder.scalar("fill", number, q)).reshaped(()))
        shape = torch.broadcast_shapes(condition.shape, *(x.shape for x in cases))
        rank = max(len(shape), 1)
        inputs = [job.masks.least(condition.reshape(_of_rank(condition.shape, rank)), "bool")]
        for x in cases[::-1] if true_fills else cases:
            inputs.append(builder.arrange(builder.convert(x, q).reshaped(_of_rank(x.shape, rank))))
        least = torch.broadcast_shapes(*(each.shape for each in inputs))
        result = Value.stored(builder.emit(ops.Select(), inputs, least, q))
        return broadcast_with(builder, result, shape).reshaped(shape)


_WHERE = Fill(None, true_fills=False)


def _of_rank(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)
