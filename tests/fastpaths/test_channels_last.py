"""Channels-last must not reach the convolutions whose backward pass oneDNN gets wrong.

That fault corrupts the heap, so the models run in a child process: this file as a script.
"""

import copy
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import qat
from qat.fastpaths.channels_last import is_safe_channels_last
from tests.helpers import Net
from tests.sweeps import in_the_sweep


def strided_models():
    """Each with its input's channels. Behind a first layer, the input is channels-last already."""
    for channels, stride in itertools.product([1, 3, 7, 12, 15, 16, 64, 65], [2, (1, 2)]):
        yield nn.Sequential(nn.Conv2d(channels, 16, 1, stride)), channels
        for layer in (
            nn.Conv2d(channels, 20, 1, stride),
            nn.Conv2d(channels, channels, 1, stride, groups=channels),
            nn.Conv2d(channels, 20, 3, stride),
        ):
            yield nn.Sequential(nn.Conv2d(2, channels, 3, padding=1), layer), 2
        transposed = nn.ConvTranspose2d(8, channels, 1, stride, output_padding=(0, 1))
        yield nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), transposed), 2
    for channels in 3, 12:
        transposed = nn.ConvTranspose2d(8, channels, 1, 2, output_padding=1)
        yield nn.Sequential(nn.Conv2d(2, 8, 3, 2, 1), transposed), 2
        first, second = nn.Conv2d(2, channels, 3, padding=1), nn.Conv1d(channels, 16, 1, 2)
        yield Net(lambda m, x: m.second(m.first(x).flatten(2)), first=first, second=second), 2


def gradients(model, x, autocast):
    with torch.autocast("cpu", enabled=autocast):
        y = model(x)
    weights = torch.arange(y.numel()).view(y.shape).sin()
    return torch.autograd.grad((y * weights).sum(), list(model.parameters()))


def sweep():
    torch.manual_seed(0)
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()  # or oneDNN is not what runs
    modes = itertools.cycle([(True, False), (False, False), (True, False), (True, has_bfloat16)])
    for (model, channels), (training, autocast) in zip(strided_models(), modes, strict=False):
        print(model, training, autocast, flush=True)
        x = torch.randn(2, channels, 48, 48)
        qat.prepare(model, x)
        qat.calibrate(model, [x, 2 * x])  # so that no rounding decides whether a value is clipped
        contiguous = copy.deepcopy(model.train(training))
        next(contiguous.children()).register_forward_hook(lambda *_: None)  # keeps the layout
        both = (gradients(each, x, autocast) for each in (model, contiguous))
        for actual, expected in zip(*both, strict=True):
            # The order of a sum can move an activation by a step, or a bfloat16 by its last bit.
            assert (actual - expected).norm() <= (0.03 if autocast else 0.002) * expected.norm()


HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # or both run alike


@pytest.mark.parametrize("instructions", ["ALL", "AVX2" if HAS_AVX512 else in_the_sweep("AVX2")])
def test_strided_convolutions_have_the_gradients_of_the_contiguous_layout(instructions):
    child = subprocess.run(
        [sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "ONEDNN_MAX_CPU_ISA": instructions},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert child.returncode == 0, child.stdout[-300:] + child.stderr[-2000:]


@pytest.mark.parametrize(
    ("shape", "stride", "is_safe"),
    [
        ((48, 3, 1, 1), (2, 2), False),
        ((48, 63, 1, 1), (1, 2), False),
        ((48, 12, 1), (2,), False),
        ((128, 64, 1, 1), (2, 2), True),  # ResNet-18's shortcut
        ((96, 16, 1, 1), (1, 1), True),
        ((96, 1, 3, 3), (2, 2), True),
    ],
)
def test_only_narrow_strided_pointwise_convolutions_lose_channels_last(shape, stride, is_safe):
    assert is_safe_channels_last(shape, stride) == is_safe


if __name__ == "__main__":
    sweep()
