"""The other QAT libraries, each set up for int8 and for speed."""

import copy
import importlib.util

from torch import Tensor, nn
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import prepare_qat_fx

HAS_BREVITAS = importlib.util.find_spec("brevitas") is not None


def with_torch_ao(model: nn.Module, x: Tensor) -> nn.Module:
    """With its fused fake quantizers, and batch norms folded."""
    mapping = get_default_qat_qconfig_mapping("x86")
    return prepare_qat_fx(copy.deepcopy(model), mapping, (x,)).to(x.device)


def with_brevitas(model: nn.Module, x: Tensor) -> nn.Module:
    """Its layers in place of PyTorch's, each rounding its input and its weights."""
    from brevitas import config
    from brevitas import nn as layers
    from brevitas.graph.base import ModuleToModuleByClass
    from brevitas.quant import Int8ActPerTensorFloat, Int8WeightPerChannelFloat

    class Extremes(Int8ActPerTensorFloat):
        scaling_stats_op = "max"  # its default sorts each tensor for the first 300 steps

    model, config.IGNORE_MISSING_KEYS = copy.deepcopy(model), True
    for old, new in (nn.Conv2d, layers.QuantConv2d), (nn.Linear, layers.QuantLinear):
        options = {"input_quant": Extremes, "weight_quant": Int8WeightPerChannelFloat}
        model = ModuleToModuleByClass(old, new, **options).apply(model)
    return model.to(x.device)
