import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import assert_exact, assert_within, output_scales, trained


@pytest.mark.parametrize("name", ["LSTM", "GRU", "LSTMCell", "GRUCell"])
def test_a_drop_in_takes_pytorchs_weights_and_quantizes_itself(name):
    theirs, ours = getattr(nn, name)(5, 8), getattr(qat.nn, name)(5, 8)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(6, 5)
    actual = ours(x)
    scales = output_scales(ours, x)
    steps = [192 if scale == 2**-15 else 1.5 for scale in scales]  # int16, or int8
    assert_within(steps, actual, theirs(x), scales)
    assert_exact(trained(ours, x), x)


def unquantized(cell, *inputs):
    return type(cell).forward(cell, *inputs)


def test_the_lstms_options_by_their_formulas():
    cell = qat.nn.LSTMCell(3, 4, peepholes=True, cifg=True, layer_norm=True, cell_clip=0.5)
    for parameter in cell.parameters():
        parameter.data.normal_()
    x, h, c = torch.randn(9, 3), torch.randn(9, 4), torch.randn(9, 4)
    f, g, o = (x @ cell.weight_ih.T + h @ cell.weight_hh.T).chunk(3, 1)
    weights, biases = cell.weight_ln.chunk(3), (cell.bias_ih + cell.bias_hh).chunk(3)

    def norm(x, gate):
        return F.layer_norm(x, (4,), weights[gate], biases[gate])

    f = norm(f + cell.weight_ch[:4] * c, 0).sigmoid()
    new_c = (f * c + (1 - f) * norm(g, 1).tanh()).clamp(-0.5, 0.5)
    new_h = norm(o + cell.weight_ch[4:] * new_c, 2).sigmoid() * new_c.tanh()
    torch.testing.assert_close(unquantized(cell, x, (h, c)), (new_h, new_c))
    assert "cifg=True" in repr(cell)


def test_the_grus_options_by_their_formulas():
    cell = qat.nn.GRUCell(3, 4, reset_after=False, recurrent_activation="hard_sigmoid")
    x, h = 5 * torch.randn(9, 3), torch.randn(9, 4)
    inputs = F.linear(x, cell.weight_ih, cell.bias_ih)
    r, z, _ = F.hardsigmoid(inputs + F.linear(h, cell.weight_hh, cell.bias_hh)).chunk(3, 1)
    n = (inputs + F.linear(r * h, cell.weight_hh, cell.bias_hh))[:, 8:].tanh()
    torch.testing.assert_close(unquantized(cell, x, h), (1 - z) * n + z * h)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (qat.nn.LSTM, {"cell_clip": -1}, "positive"),
        (qat.nn.LSTM, {"proj_clip": 1}, "needs a projection"),
        (qat.nn.GRU, {"recurrent_activation": "relu"}, "hard_sigmoid"),
    ],
)
def test_bad_options(kind, options, message):
    with pytest.raises(qat.QatError, match=message):
        kind(2, 3, **options)
