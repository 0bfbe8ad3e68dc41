import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qat.kernels import fast_paths
from qat.kernels import layer as layers
from qat.kernels.integer import Rescaling, Rounding
from qat.kernels.layer import Layer, Window
from qat.kernels.recurrent import exact
from qat.numerics.scales import QuantParams
from tests.helpers import Net, calibrated

INT8, INT16 = QuantParams((0.1,), -77), QuantParams((0.001,), bits=16)
UNEVEN = (2, 0), (1, 3)
CASES = {  # the input's shape, the weights', the window, the input's qparams, rounding and gain
    "dense": ((70, 50), (67, 50), None, INT8, Rounding.FLOAT64, 1),
    "five axes": ((2, 1, 3, 2, 9), (4, 9), None, INT8, Rounding.TIES_UP, 1),
    "gain": ((3, 2, 9), (5, 9), None, INT8, Rounding.SHORT, 128),
    "int16": ((2, 4, 3, 5), (3, 5, 2, 2), Window(UNEVEN), INT16, Rounding.SHORT, 1),
    "strided": (
        (2, 9, 8, 3),
        (5, 3, 3, 2),
        Window(UNEVEN, (2, 1), (1, 3)),
        INT8,
        Rounding.TWICE,
        1,
    ),
    "grouped": ((1, 5, 5, 6), (4, 3, 3, 3), Window(groups=2), INT8, Rounding.FLOAT32, 1),
    "depthwise": (
        (2, 4, 5, 17),
        (17, 1, 3, 2),
        Window(UNEVEN, (1, 2), (2, 1), 17),
        INT8,
        Rounding.TWICE,
        1,
    ),
    "multiplied": ((1, 4, 4, 3), (6, 1, 3, 3), Window(groups=3), INT16, Rounding.SHORT, 1),
}


def plain_sums(levels, weights, window):
    if window is None:
        return F.linear(levels, weights)
    padded = F.pad(levels.permute(0, 3, 1, 2), (*window.padding[1], *window.padding[0]))
    sums = F.conv2d(padded, weights, None, window.strides, 0, window.dilations, window.groups)
    return sums.permute(0, 2, 3, 1)


def check(device, shape, weight_shape, window, q, rounding, gain, is_transposed=True):
    weights = torch.randint(-127, 128, weight_shape, dtype=torch.int8)
    # Halves of a step, so that there are ties, in another order in memory, and some out of range.
    x = torch.randint(-(2**q.bits) - 20, 2**q.bits + 20, shape[::-1]) * (q.scale / 2)
    x = x.permute(*reversed(range(len(shape))))
    x = x if is_transposed else x.contiguous()
    sums = gain * plain_sums(q.quantize(x).double() - q.zero_point, weights.double(), window)
    multipliers = (
        (0.5 + torch.rand(len(weights), dtype=torch.float64)) * 50 / (1 + sums.abs().mean())
    )
    bias = torch.randint(-999, 999, [len(weights)])
    rescaling = Rescaling.make(rounding, multipliers, bias, -3, (-100, 127), torch.int8)
    expected = rescaling.reference(sums)

    layer, x = Layer(weights.to(device), q, rescaling, window, gain), x.to(device)
    assert layer(q.quantize(x)).cpu().equal(expected)
    assert layer(layer.input_of(x), 0.3).cpu().equal((expected.float() + 3) * 0.3)
    x[(-1,) * x.dim()] = math.inf
    assert layer.input_of(x) is None


@pytest.mark.parametrize("case", CASES)
def test_a_layer_equals_plain_sums_that_are_rescaled(case):
    check("cpu", *CASES[case])


def pairs(least, greatest):
    return st.tuples(*[st.integers(least, greatest)] * 2)


@given(
    st.tuples(st.tuples(pairs(0, 5), pairs(0, 5)), pairs(1, 3), pairs(1, 2)),
    pairs(1, 3),
    pairs(5, 9),
    st.sampled_from([(1, 1, 1), (3, 17, 1), (8, 32, 1), (1, 16, 16), (1, 37, 37)]),
    st.booleans(),
)
def test_it_does_for_any_window(window, taps, sizes, channels, is_transposed):
    inputs, outputs, groups = channels
    shapes = (3, *sizes, inputs * groups), (outputs, inputs, *taps)
    check("cpu", *shapes, Window(*window, groups), INT8, Rounding.TWICE, 1, is_transposed)


@pytest.mark.parametrize("case", CASES)
def test_so_does_its_triton_kernel(gpu, case):
    check(gpu, *CASES[case])


def test_an_input_that_would_be_divided_too_often_is_quantized_first(gpu, monkeypatch):
    weights, x = (
        torch.ones(2, 2, 3, 3, dtype=torch.int8, device=gpu),
        torch.randn(1, 4, 4, 2, device=gpu),
    )
    rescaling = Rescaling.make(Rounding.TWICE, torch.ones(1), None, 0, (-128, 127), torch.int8)
    layer = Layer(weights, INT8, rescaling, Window())
    assert layer.input_of(x) is x
    monkeypatch.setattr(layers, "_MOST_FLOAT_READS", 100)
    assert layer.input_of(x).equal(INT8.quantize(x))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_with_given_states_is_the_same_in_two_kernels(gpu, kind, monkeypatch):
    def forward(m, x, h):
        return m.rnn(x, (h, h) if kind is nn.LSTM else h)

    model = Net(forward, rnn=kind(3, 2, batch_first=True, bidirectional=True))
    inputs = torch.randn(1, 2, 3, device=gpu), torch.randn(2, 1, 2, device=gpu)
    with torch.no_grad():
        fast = calibrated(model.to(gpu), *inputs)(*inputs)
        monkeypatch.setattr(exact, "serves", lambda _: False)
        monkeypatch.setattr(fast_paths, "ENABLED", False)
        torch.testing.assert_close(fast, model(*inputs), rtol=0, atol=0)
