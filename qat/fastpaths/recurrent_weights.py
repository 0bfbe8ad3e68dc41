"""A recurrent layer's matrices among `AllWeights`. `cell.matrices` is the reference."""

from typing import Any

from qat.core.op import Call
from qat.execute.lazy import LazyTensors
from qat.execute.mode import FastPath
from qat.execute.modes.fake_quant import FakeQuantMode
from qat.fastpaths.all_weights import AllWeights
from qat.graph.plan import CallSite
from qat.kernels.weight_table import Layer
from qat.kernels.weights import serves
from qat.numerics.scales import INT8_STEPS, weight_limit
from qat.ops.recurrent.cell import Weights, scale_groups
from qat.ops.recurrent.layer import Recurrent
from qat.ops.recurrent.simulation import simulate_and_observe
from qat.quantizers.weights import WeightQuantizer


class RecurrentWeights(FastPath):
    def __init__(self, mode: FakeQuantMode, ahead: AllWeights) -> None:
        self.mode, self.ahead = mode, ahead

    def run(self, site: CallSite, call: Call, lazy: LazyTensors) -> Any:
        mode, node, spec = self.mode, site.node, site.node.spec
        if not (isinstance(call.op, Recurrent) and spec and spec.quantized and node.rounds):
            return None
        is_plain = spec.weight_quantizer is WeightQuantizer and mode.weight_state(node) is None
        # A checkpoint's second run must save the same tensors as its first.
        if mode.is_checkpointed or spec.may_widen or not is_plain:
            return None
        weights, cell = Weights(*call.parameters), spec.settings.cell  # type: ignore[arg-type]
        first, second = (None, None) if cell.layer_norm else weights[2:4]
        is_apart = cell.kind == "gru"
        operands = {
            "input": (node.inputs[0], first, None if is_apart else second),
            "recurrent": (dict(node.inner)["hidden"], second if is_apart else None, None),
            "projection": (None, None, None),
        }
        rounded = {}
        for name, groups in scale_groups(spec, weights).items():
            weight, (source, bias, other) = getattr(weights, name), operands[name]
            if not (serves((weight, bias)) and serves((weight, other))):
                return None
            steps = 0 if source is None else 2 ** mode.plan.nodes[source].bits - 1
            numbers = -1 if source is None else source, steps / INT8_STEPS
            limit, tensors = weight_limit(spec.weight_bits), (weight, bias, None, None, None, other)
            layer = Layer(tensors, 0.0, *numbers, limit, group=len(weight) // groups)
            rounded[name] = self.ahead.take((node.index, name), layer)
        found = {name: pair[0] for name, pair in rounded.items() if pair}
        if len(found) < len(rounded):
            return None
        quantizer = mode.quantizer_of(node)
        inner = quantizer.inner_qparams(call)
        call = call._replace(parameters=weights._replace(**found))
        return simulate_and_observe(call, quantizer, inner)
