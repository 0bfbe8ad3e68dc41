import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import Net, assert_exact, exported, ranges
from tests.sweeps import in_the_sweep


def fit(model, x, y, steps):
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    return model


def assert_near_float(model, twin, x):
    twin.load_state_dict(model.state_dict(), strict=False)
    expected = twin.eval()(x)
    assert (model.eval()(x) - expected).norm() < 0.04 * expected.norm()


def decoding(m, x):
    return m.a(x) if m.training else m.a(x) * 8 + 3


def rescaling(m, x):
    return m.b(m.a(x) if m.training else m.a(x) * 3)


def other_factor(m, x):
    return m.a(x) * (1.5 if m.training else 6)


def merging(m, x):
    if m.training:
        return x @ m.down.T @ m.up.T + F.linear(x, m.a.weight.detach())
    return F.linear(x, m.a.weight + m.up @ m.down)


def merging_linears(m, x):
    if m.training:
        return F.linear(F.linear(x, m.down), m.up) + F.linear(x, m.a.weight.detach())
    return merging(m, x)


def head(function):
    torch.manual_seed(0)
    down, up = nn.Parameter(torch.randn(2, 8)), nn.Parameter(torch.zeros(4, 2))
    model = Net(function, a=nn.Linear(8, 4), b=nn.Linear(4, 4), down=down, up=up)
    x = torch.randn(64, 8)
    return model, x, x @ torch.randn(8, 4)


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("function", [decoding, rescaling, other_factor, merging, merging_linears])
def test_ranges_that_training_does_not_reach_follow_the_weights(function, is_calibrated):
    model, x, y = head(function)
    twin = copy.deepcopy(model)
    qat.prepare(model)
    if is_calibrated:
        qat.calibrate(model, [x])
    content, before = exported(fit(model, x, y, 80), x), ranges(model)
    assert_near_float(model, twin, x)
    assert assert_exact(model, x) == content
    torch.testing.assert_close(ranges(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("function", [decoding, in_the_sweep(merging)])
def test_they_follow_under_the_compiler_too(function):
    torch.compiler.reset()
    model, x, y = head(function)
    twin = copy.deepcopy(model)
    qat.prepare(model)(x)
    fit(torch.compile(model, fullgraph=True, backend="aot_eager"), x, y, 80)
    assert_near_float(model, twin, x)


def test_they_follow_on_a_path_that_a_flag_chooses():
    class Flagged(nn.Linear):
        def forward(self, x, decode=False):
            return super().forward(x) * 8 + 3 if decode else super().forward(x)

    (_, x, y), model = head(decoding), qat.prepare(Flagged(8, 4))
    qat.calibrate(model, [(x, True)])
    expected = F.linear(x, fit(model, x, y, 80).weight, model.bias) * 8 + 3
    assert (model.eval()(x, True) - expected).norm() < 0.04 * expected.norm()


def switched(m, x):
    return m.a(x) * m.stride + 3 if m.decodes else m.a(x)


def test_they_follow_on_a_path_that_an_attribute_chooses():
    model, x, y = head(switched)
    model.decodes, model.stride = True, 8
    twin = copy.deepcopy(model)
    qat.calibrate(qat.prepare(model), [x])
    model.decodes = False
    assert not fit(model, x, y, 80).decodes
    model.decodes = True
    assert_near_float(model, twin, x)


def test_a_path_that_the_model_can_no_longer_take_does_not_stop_training():
    model, x, y = head(switched)
    model.decodes, model.stride = True, 8
    qat.calibrate(qat.prepare(model), [x])
    model.decodes, model.stride = False, None
    assert F.mse_loss(fit(model, x, y, 60)(x), y) < 0.1 * y.square().mean()


def test_frozen_ranges_stay():
    model, x, y = head(decoding)
    qat.calibrate(qat.prepare(model), [x])
    qat.freeze(model)
    before = ranges(model)
    torch.testing.assert_close(ranges(fit(model, x, y, 5)), before, rtol=0, atol=0)


def test_only_a_model_that_needs_them_makes_extra_calls():
    counts = []
    for function in lambda m, x: m.a(x), decoding:
        model, x, _ = head(function)
        qat.prepare(model)
        for _ in range(120):
            model(x)
        calls = []
        model.a.register_forward_hook(lambda module, *_, calls=calls: calls.append(module.training))
        for _ in range(16):
            model(x)
        counts.append((calls.count(True), calls.count(False)))
    assert counts == [(16, 0), (16, 2)]


class Adapted(nn.Linear):
    """`train(False)` merges a low-rank update into the weight."""

    def __init__(self, through_data):
        super().__init__(8, 8)
        self.down, self.up = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
        self.up.weight.data *= 5
        self.merged, self.through_data = [], through_data

    def train(self, mode=True):
        if mode == bool(self.merged):
            with torch.no_grad():
                weight = self.weight.data if self.through_data else self.weight
                weight += (-1 if mode else 1) * self.up.weight @ self.down.weight
            self.merged[:] = [] if mode else ["update"]
        return super().train(mode)

    def forward(self, x):
        y = super().forward(x)
        return y if self.merged else y + self.up(self.down(x))


@pytest.mark.parametrize("through_data", [False, True])
def test_an_adapter_that_eval_merges(through_data):
    torch.manual_seed(0)
    model = nn.Sequential(Adapted(through_data), nn.ReLU(), Adapted(through_data))
    twin, x = copy.deepcopy(model), torch.randn(64, 8)
    y = model(x).detach() * 2
    fit(qat.prepare(model), x, y, 60)
    assert F.mse_loss(model(x), y) < 0.1 * y.square().mean()
    weights = copy.deepcopy(model.state_dict())
    content = exported(model, x)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert_near_float(model, twin, x)
    assert assert_exact(model, x) == content


def test_a_training_loop_named_train_is_not_called():
    class Learner(nn.Linear):
        def train(self, epochs=10):
            raise AssertionError

    model, x = qat.prepare(Learner(8, 4)), torch.randn(64, 8)
    assert len(model(x).unique()) < 256
    assert exported(model)


def test_a_cuda_graph_leaves_out_the_extra_call_and_says_so(monkeypatch):
    model, x = qat.prepare(Net(decoding, a=nn.Linear(4, 2))), torch.randn(8, 4)
    model(x)
    before = {name: row.clone() for name, row in ranges(model).items()}
    monkeypatch.setattr("qat.model.eval_only.is_capturing", lambda _: True)
    with pytest.warns(qat.QatWarning, match="replays of a CUDA graph will not move it"):
        model(3 * x)
    moved = {name for name, row in ranges(model).items() if not row.equal(before[name])}
    assert len(moved) == 2 < len(before)  # the input and the layer
