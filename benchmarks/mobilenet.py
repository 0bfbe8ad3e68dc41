"""A small MobileNetV3 trained on CIFAR-10: float, calibrated, tuned and trained with quantization.

It needs torchvision, and CIFAR-10 as `{train,test}/{class}/*.jpg`. The last 5,000 of the shuffled
training images are held out, to choose settings on with `--validation`.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.io import ImageReadMode, decode_image
from torchvision.models.mobilenetv3 import InvertedResidualConfig, MobileNetV3

# Channels in, kernel, channels inside and out, squeeze-and-excitation, activation, stride.
BLOCKS = (
    (16, 3, 16, 16, True, "RE", 1),
    (16, 3, 32, 24, False, "RE", 2),
    (24, 3, 48, 24, False, "RE", 1),
    (24, 3, 72, 32, True, "HS", 2),
    (32, 3, 96, 32, True, "HS", 1),
    (32, 3, 96, 32, True, "HS", 1),
)
BATCH_SIZE, HELD_OUT, CALIBRATION_BATCHES = 64, 5000, 16
FLOAT_EPOCHS, FLOAT_RATE = 10, 1e-2
EXTRA_EPOCHS, EXTRA_RATE = 2, 1e-3


class Split(NamedTuple):
    images: Tensor  # uint8
    labels: Tensor


def cached(path: Path | None, make: Callable[[], Any]) -> Any:
    if path and path.exists():
        return torch.load(path)
    made = make()
    if path:
        torch.save(made, path)
    return made


def read_images(folder: Path) -> tuple[Tensor, Tensor]:
    classes, paths = sorted(folder.iterdir()), sorted(folder.glob("*/*.jpg"))
    order = torch.randperm(len(paths), generator=torch.Generator().manual_seed(0))
    images = torch.stack([decode_image(str(path), ImageReadMode.RGB) for path in paths])
    return images[order], torch.tensor([classes.index(path.parent) for path in paths])[order]


def load_splits(folder: Path, cache: Path | None) -> tuple[Split, Split, Split]:
    """Training, validation and test."""
    known, test = cached(
        cache and cache / "images.pt", lambda: [read_images(folder / n) for n in ("train", "test")]
    )
    return (
        Split(*(x[:-HELD_OUT] for x in known)),
        Split(*(x[-HELD_OUT:] for x in known)),
        Split(*test),
    )


def as_input(images: Tensor) -> Tensor:
    return (images.contiguous(memory_format=torch.channels_last) - 127.5) / 64


def training_batches(split: Split) -> Iterator[tuple[Tensor, Tensor]]:
    """One epoch. The images of a batch share a shift of up to two pixels, and half are mirrored."""
    order = torch.randperm(len(split.labels))
    for rows in order[: len(order) // BATCH_SIZE * BATCH_SIZE].split(BATCH_SIZE):
        images = split.images[rows].roll(torch.randint(-2, 3, (2,)).tolist(), (2, 3))
        images[::2] = images[::2].flip(3)
        yield as_input(images), split.labels[rows]


def make_model() -> nn.Module:
    blocks = [InvertedResidualConfig(*block, dilation=1, width_mult=1) for block in BLOCKS]
    model = MobileNetV3(blocks, last_channel=128, num_classes=10)
    return model.to(memory_format=torch.channels_last)


def fit(model: nn.Module, split: Split, epochs: int, rate: float, seed: int) -> nn.Module:
    """The same loop for float and for every quantized model."""
    torch.manual_seed(seed)
    steps = epochs * (len(split.labels) // BATCH_SIZE)
    optimizer = torch.optim.AdamW(model.train().parameters(), rate, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, steps, pct_start=0.1, cycle_momentum=False
    )
    for _ in range(epochs):
        for images, labels in training_batches(split):
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
    return model.eval()


def float_model(train: Split, seed: int, cache: Path | None) -> nn.Module:
    torch.manual_seed(seed)
    model = make_model()
    path = cache and cache / f"float-{seed}.pt"
    model.load_state_dict(
        cached(path, lambda: fit(model, train, FLOAT_EPOCHS, FLOAT_RATE, seed).state_dict())
    )
    return model.eval()
