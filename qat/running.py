"""`qat run`: train in float, fine-tune with quantization, export and verify."""

import copy
import inspect
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from qat.batches import as_arguments
from qat.errors import QatError
from qat.export_report import ExportReport
from qat.exporting import export
from qat.feeding import Feeder
from qat.files import write_atomically
from qat.plan.install import prepared_state
from qat.recipe import FloatPhase, QatPhase, Recipe, import_callable
from qat.streaming import find_timeline
from qat.tasks import TASKS, Classification, Loaders, make_loaders, predictions
from qat.tflite.reader import read
from qat.tflite.runtime import open_on
from qat.training import calibrate, freeze, prepare
from qat.verifying import verify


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
    task, loaders = TASKS[recipe.task], make_loaders(splits, recipe)
    example, test = torch.as_tensor(splits["test"][0][0], device=device)[None], loaders.test
    # A refusal should come before the training, not after it.
    trial = prepare(copy.deepcopy(model.to(device)), example, recipe.quantization)
    if recipe.streaming:
        find_timeline(prepared_state(trial), as_arguments(example))

    try:
        log = SummaryWriter(str(out / "logs"))
    except OSError as error:
        raise QatError(f"cannot write to {out}: {error.strerror}") from error
    with log:
        _fit(model, task, recipe.float, "float", loaders, log)
        found = {"float": predictions(_predictor(model.eval(), task), test)}
        prepare(model, example, recipe.quantization)
        calibrate(model, (x for x, _ in loaders.train))
        _fit(model, task, recipe.qat, "qat", loaders, log)

    checkpoint = io.BytesIO()
    torch.save(model.state_dict(), checkpoint)
    write_atomically(out / "checkpoint.pt", checkpoint.getvalue())
    example = example if recipe.streaming else next(iter(test))[0][:1]
    report = export(model, out / "model.tflite", example, streaming=recipe.streaming)
    exact, _ = found["qat"] = predictions(_predictor(model.eval(), task), test)
    found["file"] = predictions(_file_predictor(report), test)
    scores = {name: task.scores(*pair) for name, pair in found.items()}
    results = {f"{name}_{key}": scores[name][key] for key in scores["float"] for name in scores}
    results.update(mismatches=verify(model, report.path, (x for x, _ in test)).mismatches)
    results.update(bytes=report.bytes)

    freeze(model)
    model.eval().training = True  # the arithmetic of train(), with no dropout
    simulated, _ = predictions(_predictor(model, task), test)
    results.update(train_eval_gap=float((simulated - exact).norm() / exact.norm()))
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


def _fit(
    model: nn.Module,
    task: Classification,
    phase: FloatPhase,
    name: str,
    loaders: Loaders,
    log: SummaryWriter,
) -> None:
    train, validation, _ = loaders
    steps, device = phase.epochs * len(train), next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters(), phase.lr, weight_decay=phase.weight_decay)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(steps, 1))
    with tqdm(total=steps, desc=name, unit="step", mininterval=0.5) as progress:
        for epoch in range(phase.epochs):
            if isinstance(phase, QatPhase) and epoch >= phase.epochs - phase.freeze_epochs:
                freeze(model)
            model.train()
            total, state = torch.zeros((), device=device), None
            for x, labels in train:
                logits, state = task.forward(model, x.to(device), state)
                loss = task.loss(logits, labels.to(device))
                optimizer.zero_grad()
                loss.backward()
                if phase.clip_norm:
                    nn.utils.clip_grad_norm_(model.parameters(), phase.clip_norm)
                optimizer.step()
                schedule.step()
                total += loss.detach()
                progress.update()
            if not total.isfinite():
                raise QatError(f"the loss is not finite in epoch {epoch + 1}. Lower {name}.lr.")
            figures = {"loss": float(total) / len(train)}
            if validation:
                scores = task.scores(*predictions(_predictor(model.eval(), task), validation))
                figures.update({f"validation_{key}": value for key, value in scores.items()})
            progress.set_postfix(figures, refresh=False)
            for key, value in figures.items():
                log.add_scalar(f"{name}/{key}", value, epoch + 1)


def _predictor(model: nn.Module, task: Classification) -> Callable[[Tensor], Tensor]:
    device = next(model.parameters()).device
    return lambda x: task.forward(model, x.to(device))[0].cpu()


def _file_predictor(report: ExportReport) -> Callable[[Tensor], Tensor]:
    stored = read(report.path)
    runtime, feeder = (
        open_on(report.target, stored.content),
        Feeder(stored.graph(), stored.metadata),
    )
    output = feeder.outputs[0]

    def predict(x: Tensor) -> Tensor:
        y = torch.cat([feeder.call(runtime, piece)[0] for piece in feeder.split([x], [0])])
        return output.q.dequantize(y) if output.quantization else y

    return predict
