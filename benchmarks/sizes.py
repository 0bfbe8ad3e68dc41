"""The bytes of small files for TensorFlow Lite Micro, and three beside TensorFlow's converter's.

BC-ResNet-1 is untrained. MLPerf Tiny's models get the weights of the converter's files, since
Vela's cycles depend on how well weights compress. All are calibrated on noise.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

import qat
from benchmarks import tiny_models
from qat.targets import TARGETS
from qat.tflite import vela
from qat.tflite.agreement.proofs import SUMS_PRODUCTS
from qat.tflite.arena import measure_arena
from qat.tflite.graph import Graph
from qat.tflite.ops import DepthwiseConv2d
from qat.tflite.reader import parse, read

Row = dict[str, Any]
# By the name of MLPerf Tiny's file: the same architecture, and the shape of one input.
MLPERF_TINY = {
    "kws_ref_model": (tiny_models.ds_cnn, (1, 49, 10)),
    "pretrainedResnet_quant": (tiny_models.resnet_8, (3, 32, 32)),
    "ad01_int8": (tiny_models.autoencoder, (640,)),
}
ONE_SCALE_FOR_BANDS = qat.Rule(tiny_models.SubSpectralNorm, per_channel_conv=False)


def untrained(model: nn.Module, x: Tensor) -> nn.Module:
    """With batch norms that are all unlike, or the file would hold their constants only once."""
    for norm in model.modules():
        if isinstance(norm, (nn.BatchNorm1d, nn.BatchNorm2d)):
            nn.init.uniform_(norm.weight, 0.5, 1.5)
            nn.init.normal_(norm.bias, std=0.3)
            norm.momentum = None
    with torch.no_grad():
        model.train()(x)
    return model.eval()


def with_weights_of(file: Graph, model: nn.Module) -> nn.Module:
    """The file has folded its batch norms, so the model's stay as they start."""
    nodes = [node for node in file.nodes if isinstance(node.operator, SUMS_PRODUCTS)]
    layers = [each for each in model.modules() if isinstance(each, (nn.Conv2d, nn.Linear))]
    for node, layer in zip(nodes, layers, strict=True):
        for constant, parameter in zip(node.inputs[1:], (layer.weight, layer.bias), strict=True):
            is_depthwise = isinstance(node.operator, DepthwiseConv2d)
            levels = constant.data.transpose(0, -1) if is_depthwise else constant.data
            real = levels * torch.tensor(constant.q.scales).view(-1, *[1] * (levels.dim() - 1))
            parameter.data.copy_(real.permute(0, 3, 1, 2) if real.dim() == 4 else real)
    return model.eval()


def calibrated(model: nn.Module, x: Tensor, **settings: Any) -> nn.Module:
    qat.prepare(model, x[:1], qat.Config(target="micro", **settings))
    qat.calibrate(model, [x], check=False)
    return model


def exported(model: nn.Module, example: Tensor, **options: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        qat.export(model, path, example, check=False, **options)
        return path.read_bytes()


def measured(model: str, file: str, content: bytes, with_vela: bool = True) -> Row:
    stored = parse(content)
    estimate = vela.estimate(content) if with_vela and vela.is_installed() else None
    return {
        "Model": model,
        "File": file,
        "Bytes": len(content),
        "Constants": sum(map(len, set(stored.constants.values()))),
        "Ops": sum(len(subgraph.operators) for subgraph in stored.subgraphs),
        "Arena": measure_arena(TARGETS["micro"], content),
        "Vela's cycles": estimate and estimate.cycles,
        "Ops left on the CPU": estimate and sum(estimate.cpu_ops.values()),
    }


def bc_resnet_rows() -> Iterator[Row]:
    for rules, strip in ([], False), ([], True), ([ONE_SCALE_FOR_BANDS], True):
        torch.manual_seed(0)
        x = torch.randn(8, 1, 40, 101)
        model = calibrated(untrained(tiny_models.bc_resnet(), x), x, rules=rules)
        file = "ours" + ", stripped" * strip + ", one scale for each band norm" * len(rules)
        yield measured("BC-ResNet-1", file, exported(model, x[:1], channels_last=True, strip=strip))


def gtcrn_rows(checkout: Path) -> Iterator[Row]:
    from benchmarks import denoiser  # it needs soundfile

    torch.manual_seed(0)
    x = denoiser.spectra(0.1 * torch.randn(2, 7 * denoiser.HOP))
    model = calibrated(denoiser.load_model(checkout), x, activations="int16")
    for strip in False, True:
        content = exported(model, x[:1], streaming=True, time_axis=2, strip=strip)
        yield measured("GTCRN, 16x8", "ours" + ", stripped" * strip, content, with_vela=False)


def mlperf_rows(folder: Path) -> Iterator[Row]:
    """The converter's files have one scale for each dense layer's weights, and so have ours."""
    for name, (make, shape) in MLPERF_TINY.items():
        torch.manual_seed(0)
        theirs = read(folder / f"{name}.tflite")
        file = theirs.graph(TARGETS["micro"])
        (source,) = file.inputs.values()
        x = source.q.dequantize(torch.randint(*source.q.limits, (8, *shape)))
        model = calibrated(with_weights_of(file, make()), x, per_channel_dense=False)
        yield measured(name, "the converter's", theirs.content)
        yield measured(name, "ours", exported(model, x[:1], channels_last=True))


def run(mlperf: Path | None = None, gtcrn: Path | None = None) -> Iterator[Row]:
    """`mlperf` is a folder with MLPerf Tiny's files, and `gtcrn` a checkout of that model."""
    yield from bc_resnet_rows()
    yield from gtcrn_rows(gtcrn) if gtcrn else ()
    yield from mlperf_rows(mlperf) if mlperf else ()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sizes", description=__doc__)
    parser.add_argument("--mlperf", type=Path, help=f"the folder with {', '.join(MLPERF_TINY)}")
    parser.add_argument("--gtcrn", type=Path, help="a checkout of github.com/Xiaobin-Rong/gtcrn")
    options = parser.parse_args()
    print(tabulate(list(run(options.mlperf, options.gtcrn)), "keys", "github", intfmt=","))


if __name__ == "__main__":
    main()
