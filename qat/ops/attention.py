"""Matrix products, and attention in terms of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.op import (
    UNBOUNDED,
    Call,
    Lowering,
    Op,
)
from qat.core.registry import register_decomposition, register_op
from qat.numerics.scales import INT8_STEPS, QuantParams, shift_safe_scale
from qat.ops.broadcasting import lower_broadcast
from qat.ops.int32_attention import bytes_of
from qat.ops.masking import masked
from qat.tflite.builder import Builder
from qat.tflite.layout import Shape, Value, plain_order
from qat.tflite.ops import Add, BatchMatMul
from qat.tflite.ops.activations import INT16_UNIT


class Matmul(Op):
    saves_operands = owns_result = has_own_batch_axis = takes_widened = True

    def compute(self, call: Call[None]) -> Tensor:
        return torch.matmul(*call.operands)

    def batch_axes(self, shape: Shape) -> tuple[int, Sequence[int]] | None:
        """Four axes are taken for those of attention: batch, heads, queries and keys."""
        return (shape[0], (0, 0)) if len(shape) == 4 else None

    def lower(self, builder: Builder, job: Lowering[None]) -> Value:
        a, b = job.operands
        shape = (torch.empty(a.shape, device="meta") @ torch.empty(b.shape, device="meta")).shape
        a = a.reshaped((1, *a.shape)) if len(a.shape) == 1 else a
        b = b.reshaped((*b.shape, 1)) if len(b.shape) == 1 else b
        rank = max(len(a.shape), len(b.shape))
        a, b = (x.reshaped((1,) * (rank - len(x.shape)) + x.shape) for x in (a, b))
        is_int8 = b.tensor.dtype == "int8"
        if is_int8 and builder.target.needs_symmetric_matmul and b.tensor.q.zero_point:
            scale, lowest, highest = b.tensor.q.row
            b = builder.convert(b, QuantParams((scale * max(-lowest / 128, highest / 127),)))
        # The kernel can read its second operand transposed, as attention's keys mostly lie.
        order = b.order() or plain_order(rank)
        swaps = order.index(rank - 1) < order.index(rank - 2)
        order = (*range(rank - 2), rank - 1, rank - 2) if swaps else plain_order(rank)
        inputs = [builder.arrange(a), builder.arrange(b, order)]
        output = job.output and job.output.widened_to(
            shift_safe_scale(
                job.output.max_abs**2 * a.shape[-1], a.tensor.q.scale * b.tensor.q.scale
            )
        )
        if output and is_int8 and builder.target.bounds_int8_multipliers:
            output = output.widened_to(a.tensor.q.scale * b.tensor.q.scale / 255)
        stored = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        result = builder.emit_clamped(
            BatchMatMul(swaps), inputs, stored, output, job.spec.activation_range
        )
        return Value.stored(result).reshaped(shape)

    def lower_partly_widened(self, builder: Builder, job: Lowering[None]) -> Value | None:
        shares, values = job.operands
        if values.tensor.dtype != "int8" or not builder.target.is_slow(BatchMatMul.code, "int16"):
            return None
        if not _holds_partial_sums(job):
            return None
        parts = [
            self.lower(builder, job._replace(operands=[shares.held_in(part), values]))
            for part in bytes_of(builder, shares.tensor)
        ]
        return lower_broadcast(builder, Add(), parts, job.output, UNBOUNDED)


def _holds_partial_sums(job: Lowering[None]) -> bool:
    """Whether the output's range also serves the product of each byte of the shares.

    Either may have another sign than their sum. The bytes of a negative share would cancel.
    """
    assert job.output is not None
    _, lowest, highest = job.output.row
    is_two_sided = min(-lowest, highest) >= INT8_STEPS / 4
    are_probabilities = job.operands[0].quantization == INT16_UNIT
    return are_probabilities and is_two_sided and job.spec.activation_range == UNBOUNDED


MATMUL = Matmul("matmul")


@register_op(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _matmul(input: Tensor, other: Tensor) -> Call:
    return Call(MATMUL, (input, other), None)


@register_op(torch.mm, torch.bmm, Tensor.mm, Tensor.bmm)
def _mm(input: Tensor, mat2: Tensor) -> Call:
    return _matmul(input, mat2)


def _is_dense(input: Tensor, mat1: Tensor, mat2: Tensor, **factors: float) -> bool:
    return input.shape == mat2.shape[1:] and all(each == 1 for each in factors.values())


@register_decomposition(torch.addmm, Tensor.addmm, when=_is_dense)
def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **_: float) -> Tensor:
    """As in GPT-2's dense layers."""
    return F.linear(mat1, mat2.t(), input)


@register_decomposition(torch.baddbmm, Tensor.baddbmm)
def _baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    product = batch1 @ batch2 if alpha == 1 else (batch1 @ batch2) * alpha
    return product if beta == 0 else product + (input if beta == 1 else input * beta)


def _attend(
    query: Tensor,
    key: Tensor,
    scale: float | None,
    masks: list[tuple[Tensor | None, bool]],
    dropout: float,
) -> Tensor:
    scores = (query @ key.transpose(-2, -1)) * (scale or 1 / math.sqrt(query.shape[-1]))
    for mask, true_blocks in masks:
        scores = scores if mask is None else masked(scores, mask, true_blocks)
    return F.dropout(scores.softmax(-1), dropout, dropout > 0)


@register_decomposition(F.scaled_dot_product_attention)
def _dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if is_causal:
        attn_mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    if enable_gqa:
        times = query.shape[-3] // key.shape[-3]
        key, value = (
            x.unsqueeze(-3).expand(*x.shape[:-2], times, -1, -1).flatten(-4, -3)
            for x in (key, value)
        )
    return _attend(query, key, scale, [(attn_mask, False)], dropout_p) @ value


def _is_usual(*args: Any, static_k: Any = None, static_v: Any = None, **kwargs: Any) -> bool:
    """Without the learned or zero key that can be appended, and without cached ones."""
    return args[7] is None and not args[9] and static_k is None and static_v is None


@register_decomposition(F.multi_head_attention_forward, when=_is_usual)
def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _width: int,
    heads: int,
    in_weight: Tensor | None,
    in_bias: Tensor | None,
    _bias_k: None,
    _bias_v: None,
    _add_zero: bool,
    dropout: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    *,
    training: bool,
    key_padding_mask: Tensor | None,
    need_weights: bool,
    attn_mask: Tensor | None,
    average_attn_weights: bool,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Tensors are [time, batch, width], or have no batch."""
    if in_weight is None or others.get("use_separate_proj_weight"):
        weights = [others[f"{n}_proj_weight"] for n in "qkv"]
    else:
        weights = list(in_weight.chunk(3))
    biases = [None] * 3 if in_bias is None else in_bias.chunk(3)
    batch = query.shape[1] if query.dim() == 3 else 1

    def project(x: Tensor, index: int) -> Tensor:
        # Batch first, so that a model which keeps it there needs no TRANSPOSE before the product.
        x = F.linear(x.transpose(0, 1) if x.dim() == 3 else x[None], weights[index], biases[index])
        return x.unflatten(2, (heads, -1)).transpose(1, 2)

    q = project(query, 0)
    k = project(key, 1)
    if attn_mask is not None and attn_mask.dim() == 3:
        attn_mask = attn_mask.reshape(batch, heads, *attn_mask.shape[1:])
    if key_padding_mask is not None:
        key_padding_mask = key_padding_mask.reshape(batch, 1, 1, -1)
    shares = _attend(q, k, None, [(attn_mask, True), (key_padding_mask, True)], dropout * training)
    y = F.linear((shares @ project(value, 2)).transpose(1, 2).flatten(2), out_weight, out_bias)
    y = y.transpose(0, 1) if query.dim() == 3 else y.squeeze(0)
    if not need_weights:
        return y, None
    shares = shares.mean(1) if average_attn_weights else shares
    return y, shares if query.dim() == 3 else shares.squeeze(0)
