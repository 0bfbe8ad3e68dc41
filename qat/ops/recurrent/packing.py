"""Packed sequences. A file has no lengths: there, packing only puts time first."""

import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from qat.ops.base import Call, Lowering, Movement, Uncovered, primitive, spelled
from qat.ops.indexing import transposed
from qat.ops.shape import TRANSPARENT
from qat.tflite.builder import Builder
from qat.tflite.layout import Value

_SORTERS = nn.utils.rnn.__file__, nn.modules.rnn.__file__


def _swapped(builder: Builder, x: Value) -> Value:
    return transposed(builder, x, (1, 0, *range(2, len(x.shape))))


class Pack(Movement):
    """The setting is `batch_first`, and `extra` holds the lengths."""

    def compute(self, call: Call) -> Any:
        return torch._pack_padded_sequence(call.operands[0], call.extra.cpu(), *call.settings)

    def at_full_length(self, call: Call) -> Call:
        steps, batch = call.operands[0].shape[:2][:: -1 if call.settings[0] else 1]
        return call._replace(extra=torch.full((batch,), steps, device="cpu"))

    def lower(self, builder: Builder, job: Lowering) -> Value:
        return _swapped(builder, job.operands[0]) if job.layer.settings[0] else job.operands[0]


class Unpack(Movement):
    """The setting is `batch_first`, and `extra` holds the batch sizes and the total length."""

    def compute(self, call: Call) -> tuple[Tensor, ...]:
        sizes, total = call.extra
        return torch._pad_packed_sequence(call.operands[0], sizes, call.settings[0], 0.0, total)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        (x,), (sizes, total) = job.operands, job.extra
        x = x.reshaped((len(sizes), int(sizes[0]), *x.shape[1:]))
        if total > len(sizes):
            amounts = [(0, total - len(sizes)), *[(0, 0)] * (len(x.shape) - 1)]
            x = Value.stored(builder.pad(builder.arrange(x), amounts))
        return _swapped(builder, x) if job.layer.settings[0] else x


# The second packs a layer's output again, by lengths that are not the user's.
PACK, REPACK, UNPACK = Pack("pack"), Pack("repack"), Unpack("unpack")


@spelled(torch._pack_padded_sequence)
def _pack(input: Tensor, lengths: Tensor, batch_first: bool) -> Call:
    return Call(PACK, (input,), (batch_first,), extra=lengths)


@primitive
def repack(input: Tensor, lengths: Tensor) -> Call:
    return Call(REPACK, (input,), (False,), extra=lengths)


@spelled(torch._pad_packed_sequence)
def _unpack(data: Tensor, sizes: Tensor, batch_first: bool, value: float, total: int) -> Call:
    if value != 0:
        raise Uncovered("with a padding_value other than 0")
    return Call(UNPACK, (data,), (batch_first,), extra=(sizes, total))


@spelled(torch.index_select, Tensor.index_select)
def _index_select(input: Tensor, *args: Any, **kwargs: Any) -> Call:
    """PyTorch sorts a batch by length and puts it back. At full length, neither is needed."""
    frame: FrameType | None = None if torch.compiler.is_compiling() else sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("qat."):
        frame = frame.f_back
    if not frame or frame.f_code.co_filename not in _SORTERS:
        raise Uncovered("outside the packing of sequences")
    return Call(TRANSPARENT, (input,), (False,))
