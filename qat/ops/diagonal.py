"""A diagonal, as every so many elements of a flattened matrix."""

from typing import NamedTuple

import torch
from torch import Tensor

from qat.core.op import Call, Lowering, Movement, UnsupportedOp
from qat.core.registry import register_op
from qat.tflite.builder import Builder
from qat.tflite.layout import Value


class DiagonalSettings(NamedTuple):
    offset: int
    dim1: int
    dim2: int


class Diagonal(Movement):
    def compute(self, call: Call[DiagonalSettings]) -> Tensor:
        return call.operands[0].diagonal(*call.settings)

    def source_axis(self, settings: DiagonalSettings, axis: int) -> int:
        return [each for each in range(axis + 3) if each not in settings[1:]][axis]

    def is_fitted_to_size(self, settings: DiagonalSettings) -> bool:
        return True

    def lower(self, builder: Builder, job: Lowering[DiagonalSettings]) -> Value:
        (x,), (offset, *axes) = job.operands, job.settings
        shape = torch.empty(x.shape, device="meta").diagonal(*job.settings).shape
        order = (*(axis for axis in range(len(x.shape)) if axis not in axes), *axes)
        rows, columns = (x.shape[axis] for axis in axes)
        count, start = x.tensor.size // (rows * columns), max(offset, -offset * columns)
        flat = builder.reshape(builder.arrange(x, order), (count, rows * columns))
        places = range(start, rows * columns, columns + 1)[: shape[-1]]
        return Value.stored(builder.slice(flat, [range(count), places])).reshaped(shape)


DIAGONAL = Diagonal("diagonal")


@register_op(torch.diagonal, Tensor.diagonal)
def _diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Call:
    if not -input.shape[dim1] < offset < input.shape[dim2]:
        raise UnsupportedOp("that is empty")
    return Call(
        DIAGONAL, (input,), DiagonalSettings(offset, dim1 % input.dim(), dim2 % input.dim())
    )
