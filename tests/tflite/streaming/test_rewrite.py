"""Random models over time. QAT_RANDOM_MODELS sets how many."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import Net, calibrated

CHANNELS = 3


def convolution(rng):
    taps, dilation, stride = rng.randint(1, 4), rng.randint(1, 3), rng.choice([1, 1, 2, 3])
    extent, groups = (taps - 1) * dilation, rng.choice([1, CHANNELS])
    padding = rng.choice([0, extent // 2])
    return nn.Conv1d(CHANNELS, CHANNELS, taps, stride, padding, dilation, groups)


def padding(rng):
    amounts, mode = (rng.randint(0, 4), rng.randint(0, 1)), rng.choice(["reflect", "replicate"])
    options = rng.choice([{}, {"value": 0.5}, {"mode": mode}])
    return Net(lambda _, x: F.pad(x, amounts, **options))


def residual(rng):
    before = rng.randint(0, 4)
    conv = nn.Conv1d(CHANNELS, CHANNELS, 3, dilation=2)
    return Net(lambda m, x: x + m.conv(F.pad(x, (before, 4 - before))).tanh(), conv=conv)


def cropping(rng):
    start, step = rng.randint(0, 2), rng.choice([1, 1, 2])
    return Net(lambda _, x: x[..., start::step].sigmoid())


BLOCKS = (
    *(convolution, convolution, padding, padding, residual, cropping),
    lambda rng: nn.MaxPool1d(3, rng.randint(1, 3), rng.randint(0, 1)),
    lambda rng: nn.AvgPool1d(3, rng.randint(1, 3), rng.randint(0, 1)),
    lambda rng: nn.ConvTranspose1d(CHANNELS, CHANNELS, rng.randint(3, 5), 2, rng.randint(0, 1)),
    lambda rng: Net(lambda _, x: x.unfold(2, 3, 2).amax(3)),
    lambda rng: Net(lambda m, x: m.rnn(x.mT)[0].mT, rnn=nn.GRU(*[CHANNELS] * 2, batch_first=True)),
    lambda rng: Net(lambda m, x: m.norm(x.mT).mT, norm=nn.LayerNorm(CHANNELS)),
)


@pytest.mark.filterwarnings("ignore::qat.QatWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("QAT_RANDOM_MODELS", 8))))
def test_frame_by_frame_equals_the_whole_sequence(seed, tmp_path):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(*(rng.choice(BLOCKS)(rng) for _ in range(rng.randint(2, 4))))
    config = qat.Config(rng.choice(["int8", "int16"]), target=rng.choice(["reference", "portable"]))
    x = torch.randn(rng.randint(1, 2), CHANNELS, rng.randint(200, 216))
    path = tmp_path / "m.tflite"
    qat.export(
        calibrated(model, x, config=config), path, x, streaming=True, check=False, time_axis=2
    )
    found = qat.verify(model, path, [x.flip(1)])
    assert found.mismatches == 0
    assert found.elements >= 0.5 * model(x).numel()
