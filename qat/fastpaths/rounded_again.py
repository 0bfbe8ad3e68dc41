"""Attention's probabilities are kept once for the backward pass, and not twice.

The softmax needs them as they were, and the product with the values needs them rounded. So the
product rounds the softmax's copy again. On a GPU that would cost a launch, so it keeps both.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.op import Call
from qat.execute.autocast import is_autocast_on
from qat.execute.lazy import LazyTensors
from qat.execute.mode import FastPath
from qat.execute.modes.fake_quant import FakeQuantMode
from qat.execute.widening import widen
from qat.graph.plan import CallSite
from qat.intercept.tags import TensorTags
from qat.kernels.fake_quant import attached, fake_quantize, is_eager
from qat.ops.activations import SOFTMAX
from qat.ops.attention import MATMUL, Matmul
from qat.torch_compat.tensors import write_count


class _Source(NamedTuple):
    exact: Tensor
    qparams: Tensor
    writes: int  # to the rounded tensor, when it was made


class RoundedAgain(FastPath):
    def __init__(self, mode: FakeQuantMode) -> None:
        self.mode = mode
        self._sources: TensorTags[_Source] = TensorTags()

    def adapt(self, site: CallSite, call: Call) -> Call:
        if call.op is not MATMUL or not self._may_serve(shares := call.operands[0]):
            return call
        source, values = self._sources.get(shares), call.operands[1]
        if source is None or source.writes != write_count(shares):
            return call
        is_plain = shares.shape[:-2] == values.shape[:-2] and min(shares.dim(), values.dim()) > 1
        return Call(_PRODUCT, call.operands, source) if is_plain and is_eager(values) else call

    def run(self, site: CallSite, call: Call, lazy: LazyTensors) -> Tensor | None:
        mode, node = self.mode, site.node
        if call.op is not SOFTMAX or not self._may_serve(call.operands[0]):
            return None
        is_usual = site.first and site.last and node.rounds and node.fixed is not None
        if not is_usual or node.feeds_only_loss or node.index in mode.new:
            return None
        widen(mode.qparams, node, call)
        exact = call.op.compute(call)
        shares = attached(mode.fake_quantize(node, exact.detach()), exact)
        self._sources.set(shares, _Source(exact, mode.qparams_of(node.index), write_count(shares)))
        return shares

    def close(self) -> None:
        self._sources = TensorTags()

    def _may_serve(self, x: Tensor) -> bool:
        """A checkpoint's second run must save what its first did, which it cannot know."""
        is_saved = x.requires_grad and torch.is_grad_enabled() and not self.mode.is_checkpointed
        return is_saved and x.is_cpu and is_eager(x) and not is_autocast_on("cpu")


class _ProductOfShares(Matmul):
    is_listed = False

    def compute(self, call: Call[Any]) -> Tensor:
        (shares, values), source = call.operands, call.settings
        return _Product.apply(shares, values.contiguous(), source.exact, source.qparams)


_PRODUCT = _ProductOfShares("product of probabilities")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shares: Tensor, values: Tensor, exact: Tensor, qparams: Tensor) -> Tensor:
        ctx.save_for_backward(values, exact)
        ctx.qparams = qparams
        return shares @ values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (values, exact), gradient, for_values = ctx.saved_tensors, gradient.contiguous(), None
        if ctx.needs_input_grad[1]:
            for_values = (
                attached(fake_quantize(exact.detach(), ctx.qparams)[0], exact).mT @ gradient
            )
        return gradient @ values.mT, for_values, None, None
