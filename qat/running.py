"""`qat run`: train in float, fine-tune with quantization, export and verify."""

import copy
import inspect
import io
import json
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from qat.errors import QatError
from qat.exporting import ExportReport, export
from qat.files import write_atomically
from qat.recipe import FloatPhase, QatPhase, Recipe, import_callable
from qat.tflite.reader import read
from qat.tflite.runtime import Runtime
from qat.training import calibrate, freeze, prepare
from qat.verifying import verify

Loader = DataLoader[Any]


def run_recipe(
    recipe: Recipe, recipe_folder: Path, data_folder: Path | None, out: Path
) -> tuple[ExportReport, dict[str, float]]:
    """Leaves model.tflite, checkpoint.pt, results.json and TensorBoard logs in `out`."""
    if data_folder and not data_folder.is_dir():
        problem = (
            "is a file. Unpack it, or name its folder."
            if data_folder.exists()
            else "does not exist"
        )
        raise QatError(f"the data folder {data_folder} {problem}")
    device = _device(recipe.device)
    torch.manual_seed(recipe.seed)
    model = _call(recipe.model, recipe_folder, "model_args", **recipe.model_args)
    if not isinstance(model, nn.Module):
        raise QatError(f"{recipe.model} must return a torch.nn.Module")
    if next(model.parameters(), None) is None:
        raise QatError(f"the model from {recipe.model} has no parameters to train")
    splits = _call(recipe.data, recipe_folder, "data_args", data_folder, **recipe.data_args)
    train, validation, test = _loaders(splits, recipe)
    example = next(iter(test))[0][:1].to(device)
    # A refusal should come before the training, not after it.
    prepare(copy.deepcopy(model.to(device)), example, recipe.quantization)

    try:
        log = SummaryWriter(str(out / "logs"))
    except OSError as error:
        raise QatError(f"cannot write to {out}: {error.strerror}") from error
    with log:
        _fit(model, recipe.float, "float", train, validation, log)
        float_accuracy = _accuracy(_predictor(model), test)
        prepare(model, example, recipe.quantization)
        calibrate(model, train)
        _fit(model, recipe.qat, "qat", train, validation, log)

    checkpoint = io.BytesIO()
    torch.save(model.state_dict(), checkpoint)
    write_atomically(out / "checkpoint.pt", checkpoint.getvalue())
    report = export(model, out / "model.tflite", example)
    results = {
        "float_accuracy": float_accuracy,
        "qat_accuracy": _accuracy(_predictor(model), test),
        "file_accuracy": _accuracy(_file_predictor(report.path), test),
        "mismatches": verify(model, report.path, test).mismatches,
        "bytes": report.bytes,
    }
    write_atomically(out / "results.json", json.dumps(results, indent=2).encode() + b"\n")
    return report, results


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise QatError(f"cannot use device {name!r}: {error}") from error


def _call(path: str, folder: Path, key: str, /, *args: Any, **kwargs: Any) -> Any:
    function = import_callable(path, folder)
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise QatError(f"{key} do not fit {path}{inspect.signature(function)}: {error}") from error
    return function(*args, **kwargs)


def _loaders(splits: Any, recipe: Recipe) -> tuple[Loader, Loader | None, Loader]:
    if not (
        isinstance(splits, Mapping) and all(_has_items(splits.get(s)) for s in ("train", "test"))
    ):
        raise QatError(
            f"{recipe.data} must return a dict with 'train' and 'test' datasets, "
            "which can be indexed and are not empty"
        )
    item = splits["test"][0]
    if not isinstance(item, (tuple, list)) or len(item) != 2:
        raise QatError(f"each item of the datasets from {recipe.data} must be (input, label)")
    size, count = recipe.batch_size, len(splits["train"])
    return (
        # Batch norm cannot train on a last batch of one.
        DataLoader(
            splits["train"], size, shuffle=True, drop_last=count > size and count % size == 1
        ),
        DataLoader(splits["validation"], size) if _has_items(splits.get("validation")) else None,
        DataLoader(splits["test"], size),
    )


def _has_items(dataset: Any) -> bool:
    return (
        isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) and len(dataset) > 0
    )


def _fit(
    model: nn.Module,
    phase: FloatPhase,
    name: str,
    train: Loader,
    validation: Loader | None,
    log: SummaryWriter,
) -> None:
    steps, device = phase.epochs * len(train), next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters(), phase.lr, weight_decay=phase.weight_decay)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(steps, 1))
    with tqdm(total=steps, desc=name, unit="step", mininterval=0.5) as progress:
        for epoch in range(phase.epochs):
            if isinstance(phase, QatPhase) and epoch >= phase.epochs - phase.freeze_epochs:
                freeze(model)
            model.train()
            total = torch.zeros((), device=device)
            for x, labels in train:
                loss = F.cross_entropy(model(x.to(device)), labels.to(device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                total += loss.detach()
                progress.update()
            if not total.isfinite():
                raise QatError(f"the loss is not finite in epoch {epoch + 1}. Lower {name}.lr.")
            figures = {"loss": float(total) / len(train)}
            if validation:
                figures["validation_accuracy"] = _accuracy(_predictor(model), validation)
            progress.set_postfix(figures, refresh=False)
            for key, value in figures.items():
                log.add_scalar(f"{name}/{key}", value, epoch + 1)


def _predictor(model: nn.Module) -> Callable[[Tensor], Tensor]:
    device = next(model.eval().parameters()).device
    return lambda x: model(x.to(device)).cpu()


def _file_predictor(path: str) -> Callable[[Tensor], Tensor]:
    stored = read(path)
    runtime, (source,) = Runtime(stored.content), stored.subgraphs[0].inputs

    def predict(x: Tensor) -> Tensor:
        x = source.q.quantize(x) if source.quantization else x
        return torch.cat([runtime([row[None]])[0] for row in x])

    return predict


@torch.no_grad()
def _accuracy(predict: Callable[[Tensor], Tensor], loader: Loader) -> float:
    hits = torch.cat([(predict(x).argmax(1) == labels).flatten() for x, labels in loader])
    return int(hits.sum()) / len(hits)
