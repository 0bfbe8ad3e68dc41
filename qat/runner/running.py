"""`qat run`: train in float, fine-tune with quantization, export and verify."""

import copy
import inspect
import io
import json
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from qat.batches import as_arguments
from qat.checks.signal import check_signal
from qat.deploy.export_report import ExportReport
from qat.deploy.exporting import export
from qat.deploy.streaming import find_timeline
from qat.deploy.variable_feeding import feeder_for
from qat.deploy.verifying import verify
from qat.diagnosis.reporting import report
from qat.errors import QatError, QatWarning
from qat.files import write_atomically
from qat.model.install import prepared_state
from qat.runner.fitting import Trainer
from qat.runner.items import check_split, collate
from qat.runner.progress import Progress, identify, keeping_random_state, seed_all
from qat.runner.ranks import joined
from qat.runner.recipe import QatPhase, Recipe, import_callable
from qat.runner.tasks import TASKS, Loaders, make_loaders, predictions
from qat.targets import TARGETS
from qat.tflite.reader import read
from qat.tflite.runtime import open_on
from qat.training import calibrate, freeze, prepare
from qat.tuning.tuning import TuneReport, tune_alone

CALIBRATION_BATCHES = 100
_REPORTED_BATCHES = 8


def run_recipe(
    recipe: Recipe, recipe_folder: Path, data_folder: Path | None, out: Path
) -> tuple[ExportReport, dict[str, float]] | None:
    """Leaves model.tflite, checkpoint.pt, results.json, report.html and logs in `out`.

    Under `torchrun`, the first rank does that, and the others return None.
    """
    if data_folder and not data_folder.is_dir():
        problem = (
            "is a file. Unpack it, or name its folder."
            if data_folder.exists()
            else "does not exist"
        )
        raise QatError(f"the data folder {data_folder} {problem}")
    with joined(_device(recipe.device)) as ranks:
        seed_all(recipe.seed)
        model = make_model(recipe, recipe_folder).to(ranks.device)
        splits = load_data(recipe, recipe_folder, data_folder)
        dtype = next(model.parameters()).dtype
        loaders = make_loaders(splits, recipe, ranks, dtype)
        example = _example(splits, dtype).to(ranks.device)
        with keeping_random_state(ranks.device):
            _check_data(recipe, model, example, splits, loaders)
        # A refusal should come before the training, not after it.
        trial = prepare(copy.deepcopy(model), example, recipe.quantization)
        if recipe.internal_states and not recipe.streaming:
            raise QatError("internal_states needs streaming: true")
        if recipe.streaming:
            calibrate(trial, [example], check=False)
            find_timeline(prepared_state(trial), as_arguments(example))
        if not ranks.is_first:  # for dropout and augmentation of its own
            seed_all((recipe.seed + ranks.own) % 2**64)
        progress = Progress(out / "progress.pt", identify(recipe, model, splits, ranks), ranks)
        try:
            writer = SummaryWriter(str(out / "logs")) if ranks.is_first else None
        except OSError as error:
            raise QatError(f"cannot write to {out}: {error.strerror}") from error
        trainer = Trainer(TASKS[recipe.task], loaders, ranks, progress, writer)
        with writer or nullcontext():
            _train(recipe, model, example, trainer, progress)
    if not ranks.is_first:
        return None
    outcome = _finish(recipe, model, trainer, progress.float_scores, out)
    progress.remove()
    return outcome


def make_model(recipe: Recipe, recipe_folder: Path) -> nn.Module:
    model = _call(recipe.model, recipe_folder, "model_args", **recipe.model_args)
    if not isinstance(model, nn.Module):
        raise QatError(f"{recipe.model} must return a torch.nn.Module")
    if next(model.parameters(), None) is None:
        raise QatError(f"the model from {recipe.model} has no parameters to train")
    return model


def load_data(recipe: Recipe, recipe_folder: Path, data_folder: Path | None) -> Any:
    return _call(recipe.data, recipe_folder, "data_args", data_folder, **recipe.data_args)


def _example(splits: Any, dtype: torch.dtype) -> Tensor:
    item = splits["test"][0]
    try:
        return collate([item], dtype)[0]
    except QatError as error:
        raise QatError(f"item 0 of the test split: {error}") from error


def _check_data(
    recipe: Recipe, model: nn.Module, example: Tensor, splits: Any, loaders: Loaders
) -> None:
    task, dtype = TASKS[recipe.task], next(model.parameters()).dtype
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            logits, _ = task.forward(copy.deepcopy(model).eval(), example)
    except QatError:
        raise
    except Exception as error:  # the user's own code, in float
        raise QatError(
            f"the model from {recipe.model} fails on a batch of {example.dtype} with shape "
            f"{list(example.shape)} from {recipe.data}: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(logits, Tensor) or logits.dim() < 2:
        raise QatError(f"the model from {recipe.model} must return logits, one for each class")
    for name, loader in loaders._asdict().items():
        if loader:
            check_split(splits[name], name, dtype, logits, task.class_axis)


def _train(
    recipe: Recipe, model: nn.Module, example: Tensor, trainer: Trainer, progress: Progress
) -> None:
    if (notice := progress.read()) and trainer.ranks.is_first:
        print(f"qat: {notice}", file=sys.stderr)
    is_past_float = progress.phase == "qat"
    if not is_past_float:
        trainer.fit(model, recipe.float)
        if trainer.ranks.is_first:
            progress.float_scores = trainer.scores(model, trainer.loaders.test)
    teacher = copy.deepcopy(model) if recipe.qat.distillation else None
    prepare(model, example, recipe.quantization)
    if not is_past_float:
        batches = (x for x, _ in islice(trainer.batches(0), CALIBRATION_BATCHES))
        if recipe.qat.tune:
            if trainer.ranks.is_first:
                print(f"qat: {tune_for(recipe.qat, model, batches)}", file=sys.stderr)
            trainer.ranks.share_state(model)
        else:
            calibrate(model, batches)
    trainer.fit(model, recipe.qat, teacher)


def tune_for(
    phase: QatPhase, model: nn.Module, batches: Iterable[Tensor], progress: bool = True
) -> TuneReport:
    """With the warnings of `calibrate`, which should come before the training."""
    tuned = tune_alone(model, batches, phase.tune_snr_db, progress)
    prepared = prepared_state(model)
    for message in check_signal(prepared, prepared.observed.recent.calls, None).warnings:
        warnings.warn(message, QatWarning, stacklevel=2)
    return tuned


def _finish(
    recipe: Recipe, model: nn.Module, trainer: Trainer, float_scores: dict[str, float], out: Path
) -> tuple[ExportReport, dict[str, float]]:
    task, test = trainer.task, trainer.loaders.test
    checkpoint = io.BytesIO()
    torch.save(model.state_dict(), checkpoint)
    write_atomically(out / "checkpoint.pt", checkpoint.getvalue())

    example = next(iter(test))[0][:1]
    exported = export(
        model,
        out / "model.tflite",
        example,
        streaming=recipe.streaming,
        internal_states=recipe.internal_states,
    )
    exact, labels = predictions(trainer.predictor(model.eval()), test)
    scores = {
        "float": float_scores,
        "qat": task.scores(exact, labels),
        "file": task.scores(*predictions(file_predictor(exported), test)),
    }
    results = {f"{name}_{key}": scores[name][key] for key in scores["float"] for name in scores}
    results.update(mismatches=verify(model, exported.path, (x for x, _ in test)).mismatches)
    results.update(bytes=exported.bytes)

    freeze(model)
    model.eval().training = True  # the arithmetic of train(), with no dropout
    simulated, _ = predictions(trainer.predictor(model), test)
    results.update(train_eval_gap=float((simulated - exact).norm() / exact.norm()))
    write_atomically(out / "results.json", json.dumps(results, indent=2).encode() + b"\n")
    batches = (x for x, _ in islice(trainer.loaders.validation or test, _REPORTED_BATCHES))
    page = out / "report.html"
    report(model, page, batches, logs=out / "logs", exported=exported.path, results=results)
    return exported, results


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=name)
        return torch.device(name)
    except (RuntimeError, AssertionError) as error:
        raise QatError(f"cannot use device {name!r}: {error}") from error


def _call(path: str, folder: Path, key: str, /, *args: Any, **kwargs: Any) -> Any:
    function = import_callable(path, folder)
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise QatError(f"{key} do not fit {path}{inspect.signature(function)}: {error}") from error
    return function(*args, **kwargs)


def file_predictor(exported: ExportReport) -> Callable[[Tensor], Tensor]:
    stored = read(exported.path)
    target = TARGETS[exported.target]
    runtime = open_on(target, stored.content)
    feeder = feeder_for(stored.graph(target), stored.metadata, target)
    output = feeder.outputs[0]

    def predict(x: Tensor) -> Tensor:
        y = torch.cat([feeder.call(runtime, piece)[0] for piece in feeder.split([x], [0])])
        return output.q.dequantize(y) if output.quantization else y

    return predict
