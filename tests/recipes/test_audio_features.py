import math

import pytest
import torch

from qat_recipes.audio_features import SAMPLE_RATE, mfcc


def test_silence_is_the_floor_in_the_first_coefficient_only():
    expected = torch.zeros(1, 49, 10)
    expected[..., 0] = math.log(1e-4) * math.sqrt(2 * 40)
    torch.testing.assert_close(mfcc(torch.zeros(1, SAMPLE_RATE)), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("hertz", [500, 1000, 2500])
def test_a_tone_peaks_in_its_mel_band(hertz):
    tone = torch.sin(2 * math.pi * hertz * torch.arange(SAMPLE_RATE) / SAMPLE_RATE)
    basis = torch.cos((torch.arange(40)[:, None] + 0.5) * torch.arange(10) * math.pi / 40)
    band = int((basis @ mfcc(tone[None])[0, 24]).argmax())
    low, mel, high = (math.log1p(f / 700) for f in (20, hertz, 4000))
    assert abs(band + 1 - 41 * (mel - low) / (high - low)) < 1
