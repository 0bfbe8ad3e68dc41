"""A small MobileNetV3 trained on CIFAR-10: float, calibrated, tuned and trained with quantization.

It needs torchvision, and CIFAR-10 as `{train,test}/{class}/*.jpg`. The last 5,000 of the shuffled
training images are held out, to choose settings on with `--validation`.
"""

import argparse
import copy
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn
from torchvision.io import ImageReadMode, decode_image
from torchvision.models.mobilenetv3 import InvertedResidualConfig, MobileNetV3

import qat
from qat.runner.running import file_predictor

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
EXTRA_EPOCHS, EXTRA_RATE = 1, 1e-3
TEST_BATCH = 100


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


@torch.no_grad()
def outputs(predict: Callable[[Tensor], Tensor], split: Split) -> Tensor:
    return torch.cat([predict(as_input(images)) for images in split.images.split(TEST_BATCH)])


def accuracy(logits: Tensor, split: Split) -> float:
    return 100 * float((logits.argmax(1) == split.labels).float().mean())


def verified_accuracy(model: nn.Module, split: Split, verified: int) -> float:
    """The file must give what `eval()` does, on the first `verified` images."""
    with tempfile.TemporaryDirectory() as folder:
        example = as_input(split.images[:1])
        report = qat.export(model.eval(), Path(folder, "model.tflite"), example)
        found = outputs(file_predictor(report), Split(*(x[:verified] for x in split)))
    logits = outputs(model, split)
    assert found.equal(logits[:verified]), "the file differs from eval()"
    return accuracy(logits, split)


def results(
    train: Split, test: Split, seed: int, options: argparse.Namespace
) -> Iterator[tuple[str, float]]:
    original = float_model(train, seed, options.cache)
    yield "float, before the extra epochs", accuracy(outputs(original, test), test)
    longer = fit(copy.deepcopy(original), train, EXTRA_EPOCHS, EXTRA_RATE, seed)
    yield "float", accuracy(outputs(longer, test), test)
    torch.manual_seed(seed)
    batches = [images for images, _ in islice(training_batches(train), CALIBRATION_BATCHES)]
    for bits in options.bits:
        config = qat.Config(weights=f"int{bits}", range_estimator=options.estimator)
        model = qat.prepare(copy.deepcopy(original), batches[0], config)
        qat.calibrate(model, batches, check=False)
        yield f"int{bits}, calibrated", verified_accuracy(model, test, options.verified)
        qat.tune(model, batches, snr_db=0, progress=False)  # every activation stays in int8
        yield f"int{bits}, tuned", verified_accuracy(model, test, options.verified)
        fit(model, train, EXTRA_EPOCHS, EXTRA_RATE, seed)
        yield f"int{bits}, QAT", verified_accuracy(model, test, options.verified)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mobilenet", description=__doc__)
    parser.add_argument("data", type=Path, help="CIFAR-10's folder")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--bits", type=int, nargs="+", default=[8, 4], help="of the weights")
    parser.add_argument("--estimator", default="ema", help="of ranges")
    parser.add_argument("--cache", type=Path, help="a folder that keeps images and float models")
    parser.add_argument("--verified", type=int, default=10_000, help="images that run on LiteRT")
    parser.add_argument("--validation", action="store_true", help="in place of the test split")
    options = parser.parse_args()
    train, validation, test = load_splits(options.data, options.cache)
    columns = defaultdict(list)
    for seed in options.seeds:
        for name, found in results(
            train, validation if options.validation else test, seed, options
        ):
            print(f"seed {seed}, {name}: {found:.2f}", flush=True)
            columns[name].append(found)
    rows = [
        (name, statistics.mean(found), statistics.stdev(found) if len(found) > 1 else None)
        for name, found in columns.items()
    ]
    print(tabulate(rows, ["", "Accuracy", "Deviation"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
