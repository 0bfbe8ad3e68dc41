"""`topk` and `sort`. Of equal values the first wins, as in the runtime."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.op import Call, FusedOpSpec, Lowering, Op
from qat.core.registry import primitive, register_decomposition
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value, with_last
from qat.tflite.target import Kernel


class RankSettings(NamedTuple):
    k: int | None  # None for all
    dim: int
    largest: bool


class Rank(Op):
    absorbs_clamp = False
    returns_indices = True

    def kernels(self, spec: FusedOpSpec) -> Sequence[Kernel]:
        return [Kernel(ops.TopK.code, spec.dtype)]

    def compute(self, call: Call[RankSettings]) -> Tensor:
        (x,), (k, dim, largest) = call.operands, call.settings
        order = x.detach().sort(stable=True, dim=dim, descending=largest).indices
        return order if k is None else order.narrow(dim, 0, k).contiguous()

    def lower(self, builder: Builder, job: Lowering[RankSettings]) -> Value:
        (x,), (k, dim, largest) = job.operands, job.settings
        order = with_last(dim, len(x.shape))
        rows = builder.arrange(x, order)
        if not largest:
            raw = builder.tensor(f"{builder.scope}/cast", rows.shape, None, "int32")
            terms = [builder.add(ops.Cast(), [rows], [raw]).output, builder.indices("minus", [-1])]
            rows = builder.emit(ops.Mul(), terms, rows.shape, None, helper=True)
        shape = (*rows.shape[:-1], k or rows.shape[-1])
        values = builder.tensor(f"{builder.scope}/values", shape, rows.quantization, "int32")
        places = builder.tensor(builder.scope, shape, None, "int32")
        builder.add(ops.TopK(), [rows, builder.indices("k", shape[-1])], [values, places])
        return Value.stored(places, order)


RANK = Rank("topk")


@primitive
def topk(input: Tensor, k: int | None, dim: int, largest: bool) -> Call:
    return Call(RANK, (input,), RankSettings(k, dim % input.dim(), largest))


def _is_data(input: Tensor, *args: Any, **kwargs: Any) -> bool:
    return input.is_floating_point() and input.dim() > 0 and input.numel() > 0


def _is_covered(input: Tensor, k: Any, dim: int = -1, *args: Any, **kwargs: Any) -> bool:
    return _is_data(input) and isinstance(k, int) and 0 < k <= input.shape[dim]


@register_decomposition(torch.topk, Tensor.topk, when=_is_covered)
def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    indices = topk(input, k, dim, largest)
    return torch.return_types.topk((input.gather(dim, indices), indices))


@register_decomposition(torch.argsort, Tensor.argsort, when=_is_data)
def _argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: Any = False) -> Tensor:
    return topk(input, None, dim, descending)


@register_decomposition(torch.sort, Tensor.sort, when=_is_data)
def _sort(input: Tensor, dim: int = -1, descending: bool = False, stable: Any = False) -> Any:
    indices = topk(input, None, dim, descending)
    return torch.return_types.sort((input.gather(dim, indices), indices))
