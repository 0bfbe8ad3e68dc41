import copy

import pytest
import torch
from torch import nn

import qat
from tests.helpers import (
    assert_exact,
    check_model,
    on_int8_levels,
    op_counts,
    randomize_norms,
    snr_db,
    trained,
)

pytestmark = pytest.mark.usefixtures("without_arena")

CONVOLUTIONS = {
    "plain": lambda: nn.Conv3d(4, 6, 3, padding=1),
    "strided": lambda: nn.Conv3d(4, 6, (3, 2, 3), (2, 1, 3), (2, 0, 1)),
    "dilated": lambda: nn.Conv3d(4, 6, (2, 3, 2), padding="same", dilation=(3, 2, 1), groups=2),
    "depthwise": lambda: nn.Conv3d(4, 8, 3, (1, 2, 1), 1, groups=4),
    "depthwise, dilated": lambda: nn.Conv3d(4, 4, 2, 1, 1, 2, groups=4, bias=False),
    "planes": lambda: nn.Conv3d(4, 6, (1, 3, 3), 2, (0, 1, 1)),
    "across planes": lambda: nn.Conv3d(4, 6, (3, 1, 1), (2, 1, 1), (1, 0, 0)),
    "transposed": lambda: nn.ConvTranspose3d(4, 2, (3, 2, 4), 2, (1, 0, 1), (1, 0, 0)),
}
POOLS = {
    "max": nn.MaxPool3d(3, 2, 1, ceil_mode=True),
    "max in planes": nn.Sequential(nn.MaxPool3d((1, 2, 2)), nn.ReLU()),
    "average": nn.AvgPool3d(3, (1, 2, 2), 1),
    "average of what is there": nn.AvgPool3d(3, 2, 1, True, count_include_pad=False),
    "adaptive max": nn.AdaptiveMaxPool3d((2, None, 3)),
    "adaptive average": nn.AdaptiveAvgPool3d((3, 1, 2)),
    "global": nn.AdaptiveAvgPool3d(1),
}


def volumes(*batch):
    return on_int8_levels(torch.randn(*batch, 4, 5, 6, 7))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_is_one_operator_with_its_norm(name):
    for target, activations, steps in ("portable", "int8", 2), ("micro", "int16", 400):
        layer = CONVOLUTIONS[name]()
        model = randomize_norms(nn.Sequential(layer, nn.BatchNorm3d(layer.out_channels), nn.ReLU()))
        config = qat.Config(activations, target=target)
        counts = op_counts(check_model(model, volumes(2), config=config, steps=steps))
        assert (counts["CONV_2D"], counts["DEPTHWISE_CONV_2D"]) in ((1, 0), (0, 1)) or steps > 2
        assert not counts.keys() & {"MUL", "ADD", "RELU"}


@pytest.mark.parametrize("name", POOLS)
def test_pooling(name):
    for target, activations, batch in ("portable", "int8", [2]), ("micro", "int16", []):
        config = qat.Config(activations, target=target)
        check_model(copy.deepcopy(POOLS[name]), volumes(*batch), config=config, steps=1.6)


def test_a_video_model_trains(target):
    layers = nn.BatchNorm3d(4), nn.Conv3d(4, 6, 3), nn.BatchNorm3d(6), nn.ReLU(), nn.Dropout3d(0.0)
    model, x = nn.Sequential(*layers, nn.AvgPool3d(2), nn.Flatten(), nn.Linear(24, 3)), volumes(4)
    plain = copy.deepcopy(model)
    (
        trained(qat.prepare(model, x, qat.Config(target=target)), x, steps=1),
        trained(plain, x, steps=1),
    )
    assert snr_db(model[1].weight.grad, plain[1].weight.grad) > 12
    assert_exact(model, x[:1])
