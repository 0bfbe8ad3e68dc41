import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.targets import TARGETS
from qat.tflite.reader import parse
from tests.helpers import (
    Net,
    assert_exact,
    assert_within,
    calibrated,
    check_model,
    exported,
    on_int8_levels,
    op_counts_but_reshapes,
    output_scales,
    steps_apart,
    trained,
)

FUNCTIONS = {
    "add": lambda m, a, b: a + b,
    "sub": lambda m, a, b: F.relu(a - b),
    "mul": lambda m, a, b: a * b,
    "square": lambda m, a, b: a * a + b,
    "numbers": lambda m, a, b: (1 - a) * -0.5 + (2 * b - 3),
    "broadcast": lambda m, a, b: a * b.mean((2, 3), keepdim=True) + b.mean((0, 1)),
    "parameter": lambda m, a, b: a * m.gain - (m.gain + b),
    "mean of all": lambda m, a, b: (a * a).mean() + (b * b).mean(),
    "mean of channels": lambda m, a, b: (m.conv(a) + b).mean(1),
    "mean of rows": lambda m, a, b: (m.conv(a) + b).mean(-2).relu(),
    "cat": lambda m, a, b: torch.cat([m.conv(a), b * 3, a], 1).relu(),
    "cat of many": lambda m, a, b: torch.cat([m.conv(a), b] * 7, -1),
    "cat of fixed": lambda m, a, b: torch.cat([a.sigmoid(), b.sigmoid()], 2),
    "cat of mixed": lambda m, a, b: torch.cat([a.sigmoid(), b.tanh(), m.conv(b)], 1),
    "cat of a constant": lambda m, a, b: torch.cat([a + b, m.gain.expand(2, 3, 1, 5) * 9], 2),
    "pad": lambda m, a, b: F.pad(m.conv(a) + b, (1, 0, 2, 3, 0, 1)),
    "softmax": lambda m, a, b: (a.softmax(0), m.conv(b).softmax(2), a.softmax(-1)),
    "an input and a twin as outputs": lambda m, a, b: (lambda y: (y, a, y))(a + b),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name, device):
    model = Net(FUNCTIONS[name], conv=nn.Conv2d(3, 3, 1), gain=nn.Parameter(torch.randn(3, 1, 1)))
    inputs = torch.randn(2, 2, 3, 4, 5, device=device).unbind()
    check_model(model.to(device), *inputs, steps=3)
    with torch.no_grad():
        qat.freeze(model)
        simulated, exact = model.train()(*inputs), model.eval()(*inputs)
    steps = 1.5 if name.startswith("cat") else 3
    assert_within(steps, simulated, exact, output_scales(model, *inputs))


@pytest.mark.parametrize(
    "bounds", [(0, None), (0, 6), (-1, 1), (0, 1), (-2, 2), (-0.3, None), (None, 0.5)]
)
def test_a_clamp_around_zero_costs_no_op(bounds):
    model = Net(lambda m, x: m.fc(x).clamp(*bounds), fc=nn.Linear(4, 50))
    assert op_counts_but_reshapes(check_model(model, 5 * torch.rand(20, 4), steps=5)) == {
        "CONV_2D": 1
    }


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (lambda m, x: m.fc(x).clamp(0.25, 0.75), 3),
        (lambda m, x: m.fc(x).clamp(-0.8, -0.2), 2),
        (lambda m, x: m.fc(x).relu().clamp(-1, 0.5).clamp(min=0.1), 4),
        (lambda m, x: m.fc(x).clamp(max=0.2).clamp(min=0.5), 0.5),
        (lambda m, x: x.clamp(-0.5, 1), 2),
        (lambda m, x: F.relu6(x.sigmoid() * 9), 2),
        (lambda m, x: x.tanh().clamp(0, 0.5), 5),
        (lambda m, x: F.max_pool1d(x, 2).clamp(-0.5, 0.7), 1),
        (lambda m, x: (lambda y: y + y.relu())(m.fc(x)), 2),
    ],
)
def test_other_clamps(function, steps):
    check_model(Net(function, fc=nn.Linear(4, 8)), on_int8_levels(torch.randn(20, 4)), steps=steps)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, a, b: (a - a) + b * 0,
        lambda m, a, b: F.relu(a * -1 - b),
        lambda m, a, b: F.relu(a * (0 - b)).softmax(1),
        lambda m, a, b: (a * -1).relu().mean(1) + (b - 1e5).clamp(min=0).sigmoid().mean(1),
        lambda m, a, b: (lambda y: (y.relu(), y.clamp(min=-1e-9)))(0 - a - b),
    ],
)
def test_a_dead_tensor_after_large_ones_stays_dead(function):
    inputs = (1e4 * torch.rand(2, 6, 4) + 100).unbind()
    model = calibrated(Net(function), *inputs)
    assert_exact(model, *inputs)
    assert_within(0.5, model(*inputs), function(None, *inputs), output_scales(model, *inputs))


@pytest.mark.parametrize(
    ("module", "scale", "zero_point"),
    [(nn.Sigmoid(), 1 / 256, -128), (nn.Tanh(), 1 / 128, 0), (nn.Softmax(1), 1 / 256, -128)],
)
def test_fixed_ranges_hold_in_training_and_need_only_the_output(module, scale, zero_point):
    x = torch.randn(8, 6, requires_grad=True)
    model = calibrated(Net(lambda m, x: m.act(x) + 1, act=module), x).train()
    (tensor,) = (
        n.output
        for n in parse(exported(model)).graph(TARGETS["reference"]).nodes
        if n.operator.code != "ADD"
    )
    assert (tensor.q.scale, tensor.q.zero_point) == (scale, zero_point)

    saved, seen = [], []
    model.act.register_forward_pre_hook(lambda *_: saved.clear())
    model.act.register_forward_hook(lambda _, args, y: seen.append((args[0], y, saved.copy())))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(x)
    before, after, (kept,) = seen[-1]
    assert (after / scale).equal((after / scale).round())
    assert kept.equal(type(module).forward(module, before))


def in_place(operation):
    def run(m, y, x):
        operation(y, x)  # the result is not used
        return y

    return run


def plus_equals(m, y, x):
    y += x
    return y


SPELLINGS = {
    "relu": [
        lambda m, y, x: m.relu(y),
        lambda m, y, x: m.relu_in_place(y),
        lambda m, y, x: F.relu(y),
        lambda m, y, x: torch.relu(input=y),
        lambda m, y, x: y.relu(),
        lambda m, y, x: y.clamp(min=0),
        lambda m, y, x: torch.clamp_min(y, 0.0),
        lambda m, y, x: m.dropout(y).view(-1).relu().view_as(x),
        in_place(lambda y, x: y.relu_()),
        in_place(lambda y, x: F.relu(y, inplace=True)),
    ],
    "relu6": [
        lambda m, y, x: m.relu6(y),
        lambda m, y, x: F.relu6(y),
        lambda m, y, x: F.hardtanh(y, 0, 6),
        lambda m, y, x: y.relu().clip(max=6),
        in_place(lambda y, x: y.clamp_(0, 6)),
    ],
    "add": [
        lambda m, y, x: y + x,
        lambda m, y, x: torch.add(y, other=x),
        lambda m, y, x: y.add(x, alpha=1),
        plus_equals,
        in_place(lambda y, x: y.add_(x)),
    ],
    "sub": [
        lambda m, y, x: y - x,
        lambda m, y, x: torch.rsub(x, y),
        in_place(lambda y, x: y.sub_(x)),
    ],
    "mul": [
        lambda m, y, x: y * x,
        lambda m, y, x: torch.mul(y, x),
        in_place(lambda y, x: y.mul_(x)),
    ],
    "sigmoid": [
        lambda m, y, x: m.sigmoid(y),
        lambda m, y, x: F.sigmoid(y),
        lambda m, y, x: torch.sigmoid(y),
        in_place(lambda y, x: y.sigmoid_()),
    ],
    "tanh": [
        lambda m, y, x: F.tanh(y),
        lambda m, y, x: torch.tanh(y),
        in_place(lambda y, x: y.tanh_()),
    ],
    "softmax": [
        lambda m, y, x: m.softmax(y),
        lambda m, y, x: F.softmax(y, dim=-3),
        lambda m, y, x: y.softmax(1, dtype=torch.float32),
    ],
    "max_pool": [
        lambda m, y, x: m.pool(y),
        lambda m, y, x: F.max_pool2d(y, 2),
        lambda m, y, x: torch.max_pool2d(y, [2, 2], stride=(2, 2)),
    ],
    "global average": [
        lambda m, y, x: m.flatten(m.average(y)),
        lambda m, y, x: torch.flatten(F.adaptive_avg_pool2d(y, (1, 1)), 1),
        lambda m, y, x: y.mean((-1, -2), keepdim=True).view(y.size(0), -1),
        lambda m, y, x: (
            torch.mean(y, axis=[2, 3], keepdims=True).squeeze(3).squeeze(2).contiguous()
        ),
    ],
    "cat": [
        lambda m, y, x: torch.cat([y, x], 1),
        lambda m, y, x: torch.concat((y, x), dim=-3),
        lambda m, y, x: torch.concatenate([y, x], axis=1),
    ],
    "convolution": [
        lambda m, y, x: m.second(y),
        lambda m, y, x: F.conv2d(y, m.second.weight, m.second.bias, padding=(1, 1)),
    ],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_train_to_the_same_file(name):
    files = set()
    for spelling in SPELLINGS[name]:
        torch.manual_seed(0)
        model = Net(
            lambda m, x, spelling=spelling: spelling(m, m.conv(x), x),
            conv=nn.Conv2d(2, 2, 1),
            second=nn.Conv2d(2, 2, 3, padding=1),
            relu=nn.ReLU(),
            relu_in_place=nn.ReLU(inplace=True),
            relu6=nn.ReLU6(),
            dropout=nn.Dropout(0),
            sigmoid=nn.Sigmoid(),
            softmax=nn.Softmax(1),
            pool=nn.MaxPool2d(2),
            average=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
        )
        x = 4 * torch.randn(3, 2, 4, 4)
        files.add(assert_exact(trained(qat.prepare(model), x), x))
    assert len(files) == 1


def test_an_infinite_constant_is_refused():
    model = calibrated(Net(lambda m, x: x + m.offset, offset=torch.zeros(3)), torch.randn(2, 3))
    model.offset[0] = math.inf
    with pytest.raises(qat.QatError, match="add with a constant that holds NaN or infinity"):
        exported(model)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, a, b: (a - b).clamp(-1, 1),
        lambda m, a, b: (a + b).clamp(-1, 1),
        lambda m, a, b: (a * b).clamp(-50, 50),
        lambda m, a, b: F.hardsigmoid(5 * a) + F.hardsigmoid(b),
    ],
)
@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_a_result_far_beyond_its_range_saturates(function, activations, target):
    inputs = (1e4 * torch.randn(2, 40, 50)).unbind()
    model = calibrated(Net(function), *inputs, config=qat.Config(activations, target=target))
    assert_exact(model, *inputs)
    a, b = inputs
    is_clear = torch.stack([a, b, a + b, a - b]).abs().amin(0) > 1000  # of the inputs' rounding
    (scale,) = output_scales(model, a, b)
    assert steps_apart(model(a, b)[is_clear], function(None, a, b)[is_clear], scale) <= 2
