"""Accuracy of the exported files at each precision, as the mean and deviation of three seeds.

With `--estimators`, it compares the range estimators instead, on the validation splits.
"""

import argparse
import copy
import dataclasses
import statistics
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import torch
from tabulate import tabulate
from torch import nn

import qat
from qat.runner.fitting import Trainer
from qat.runner.progress import seed_all
from qat.runner.recipe import FloatPhase, Recipe, find_recipe, load_recipe
from qat.runner.running import CALIBRATION_BATCHES, file_predictor, load_data, make_model, tune_for
from qat.runner.tasks import TASKS, make_loaders, predictions

RECIPES = "fashion_resnet", "kws_dscnn", "kws_lstm", "kws_gru"
ESTIMATORS = "ema", "minmax", "percentile", "mse", "learned"
SEARCH_BUDGET = 1.25  # times the bytes of uniform int4
Results = dict[str, tuple[float, float]]  # by column: the accuracy, and the bytes or the loss


class Experiment:
    """One seed of one recipe. Every column starts from the same float model."""

    def __init__(self, name: str, seed: int, data: Path, cache: Path | None) -> None:
        self.name, self.seed, folder = name, seed, find_recipe(name).parent
        recipe = self.recipe("")
        seed_all(seed)
        self.model = make_model(recipe, folder)
        self.loaders = make_loaders(load_data(recipe, folder, data), recipe)
        self.trainer = Trainer(TASKS[recipe.task], self.loaders)
        self.example = next(iter(self.loaders.test))[0][:1]
        saved = cache and cache / f"{name}-{seed}.pt"
        if saved and saved.exists():
            self.model.load_state_dict(torch.load(saved))
        else:
            self.trainer.fit(self.model, recipe.float)
            if saved:
                torch.save(self.model.state_dict(), saved)

    def recipe(self, suffix: str) -> Recipe:
        return load_recipe(find_recipe(self.name + suffix))

    def batches(self, count: int) -> list[torch.Tensor]:
        seed_all(self.seed)
        return [x for x, _ in islice(self.loaders.train, count)]

    def calibrated(self, config: qat.Config) -> nn.Module:
        model = qat.prepare(copy.deepcopy(self.model), self.example, config)
        qat.calibrate(model, self.batches(CALIBRATION_BATCHES))
        return model

    def tuned(self, recipe: Recipe) -> nn.Module:
        model = qat.prepare(copy.deepcopy(self.model), self.example, recipe.quantization)
        tune_for(recipe.qat, model, self.batches(CALIBRATION_BATCHES), progress=False)
        return model

    def trained(self, model: nn.Module, recipe: Recipe) -> nn.Module:
        self.trainer.fit(model, recipe.qat, self.model if recipe.qat.distillation else None)
        return model

    def on_the_runtime(self, model: nn.Module) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as folder:
            path, streaming = Path(folder, "model.tflite"), self.recipe("").streaming
            report = qat.export(model, path, self.example, streaming=streaming)
            found = predictions(file_predictor(report), self.loaders.test)
        if any(tensor.scale for tensor in report.outputs):
            expected, _ = predictions(self.trainer.predictor(model.eval()), self.loaders.test)
            assert found[0].equal(expected), "the file differs from eval()"
        return self.trainer.task.scores(*found)["accuracy"], report.bytes

    def on_validation(self, model: nn.Module) -> tuple[float, float]:
        found = predictions(self.trainer.predictor(model.eval()), self.loaders.validation)
        return self.trainer.task.scores(*found)["accuracy"], float(self.trainer.task.loss(*found))

    def precisions(self) -> Results:
        plain, narrow, wide = map(self.recipe, ("", "_int4", "_16x8"))
        assert plain.qat.epochs == narrow.qat.epochs == wide.qat.epochs
        model, keys = copy.deepcopy(self.model), dataclasses.asdict(FloatPhase())
        seed_all(self.seed)
        self.trainer.fit(model, FloatPhase(**{key: getattr(plain.qat, key) for key in keys}))
        in_float = qat.Config(target="xnnpack", rules=[qat.Rule("*", quantize=False)])
        results = {"float": self.on_the_runtime(qat.prepare(model, self.example, in_float))}
        columns = {"int8": plain, "int4": narrow, "16x8": wide}
        for label, recipe in columns.items():
            model = self.tuned(recipe)
            if label != "16x8":
                results[f"PTQ {label}"] = self.on_the_runtime(self.calibrated(recipe.quantization))
                results[f"tune {label}"] = self.on_the_runtime(model)
            seed_all(self.seed)
            results[f"QAT {label}"] = self.on_the_runtime(self.trained(model, recipe))
        if self.name == RECIPES[0]:
            budget = int(SEARCH_BUDGET * results["QAT int4"][1])
            config = qat.search(
                self.model, self.batches(8), max_bytes=budget, config=narrow.quantization
            )
            results["PTQ search"] = self.on_the_runtime(model := self.calibrated(config))
            results["QAT search"] = self.on_the_runtime(self.trained(model, narrow))
        return results

    def estimators(self) -> Results:
        results = {}
        for label, recipe in ("int8", self.recipe("")), ("int4", self.recipe("_int4")):
            for name in ESTIMATORS:
                model = self.calibrated(
                    dataclasses.replace(recipe.quantization, range_estimator=name)
                )
                results[f"PTQ {label} {name}"] = self.on_validation(model)
                results[f"QAT {label} {name}"] = self.on_validation(self.trained(model, recipe))
        return results


def _run(name: str, seed: int, options: argparse.Namespace) -> Results:
    torch.set_num_threads(1)
    data = options.fashion if name.startswith("fashion") else options.speech
    experiment = Experiment(name, seed, data, options.cache)
    results = experiment.estimators() if options.estimators else experiment.precisions()
    print(name, seed, results, flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--speech", type=Path, help="the Free Spoken Digit Dataset's folder")
    parser.add_argument("--fashion", type=Path, help="Fashion-MNIST's folder")
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the float models")
    parser.add_argument("--estimators", action="store_true")
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        runs = {n: [pool.submit(_run, n, s, options) for s in options.seeds] for n in options.only}
        rows: dict[str, dict[str, str]] = defaultdict(dict)
        for name, futures in runs.items():
            for column in futures[0].result():
                shares, others = zip(*(f.result()[column] for f in futures), strict=True)
                spread = statistics.stdev(shares) if len(shares) > 1 else 0
                other = format(statistics.mean(others), ".4f" if options.estimators else ",.0f")
                rows[column][name] = f"{statistics.mean(shares):.2%} ± {100 * spread:.2f} ({other})"
    print(tabulate([{"": column, **row} for column, row in rows.items()], "keys", "github"))


if __name__ == "__main__":
    main()
