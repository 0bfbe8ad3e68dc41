"""The short cuts of training and of `eval()` change nothing that a script can see."""

import copy
import math

import pytest
import torch
from torch import nn

import qat
from qat.core.program import GraphProgram
from tests.helpers import (
    Net,
    assert_exact,
    assert_within,
    calibrated,
    images,
    randomize_norms,
    small_cnn,
    trained,
)


def block(forward, **more):
    return randomize_norms(Net(forward, conv=nn.Conv2d(3, 4, 3), norm=nn.BatchNorm2d(4), **more))


def plain(m, x):
    return m.norm(m.conv(x)).relu()


def in_place(m, x):
    y = m.norm(m.conv(x))
    y.relu_()
    return y.view(len(y), -1)


def keeping(m, x):
    first = m.conv(x)
    second = m.norm(first)
    if m.keeps:
        m.kept = first, second
    return second.relu()


def looking(m, x):
    first = m.conv(x)
    second = m.norm(first)
    if m.keeps:
        m.kept = first * 1, second * 1
    return second.relu_()


@pytest.mark.parametrize("forward", [plain, in_place])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_fused_step_is_the_step_of_its_parts(forward, frozen):
    model, x = calibrated(block(forward), images()).train(), images()
    qat.freeze(model, batch_norm=frozen)
    model(x)
    parts = copy.deepcopy(model)
    parts.conv.register_forward_hook(lambda *_: None)  # which keeps PyTorch's layout and kernels
    outputs = [each(x) for each in (model, parts)]
    assert outputs[0].is_contiguous()
    assert (outputs[0] != outputs[1]).float().mean() < 0.01
    for y in outputs:
        (y * torch.arange(y.numel()).view(y.shape).sin()).sum().backward()
    for name in "conv.weight", "norm.weight", "norm.bias":
        gradients = (each.get_parameter(name).grad for each in (model, parts))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), parts.state_dict())


@pytest.mark.parametrize("forward", [keeping, looking])
@pytest.mark.parametrize("training", [False, True])
def test_a_value_inside_a_fused_layer_is_there_when_it_is_first_wanted(forward, training):
    model, x = trained(qat.prepare(block(forward, keeps=False)), images()), images()
    model.train(training).keeps = True
    with torch.set_grad_enabled(training):
        model(x)
    first, second = model.kept
    real = torch.conv2d(x, *model.conv.parameters())
    scale = float((real.max() - real.min()).detach()) / 255  # if it had a range of its own
    assert_within(1.5, first, real, [scale])
    statistics = model.norm.running_mean.clone(), model.norm.running_var.clone()
    expected = nn.functional.batch_norm(first, *statistics, *model.norm.parameters(), training)
    torch.testing.assert_close(second, expected, rtol=0, atol=1e-5)
    if training:
        assert torch.autograd.grad(second.square().sum(), model.norm.weight)[0].all()


@pytest.mark.parametrize("write", [torch.Tensor.relu_, lambda y: y.data.view(-1).zero_()])
def test_such_a_value_is_of_the_layers_input_as_it_was(write):
    def forward(m, x):
        y = x + 1
        first = m.conv(y)
        result = m.norm(first).relu()
        if m.writes:
            write(y)
        if m.keeps:
            m.kept = first
        return result

    model, x, kept = calibrated(block(forward, keeps=False, writes=False), images()), images(), []
    for writes in False, True:
        model.keeps, model.writes = True, writes
        with torch.no_grad():
            model(x)
        kept.append(model.kept)
    assert kept[0].equal(kept[1])


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient + 0 * ctx.saved_tensors[0].view(-1).sum()


@pytest.mark.parametrize("steps_before", [0, 3])
def test_a_custom_function_on_a_norm_always_gets_its_gradient(steps_before):
    def forward(m, x):
        y = m.norm(m.conv(x))
        side = Reversal.apply(y).sum() if m.training and m.is_on else None
        return y.relu(), side

    model = qat.prepare(block(forward, is_on=False))
    for _ in range(steps_before):
        model(images())
    model.is_on = True
    for _ in range(3):
        assert (torch.autograd.grad(model(images())[1], model.norm.bias)[0] == -8 * 36).all()


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_what_hooks_and_attributes_keep_can_be_viewed(mode):
    hooked, kept, seen = qat.prepare(small_cnn()), qat.prepare(block(keeping, keeps=True)), []
    hooked[2].register_forward_hook(lambda _, __, y: seen.append(y))
    for model in hooked, kept:
        getattr(trained(model, images()), mode)()
        with torch.no_grad():
            model(images())
    assert all(x.is_contiguous() for x in (*seen, *kept.kept))


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_returned_feature_map_is_the_one_that_the_rest_is_made_from(mode):
    model = trained(qat.prepare(block(lambda m, x: ((y := plain(m, x)).mean(), y))), images())
    score, features = getattr(model, mode)()(images())
    assert features.is_contiguous()
    assert torch.autograd.grad(score, features)[0].any()


@pytest.mark.parametrize("alias", [lambda y: y.view(8, -1), torch.flatten, torch.Tensor.contiguous])
def test_training_alone_may_write_through_a_view_and_keep_a_feature_map(alias):
    def forward(m, x):
        y = plain(m, x) + 1
        if m.training:
            m.kept = {"first": plain(m, x)}
            alias(y).zero_()
        return y

    model = qat.prepare(block(forward))
    for _ in range(3):
        assert not model(images()).any()
        assert model.kept["first"].is_contiguous()


def test_values_are_there_after_forward_has_raised():
    def forward(m, x):
        y = m.conv(x)
        if m.stops:
            raise StopIteration(y)
        return m.norm(y).relu()

    model = calibrated(block(forward, stops=False), images())
    model.stops = True
    with torch.no_grad(), pytest.raises(StopIteration) as caught:
        model(images())
    assert caught.value.value.isfinite().all()


EDITS = {
    "weight": lambda m: m[0].weight.data.view(-1)[-1:].add_(0.3),
    "through NumPy": lambda m: m[5].bias.detach().numpy().fill(0.5),
    "statistics": lambda m: m[1].running_var.data.mul_(2),
    "new parameter": lambda m: setattr(m[5], "weight", nn.Parameter(-m[5].weight)),
    "range": lambda m: qat.calibrate(m, [images() / 2]),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_eval_keeps_its_layers_and_is_never_stale(edit, context, monkeypatch):
    model, x, made, make = calibrated(small_cnn(), images()), images(), [], GraphProgram.__init__
    with context():
        before = model(x)
    monkeypatch.setattr(GraphProgram, "__init__", lambda *a, **k: made.append(1) or make(*a, **k))
    with torch.no_grad():
        assert model(x).equal(before)
    assert not made
    EDITS[edit](model)
    with context():
        after = model(x)
    assert not after.equal(before)
    assert after.equal(model(x))  # with gradients, which keeps nothing


def test_tables_of_large_elementwise_layers_are_exact(target):
    def forward(m, a, b):
        return (
            (a + b).relu(),
            a * b,
            (0.3 - a).sigmoid(),
            nn.functional.hardswish(b),
            a / (b * b + 1),
        )

    inputs = torch.randn(2, 300, 300)
    model = calibrated(Net(forward), *inputs, config=qat.Config(target=target))
    assert_exact(model, 2 * inputs[0], inputs[1].T)


def test_nan_stays_in_its_own_row():
    model, x = calibrated(small_cnn(), images()), images()
    with torch.no_grad():
        expected = model(x)
        x[3, 0, 4, 4] = math.nan
        found = model(x)
    expected[3] = math.nan
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("position", [0, 1])
def test_so_it_does_in_a_recurrent_layers_input_or_state(position):
    inputs = [torch.randn(2, 3, 4), torch.randn(1, 3, 5)]
    model = calibrated(nn.GRU(4, 5), *inputs)
    inputs[position][0, 1, 2] = math.nan
    with torch.no_grad():
        assert model(*inputs)[1][0].isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.conv(x[:, :, 1:-1, 1:-1]).relu().view(8, -1),
        lambda m, x: m.norm(m.conv(x.mT)).relu(),
        lambda m, x: m.norm(m.conv(x)).view(8, -1).relu(),
    ],
)
def test_results_have_the_layout_of_the_float_model(forward):
    model, x = trained(qat.prepare(block(forward)), images()), images()
    assert model(x).is_contiguous()
    with torch.no_grad():
        y = model.eval()(x)
    assert y.is_contiguous()
    assert y.equal(model(x))


def test_a_norm_under_no_grad_is_not_trained():
    def forward(m, x):
        with torch.no_grad():
            y = m.norm(m.conv(x))
        return y.relu() * m.gain

    model = trained(qat.prepare(block(forward, gain=nn.Parameter(torch.ones(1)))), images())
    assert model.norm.weight.grad is None


def test_the_gradient_is_right_after_a_norms_input_has_changed_its_layout():
    def forward(m, x):
        y = m.conv(x)
        z = m.norm(y).relu()
        if m.training and m.looks:
            y.view(-1)
        return z

    model, x = trained(qat.prepare(block(forward, looks=False)), images()), images()
    twin = copy.deepcopy(model)
    twin.looks = True
    found = [torch.autograd.grad(m(x).square().sum(), m.conv.weight) for m in (model, twin)]
    torch.testing.assert_close(*found)
