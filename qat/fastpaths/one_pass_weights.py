"""Finding the scales of a layer's weights and fake-quantizing them, in one kernel."""

from typing import Any

import torch

from qat.core.op import Call
from qat.execute.lazy import LazyTensors
from qat.execute.mode import FastPath
from qat.execute.modes.fake_quant import FakeQuantMode
from qat.fastpaths.channels_last import ChannelsLast
from qat.graph.plan import CallSite
from qat.kernels.weights import round_rows, serves
from qat.ops.aligning import aligns_in_training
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
        if not (is_plain and serves(parameters)) or aligns_in_training(spec):
            return None
        quantizer, (weight, bias) = mode.weight_quantizer(node), call.parameters
        if quantizer.training_scales is None:  # the kernel fills them in
            assert weight is not None
            quantizer.training_scales = weight.new_full(weight.shape[:1], torch.nan)
        int8_scale = mode.qparams_of(node.inputs[0]).tolist()[0] * 2 ** (spec.bits - 8)
        options = quantizer.limit, quantizer.training_scales, self.layout.is_allowed
        weight = round_rows(parameters, spec.norm_eps, int8_scale, *options)
        return mode.compute_output(
            site, Call(call.op, call.operands, call.settings, (weight, bias))
        )
