"""Indices, comparisons and choices. Inputs lie on levels, so that float makes the same choices."""

import copy

import pytest
import torch
from torch import nn

import qat
from tests.helpers import (
    Net,
    assert_exact,
    calibrated,
    check_model,
    exported,
    op_counts,
    snr_db,
    trained,
)

ORDER = torch.randperm(24, generator=torch.Generator().manual_seed(0))
TABLE = torch.linspace(-1, 1, 12).view(6, 2)


def tied(*shape):
    """Few values, each a level of their range in int8."""
    x = torch.randint(-2, 4, shape) * 1.0
    x.view(-1)[:2] = torch.tensor([-2, 3])
    return x


def by_constants(x):
    strided = x.clone()
    strided[:, :, ::3] = -x[:, :, 1::3]
    strided[:, [3, 0]] = x[:, 1:3]
    return (
        x[:, [2, -1, 0]],
        x.flatten(1)[:, ORDER],
        x[[0, 1], :, [-1, 2]],
        x[1, 1:, None, [[0], [5]]],
        x[:, TABLE[:4, 0] > -0.5],
        x.index_select(2, ORDER[ORDER < 6]),
        x.gather(1, ORDER.view(2, 2, 6)[..., :5] % 4),
        x.repeat_interleave(torch.tensor([2, 0, 1, 3]), 1),
        strided,
    )


def by_inputs(x, places):
    best = x.argmax(1)
    return (
        x[torch.arange(len(x)), places[:, 0] - 4],
        x[..., places],
        x.gather(1, best[:, None]),
        x.gather(1, places[..., None].expand(-1, -1, 6)),
        x.take_along_dim(places[:, None], 2),
        x.flatten(1).gather(1, best.gather(1, places) * 5 + places // 2),
        TABLE[best],
    )


def choices(x, keep):
    y, filled = x.flip(2), x.clone()
    filled[x > 2] = 1
    filled[keep] = TABLE[:, 0]
    return (
        torch.where(x > y, x, y * 0.7),
        torch.where((x >= 1) & ~(y == 3) | keep[..., None], -1.5, x),
        x.masked_fill(y <= TABLE[:, 1], 0),
        x.masked_fill(~keep[..., None], -torch.inf).max(1).values,
        (x != y).flip(1).float() * x + (x < y * 0.3),
        filled,
    )


@pytest.mark.parametrize(
    ("activations", "target"), [("int8", "xnnpack"), ("int16", "micro")], indirect=["target"]
)
def test_indices_and_choices(activations, target):
    model = Net(lambda _, x, i, keep: (*by_constants(x), *by_inputs(x, i), *choices(x, keep)))
    keep = torch.tensor([[1, 0, 1, 1], [0, 1, 0, 0]]).bool()
    inputs = tied(2, 4, 6), torch.tensor([[3, 0, 1], [1, 2, 2]]), keep
    check_model(model, *inputs, config=qat.Config(activations, target=target), steps=1.5)


def test_truth_values_and_indices_as_results(target):
    def forward(m, x):
        y = m.a(x)
        return y > 0.1, (y == y.amax(1, keepdim=True)).sum(1).int(), y.argmax(1).int() % 2

    x = torch.randn(2, 3, 5)
    assert_exact(
        calibrated(Net(forward, a=nn.Conv1d(3, 4, 1)), x, config=qat.Config(target=target)), x
    )


@pytest.mark.parametrize(("activations", "target"), [("int8", "xnnpack"), ("int16", "reference")])
def test_the_first_of_equal_values_ranks_first(activations, target):
    def forward(_, x):
        found = *x.topk(3), *x.topk(2, 1, largest=False), *x.sort(descending=True), x.argsort(0)
        return [each if each.is_floating_point() else each.int() for each in found]

    x = tied(2, 4, 40)
    model = calibrated(Net(forward), x, config=qat.Config(activations, target=target))
    assert_exact(model, x)
    assert model(x)[1].long().equal(x.argsort(dim=-1, descending=True, stable=True)[..., :3])
    torch.testing.assert_close(model(x)[2], x.topk(2, 1, largest=False).values, atol=1e-3, rtol=0)


def test_choices_train():
    def forward(m, x, lengths):
        y = m.a(x)
        y = torch.where(y > 0, y, y * 0.1)
        scores = y @ y.mT
        scores = scores.masked_fill(scores < scores.topk(3).values[..., -1:], -torch.inf)
        return m.b((scores.softmax(-1) @ y)[torch.arange(len(y)), lengths - 1])

    inputs = torch.randn(16, 5, 4), torch.randint(1, 6, (16,))
    model = Net(forward, a=nn.Linear(4, 6), b=nn.Linear(6, 2))
    plain = trained(copy.deepcopy(model), *inputs, steps=1)
    calibrated(model, 1.3 * inputs[0], inputs[1], config=qat.Config("int16"))  # so nothing clips
    trained(model, *inputs, steps=1)
    assert snr_db(model.a.weight.grad, plain.a.weight.grad) > 35
    assert snr_db(model(*inputs), model.eval()(*inputs)) > 20
    assert_exact(model, *inputs)


def test_choices_on_five_axes(target):
    model = Net(lambda _, x: torch.where((x > x.amin(2, True)) & (x < 2), x, x[:, :1]))
    check_model(model, tied(2, 2, 3, 2, 2), config=qat.Config(target=target))


def test_channels_of_pixels_are_reordered_as_they_are():
    model = Net(lambda m, x: m.a(x[:, [2, 1, 0]].float() / 255), a=nn.Conv2d(3, 2, 1))
    x = torch.randint(256, (2, 3, 2, 2), dtype=torch.uint8)
    expected = model(x)
    assert snr_db(calibrated(model, x)(x), expected) > 35
    assert "MUL" not in op_counts(exported(model, (x,)))


def test_operators_on_indices_compile():
    def forward(_, x, i):
        return (1 - x)[:, i // 2] * (x[:, [0, 2]] > 0)

    inputs = torch.randn(2, 3), torch.tensor([5, 1])
    model = calibrated(Net(forward), *inputs)
    assert torch.compile(model, backend="eager", fullgraph=True)(*inputs).equal(model(*inputs))


@pytest.mark.parametrize(
    ("function", "target", "message"),
    [
        (lambda _, x: x[x > 0], "reference", "shape that depends on the data"),
        (lambda _, x: x.topk(2).values, "micro", "topk has no int8 kernel on target 'micro'"),
        (lambda _, x: x[x.argmax(0).sort().values], "reference", "sort is not covered"),
    ],
)
def test_what_is_refused(function, target, message):
    with pytest.raises(qat.QatError, match=message):
        qat.prepare(Net(function), torch.randn(2, 3), qat.Config(target=target))
