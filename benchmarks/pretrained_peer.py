"""Brevitas's post-training flow on the tasks of `pretrained`, at the same bit widths.

python -m benchmarks.pretrained_peer --images imagenet-samples --sentences sst2 --speech clips

This is its layerwise backend, in the order of its own examples. It rounds the weights and the input
of each dense layer and convolution. All else stays in float: biases, the layers' outputs, residual
sums, pooling, norms, activation functions, attention and embeddings. Its int4 goes from -8 to 7.
"""

import copy
import re
import time
from collections import defaultdict

import torch
from brevitas.core.scaling import ParameterFromStatsFromParameterScaling
from brevitas.core.stats import NegativeMinOrZero
from brevitas.graph.calibrate import bias_correction_mode, calibration_mode
from brevitas.graph.equalize import activation_equalization_mode
from brevitas.graph.gptq import gptq_mode
from brevitas.graph.quantize import layerwise_quantize, preprocess_for_quantize
from brevitas.inject.enum import StatsOp
from brevitas.nn import QuantConv1d, QuantConv2d, QuantLinear
from brevitas.quant.scaled_int import Int8WeightPerChannelFloat, Int8WeightPerChannelFloatMSE
from brevitas.quant.shifted_scaled_int import ShiftedUint8ActPerTensorFloat
from torch import nn

from benchmarks.pretrained import CASES, Task, held_out_outputs, parse_options, score_text

_LAYERS = {nn.Linear: QuantLinear, nn.Conv1d: QuantConv1d, nn.Conv2d: QuantConv2d}
# SmoothQuant's exponent. That for int8 is the best of three from 0.35 to 0.9 on the tuning batches.
_ALPHAS = {
    "minilm": 0.75,
    "dinov2": 0.35,
    "distilbert": 0.75,
    "distilbert-int4": 0.5,
    "whisper": 0.5,
}


def _blocks(model: nn.Module) -> list[list[str]]:
    """The dense layers of each Transformer block, which share one pass over the batches."""
    blocks = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, QuantLinear) and (block := re.match(r".*?\.\d+\.", name)):
            blocks[block[0]].append(name)
    return list(blocks.values())


@torch.no_grad()
def quantized(task: Task, bits: int, alpha: float | None) -> nn.Module:
    model, inputs = copy.deepcopy(task.model).eval(), ShiftedUint8ActPerTensorFloat

    def run(count: int | None = None) -> None:
        for batch in task.tuning[:count]:
            model(**batch) if isinstance(batch, dict) else model(batch)

    if alpha is None:
        model = preprocess_for_quantize(model, equalize_iters=20)  # and folds the batch norms
    else:
        # It wraps each layer, and these models read attributes of their convolutions.
        others = [name for name, each in model.named_modules() if not isinstance(each, nn.Linear)]
        with activation_equalization_mode(model, alpha, blacklist_layers=others):
            run()
        # Its default, a percentile, clips the outliers that Transformers need.
        inputs = inputs.let(
            scaling_stats_op=StatsOp.MIN_MAX, zero_point_stats_impl=NegativeMinOrZero
        )
    weights = (Int8WeightPerChannelFloatMSE if bits < 8 else Int8WeightPerChannelFloat).let(
        bit_width=bits, narrow_range=False, scaling_impl=ParameterFromStatsFromParameterScaling
    )
    options = {"weight_quant": weights, "input_quant": inputs}
    model = layerwise_quantize(model, {old: (new, options) for old, new in _LAYERS.items()})
    run(1)  # sets the weights' scales
    with calibration_mode(model):
        run()
    if bits < 8:
        groups = None if alpha is None else _blocks(model)
        settings = {"use_quant_activations": False, "create_weight_orig": False}
        with gptq_mode(model, groups, act_order=True, **settings) as rounding:
            for _ in range(rounding.num_layers):
                run()
                rounding.update()
    with bias_correction_mode(model):
        run()
    return model


if __name__ == "__main__":
    arguments = parse_options("pretrained_peer")
    for case in arguments.only:
        make, weight_type = CASES[case]
        task, start = make(arguments), time.process_time()
        peer = quantized(task, int(weight_type.removeprefix("int")), _ALPHAS.get(case))
        seconds, real = time.process_time() - start, held_out_outputs(task, task.model.eval())
        score = score_text(task, held_out_outputs(task, peer), real)
        print(f"{case}: {score}, in {seconds:.0f} s of processor time", flush=True)
