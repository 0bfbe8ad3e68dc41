"""A batch norm, its clamp and fake quantization in one kernel."""

import torch
from torch import Tensor

from qat.core.op import Call
from qat.execute.lazy import LazyTensors
from qat.execute.mode import FastPath
from qat.execute.modes.fake_quant import FakeQuantMode
from qat.graph.plan import CallSite, PlanNode
from qat.kernels.fake_quant import UNBOUNDED
from qat.kernels.norm import Normalized, normalize
from qat.ops.clamp import CLAMP
from qat.ops.norm import BATCH_NORM
from qat.tflite.builder import Bounds


class FusedNorm(FastPath):
    def __init__(self, mode: FakeQuantMode) -> None:
        self.mode = mode

    def run(self, site: CallSite, call: Call, lazy: LazyTensors) -> Tensor | None:
        if call.op is BATCH_NORM and site.node.rounds:
            return self._run_norm(site, call, lazy)
        if call.op is CLAMP and site.node.rounds:
            return self._run_clamp(site, call, lazy)
        return None

    def _run_norm(self, site: CallSite, call: Call, lazy: LazyTensors) -> Tensor | None:
        mode, node = self.mode, site.node
        if (norm := normalize(call.operands[0], call.parameters, *call.settings)) is None:
            return None
        needs_values = mode.learned or mode.observations.reads_values or mode.is_checkpointed
        # A first call shows who else reads the norm's result, in ways that a placeholder may miss.
        if needs_values or node.index in mode.new:
            result = norm.rounded()[0]
            return mode.fake_quantize(node, result) if site.last else lazy.watch(result, node.index)
        if site.last:
            return self._fake_quantize(node, norm, UNBOUNDED)
        if node.index in lazy.materialized or (node.spec and node.spec.is_rescaled):
            return norm.rounded()[0]
        return lazy.watch(norm.placeholder(), node.index, lambda: norm.rounded()[0], norm)

    def _run_clamp(self, site: CallSite, call: Call, lazy: LazyTensors) -> Tensor | None:
        (x,) = call.operands
        if (pending := lazy.get(x)) is None or pending.payload is None:
            return None
        if not site.last:
            lazy.materialize(None, x)
            return None
        with torch.set_grad_enabled(torch.is_grad_enabled() and x.requires_grad):
            return self._fake_quantize(site.node, pending.payload, call.settings)

    def _fake_quantize(self, node: PlanNode, norm: Normalized, bounds: Bounds) -> Tensor:
        qparams, observations = self.mode.qparams_of(node.index), self.mode.observations
        result, min_max = norm.rounded(qparams, bounds, observations.row_for(node, norm.x))
        observations.add(node, min_max)
        return result
