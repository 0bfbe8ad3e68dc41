"""The offline GTCRN denoiser, unedited, as a streaming file for TensorFlow Lite Micro.

It is calibrated in 16x8, or with `--int8` is mostly int8 and briefly trained to match float.

The model and its weights are those of a checkout of github.com/Xiaobin-Rong/gtcrn, which needs
einops. The speech is the Free Spoken Digit Dataset's, resampled to 16 kHz, in generated noise.
"""

import argparse
import copy
import random
import runpy
import tempfile
from collections import Counter
from pathlib import Path

import soundfile
import torch
from tabulate import tabulate
from torch import Tensor, nn

import qat
from qat.targets import TARGETS
from qat.tflite.graph import Graph
from qat.tflite.reader import read

SAMPLES, PEAK = 24_576, 0.5  # of a clip, which has about three digits
FRAME, HOP = 512, 256
WINDOW = torch.hann_window(FRAME).sqrt()
LOUDNESSES = {"as recorded": 1.0, "20 dB quieter": 0.1}
# The first two layers meet the spectrum's whole dynamic range. They and the GRUs stay in int16.
INT8_LAYERS = (
    *("encoder.en_convs.1.conv", "*.point_conv?", "*.depth_conv"),
    *("dpgrnn*_fc", "decoder.de_convs.[34].conv", "erb.ierb_fc"),
)
PRODUCTS = "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"
TRAINING_CLIPS, BATCH_SIZE, TRAINING_FRAMES, LEARNING_RATE = 256, 8, 48, 3e-4


def load_model(checkout: Path) -> nn.Module:
    model = runpy.run_path(str(checkout / "gtcrn.py"))["GTCRN"]()
    weights = torch.load(checkout / "checkpoints/model_trained_on_dns3.tar", map_location="cpu")
    model.load_state_dict(weights["model"])
    return model.eval()


def noisy_speech(folder: Path, takes: range, count: int) -> tuple[Tensor, Tensor]:
    """Clips in white to brown noise at 0 to 10 dB, and the same without it."""
    paths = sorted(p for p in folder.rglob("[0-9]_*.wav") if int(p.stem.split("_")[-1]) in takes)
    rng, generator = random.Random(takes.start), torch.Generator().manual_seed(takes.start)
    noisy, clean = [], []
    for _ in range(count):
        words = [soundfile.read(path, dtype="float32")[0] for path in rng.sample(paths, 12)]
        speech = torch.cat([torch.from_numpy(word / abs(word).max()) for word in words])
        speech = torch.fft.irfft(torch.fft.rfft(speech[: SAMPLES // 2]), SAMPLES)
        white = torch.fft.rfft(torch.randn(SAMPLES, generator=generator))
        noise = torch.fft.irfft(white / (torch.arange(len(white)) + 100) ** rng.random())
        mixture = speech + noise * speech.norm() / noise.norm() / 10 ** (rng.uniform(0, 10) / 20)
        noisy.append(mixture * PEAK / mixture.abs().max())
        clean.append(speech)
    return torch.stack(noisy), torch.stack(clean)


def spectra(clips: Tensor) -> Tensor:
    return torch.view_as_real(torch.stft(clips, FRAME, HOP, window=WINDOW, return_complex=True))


def si_snr(estimate: Tensor, clean: Tensor) -> float:
    """The mean over the clips, in dB."""
    estimate, clean = (x - x.mean(1, keepdim=True) for x in (estimate, clean))
    target = clean * (estimate * clean).sum(1, keepdim=True) / clean.square().sum(1, keepdim=True)
    return float(20 * (target.norm(dim=1) / (estimate - target).norm(dim=1)).log10().mean())


@torch.no_grad()
def denoised(model: nn.Module, clips: Tensor) -> Tensor:
    result = torch.view_as_complex(model(spectra(clips)).contiguous())
    return torch.istft(result, FRAME, HOP, window=WINDOW)


def distill(model: nn.Module, teacher: nn.Module, clips: Tensor, spread: float, steps: int) -> None:
    """The loss is each clip's error in decibels, so that quiet clips count as much as loud ones."""
    torch.manual_seed(0)
    qat.freeze(model.train(), ranges=False)  # batch norm keeps the statistics of its own data
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, steps, pct_start=0.1)
    for _ in range(steps):
        gains = 10 ** (-spread / 20 * torch.rand(BATCH_SIZE, 1))
        x = spectra(gains * clips[torch.randint(len(clips), (BATCH_SIZE,))])[:, :, :TRAINING_FRAMES]
        with torch.no_grad():
            wanted = teacher(x)
        optimizer.zero_grad()
        (model(x) - wanted).flatten(1).norm(dim=1).log().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    model.eval()


def products(graph: Graph, turns: int = 1) -> Counter[str]:
    """The multiply-accumulates of convolutions and dense operators, by their activations' type."""
    found = Counter[str]()
    for node in graph.nodes:
        if node.operator.code == "WHILE":
            found += products(node.subgraphs[1], turns * int(node.inputs[0].data))
        elif node.operator.code in PRODUCTS:
            source = node.inputs[2 if node.operator.code == "TRANSPOSE_CONV" else 0]
            found[source.dtype] += turns * node.operator.operations(node)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.denoiser", description=__doc__)
    parser.add_argument("checkout", type=Path, help="of GTCRN")
    parser.add_argument("data", type=Path, help="the folder with the spoken digits")
    parser.add_argument("--clips", type=int, default=24, help="for calibration, and for the test")
    parser.add_argument("--verified", type=int, default=2, help="clips at each loudness")
    parser.add_argument("--spread", type=float, default=20, help="of calibration's levels, in dB")
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--steps", type=int, default=100, help="of training, with --int8")
    options = parser.parse_args()

    original = load_model(options.checkout)
    gains = torch.logspace(0, -options.spread / 20, options.clips)[:, None]
    calibration = spectra(gains * noisy_speech(options.data, range(10, 50), options.clips)[0])
    noisy, clean = noisy_speech(options.data, range(5), options.clips)
    rules = [qat.Rule(layers, activations="int8") for layers in INT8_LAYERS if options.int8]
    # Speech has rare peaks. On takes 5 to 9, which nothing else uses, clipping them gains 1 dB.
    estimator = "percentile" if options.int8 else "ema"
    config = qat.Config("int16", target="micro", rules=rules, range_estimator=estimator)
    model = qat.prepare(copy.deepcopy(original), calibration[:1], config)
    qat.calibrate(model, calibration.split(8))
    calibrated = {
        gain: si_snr(denoised(model, gain * noisy), clean) for gain in LOUDNESSES.values()
    }
    if options.int8:
        clips = noisy_speech(options.data, range(10, 50), TRAINING_CLIPS)[0]
        distill(model, original, clips, options.spread, options.steps)

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        report = qat.export(model, Path(folder, "gtcrn.tflite"), calibration[:1], streaming=True)
        print(f"{report.bytes:,} bytes, {sum(report.ops.values()):,} ops")
        counts = products(read(report.path).graph(TARGETS[config.target]))
        print(f"{counts['int8'] / counts.total():.0%} of {counts.total():,} products are in int8")
        for name, gain in LOUDNESSES.items():
            verified = qat.verify(model, report.path, [spectra(gain * noisy[: options.verified])])
            rows.append(
                {
                    "Speech": name,
                    "Noisy": si_snr(noisy, clean),
                    "Float": si_snr(denoised(original, gain * noisy), clean),
                    **({"Calibrated": calibrated[gain]} if options.int8 else {}),
                    "eval()": si_snr(denoised(model, gain * noisy), clean),
                    "Mismatches": verified.mismatches,
                }
            )
    print(f"SI-SNR in dB\n\n{tabulate(rows, 'keys', 'github', floatfmt='.2f')}")


if __name__ == "__main__":
    main()
