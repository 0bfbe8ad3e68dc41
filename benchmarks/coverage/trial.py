"""One architecture, from its constructor to a verified file."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import qat
from benchmarks.coverage.architectures import Case
from qat.intercept.pytrees import tensors_in


def _call(case: Case) -> Any:
    model, inputs = case.model, case.inputs
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs, *case.targets)


def _enliven(model: nn.Module) -> None:
    """Weights that start at zero, and untrained statistics, would leave nothing to compare."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 1
            # At zero, each random layer amplifies any noise, until a deep network is all noise.
            if module.bias is not None:
                nn.init.normal_(module.bias, 1, 0.1)
    for parameter in model.parameters():
        if not parameter.any():
            nn.init.normal_(parameter, std=0.02)


def warm_up() -> None:
    """Load the kernels, so that each child need not."""
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.GroupNorm(1, 8), nn.SELU()
    model = nn.Sequential(*layers, nn.Conv2d(8, 8, 3, groups=8), nn.Flatten(), nn.Linear(128, 4))
    train_export_and_verify(Case(model, (torch.randn(2, 3, 8, 8),)))


def prepare(case: Case) -> dict[str, Any]:
    qat.prepare(case.model, case.inputs, case.config)
    return {}


def train_export_and_verify(case: Case) -> dict[str, Any]:
    """Raises unless the gradients are finite, and the file equals `eval()`."""
    _enliven(case.model)
    model = qat.prepare(case.model, config=case.config).train()
    results: list[Tensor] = [y for y in tensors_in(_call(case)) if y.requires_grad]
    torch.stack([y.square().mean() for y in results]).sum().backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
    assert norm > 0, "no gradient reaches the weights"
    torch.optim.SGD(model.parameters(), 1e-4).step()
    qat.calibrate(model, [case.inputs], check=False)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        qat.export(model, path, check=False)
        report = qat.verify(model, path, [case.inputs])
    assert report.mismatches == 0 < report.elements, str(report)
    return {"snr_db": report.snr_db}
