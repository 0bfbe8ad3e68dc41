import copy

import pytest
import torch
from torch import nn

import qat
from tests.helpers import (
    calibrated,
    check_model,
    on_int8_levels,
    op_counts_but_reshapes,
    randomize_norms,
    snr_db,
)

pytestmark = pytest.mark.usefixtures("without_arena")

LAYERS = {
    "flipped": lambda: nn.ConvTranspose2d(4, 6, (2, 3)),
    "cropped": lambda: nn.ConvTranspose2d(4, 6, (1, 3), 1, (1, 3)),
    "causal": lambda: nn.ConvTranspose2d(4, 4, 3, 1, (4, 1), groups=4, dilation=(2, 1)),
    "grouped": lambda: nn.ConvTranspose2d(4, 6, (1, 5), (1, 2), (0, 2), groups=2),
    "depthwise": lambda: nn.ConvTranspose2d(4, 8, 4, 2, 1, groups=4, bias=False),
    "dilated": lambda: nn.ConvTranspose2d(4, 3, (3, 2), (2, 3), (3, 0), (1, 2), dilation=(3, 2)),
    "1-D": lambda: nn.ConvTranspose1d(4, 6, 2, 3, 4, 1, groups=2),
    "1-D, longer": lambda: nn.ConvTranspose1d(4, 4, 3, 1, 5, 2, groups=4, dilation=3),
}
CONFIGS = [{"target": "xnnpack"}, {"target": "micro", "activations": "int16"}]


def with_norm(name):
    layer = LAYERS[name]()
    rank = len(layer.stride)
    norm = getattr(nn, f"BatchNorm{rank}d")(layer.out_channels)
    x = on_int8_levels(torch.randn(2, 4, *(6, 7, 8)[-rank:]))
    return randomize_norms(nn.Sequential(layer, norm)), x


@pytest.mark.parametrize("name", LAYERS)
def test_it_is_exact_and_near_float(name):
    for options in CONFIGS:
        model, x = with_norm(name)
        steps = 400 if "activations" in options else 2  # the weights still have 8 bits
        counts = op_counts_but_reshapes(
            check_model(model, x, config=qat.Config(**options), steps=steps)
        )
        assert not counts.keys() & {"TRANSPOSE_CONV", "MUL", "ADD"}


@pytest.mark.parametrize("name", ["grouped", "depthwise", "1-D"])
def test_training_rounds_the_weights_as_the_file_does(name):
    model, x = with_norm(name)
    plain = copy.deepcopy(model).eval()
    calibrated(model, torch.cat([x, 2 * x]), config=qat.Config(activations="int16"))
    exact = model(x)
    model.train()[1].eval()
    assert snr_db(model(x), exact) > snr_db(plain(x), exact) + 6
    for each in model, plain:
        each(x).square().sum().backward()
    assert snr_db(model[0].weight.grad, plain[0].weight.grad) > 25


@pytest.mark.parametrize("target", ["reference", "micro", "portable"])
def test_int4_weights_run_on_the_convolution_kernel(target):
    config = qat.Config(weights="int4", target=target)
    check_model(nn.ConvTranspose1d(16, 3, 4, 2, 1), torch.randn(2, 16, 5), config=config, steps=30)
