"""Time and peak memory at ten times the size, as multiples of those at the usual size."""

import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import qat
from benchmarks.harness import Work, peak_bytes, race, training_step
from qat_recipes.models import RecurrentSpotter, ds_cnn


class _Causal(nn.Module):
    """A residual convolution over time, and a GRU."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.rnn = nn.Conv1d(16, 16, 3, dilation=2), nn.GRU(16, 16, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.rnn(x + self.conv(F.pad(x.mT, (4, 0))).relu().mT)[0]


_CASES = {
    "depth": lambda n: (ds_cnn(blocks=4 * n), (8, 1, 49, 10)),
    "depth, streaming": lambda n: (nn.Sequential(*(_Causal() for _ in range(2 * n))), (1, 16, 16)),
    "batch": lambda n: (ds_cnn(), (32 * n, 1, 49, 10)),
    "length": lambda n: (RecurrentSpotter("GRU"), (32, 1, 49 * n, 10)),
}


def run(device: torch.device) -> Iterator[dict[str, object]]:
    with tempfile.TemporaryDirectory() as folder:
        for name, make in _CASES.items():
            path, streams = Path(folder, "m.tflite"), name.endswith("streaming")
            usual, large = (_stages(*make(n), device, path, streams) for n in (1, 10))
            row: dict[str, object] = {"ten times the": name}
            for stage in usual:
                times = race({"usual": usual[stage][0], "large": large[stage][0]}, device, 5)
                memory = peak_bytes(*large[stage]) / peak_bytes(*usual[stage])
                row.update(
                    {stage: times.ratio("large", "usual"), f"{stage} memory": f"{memory:.1f}"}
                )
            yield row


def _stages(
    model: nn.Module, shape: tuple[int, ...], device: torch.device, path: Path, streams: bool
) -> dict[str, tuple[Work, nn.Module]]:
    x = torch.randn(shape, device=device)
    prepared = qat.prepare(copy.deepcopy(model.to(device)), x)
    return {
        "prepare": (lambda: qat.prepare(copy.deepcopy(model), x), model),
        "step": (training_step(prepared, lambda m: m(x).square().mean()), prepared),
        "export": (lambda: qat.export(prepared, path, x, streaming=streams), prepared),
    }
