"""Comparisons of data. They are made on levels, so a tie falls alike in `eval()` and the file."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.constants import lower_constant
from qat.core.mask_rules import Rules
from qat.core.mask_terms import Operand, Term, TermBuilder, term_of
from qat.core.masks import spread
from qat.core.op import Call, FakeQuantizer, FusedOpSpec, Lowering, Op, UnsupportedOp
from qat.core.registry import register_op
from qat.tflite.builder import Builder
from qat.tflite.layout import Value

_BEYOND = 2**17  # any level
_FINEST = 2**15  # the most that a level can be multiplied by in 32 bits
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


class CompareSettings(NamedTuple):
    relation: str
    number: float | None  # in place of a second operand


class Compare(Op):
    absorbs_clamp = False
    returns_indices = True

    def operand_bits(self, spec: FusedOpSpec, position: int) -> None:
        return None

    def compute(self, call: Call[CompareSettings]) -> Tensor:
        relation, number = call.settings
        return getattr(torch, relation)(call.operands[0], (*call.operands[1:], number)[0])

    def fake_quantize_inputs(self, call: Call[CompareSettings], quantizer: FakeQuantizer) -> Call:
        operands = [x.detach().float() for x in call.operands]
        rows = [quantizer.input_qparams(position) for position in range(len(operands))]
        if call.settings.number is not None:
            operands, rows = (
                [*operands, operands[0].new_full((), call.settings.number)],
                [*rows, None],
            )
        scales = [row[0] for row in rows if row is not None]
        if len(scales) == 2:
            factors = _factors(*scales)
            each = zip(operands, scales, factors, strict=True)
            terms = [(x / scale).round().int() * factor for x, scale, factor in each]
        else:
            terms = [
                _threshold(x, scales[0]) if row is None else (x / row[0]).round()
                for x, row in zip(operands, rows, strict=True)
            ]
        return Call(self, tuple(terms), call.settings._replace(number=None))

    def lower_constant(
        self, builder: Builder, job: Lowering, position: int, constant: Tensor
    ) -> Value:
        return lower_constant(builder, constant.cpu(), None)

    def lower(self, builder: Builder, job: Lowering[CompareSettings]) -> Value:
        values, (relation, number) = list(job.operands), job.settings
        if number is not None:
            values.append(lower_constant(builder, _float32(number), None))
        if values[0].quantization is None:
            values, relation = values[::-1], _MIRRORED[relation]
        terms, (x, other) = TermBuilder(builder), values
        integers, q = Rules(terms, "int32"), x.tensor.q

        def raw(value: Value) -> Term:
            stored = builder.arrange(value.reshaped(value.shape or (1,)))
            return term_of(terms.cast(stored, "int32"), value.shape)

        sides: list[Operand]
        if other.quantization is None:
            assert other.tensor.data is not None
            bound = _threshold(other.tensor.data.reshape(other.shape), _float32(q.scale))
            sides = [raw(x), _whole(bound, relation) + q.zero_point]
        elif other.quantization == q:
            sides = [raw(x), raw(other)]
        else:
            factors = _factors(_float32(q.scale), _float32(other.tensor.q.scale))
            levels = [integers.rule("add")(raw(v), -v.tensor.q.zero_point) for v in values]
            sides = list(map(integers.rule("mul"), levels, factors))
        result = terms.tensor(Rules(terms, "bool").rule(relation)(*sides), "bool")
        return spread(builder, result, torch.broadcast_shapes(x.shape, other.shape))


def _float32(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float32, device="cpu")


def _factors(first: Tensor, second: Tensor) -> list[Tensor]:
    """Whole numbers that bring the levels of two scales to one."""
    return [(scale / first.maximum(second) * _FINEST).round().int() for scale in (first, second)]


def _threshold(constant: Tensor, scale: Tensor) -> Tensor:
    """Rounded as data is, so that `x == 1` holds where it did. An epsilon stays off zero."""
    steps = (constant / scale).clamp(-_BEYOND, _BEYOND)
    return steps.round().where(steps.abs() > 0.5, steps)


def _whole(bound: Tensor, relation: str) -> Tensor:
    """The whole number that parts the levels as `bound` does."""
    if relation in ("eq", "ne"):
        return bound.where(bound == bound.round(), _BEYOND).int()
    return (bound.ceil() if relation in ("lt", "ge") else bound.floor()).int()


COMPARE = Compare("compare")


def _register(relation: str, synonym: str | None) -> None:
    names = [relation, synonym] if synonym else [relation]
    functions = [getattr(owner, name) for owner in (torch, Tensor) for name in names]

    @register_op(*functions, getattr(Tensor, f"__{relation}__"))
    def parse(input: Tensor, other: Any) -> Call:
        if isinstance(other, Tensor):
            return Call(COMPARE, (input, other), CompareSettings(relation, None))
        if not isinstance(other, (int, float)):
            raise UnsupportedOp(f"with a {type(other).__name__}")
        return Call(COMPARE, (input,), CompareSettings(relation, other))


for _names in (
    *(("lt", "less"), ("gt", "greater"), ("le", "less_equal"), ("ge", "greater_equal")),
    *(("eq", None), ("ne", "not_equal")),
):
    _register(*_names)


@register_op(Tensor.bool)
def is_nonzero(input: Tensor, **kwargs: Any) -> Call:
    return Call(COMPARE, (input,), CompareSettings("ne", 0))
