from itertools import cycle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import Net, check_model, on_int8_levels, op_counts_but_reshapes, trained

pytestmark = pytest.mark.usefixtures("without_arena")

ROW, IMAGE, VOLUME = (2, 3, 70), (2, 3, 9, 40), (1, 2, 3, 4, 5)
CASES = {
    "bicubic": (IMAGE, {"mode": "bicubic", "scale_factor": 2}),
    "bicubic, corners": (IMAGE, {"mode": "bicubic", "size": (4, 55), "align_corners": True}),
    "bicubic, antialias": (IMAGE, {"mode": "bicubic", "scale_factor": 0.3, "antialias": True}),
    "bilinear": (IMAGE, {"mode": "bilinear", "size": (9, 61)}),
    "bilinear, antialias": (IMAGE, {"mode": "bilinear", "size": (1, 7), "antialias": True}),
    "linear, no whole size": (ROW, {"mode": "linear", "scale_factor": 1.77}),
    "trilinear": (VOLUME, {"mode": "trilinear", "scale_factor": (2, 1.5, 0.7)}),
    "nearest": (IMAGE, {"scale_factor": (2, 3)}),
    "nearest, uneven": (VOLUME, {"mode": "nearest-exact", "size": (6, 3, 7)}),
    "area": (IMAGE, {"mode": "area", "size": (4, 10)}),
}


def resizing(**options):
    return Net(lambda _, x: F.interpolate(x, **options))


@pytest.mark.parametrize(
    ("name", "activations"), list(zip(CASES, cycle(["int16", "int8"]), strict=False))
)
def test_every_mode_is_portable(name, activations):
    (shape, options), steps = CASES[name], 6 if activations == "int16" else 0.6
    x, config = on_int8_levels(torch.randn(shape)), qat.Config(activations, target="portable")
    if (
        activations == "int16"
    ):  # the products have the input's steps, and may fill less of its range
        steps *= float(x.abs().max() / F.interpolate(x, **options).abs().max())
    check_model(resizing(**options), x, config=config, steps=steps)


def test_bicubic_trains_on_every_target(target):
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Upsample((11, 7), mode="bicubic"))
    x = torch.randn(IMAGE)
    check_model(model, x, config=qat.Config(target=target))
    assert trained(model, x)[0].weight.grad.any()


def test_a_long_signal_needs_no_large_matrix():
    model, config = resizing(mode="linear", scale_factor=2), qat.Config("int16", target="micro")
    assert len(check_model(model, torch.randn(1, 1, 2000), config=config)) < 50_000


def test_repeating_needs_no_arithmetic():
    config = qat.Config("int16", target="micro")
    content = check_model(resizing(scale_factor=3), torch.randn(1, 1, 9), config=config, steps=0.51)
    assert op_counts_but_reshapes(content) == {"CONCATENATION": 1}


@pytest.mark.parametrize("kind", [nn.PixelShuffle, nn.PixelUnshuffle])
def test_pixel_shuffles_in_int16(kind, target):
    config = qat.Config("int16", target=target)
    check_model(kind(2), torch.randn(2, 8, 4, 6), config=config, steps=0.51)
