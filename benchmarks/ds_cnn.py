"""A training step of the DS-CNN at batch 32, against the float model and torch.ao's QAT."""

import copy
from collections.abc import Iterator

import torch
from torch import nn
from torch.ao import quantization

import qat
from benchmarks.harness import race, training_step
from qat_recipes.models import ds_cnn


def run(device: torch.device) -> Iterator[dict[str, object]]:
    model = ds_cnn().to(device)
    x, labels = torch.randn(32, 1, 49, 10, device=device), torch.randint(10, (32,), device=device)
    models = {
        "ours": qat.prepare(copy.deepcopy(model)),
        "torch.ao": _with_torch_ao(copy.deepcopy(model)).to(device),
        "float": model,
    }
    steps = {
        name: training_step(model, lambda m: nn.functional.cross_entropy(m(x), labels))
        for name, model in models.items()
    }
    times = race(steps, device)
    yield {
        "ours, ms": times.milliseconds("ours"),
        "ours / float": times.ratio("ours", "float"),
        "torch.ao / float": times.ratio("torch.ao", "float"),
        "torch.ao / ours": times.ratio("torch.ao", "ours"),
    }


def _with_torch_ao(model: nn.Module) -> nn.Module:
    blocks = [name for name, child in model.named_children() if isinstance(child, nn.Sequential)]
    groups = [[f"{block}.{part}" for part in ("conv", "norm", "relu")] for block in blocks]
    wrapped = quantization.QuantWrapper(quantization.fuse_modules_qat(model, groups))
    wrapped.qconfig = quantization.get_default_qat_qconfig("x86")  # its fused fake quantizers
    return quantization.prepare_qat(wrapped)
