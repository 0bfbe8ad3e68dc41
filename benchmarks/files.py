"""Exported files on LiteRT's default interpreter: time and bytes, beside a float file's.

ai-edge-quantizer is compared too, if it is installed. It is given the same float file.
"""

import argparse
import contextlib
import copy
import importlib.util
import io
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from tabulate import tabulate
from torch import Tensor, nn
from torchvision import models

import qat
from benchmarks.instructions import count_instructions
from qat_recipes.models import RecurrentSpotter

_ROUNDS, _SECONDS_A_TURN = 15, 0.02


class Case(NamedTuple):
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of one example
    rules: tuple[qat.Rule, ...] = ()
    activations: str = "int8"
    streaming: bool = False


def _transformer() -> nn.Module:
    options = {"activation": "gelu", "batch_first": True}
    return nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, **options) for _ in range(4)))


def _vit() -> nn.Module:
    model = models.VisionTransformer(224, 16, 12, 3, 192, 768)
    model.heads.head.reset_parameters()  # it starts at zero
    return model


def _convnext() -> nn.Module:
    stages = (40, 80, 2), (80, 160, 2), (160, 320, 6), (320, None, 2)
    blocks = [models.convnext.CNBlockConfig(*stage) for stage in stages]
    return models.ConvNeXt(blocks, layer_scale=0.5)


_IMAGE, _SPEECH = (3, 224, 224), (1, 49, 10)
_IN_FLOAT = qat.Config(target="xnnpack", rules=[qat.Rule("*", quantize=False)])
_INT16_HEAD = (qat.Rule("classifier", activations="int16"),)
CASES = {
    "MobileNetV2": Case(models.mobilenet_v2, _IMAGE),
    "ResNet-18": Case(models.resnet18, _IMAGE),
    "EfficientNet-B0": Case(models.efficientnet_b0, _IMAGE),
    "MobileNetV3-small": Case(models.mobilenet_v3_small, _IMAGE),
    "Transformer": Case(_transformer, (64, 128)),
    "ViT-tiny": Case(_vit, _IMAGE),
    "ConvNeXt-atto": Case(_convnext, _IMAGE),
    "LSTM": Case(RecurrentSpotter, _SPEECH),
    "GRU": Case(lambda: RecurrentSpotter("GRU"), _SPEECH),
    "LSTM, streaming": Case(RecurrentSpotter, _SPEECH, streaming=True),
    "GRU, streaming": Case(lambda: RecurrentSpotter("GRU"), _SPEECH, streaming=True),
    "MobileNetV2, int16 head": Case(models.mobilenet_v2, _IMAGE, _INT16_HEAD),
    "Transformer, 16x8": Case(_transformer, (64, 128), activations="int16"),
}


def _with_statistics(model: nn.Module, x: Tensor) -> nn.Module:
    """With a new batch norm's own statistics, a deep network's activations would vanish."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(x)
    return model.eval()


def _export(model: nn.Module, x: Tensor, case: Case, config: qat.Config, path: Path) -> Path:
    model = qat.prepare(copy.deepcopy(model), x[:1], config)
    qat.calibrate(model, [x], check=False)
    is_image = case.shape == _IMAGE
    options = {"channels_last": is_image, "streaming": case.streaming, "check": False}
    qat.export(model, path, x[:1], **options)
    if config is not _IN_FLOAT:
        assert not qat.verify(model, path, [x[:1]]).mismatches, "the file differs from eval()"
    return path


def _by_peer(source: Path, recipe_name: str) -> Path | None:
    """None if it fails, or makes a file that does not run."""
    from ai_edge_quantizer import quantizer, recipe

    path, runner = source.with_stem(recipe_name), Interpreter(str(source)).get_signature_runner()
    details = runner.get_input_details().items()
    inputs = {name: np.random.randn(*each["shape"]).astype(each["dtype"]) for name, each in details}
    with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
        peer = quantizer.Quantizer(str(source), getattr(recipe, recipe_name)())
        data = {"serving_default": [inputs]}
        ranges = peer.calibrate(data, num_threads=1) if peer.need_calibration else None
        path.write_bytes(peer.quantize(ranges, enable_progress_report=False).quantized_model)
        _opened(path)()
        return path
    return None


def write_files(case: Case, folder: Path) -> dict[str, Path | None]:
    torch.manual_seed(0)
    x = torch.randn(2, *case.shape)
    model = _with_statistics(case.make(), x)
    ours = qat.Config(case.activations, target="xnnpack", rules=case.rules)
    source = _export(model, x, case, _IN_FLOAT, folder / "float.tflite")
    files = {"float": source, "ours": _export(model, x, case, ours, folder / "ours.tflite")}
    if not any(isinstance(module, nn.BatchNorm2d) for module in model.modules()) or case.rules:
        ours = replace(ours, allow_float=True, recurrent_lowering="loop")
        files["allow_float"] = _export(model, x, case, ours, folder / "allow_float.tflite")
    if not importlib.util.find_spec("ai_edge_quantizer") or case.rules:
        return {**files}
    static = "static_wi8_ai8" if case.activations == "int8" else "static_wi8_ai16"
    recipes = {"static": static, "dynamic": "dynamic_wi8_afp32"}
    return {**files, **{name: _by_peer(source, each) for name, each in recipes.items()}}


def _opened(path: Path) -> Callable[[], None]:
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    for each in interpreter.get_input_details():
        values = np.random.randn(*each["shape"]) * (30 if each["quantization"][0] else 1)
        interpreter.set_tensor(each["index"], values.astype(each["dtype"]))
    interpreter.invoke()
    return interpreter.invoke


def least_seconds(files: dict[str, Path]) -> dict[str, float]:
    """The fastest call of each, in this thread's own time. They take turns."""
    calls, least = {name: _opened(path) for name, path in files.items()}, {}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            end, count = time.thread_time() + _SECONDS_A_TURN, 0
            while (start := time.thread_time()) < end or count < 2:
                call()
                least[name], count = (
                    min(least.get(name, np.inf), time.thread_time() - start),
                    count + 1,
                )
    return least


def run(options: argparse.Namespace) -> Iterator[dict[str, str]]:
    for name in options.only:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(options.keep or temporary, name)
            folder.mkdir(parents=True, exist_ok=True)
            written = write_files(CASES[name], folder)
            files = {key: path for key, path in written.items() if path}
            seconds, row = least_seconds(files), {"model": name}
            row["float, ms"] = f"{1000 * seconds['float']:.3g}"
            for key in list(written)[1:]:
                row[key] = f"{seconds[key] / seconds['float']:.2f}" if key in files else "fails"
            row |= {
                f"{key}, kB": f"{path.stat().st_size / 1000:,.0f}" for key, path in files.items()
            }
            if options.arm:
                plain, *counts = count_instructions(options.arm, options.qemu, list(files.values()))
                pairs = zip(list(files)[1:], counts, strict=True)
                row |= {f"{key}, Arm": f"{count / plain:.2f}" for key, count in pairs}
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.files", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="MODEL")
    parser.add_argument("--keep", type=Path, help="a folder for the files")
    parser.add_argument("--arm", type=Path, help="an emulated Python, to count instructions on")
    parser.add_argument("--qemu", type=Path, default="qemu-aarch64", help="of Debian's qemu-user")
    warnings.simplefilter("ignore")  # random weights lose the signal
    print(tabulate(run(parser.parse_args()), "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
