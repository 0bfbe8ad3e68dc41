"""Packed sequences. A file has no lengths: there, packing only puts time first."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.config import Config
from qat.core.op import Call, FusedOpSpec, Lowering, Movement, UnsupportedOp
from qat.core.registry import primitive, register_op
from qat.numerics.scales import QuantParams
from qat.ops.indexing import transposed
from qat.tflite.builder import Builder
from qat.tflite.layout import Shape, Value
from qat.torch_compat.functions import pack_padded_sequence, pad_packed_sequence


class PackSettings(NamedTuple):
    batch_first: bool
    lengths: Tensor


class UnpackSettings(NamedTuple):
    batch_first: bool
    batch_sizes: Tensor
    total_length: int


def _swapped(builder: Builder, x: Value) -> Value:
    return transposed(builder, x, (1, 0, *range(2, len(x.shape))))


class Packing(Movement):
    def export_note(
        self,
        name: str,
        spec: FusedOpSpec,
        inner: Mapping[str, QuantParams],
        shape: Shape,
        config: Config,
    ) -> str:
        return "the model packs its input; the file takes plain sequences at full length"


class Repack(Packing):
    """Packs a layer's output again, by lengths that are not the user's."""

    dynamic_settings = ("lengths",)
    is_listed = False

    def compute(self, call: Call[PackSettings]) -> Any:
        batch_first, lengths = call.settings
        return pack_padded_sequence(call.operands[0], lengths.cpu(), batch_first)

    def lower(self, builder: Builder, job: Lowering[PackSettings]) -> Value:
        return _swapped(builder, job.operands[0]) if job.settings.batch_first else job.operands[0]


class Pack(Repack):
    is_listed = takes_lengths = True

    def at_full_length(self, call: Call[PackSettings]) -> Call:
        steps, batch = call.operands[0].shape[:2][:: -1 if call.settings.batch_first else 1]
        lengths = torch.full((batch,), steps, device="cpu")
        return call._replace(settings=call.settings._replace(lengths=lengths))


class Unpack(Packing):
    dynamic_settings = "batch_sizes", "total_length"

    def compute(self, call: Call[UnpackSettings]) -> tuple[Tensor, ...]:
        batch_first, sizes, total = call.settings
        return pad_packed_sequence(call.operands[0], sizes, batch_first, 0.0, total)

    def lower(self, builder: Builder, job: Lowering[UnpackSettings]) -> Value:
        (x,), (batch_first, sizes, total) = job.operands, job.settings
        x = x.reshaped((len(sizes), int(sizes[0]), *x.shape[1:]))
        if total > len(sizes):
            amounts = [(0, total - len(sizes)), *[(0, 0)] * (len(x.shape) - 1)]
            x = Value.stored(builder.pad(builder.arrange(x), amounts))
        return _swapped(builder, x) if batch_first else x


PACK, REPACK, UNPACK = Pack("pack"), Repack("repack"), Unpack("unpack")


@register_op(pack_padded_sequence)
def _pack(input: Tensor, lengths: Tensor, batch_first: bool) -> Call:
    return Call(PACK, (input,), PackSettings(batch_first, lengths))


@primitive
def repack(input: Tensor, lengths: Tensor) -> Call:
    return Call(REPACK, (input,), PackSettings(False, lengths))


@register_op(pad_packed_sequence)
def _unpack(data: Tensor, sizes: Tensor, batch_first: bool, value: float, total: int) -> Call:
    if value != 0:
        raise UnsupportedOp("with a padding_value other than 0")
    return Call(UNPACK, (data,), UnpackSettings(batch_first, sizes, total))
