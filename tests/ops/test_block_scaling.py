import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import Net, assert_exact, calibrated, check_model, snr_db, trained


def on_int16_levels(x):
    step = x.abs().max() / 32767
    return (x / step).round() * step


def rows_of_every_loudness(width):
    return on_int16_levels(torch.randn(12, width) * torch.logspace(-3.5, 0, 12)[:, None])


def test_int16_keeps_quiet_rows():
    def forward(m, x):
        peaks = x.abs().amax(1, True)
        return x / peaks, x / -peaks, F.normalize(x), F.normalize(x[:, :3]), x.amin((0, 1))

    config = qat.Config("int16", target="portable")
    check_model(Net(forward), rows_of_every_loudness(200), config=config, steps=[3, 3, 24, 6, 0.1])


@pytest.mark.parametrize("width", [5, 3000])
def test_int16_log_softmax_of_flat_and_peaked_rows(width):
    model, x = nn.LogSoftmax(1), 6 * rows_of_every_loudness(width)
    steps = 3 + width / 64  # each term is rounded to 2**-15, and the result to 2**-10
    check_model(model, x.clamp(-12, 12), config=qat.Config("int16", target="portable"), steps=steps)


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_one_small_divisor_leaves_the_other_quotients(activations):
    b = torch.rand(1, 200) / 2 + 0.5
    b[0, 0] = 0
    a, model = b * torch.rand(1, 200), Net(lambda m, a, b: a / (b + 1e-5))
    check_model(model, a, b, config=qat.Config(activations, target="portable"), steps=4)


def test_an_int16_embedding_keeps_its_quiet_rows(target):
    model, tokens = nn.Embedding(12, 30), torch.arange(12).view(2, 6)
    model.weight.data *= torch.logspace(-2, 0, 12)[:, None]
    expected = model(tokens)
    calibrated(model, tokens, config=qat.Config("int16", target=target))
    assert snr_db(model(tokens)[0, 0], expected[0, 0]) > 38
    assert snr_db(model.train()(tokens), model.eval()(tokens)) > 60
    assert_exact(trained(model, tokens), tokens)
