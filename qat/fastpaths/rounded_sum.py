"""On a GPU, one kernel adds two activations and fake-quantizes the sum."""

from torch import Tensor

from qat.core.op import Call
from qat.execute.lazy import LazyTensors
from qat.execute.mode import FastPath
from qat.execute.modes.fake_quant import FakeQuantMode
from qat.graph.plan import CallSite
from qat.kernels.fake_quant import fake_quantize_sum, serves_sum
from qat.ops.arithmetic import ADD


class RoundedSum(FastPath):
    def __init__(self, mode: FakeQuantMode) -> None:
        self.mode = mode

    def run(self, site: CallSite, call: Call, lazy: LazyTensors) -> Tensor | None:
        mode, node, spec = self.mode, site.node, site.node.spec
        if call.op is not ADD or not (spec and site.first and site.last and node.rounds):
            return None
        has_constant = len(call.operands) != 2 or None in node.inputs
        needs_values = mode.learned or mode.observations.reads_values or node.index in mode.new
        if has_constant or needs_values or spec.may_widen or spec.form:
            return None
        (first, second), qparams = call.operands, mode.qparams_of(node.index)
        if not serves_sum(first, second, qparams):
            return None
        seen = mode.observations.row_for(node, first)
        result, min_max = fake_quantize_sum(first, second, qparams, seen)
        mode.observations.add(node, min_max)
        return result
