"""Observe and fake-quantize, forward and backward, against torch.ao's fused module."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize

from benchmarks.harness import Work, race
from qat.kernels.fake_quant import fake_quantize
from qat.numerics.scales import int8_qparams


def run(device: torch.device) -> Iterator[dict[str, object]]:
    for power in 12, 18, 22, 24, 26:
        x = torch.randn(2**power, device=device, requires_grad=True)
        # A model turns all its observations into qparams at once; a step's time includes that.
        qparams = int8_qparams(*x.detach().aminmax())
        functions = {
            "ours": lambda x, qparams=qparams: fake_quantize(x, qparams)[0],
            "torch.ao": FusedMovingAvgObsFakeQuantize().to(device),
            "relu": torch.relu,
        }
        work = {name: _both_ways(f, x) for name, f in functions.items()}
        if device.type == "cuda":  # 18 bytes an element: two reads and two writes, and the mask's
            source, destination = torch.empty(2, 9 * len(x), dtype=torch.uint8, device=device)
            work["copy"] = functools.partial(destination.copy_, source)
        times = race(work, device)
        yield {
            "elements": len(x),
            "torch.ao / ours": times.ratio("torch.ao", "ours"),
            "ours / ReLU": times.ratio("ours", "relu"),
            **({"of copy bandwidth": times.ratio("copy", "ours")} if "copy" in work else {}),
        }


def _both_ways(function: Callable[[Tensor], Tensor], x: Tensor) -> Work:
    gradient = torch.randn_like(x)
    return lambda: torch.autograd.grad(function(x), x, gradient)
