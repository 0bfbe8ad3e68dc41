"""A training step of one recurrent layer (batch 32, 40 inputs, 128 units), against PyTorch's."""

import copy
import importlib.util
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import qat
from benchmarks.harness import race, training_step


def run(device: torch.device) -> Iterator[dict[str, object]]:
    for kind in nn.LSTM, nn.GRU:
        for steps in 49, 490:
            x, layer = torch.randn(steps, 32, 40, device=device), kind(40, 128).to(device)
            models = {"ours": qat.prepare(copy.deepcopy(layer)), "float": layer}
            row: dict[str, object] = {"layer": kind.__name__, "steps": steps}
            if kind is nn.LSTM and steps == 49:
                row["Brevitas / float"] = "not installed"
                if importlib.util.find_spec("brevitas"):
                    from brevitas.nn import QuantLSTM

                    models["Brevitas"] = QuantLSTM(40, 128).to(device)
            work = {
                name: training_step(m, lambda m, x=x: m(x)[0].square().mean())
                for name, m in models.items()
            }
            times = race(work, device)
            if "Brevitas" in models:
                row["Brevitas / float"] = times.ratio("Brevitas", "float")
            yield {
                **row,
                "ours, ms": times.milliseconds("ours"),
                "ours / float": times.ratio("ours", "float"),
                "ours, saved MB": _saved_megabytes(models["ours"], x),
                "float, saved MB": _saved_megabytes(layer, x),
            }


def _saved_megabytes(model: nn.Module, x: Tensor) -> str:
    """What the forward pass keeps for the backward pass."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return f"{sum(sizes.values()) / 1e6:.1f}"
