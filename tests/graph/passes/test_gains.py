"""Constants and padding that cost no op in a whole model's file."""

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
    op_counts,
    ranges,
    snr_db,
    trained,
)

pytestmark = pytest.mark.usefixtures("without_arena")


def attention(m, x):
    return ((m.query(x) @ m.key(x).mT) / 12**0.5).softmax(-1) @ x


def make(function):
    return Net(function, query=nn.Linear(12, 12), key=nn.Linear(12, 12), table=nn.Embedding(9, 12))


@pytest.mark.parametrize(("target", "length"), [("reference", 5), ("micro", 5), ("micro", 70)])
def test_the_factor_on_attention_scores_costs_no_op(target, length):
    config, x = qat.Config(target=target), torch.randn(2, length, 12)
    model = make(attention)
    counts = op_counts(check_model(model, x, config=config, steps=8))
    without = make(lambda m, x: (m.query(x) @ m.key(x).mT).softmax(-1) @ x)
    assert counts == op_counts(assert_exact(calibrated(without, x, config=config), x))
    with torch.no_grad():
        quick = model(x)
    assert model(x).equal(quick)


def test_training_sees_what_comes_between_the_factor_and_the_softmax():
    def forward(m, x):
        scores = m.query(x) * 0.3
        return (scores.flip(-1) if m.training else scores).softmax(-1)

    model, x = make(forward), torch.randn(16, 12)
    plain = copy.deepcopy(model).train()
    assert snr_db(calibrated(model, x).train()(x), plain(x)) > 25


@pytest.mark.filterwarnings("error::qat.QatWarning")
@pytest.mark.parametrize("estimator", ["ema", "learned"])
def test_a_checkpoint_with_a_range_for_the_product_still_serves(estimator, monkeypatch):
    old, x = make(attention), torch.randn(4, 5, 12)
    new, config = copy.deepcopy(old), qat.Config(range_estimator=estimator)
    with monkeypatch.context() as patch:
        patch.setattr("qat.graph.passes.gains._is_gain", lambda *_: False)
        state = trained(calibrated(old, x, config=config), x, steps=1).state_dict()
        expected = old.eval()(x)
    qat.prepare(new, x, config).load_state_dict(state)
    assert "MUL" not in op_counts(assert_exact(new, x))
    assert ranges(new).keys() <= ranges(old).keys()
    assert snr_db(new(x), expected) > 35


class Cooled(nn.Module):
    def __init__(self, has_module):
        super().__init__()
        self.dense, self.softmax = nn.Linear(12, 4), nn.Softmax(-1) if has_module else None

    def scores(self, x):
        return self.dense(x) * 0.3

    def forward(self, x):
        return self.softmax(self.dense(x) * 0.3) if self.softmax else self.scores(x).softmax(-1)


@pytest.mark.parametrize("part", ["softmax", "scores"])
def test_a_signature_may_end_between_the_factor_and_the_softmax(part, tmp_path):
    x = torch.randn(8, 12)
    model = calibrated(Cooled(has_module=part == "softmax"), x)
    report = qat.export(model, tmp_path / "m.tflite", check=False, signatures=[part])
    assert qat.verify(model, report.path, [x]).mismatches == 0


NUMBERS = {
    "after a layer": (lambda m, x: x + m.query(x).relu() * 0.5, 0),
    "before a layer": (lambda m, x: m.key(x * x * 4), 1),
    "two in a row": (lambda m, x: m.query(x).tanh() * 0.3 * 1.7, 1),
    "no power of two": (lambda m, x: x + m.query(x) * 0.3, 1),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_products_with_numbers(name):
    function, products = NUMBERS[name]
    assert op_counts(check_model(make(function), torch.randn(8, 12), steps=4))["MUL"] == products


def test_any_factor_goes_into_an_embedding():
    model, tokens = make(lambda m, x: m.key(m.table(x) * 12**0.5)), torch.arange(9)[None]
    assert "MUL" not in op_counts(check_model(model, tokens, steps=4))


@pytest.mark.parametrize(
    ("target", "amounts", "stride", "pads"),
    [
        ("micro", (0, 1, 0, 1), 2, 0),
        ("micro", (1, 0, 1, 0), 2, 1),
        ("xnnpack", (1, 1, 1, 1), 1, 0),
        ("xnnpack", (0, 1, 0, 1), 2, 1),  # which SAME would add only at even sizes
    ],
)
def test_padding_goes_into_the_convolution(target, amounts, stride, pads):
    model = Net(lambda m, x: m.conv(F.pad(x, amounts)), conv=nn.Conv2d(3, 4, 3, stride))
    content = check_model(model, torch.randn(2, 3, 8, 8), config=qat.Config(target=target), steps=3)
    assert op_counts(content)["PAD"] == pads
