"""One recurrent layer on 40 inputs: a step, `eval()` and peak memory, as multiples of PyTorch's."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import qat
from benchmarks.harness import (
    gpu_columns,
    graphed_steps,
    inference,
    peak_bytes,
    race,
    training_step,
)
from benchmarks.peers import HAS_BREVITAS

SIZES = (32, 49, 128), (64, 200, 256)  # batch, steps and units


def run(device: torch.device) -> Iterator[dict[str, object]]:
    for kind in nn.LSTM, nn.GRU:
        for batch, steps, units in SIZES:
            x, layer = torch.randn(steps, batch, 40, device=device), kind(40, units).to(device)
            yield {"layer": f"{kind.__name__} {batch} x {steps} x {units}", **_compare(layer, x)}


def _compare(layer: nn.RNNBase, x: Tensor) -> dict[str, object]:
    models = {"ours": qat.prepare(copy.deepcopy(layer)), "float": layer}
    models["ours"](x)
    if HAS_BREVITAS and isinstance(layer, nn.LSTM) and len(x) == SIZES[0][1]:
        from brevitas.nn import QuantLSTM

        models["Brevitas"] = QuantLSTM(40, layer.hidden_size).to(x.device)

    def loss(each: nn.Module) -> Tensor:
        return each(x)[0].square().mean()

    work = {name: training_step(each, loss) for name, each in models.items()}
    work.update(graphed_steps(models, loss))
    evaluations = {"eval": inference(models["ours"], x), "float eval": inference(layer, x)}
    times = race({**work, **evaluations}, x.device)
    ours, plain = (peak_bytes(work[name], models[name]) for name in ("ours", "float"))
    return {
        "step": times.ratio("ours", "float"),
        "Brevitas": times.ratio("Brevitas", "float"),
        "eval": times.ratio("eval", "float eval"),
        "memory": f"{ours / plain:.2f}",
        **gpu_columns(times),
    }
