"""MFCC features of one second of 8 kHz speech."""

import math

import torch
from torch import Tensor

SAMPLE_RATE = 8000
WINDOW = 256  # 32 ms
HOP = 160  # 20 ms, which gives 49 frames
BANDS = 40
_COEFFICIENTS = 10


def mfcc(clips: Tensor) -> Tensor:
    """[clips, 8000] samples to [clips, 49, 10] coefficients."""
    frames = clips.unfold(1, WINDOW, HOP) * torch.hann_window(WINDOW)
    power = torch.fft.rfft(frames).abs().square()
    log_mel = (power @ mel_filters() + 1e-4).log()
    phase = (torch.arange(BANDS)[:, None] + 0.5) * torch.arange(_COEFFICIENTS) * math.pi / BANDS
    return log_mel @ phase.cos() * math.sqrt(2 / BANDS)


def mel_filters() -> Tensor:
    """Triangles from 20 Hz to the Nyquist frequency, evenly spaced in mel."""
    mel = 1127 * torch.log1p(torch.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE) / 700)
    edges = torch.linspace(1127 * math.log1p(20 / 700), float(mel[-1]), BANDS + 2)
    return (1 - (mel[:, None] - edges[1:-1]).abs() / (edges[1] - edges[0])).clamp(min=0)
