"""Ops that move values without changing them: reshapes, copies, dropout and joining."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.ops.base import Call, Lowering, Op, ScaleRule, Uncovered, spelled
from qat.tflite.builder import Builder
from qat.tflite.layout import Value, cheapest_order

# These keep the elements and their order, so they are no call sites: the user's own function
# runs, and its result stands for its operand. The setting says whether it is dropping values.
TRANSPARENT = Op("reshape")
INDEX_TYPES = torch.int32, torch.int64  # both are int32 in a file


class Concatenate(Op):
    """The setting is the axis."""

    rule = ScaleRule.SAME
    rounds = False
    absorbs_clamp = False

    def compute(self, call: Call) -> Tensor:
        return torch.cat(call.operands, call.settings[0])

    def lower(self, builder: Builder, job: Lowering) -> Value:
        order = cheapest_order(job.operands)
        parts = [builder.arrange(builder.convert(x, job.output), order) for x in job.operands]
        return Value.stored(builder.concatenate(parts, order.index(job.layer.settings[0])), order)


class Requantize(Op):
    """A change of type between two layers. It has no spelling."""

    def compute(self, call: Call) -> Tensor:
        return call.operands[0]

    def lower(self, builder: Builder, job: Lowering) -> Value:
        return builder.convert(job.operands[0], job.output)


CONCATENATE, REQUANTIZE = Concatenate("cat"), Requantize("requantize")


@spelled(
    *(torch.reshape, torch.flatten, torch.unflatten, torch.ravel, torch.squeeze, torch.unsqueeze),
    *(Tensor.reshape, Tensor.flatten, Tensor.unflatten, Tensor.ravel, Tensor.squeeze),
    *(Tensor.unsqueeze, Tensor.squeeze_, Tensor.unsqueeze_, Tensor.reshape_as, Tensor.view_as),
    *(torch.clone, torch.detach, Tensor.clone, Tensor.detach, Tensor.detach_, Tensor.contiguous),
    *(Tensor.requires_grad_, Tensor.float, Tensor.cpu, Tensor.cuda),
)
def _transparent(input: Tensor, *args: Any, **kwargs: Any) -> Call:
    return Call(TRANSPARENT, (input,), (False,))


@spelled(Tensor.view)
def _view(input: Tensor, *args: Any, **kwargs: Any) -> Call:
    if any(isinstance(argument, torch.dtype) for argument in (*args, *kwargs.values())):
        raise Uncovered("as another type")
    return _transparent(input)


@spelled(Tensor.to, Tensor.type_as)
def _cast(input: Tensor, *args: Any, **kwargs: Any) -> Call:
    for argument in (*args, *kwargs.values()):
        dtype = argument.dtype if isinstance(argument, Tensor) else argument
        keeps_indices = input.dtype in INDEX_TYPES and dtype in INDEX_TYPES
        if isinstance(dtype, torch.dtype) and not (dtype.is_floating_point or keeps_indices):
            raise Uncovered(f"as {dtype}")
    return _transparent(input)


@spelled(Tensor.long, Tensor.int)
def _to_indices(input: Tensor, **kwargs: Any) -> Call:
    return _cast(input, torch.int64)


@spelled(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Call:
    return Call(TRANSPARENT, (input,), (training and p > 0,))


@spelled(F.alpha_dropout, F.feature_alpha_dropout)
def _alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Call:
    return _dropout(input, p, training)


@spelled(torch.dropout, torch.dropout_, torch.feature_dropout)
def _native_dropout(input: Tensor, p: float, train: bool) -> Call:
    return _dropout(input, p, train)


@spelled(torch.cat, torch.concat, torch.concatenate)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Call:
    parts = tuple(tensor for tensor in tensors if tensor.numel() > 0) or tuple(tensors)
    return Call(CONCATENATE, parts, (dim % parts[0].dim(),))
