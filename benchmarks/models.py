"""Whole models: a training step, `eval()` and peak memory, as multiples of the float model's."""

import copy
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import mobilenet_v2, resnet18

import qat
from benchmarks.harness import (
    gpu_columns,
    graphed_steps,
    inference,
    peak_bytes,
    race,
    training_step,
)
from benchmarks.peers import HAS_BREVITAS, with_brevitas, with_torch_ao
from qat_recipes.models import ds_cnn


class Block(nn.Module):
    """Spelled out, since the peers do not look inside `nn.TransformerEncoderLayer`."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.first(x)
        heads = (
            f(y).unflatten(2, (4, -1)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        y = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.out(y))
        return x + self.dropout(self.mlp(self.second(x)))


def transformer() -> nn.Module:
    return nn.Sequential(*(Block() for _ in range(4)), nn.Flatten(), nn.Linear(64 * 128, 10))


# With the shape of an input on the CPU. A GPU gets batches eight times as large.
MODELS = {
    "DS-CNN": (ds_cnn, (32, 1, 49, 10)),
    "ResNet-18": (resnet18, (8, 3, 112, 112)),
    "MobileNetV2": (mobilenet_v2, (8, 3, 112, 112)),
    "Transformer": (transformer, (16, 64, 128)),
}


def run(device: torch.device) -> Iterator[dict[str, object]]:
    for name, (make, (batch, *shape)) in MODELS.items():
        x = torch.randn(batch if device.type == "cpu" else 8 * batch, *shape, device=device)
        yield {"model": name, **_compare(make().to(device), x)}


def _compare(model: nn.Module, x: Tensor) -> dict[str, object]:
    labels, frozen = torch.randint(10, x.shape[:1], device=x.device), copy.deepcopy(model)
    qat.prepare(frozen)(x)
    qat.freeze(frozen)
    models = {
        "float": model,
        "ours": qat.prepare(copy.deepcopy(model)),
        "torch.ao": with_torch_ao(model, x),
        **({"Brevitas": with_brevitas(model, x)} if HAS_BREVITAS else {}),
    }
    if x.dim() == 4:
        last = copy.deepcopy(model).to(memory_format=torch.channels_last)
        models.update({"channels last": last, "frozen": frozen})

    def loss(each: nn.Module) -> Tensor:
        return F.cross_entropy(each(x), labels)

    work = {name: training_step(each, loss) for name, each in models.items()}
    work.update(graphed_steps(models, loss))
    times = race(
        {**work, "eval": inference(frozen, x), "float eval": inference(model, x)}, x.device
    )
    ours, plain = (peak_bytes(work[name], models[name]) for name in ("ours", "float"))
    return {
        "step": times.ratio("ours", "float"),
        "step / channels-last": times.ratio("ours", "channels last"),
        "frozen": times.ratio("frozen", "float"),
        "torch.ao": times.ratio("torch.ao", "float"),
        "Brevitas": times.ratio("Brevitas", "float"),
        "eval": times.ratio("eval", "float eval"),
        "memory": f"{ours / plain:.2f}",
        **gpu_columns(times),
    }
