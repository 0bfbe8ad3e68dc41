"""Each back end against the plain reference, whose gradients come from autograd."""

import itertools
import math

import pytest
import torch
from torch import nn

import qat
from qat.kernels.recurrent import exact, fused, reference
from qat.kernels.recurrent.buffers import GruInputs, LstmInputs
from tests.helpers import calibrated

BOTH = False, True


TRITON = "cuda" if torch.cuda.is_available() else "interpreter"


@pytest.fixture(params=["numba", f"{TRITON} whole", f"{TRITON} stepwise"])
def place(request, monkeypatch):
    if request.param == "numba":
        return "cpu"
    pytest.importorskip("triton")
    from qat.kernels.recurrent import gpu

    most = math.inf if "whole" in request.param else 0
    monkeypatch.setattr("qat_triton_kernels.steps.MOST_BYTES_A_STEP", most)
    if TRITON == "interpreter":
        monkeypatch.setattr(fused, "_backend", lambda *_: gpu)
    return "cuda" if TRITON == "cuda" else "cpu"


@pytest.fixture
def batch(request):
    """The interpreter runs a program for each row, one by one."""
    return 2 if "interpreter" in request.node.name else 19


def lstm_inputs(peepholes=False, norm=False, projects=False, steps=4, batch=19, cells=35, scale=0):
    outputs = 21 if projects else cells
    return LstmInputs(
        2 * torch.randn(steps, batch, 4 * cells),
        torch.randn(batch, outputs),
        torch.randn(batch, cells),
        torch.randn(4 * cells, outputs) / 4,
        torch.randn(3 * peepholes, cells),
        torch.randn(2 * norm, 4 * cells),
        torch.randn(outputs * projects, cells) / 4,
        (torch.rand(steps, batch) < 0.8).to(torch.int8),
        torch.tensor([[scale, -0.6, 0.7], [scale, -1.5, 1.4], [scale, -0.5, 0.8]]),
        torch.tensor([3, 3.5, 4, 4.5, 2.5, 2.8]),
    )


def gru_inputs(steps=4, batch=19, size=35, scale=0):
    return GruInputs(
        2 * torch.randn(steps, batch, 3 * size),
        torch.randn(batch, size),
        torch.randn(3 * size, size) / 4,
        torch.randn(3 * size),
        (torch.rand(steps, batch) < 0.8).to(torch.int8),
        torch.tensor([[scale, -4.0, 4]]),
        torch.tensor([3.5]),
    )


def outcome(function, given, place, *flags):
    """Outputs, then the gradients of every float input, then raw values."""
    given = given._make(x.to(place, copy=True) for x in given)
    leaves = [x.requires_grad_() for x in given[:-3] if len(x)]
    result = function(given, *flags)
    *outputs, raw = result if isinstance(result, tuple) else (result, [])
    torch.manual_seed(1)
    gradients = torch.autograd.grad(outputs, leaves, [torch.randn(y.shape).to(y) for y in outputs])
    return [x.detach().cpu() for x in (*outputs, *gradients, *raw)]


def assert_agree(name, given, place, *flags):
    expected = outcome(getattr(reference, name), given, "cpu", *flags)
    for wanted, actual in zip(
        expected, outcome(getattr(fused, name), given, place, *flags), strict=True
    ):
        if len(actual):  # float32 sums of some hundred terms, a few times over
            torch.testing.assert_close(
                actual, wanted, rtol=0, atol=2e-5 * float(wanted.abs().max())
            )


@pytest.mark.parametrize("features", list(itertools.product(BOTH, repeat=3)), ids=str)
def test_lstm(features, place, batch):
    assert_agree("lstm", lstm_inputs(*features, batch=batch), place)


@pytest.mark.parametrize("flags", list(itertools.product(BOTH, repeat=2)), ids=str)
def test_gru(flags, place, batch):
    assert_agree("gru", gru_inputs(batch=batch), place, *flags)


def test_layers_wider_than_a_pass_of_the_product(place):
    assert_agree("lstm", lstm_inputs(steps=2, batch=1, cells=260), place)


@pytest.mark.parametrize("batch", [1, 2])
def test_rounded_states(batch, place):
    # Few values and coarse steps, so that none lies within float32's error of a tie.
    assert_agree("lstm", lstm_inputs(projects=True, batch=batch, cells=5, scale=0.1), place)
    assert_agree("gru", gru_inputs(batch=batch, size=5, scale=0.1), place, True, False)


@pytest.mark.parametrize("threads", [1, 2])
def test_wide_layers_on_one_thread_and_on_two(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_agree("lstm", lstm_inputs(steps=2, cells=150), "cpu")
        assert_agree("gru", gru_inputs(steps=2, size=150), "cpu", True, False)
    finally:
        torch.set_num_threads(before)


def test_nan_stays_in_its_row(place, batch):
    for function, given in (
        (fused.lstm, lstm_inputs(batch=batch)),
        (lambda g: [fused.gru(g, True, True)], gru_inputs(batch=batch)),
    ):
        given.active.fill_(1)
        given.sums[0, 1] = math.nan
        y = function(given._make(x.to(place) for x in given))[0]
        assert y[-1].isnan().any(1).tolist() == [False, True] + [False] * (batch - 2)


def test_the_reference_is_pytorch_when_nothing_is_limited():
    x, (h, c) = torch.randn(5, 2, 3), torch.randn(2, 1, 2, 4)
    active, free = torch.ones(5, 2), torch.tensor([[0, -math.inf, math.inf]] * 3)
    limits, none = torch.full((6,), math.inf), torch.empty(0, 4)
    layer = nn.LSTM(3, 4, bias=False)
    sums, weights = x @ layer.weight_ih_l0.T, layer.weight_hh_l0
    given = LstmInputs(sums, h[0], c[0], weights, none, none, none, active, free, limits)
    torch.testing.assert_close(reference.lstm(given)[0], layer(x, (h, c))[0])
    layer = nn.GRU(3, 4)
    sums, weights = x @ layer.weight_ih_l0.T + layer.bias_ih_l0, layer.weight_hh_l0
    given = GruInputs(sums, h[0], weights, layer.bias_hh_l0, active, free, limits[:1])
    torch.testing.assert_close(reference.gru(given, True, False), layer(x, h)[0])


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("units", [1, 67, 514])
def test_the_exact_kernels_agree_with_the_executor(kind, units, target, monkeypatch):
    layer, x = getattr(torch.nn, kind)(5, units, bidirectional=True), 3 * torch.randn(9, 6, 5)
    for parameter in layer.parameters():
        parameter.data = 2 * parameter.data.sign() if units > 67 else 8 * parameter.data
    calibrated(layer, x, config=qat.Config(target=target))
    with torch.no_grad():
        fast = layer(x)
        monkeypatch.setattr(exact, "serves", lambda _: False)
        torch.testing.assert_close(fast, layer(x), rtol=0, atol=0)
