"""The offline GTCRN denoiser, unedited, as a streaming 16x8 file for TensorFlow Lite Micro.

The model and its weights are those of a checkout of github.com/Xiaobin-Rong/gtcrn, which needs
einops. The speech is the Free Spoken Digit Dataset's, resampled to 16 kHz, in generated noise.
"""

import argparse
import copy
import random
import runpy
import tempfile
from pathlib import Path

import soundfile
import torch
from tabulate import tabulate
from torch import Tensor, nn

import qat

SAMPLES, PEAK = 24_576, 0.5  # of a clip, which has about three digits
FRAME, HOP = 512, 256
WINDOW = torch.hann_window(FRAME).sqrt()
LOUDNESSES = {"as recorded": 1.0, "20 dB quieter": 0.1}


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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.denoiser", description=__doc__)
    parser.add_argument("checkout", type=Path, help="of GTCRN")
    parser.add_argument("data", type=Path, help="the folder with the spoken digits")
    parser.add_argument("--clips", type=int, default=24, help="for calibration, and for the test")
    parser.add_argument("--verified", type=int, default=2, help="clips at each loudness")
    parser.add_argument("--spread", type=float, default=20, help="of calibration's levels, in dB")
    options = parser.parse_args()

    original = load_model(options.checkout)
    gains = torch.logspace(0, -options.spread / 20, options.clips)[:, None]
    calibration = spectra(gains * noisy_speech(options.data, range(10, 50), options.clips)[0])
    noisy, clean = noisy_speech(options.data, range(5), options.clips)
    config = qat.Config(target="micro", activations="int16")
    model = qat.prepare(copy.deepcopy(original), calibration[:1], config)
    qat.calibrate(model, calibration.split(8))

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        report = qat.export(model, Path(folder, "gtcrn.tflite"), calibration[:1], streaming=True)
        print(f"{report.bytes:,} bytes, {sum(report.ops.values()):,} ops")
        for name, gain in LOUDNESSES.items():
            verified = qat.verify(model, report.path, [spectra(gain * noisy[: options.verified])])
            rows.append(
                {
                    "Speech": name,
                    "Noisy": si_snr(noisy, clean),
                    "Float": si_snr(denoised(original, gain * noisy), clean),
                    "eval()": si_snr(denoised(model, gain * noisy), clean),
                    "Mismatches": verified.mismatches,
                }
            )
    print(f"SI-SNR in dB\n\n{tabulate(rows, 'keys', 'github', floatfmt='.2f')}")


if __name__ == "__main__":
    main()
