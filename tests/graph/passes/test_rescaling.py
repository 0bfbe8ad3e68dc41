import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import (
    Net,
    assert_exact,
    calibrated,
    check_model,
    op_counts_but_reshapes,
    randomize_norms,
    ranges,
    snr_db,
)

pytestmark = pytest.mark.usefixtures("without_arena")

ARITHMETIC = {"MUL", "ADD", "SUB", "DEPTHWISE_CONV_2D", "RELU"}


def wide(vector):
    return vector.view(1, -1, 1, 1)


def frozen(m, x):
    y = m.conv(x)
    gain = wide(m.gain) * (wide(m.variance) + 1e-5).rsqrt()
    return (y * gain + (wide(m.shift) - wide(m.mean) * gain)).relu()


def in_place(m, x):
    x = x * x
    y = m.conv(x)
    x.zero_()
    return y.sub_(wide(m.mean)).mul_(wide(m.gain)).relu_()


FOLDED = {
    "frozen": frozen,
    "textbook": lambda m, x: (
        wide(m.gain) * ((m.conv(x) - wide(m.mean)) / wide(m.variance).sqrt()) + wide(m.shift)
    ),
    "in place": in_place,
    "numbers too": lambda m, x: 1 - m.conv(x) * 0.5 * m.gain[:, None, None],
    "expanded": lambda m, x: (y := m.conv(x)) / wide(m.variance).expand_as(y),
    "around a norm": lambda m, x: (m.norm(m.conv(x) + wide(m.shift)) * wide(m.gain)).relu(),
    "computed norm": lambda m, x: F.batch_norm(m.conv(x), m.mean, m.variance, m.gain + 1),
    "layer scale": lambda m, x: wide(m.gain) * F.dropout(m.dense(x), 0.0).permute(0, 3, 1, 2),
    "norm of rows": lambda m, x: m.rows(m.dense(x).flatten(0, 2)).relu().view(-1, 10),
    "transposed": lambda m, x: m.up(x).flatten(2) * m.gain[:, None],
}
KEPT = {
    "along time": lambda m, x: m.conv(x) * m.gain,
    "read twice": lambda m, x: (y := m.conv(x)) * wide(m.gain) + y,
    "divisor": lambda m, x: m.gain / (m.dense(x) + 9),
    "after a clamp": lambda m, x: m.dense(x).relu() * m.gain,
    "positions": lambda m, x: m.dense(x[:, 0]) + m.table[: x.shape[2]],
    "a row for each": lambda m, x: m.dense(x[:, 0, 0]) + m.shift.repeat(len(x), 1),
}


def make(function):
    model = Net(
        function,
        conv=nn.Conv2d(3, 5, 1),
        up=nn.ConvTranspose2d(3, 5, 2, 2),
        dense=nn.Linear(5, 5),
        norm=nn.BatchNorm2d(5),
        rows=nn.BatchNorm1d(5),
        gain=nn.Parameter(torch.tensor([1.5, -0.7, 0.0, 1.0, 0.2])),
        shift=nn.Parameter(torch.randn(5)),
        table=nn.Parameter(torch.randn(9, 5)),
    )
    model.register_buffer("mean", torch.randn(5))
    model.register_buffer("variance", torch.rand(5) + 0.5)
    return randomize_norms(model)


@pytest.mark.parametrize("name", FOLDED)
def test_gains_and_offsets_fold(name):
    model, x = make(FOLDED[name]), torch.randn(2, 3, 4, 5)
    content = check_model(model, x, config=qat.Config(target="portable"), steps=3)
    assert op_counts_but_reshapes(content).keys() & ARITHMETIC == (
        {"MUL"} if name == "in place" else set()
    )
    with torch.no_grad():
        quick = model(x)
    assert model(x).equal(quick)


@pytest.mark.parametrize("name", KEPT)
def test_what_is_not_one_for_each_channel_stays_even_with_one_row(name):
    content = check_model(make(KEPT[name]), torch.randn(1, 3, 1, 5), steps=5)
    assert op_counts_but_reshapes(content).keys() & {"MUL", "ADD"}


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_unlike_channels_keep_their_precision(activations):
    model, x, spread = make(frozen), torch.randn(8, 3, 4, 5), torch.logspace(-3, 0, 5)
    model.conv.weight.data *= spread.view(5, 1, 1, 1)
    model.conv.bias.data *= spread
    model.mean *= spread
    model.variance.copy_(spread**2)
    expected = model(x)
    calibrated(model, x, config=qat.Config(activations, target="micro"))
    assert snr_db(model(x), expected) > 35
    assert_exact(model, x)


@pytest.mark.parametrize("name", ["frozen", "around a norm", "layer scale"])
def test_they_train(name):
    model, x = make(FOLDED[name]), torch.randn(8, 3, 4, 5)
    plain = copy.deepcopy(model)
    calibrated(model, torch.cat([x, 2 * x])).train()
    for each in model, plain:
        for _ in range(2):  # the first call takes no short cuts
            each(x).square().mean().backward()
    assert snr_db(model.gain.grad, plain.gain.grad) > 20
    before = model.eval()(x)
    model.gain.data *= 0.5
    assert not model(x).equal(before)
    assert_exact(model, x)


@pytest.mark.filterwarnings("error::qat.QatWarning")
@pytest.mark.parametrize("estimator", ["minmax", "learned"])
def test_a_checkpoint_from_before_the_fold_still_serves(estimator, monkeypatch):
    old, x = make(FOLDED["textbook"]), torch.randn(4, 3, 4, 5)
    new, config = copy.deepcopy(old), qat.Config(range_estimator=estimator)
    expected = old(x)
    with monkeypatch.context() as patch:
        patch.setattr("qat.graph.passes.fuse.with_rescaling", lambda node, *_: (node, []))
        state = calibrated(old, x, config=config).state_dict()
    qat.prepare(new, x, config).load_state_dict(state)
    assert not op_counts_but_reshapes(assert_exact(new, x)).keys() & ARITHMETIC
    assert ranges(new).keys() <= ranges(old).keys()
    assert snr_db(new(x), expected) > 30
