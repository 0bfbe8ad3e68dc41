"""`qat run`: train in float, fine-tune with quantization, export and verify."""

import copy
import inspect
import io
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from qat.batches import as_arguments
from qat.errors import QatError
from qat.export_report import ExportReport
from qat.exporting import export
from qat.feeding import Feeder
from qat.files import write_atomically
from qat.plan.install import prepared_state
from qat.progress import Progress, identify, seed_all
from qat.ranks import Ranks, joined
from qat.recipe import FloatPhase, QatPhase, Recipe, import_callable
from qat.streaming import find_timeline
from qat.tasks import TASKS, Classification, Loader, Loaders, make_loaders, predictions
from qat.tflite.reader import read
from qat.tflite.runtime import open_on
from qat.training import calibrate, freeze, prepare
from qat.verifying import verify


@dataclass
class _Run:
    recipe: Recipe
    model: nn.Module
    task: Classification
    loaders: Loaders
    example: Tensor
    ranks: Ranks
    progress: Progress


def run_recipe(
    recipe: Recipe, recipe_folder: Path, data_folder: Path | None, out: Path
) -> tuple[ExportReport, dict[str, float]] | None:
    """Leaves model.tflite, checkpoint.pt, results.json and TensorBoard logs in `out`.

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
        run = _set_up(recipe, recipe_folder, data_folder, out, ranks)
        try:
            log = SummaryWriter(str(out / "logs")) if ranks.is_first else None
        except OSError as error:
            raise QatError(f"cannot write to {out}: {error.strerror}") from error
        with log or nullcontext():
            _train(run, log)
    if not ranks.is_first:
        return None
    outcome = _finish(run, out)
    run.progress.remove()
    return outcome


def _set_up(
    recipe: Recipe, recipe_folder: Path, data_folder: Path | None, out: Path, ranks: Ranks
) -> _Run:
    device = ranks.device
    seed_all(recipe.seed)
    model = _call(recipe.model, recipe_folder, "model_args", **recipe.model_args)
    if not isinstance(model, nn.Module):
        raise QatError(f"{recipe.model} must return a torch.nn.Module")
    if next(model.parameters(), None) is None:
        raise QatError(f"the model from {recipe.model} has no parameters to train")
    splits = _call(recipe.data, recipe_folder, "data_args", data_folder, **recipe.data_args)
    task, loaders = TASKS[recipe.task], make_loaders(splits, recipe, ranks)
    example = torch.as_tensor(splits["test"][0][0], device=device)[None]
    # A refusal should come before the training, not after it.
    trial = prepare(copy.deepcopy(model.to(device)), example, recipe.quantization)
    if recipe.streaming:
        find_timeline(prepared_state(trial), as_arguments(example))
    if not ranks.is_first:  # for dropout and augmentation of its own
        seed_all((recipe.seed + ranks.own) % 2**64)
    progress = Progress(out / "progress.pt", identify(recipe, model, splits, ranks), ranks)
    return _Run(recipe, model, task, loaders, example, ranks, progress)


def _train(run: _Run, log: SummaryWriter | None) -> None:
    model, progress = run.model, run.progress
    if (notice := progress.read()) and run.ranks.is_first:
        print(f"qat: {notice}", file=sys.stderr)
    wrapped, is_past_float = run.ranks.wrap(model), progress.phase == "qat"
    if not is_past_float:
        _fit(run, wrapped, run.recipe.float, "float", log)
        if run.ranks.is_first:
            found = predictions(_predictor(model.eval(), run.task), run.loaders.test)
            progress.float_scores = run.task.scores(*found)
    prepare(model, run.example, run.recipe.quantization)
    if not is_past_float:
        calibrate(model, (x for x, _ in _in_epoch(run.loaders.train, 0)))
    _fit(run, wrapped, run.recipe.qat, "qat", log)


def _finish(run: _Run, out: Path) -> tuple[ExportReport, dict[str, float]]:
    recipe, model, task, test = run.recipe, run.model, run.task, run.loaders.test
    checkpoint = io.BytesIO()
    torch.save(model.state_dict(), checkpoint)
    write_atomically(out / "checkpoint.pt", checkpoint.getvalue())
    example = run.example if recipe.streaming else next(iter(test))[0][:1]
    report = export(model, out / "model.tflite", example, streaming=recipe.streaming)
    exact, labels = predictions(_predictor(model.eval(), task), test)
    scores = {
        "float": run.progress.float_scores,
        "qat": task.scores(exact, labels),
        "file": task.scores(*predictions(_file_predictor(report), test)),
    }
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


def _fit(
    run: _Run, wrapped: nn.Module, phase: FloatPhase, name: str, log: SummaryWriter | None
) -> None:
    model, task, ranks, (train, validation, _) = run.model, run.task, run.ranks, run.loaders
    steps, device = phase.epochs * len(train), ranks.device
    optimizer = torch.optim.AdamW(model.parameters(), phase.lr, weight_decay=phase.weight_decay)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(steps, 1))
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    done = run.progress.restore(name, parts)
    with tqdm(
        total=steps,
        initial=done * len(train),
        desc=name,
        unit="step",
        mininterval=0.5,
        disable=not ranks.is_first,
    ) as bar:
        for epoch in range(done, phase.epochs):
            if isinstance(phase, QatPhase) and epoch >= phase.epochs - phase.freeze_epochs:
                freeze(model)
            wrapped.train()
            total, state = torch.zeros((), device=device), None
            for x, labels in _in_epoch(train, epoch):
                logits, state = task.forward(wrapped, x.to(device), state)
                loss = task.loss(logits, labels.to(device))
                optimizer.zero_grad()
                loss.backward()
                if phase.clip_norm:
                    nn.utils.clip_grad_norm_(model.parameters(), phase.clip_norm)
                optimizer.step()
                schedule.step()
                total += loss.detach()
                bar.update()
            total = ranks.mean(total)
            if not total.isfinite():
                raise QatError(f"the loss is not finite in epoch {epoch + 1}. Lower {name}.lr.")
            ranks.share_buffers(model)  # so that the first rank's model is everyone's
            if log is not None:
                figures = {"loss": float(total) / len(train)}
                if validation:
                    scores = task.scores(*predictions(_predictor(model.eval(), task), validation))
                    figures.update({f"validation_{key}": value for key, value in scores.items()})
                bar.set_postfix(figures, refresh=False)
                for key, value in figures.items():
                    log.add_scalar(f"{name}/{key}", value, epoch + 1)
                log.flush()
            run.progress.save(name, epoch + 1, parts)


def _in_epoch(loader: Loader, epoch: int) -> Loader:
    if isinstance(loader.sampler, DistributedSampler):
        loader.sampler.set_epoch(epoch)
    return loader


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
