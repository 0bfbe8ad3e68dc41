import copy

import pytest
import torch
from torch import nn

import qat
from tests.helpers import assert_exact, calibrated, op_counts, snr_db

LAYERS = {
    "CONV_2D": lambda: nn.Conv1d(4, 3, 3),
    "TRANSPOSE_CONV": lambda: nn.ConvTranspose1d(4, 3, 2, 2),
}
CONFIG = qat.Config("int16", target="portable")


@pytest.mark.parametrize("code", LAYERS)
def test_a_faint_signal_on_an_offset_gets_weights_of_two_bytes(code):
    layers = nn.Sequential(LAYERS[code](), nn.BatchNorm1d(3, momentum=1), nn.ReLU())
    x = 5 + 0.05 * torch.randn(2, 4, 200)
    if code == "TRANSPOSE_CONV":  # or each phase would have an offset of its own
        layers[0].weight.data[..., 1] = layers[0].weight.data[..., 0]
    layers(x)
    expected = layers.eval()(x)
    model = calibrated(copy.deepcopy(layers), x, config=CONFIG)
    assert snr_db(model(x), expected) > 45
    assert op_counts(assert_exact(model, x))[code] == 2

    restored = qat.prepare(layers, x, CONFIG)
    restored.load_state_dict(model.state_dict())
    assert restored(x).equal(model(x))
    qat.freeze(model)
    assert snr_db(model.train()(x), expected) > 45

    qat.calibrate(restored, [torch.randn_like(x)], check=False)
    assert op_counts(assert_exact(restored, x))[code] == 1
