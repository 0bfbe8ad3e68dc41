"""Finding the scales of a layer's weights and fake-quantizing them, in one kernel."""

from typing import Any

from qat.core.op import Call
from qat.execute.lazy import LazyTensors
from qat.execute.mode import FastPath
from qat.execute.modes.fake_quant import FakeQuantMode
from qat.fastpaths.channels_last import ChannelsLast
from qat.graph.plan import CallSite
from qat.kernels.weights import round_rows, serves
from qat.ops.aligning import aligns
from qat.ops.weighted import Convolution, Linear
from qat.quantizers.weights import WeightQuantizer


class OnePassWeights(FastPath):
    def __init__(self, mode: FakeQuantMode, layout: ChannelsLast) -> None:
        self.mode, self.layout = mode, layout

    def run(self, site: CallSite, call: Call, lazy: LazyTensors) -> Any:
        mode, node, spec = self.mode, site.node, site.node.spec
        if not (isinstance(call.op, (Convolution, Linear)) and spec and spec.quantized):
            return None
        parameters = mode.parameters(node, call)
        is_plain = spec.per_channel and spec.weight_quantizer is WeightQuantizer
        is_plain = is_plain and mode.weight_state(node) is None
        if not (is_plain and serves(parameters)) or (aligns(spec) and spec.weight_bits < 8):
            return None
        quantizer, (_, bias) = mode.weight_quantizer(node), call.parameters
        given = parameters, spec.norm_eps, mode.qparams_of(node.inputs[0]), spec.bits
        options = quantizer.limit, quantizer.training_scales, self.layout.is_allowed
        weight, quantizer.training_scales = round_rows(*given, *options)
        return mode.compute_output(
            site, Call(call.op, call.operands, call.settings, (weight, bias))
        )
