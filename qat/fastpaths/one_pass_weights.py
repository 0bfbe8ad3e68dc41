"""Finding the scales of a layer's weights and fake-quantizing them, in one kernel."""

from typing import Any

from qat.core.op import Call
from qat.execute.lazy import LazyTensors
from qat.execute.mode import FastPath
from qat.execute.modes.fake_quant import FakeQuantMode
from qat.fastpaths.all_weights import AllWeights
from qat.fastpaths.channels_last import ChannelsLast
from qat.graph.plan import CallSite
from qat.kernels.weight_table import Layer
from qat.kernels.weights import round_rows, serves, taps_to_move
from qat.ops.aligning import aligns
from qat.ops.weighted import Convolution, Linear
from qat.quantizers.weights import WeightQuantizer


class OnePassWeights(FastPath):
    def __init__(self, mode: FakeQuantMode, layout: ChannelsLast, ahead: AllWeights | None) -> None:
        self.mode, self.layout, self.ahead = mode, layout, ahead

    def run(self, site: CallSite, call: Call, lazy: LazyTensors) -> Any:
        mode, node, spec = self.mode, site.node, site.node.spec
        if not (isinstance(call.op, (Convolution, Linear)) and spec and spec.quantized):
            return None
        parameters = mode.parameters(node, call)
        is_plain = spec.per_channel and spec.weight_quantizer is WeightQuantizer
        is_plain = is_plain and mode.weight_state(node) is None
        if not (is_plain and serves(parameters)) or (aligns(spec) and spec.weight_bits < 8):
            return None
        quantizer, (weight, bias) = mode.weight_quantizer(node), call.parameters
        assert weight is not None
        found, source = None, node.inputs[0]
        if self.ahead and source is not None and quantizer.training_scales is None:
            tensors = *parameters, *[None] * (6 - len(parameters))
            taps = taps_to_move(weight, self.layout.is_allowed)
            numbers = spec.norm_eps or 0.0, source, 2 ** (spec.bits - 8), quantizer.limit, taps
            found = self.ahead.take(node.index, Layer(tensors, *numbers))
        given = parameters, spec.norm_eps, mode.qparams_of(source), spec.bits
        options = quantizer.limit, quantizer.training_scales, self.layout.is_allowed
        weight, quantizer.training_scales = found or round_rows(*given, *options)
        return mode.compute_output(
            site, Call(call.op, call.operands, call.settings, (weight, bias))
        )
