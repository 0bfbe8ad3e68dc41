"""Pretrained models after `calibrate` and after `tune`, on data that neither has seen.

python -m benchmarks.pretrained --images imagenet-samples --sentences sst2
"""

import argparse
import copy
import csv
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import qat

_MEAN, _STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
_TOKENS = 48


class Task(NamedTuple):
    model: nn.Module
    tuning: list[Any]  # batches
    held_out: list[Any]
    read: Callable[[Any, Any], Tensor]  # what is scored, from a batch and the model's result
    labels: Tensor | None  # with none, the score is the mean cosine to float


def _images(folder: Path, numbers: range) -> list[Tensor]:
    files = (Image.open(folder / f"{number:03}.jpg").convert("RGB") for number in numbers)
    pixels = torch.from_numpy(np.stack([np.asarray(file) for file in files]))
    return list(((pixels / 255 - _MEAN) / _STD).permute(0, 3, 1, 2).contiguous().split(20))


def resnet18(options: argparse.Namespace) -> Task:
    import timm

    tuning, held_out = range(0, 1000, 10), range(1, 1000, 2)
    batches = (_images(options.images, numbers) for numbers in (tuning, held_out))
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return Task(model, *batches, lambda _, y: y, torch.tensor(held_out))


def dinov2(options: argparse.Namespace) -> Task:
    from transformers import AutoModel

    batches = (_images(options.images, n) for n in (range(0, 1000, 16), range(1, 1000, 10)))
    model = AutoModel.from_pretrained("facebook/dinov2-small")
    return Task(model, *batches, lambda _, y: y.pooler_output, None)


def _sentences(name: str, file: Path, count: int) -> tuple[list[dict[str, Tensor]], Tensor]:
    from transformers import AutoTokenizer

    with file.open(encoding="utf-8") as lines:
        texts, labels = zip(*list(csv.reader(lines, delimiter="\t"))[:count], strict=True)
    options = {"padding": "max_length", "truncation": True, "max_length": _TOKENS}
    tokens = AutoTokenizer.from_pretrained(name)(list(texts), return_tensors="pt", **options)
    columns = tokens["input_ids"].split(16), tokens["attention_mask"].split(16)
    batches = [{"input_ids": x, "attention_mask": mask} for x, mask in zip(*columns, strict=True)]
    return batches, torch.tensor(list(map(int, labels)))


def minilm(options: argparse.Namespace) -> Task:
    from transformers import AutoModel

    name = "sentence-transformers/all-MiniLM-L6-v2"
    batches = (_sentences(name, options.sentences / f, 256)[0] for f in ("train.tsv", "dev.tsv"))

    def pooled(batch: dict[str, Tensor], y: Any) -> Tensor:
        return (y.last_hidden_state * batch["attention_mask"][..., None]).sum(1)

    return Task(AutoModel.from_pretrained(name, add_pooling_layer=False), *batches, pooled, None)


def distilbert(options: argparse.Namespace) -> Task:
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tuning, _ = _sentences(name, options.sentences / "train.tsv", 256)
    held_out, labels = _sentences(name, options.sentences / "dev.tsv", 872)
    model = AutoModelForSequenceClassification.from_pretrained(name)
    return Task(model, tuning, held_out, lambda _, y: y.logits, labels)


CASES = {
    "resnet18-int4": (resnet18, "int4"),
    "minilm": (minilm, "int8"),
    "dinov2": (dinov2, "int8"),
    "distilbert": (distilbert, "int8"),
    "distilbert-int4": (distilbert, "int4"),
}


@torch.no_grad()
def _outputs(task: Task, model: nn.Module) -> Tensor:
    results = (task.read(b, model(**b) if isinstance(b, dict) else model(b)) for b in task.held_out)
    return torch.cat(list(results))


def _score(task: Task, found: Tensor, real: Tensor) -> str:
    if task.labels is None:
        return f"{F.cosine_similarity(found, real).mean():.4f}"
    return f"{100 * (found.argmax(1) == task.labels).float().mean():.1f}"


def measure(name: str, options: argparse.Namespace) -> None:
    make, weights = CASES[name]
    task = make(options)
    real = _outputs(task, task.model.eval())
    model = qat.prepare(copy.deepcopy(task.model), config=qat.Config(weights=weights))
    qat.calibrate(model, task.tuning, check=False)
    calibrated, start = _outputs(task, model), time.process_time()
    report = qat.tune(model, task.tuning, progress=False)
    print(f"{name}: {report}, in {time.process_time() - start:.0f} s of processor time")
    scores = (_score(task, y, real) for y in (real, calibrated, _outputs(task, model)))
    print("  float {}, calibrated {}, tuned {}".format(*scores), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        file = qat.export(model, Path(folder, "model.tflite"))
    print(f"  {file.bytes:,} bytes, {file.mismatches} mismatches with eval()", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretrained")
    parser.add_argument(
        "--images", type=Path, help="one for each ImageNet class, as 000.jpg and on"
    )
    parser.add_argument("--sentences", type=Path, help="SST-2, as train.tsv and dev.tsv")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", qat.QatWarning)
    for case in arguments.only:
        measure(case, arguments)
