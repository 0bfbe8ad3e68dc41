"""On a GPU, one kernel computes a sum or a layer norm and fake-quantizes it."""

from torch import Tensor

from qat.core.op import Call
from qat.execute.lazy import LazyTensors
from qat.execute.mode import FastPath
from qat.execute.modes.fake_quant import FakeQuantMode
from qat.graph.plan import CallSite, PlanNode
from qat.kernels.fake_quant import fake_quantize_sum, serves_sum
from qat.kernels.layer_norm import fake_quantize_layer_norm, serves
from qat.ops.arithmetic import ADD
from qat.ops.layer_norm import LAYER_NORM


class RoundedAtOnce(FastPath):
    def __init__(self, mode: FakeQuantMode) -> None:
        self.mode = mode

    def run(self, site: CallSite, call: Call, lazy: LazyTensors) -> Tensor | None:
        mode, node, spec = self.mode, site.node, site.node.spec
        if call.op not in (ADD, LAYER_NORM) or not (site.first and site.last and node.rounds):
            return None
        needs_values = mode.learned or mode.observations.reads_values or node.index in mode.new
        if needs_values or None in node.inputs or not spec or spec.may_widen or spec.form:
            return None
        if (found := self._sum(node, call) if call.op is ADD else self._norm(node, call)) is None:
            return None
        mode.observations.add(node, found[1])
        return found[0]

    def _sum(self, node: PlanNode, call: Call) -> tuple[Tensor, Tensor] | None:
        if len(call.operands) != 2:
            return None
        (first, second), qparams = call.operands, self.mode.qparams_of(node.index)
        if not serves_sum(first, second, qparams):
            return None
        seen = self.mode.observations.row_for(node, first)
        return fake_quantize_sum(first, second, qparams, seen)

    def _norm(self, node: PlanNode, call: Call) -> tuple[Tensor, Tensor] | None:
        mode, (x,), (axis_count, eps) = self.mode, call.operands, call.settings
        qparams = mode.qparams_of(node.index)
        # A checkpoint's second run must save the same tensors as its first.
        if mode.is_checkpointed or axis_count != 1 or not serves(x, call.parameters, qparams):
            return None
        seen = mode.observations.row_for(node, x)
        return fake_quantize_layer_norm(x, call.parameters, eps, qparams, seen)
