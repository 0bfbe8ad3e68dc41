"""Ops that move values without changing them: reshapes, copies, dropout and joining."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.op import (
    INDEX_TYPES,
    Call,
    Lowering,
    Op,
    Row,
    ScaleRule,
    UnsupportedOp,
)
from qat.core.registry import register_op
from qat.numerics.scales import ACTIVATION_SCALE_FLOOR
from qat.tflite.builder import Builder
from qat.tflite.layout import Shape, Value, cheapest_order

_MOST_COARSENING = 8  # which leaves a part of a join 32 levels


class Dim(NamedTuple):
    """The settings of an op that works along one axis."""

    dim: int


class AliasSettings(NamedTuple):
    is_random: bool  # as dropout is in training
    makes_float: bool = False


class Alias(Op):
    """It keeps the elements and their order, so the user's own function runs."""

    rule = ScaleRule.SAME
    is_alias = True

    def check_call(self, call: Call[AliasSettings], is_constant: Sequence[bool]) -> None:
        if call.settings.is_random:
            raise UnsupportedOp("dropout is random even in eval mode, which a file cannot be")


class Concatenate(Op):
    rule = ScaleRule.SAME
    rounds = absorbs_clamp = False
    only_copies = takes_widened = True

    def compute(self, call: Call[Dim]) -> Tensor:
        return torch.cat(call.operands, call.settings.dim)

    def needs_int16(
        self, settings: Dim, shape: Shape, operands: Sequence[Row | None], own: Row
    ) -> Any:
        def span(row: Row) -> Any:  # exact in float32, so that training and lowering agree
            return row[0] * (row[2] - row[1] + 1)

        verdict, least = False, span(own) / _MOST_COARSENING
        for row in (row for row in operands if row is not None):
            verdict = ((span(row) < least) & (row[0] > 2 * ACTIVATION_SCALE_FLOOR)) | verdict
        return verdict

    def lower(self, builder: Builder, job: Lowering[Dim]) -> Value:
        order = cheapest_order(job.operands)
        parts = [builder.arrange(builder.convert(x, job.output), order) for x in job.operands]
        return Value.stored(builder.concatenate(parts, order.index(job.settings.dim)), order)


ALIAS, CONCATENATE = Alias("reshape"), Concatenate("cat")
_UNCHANGED = AliasSettings(is_random=False)


def alias_of(input: Tensor) -> Call:
    return Call(ALIAS, (input,), _UNCHANGED)


@register_op(
    *(torch.reshape, torch.flatten, torch.unflatten, torch.ravel, torch.squeeze, torch.unsqueeze),
    *(Tensor.reshape, Tensor.flatten, Tensor.unflatten, Tensor.ravel, Tensor.squeeze),
    *(Tensor.unsqueeze, Tensor.squeeze_, Tensor.unsqueeze_, Tensor.reshape_as, Tensor.view_as),
    *(torch.clone, torch.detach, Tensor.clone, Tensor.detach, Tensor.detach_, Tensor.contiguous),
    *(Tensor.requires_grad_, Tensor.cpu, Tensor.cuda),
)
def _reshape(input: Tensor, *args: Any, **kwargs: Any) -> Call:
    return alias_of(input)


@register_op(Tensor.float)
def _to_float(input: Tensor, **kwargs: Any) -> Call:
    return _cast(input, torch.float32)


@register_op(Tensor.view)
def _view(input: Tensor, *args: Any, **kwargs: Any) -> Call:
    if any(isinstance(argument, torch.dtype) for argument in (*args, *kwargs.values())):
        raise UnsupportedOp("as another type")
    return alias_of(input)


@register_op(Tensor.to, Tensor.type_as)
def _cast(input: Tensor, *args: Any, **kwargs: Any) -> Call:
    for argument in (*args, *kwargs.values()):
        dtype = argument.dtype if isinstance(argument, Tensor) else argument
        keeps_indices = input.dtype in INDEX_TYPES and dtype in INDEX_TYPES
        if isinstance(dtype, torch.dtype) and not (dtype.is_floating_point or keeps_indices):
            raise UnsupportedOp(f"as {dtype}")
        if isinstance(dtype, torch.dtype) and dtype.is_floating_point:
            return Call(ALIAS, (input,), AliasSettings(is_random=False, makes_float=True))
    return alias_of(input)


@register_op(Tensor.type)
def _type(input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Call:
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedOp("without a dtype")
    return _cast(input, dtype)


@register_op(Tensor.long, Tensor.int)
def _to_indices(input: Tensor, **kwargs: Any) -> Call:
    return _cast(input, torch.int64)


@register_op(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Call:
    return Call(ALIAS, (input,), AliasSettings(training and p > 0))


@register_op(F.alpha_dropout, F.feature_alpha_dropout)
def _alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Call:
    return _dropout(input, p, training)


@register_op(torch.dropout, torch.dropout_, torch.feature_dropout)
def _native_dropout(input: Tensor, p: float, train: bool) -> Call:
    return _dropout(input, p, train)


@register_op(torch.cat, torch.concat, torch.concatenate)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Call:
    parts = tuple(tensor for tensor in tensors if tensor.numel() > 0) or tuple(tensors)
    return Call(CONCATENATE, parts, Dim(dim % parts[0].dim()))
