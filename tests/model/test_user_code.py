"""The user's own `forward` keeps running, with everything that PyTorch lets it do."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import (
    Net,
    assert_exact,
    calibrated,
    exported,
    images,
    op_counts,
    op_counts_but_reshapes,
    ranges,
    small_cnn,
    trained,
)
from tests.sweeps import in_the_sweep


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))


def test_the_model_keeps_its_class_parameters_children_and_keys():
    model = small_cnn()
    before = list(model.parameters()), list(model.modules()), list(model.state_dict())
    assert qat.prepare(model) is model
    trained(model, images())
    assert type(model) is nn.Sequential
    assert all(a is b for a, b in zip(model.parameters(), before[0], strict=True))
    assert list(model.modules()) == before[1]
    assert [key for key in model.state_dict() if not key.startswith("_qat.")] == before[2]


def test_hooks_see_each_module_once_a_call(device):
    model, x = small_cnn().to(device), images(device=device)
    trained(qat.prepare(model), x)
    outputs, gradients = [], []
    for module in model:
        module.register_forward_hook(lambda _, __, y: outputs.append(y))
    model[5].register_full_backward_hook(lambda _, __, grads: gradients.append(grads[0]))
    result = model(x)
    result.sum().backward()
    assert len(outputs) == len(model)
    assert outputs[0].min() < 0 == outputs[2].min()  # the convolution's is not yet clamped
    assert len(outputs[2].unique()) <= 256
    assert gradients[0].equal(torch.ones_like(result))
    assert_exact(model, x)


def test_a_hook_that_changes_an_output_is_part_of_the_file():
    model, x = mlp(), torch.randn(8, 6)
    model[0].register_forward_hook(lambda _, __, y: y * 2)
    assert op_counts(assert_exact(calibrated(model, x), x))["MUL"] == 1


def test_a_hook_may_read_values():
    model, x, means = mlp(), torch.randn(8, 6), []
    model[1].register_forward_hook(lambda _, __, y: means.append(y.mean().item()))
    assert_exact(trained(qat.prepare(model), x), x)
    assert max(means) > 0


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_a_custom_backward_function_still_runs():
    x, gradients = torch.randn(8, 6), []
    for between in Reversed.apply, lambda x: x:
        torch.manual_seed(1)
        model = Net(lambda m, x, f=between: m.b(f(m.a(x))), a=nn.Linear(6, 6), b=nn.Linear(6, 2))
        qat.prepare(model)(x).sum().backward()
        gradients.append(model.a.weight.grad)
        assert_exact(model, x)
    assert gradients[0].any()
    assert gradients[0].equal(-gradients[1])


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, labels=None):
        logits = self.body(x)
        return logits if labels is None else (F.cross_entropy(logits, labels), logits)


class NeedsLabels(Classifier):
    def forward(self, x, target):
        logits = self.body(x)
        return {"loss": (logits - target).square().mean(), "logits": logits}


def test_a_loss_inside_forward_stays_float():
    model, x, labels = qat.prepare(Classifier()), torch.randn(8, 6), torch.randint(3, (8,))
    for mode in True, False:
        loss, logits = model.train(mode)(x, labels=labels)
        assert loss == F.cross_entropy(logits, labels)
    assert op_counts_but_reshapes(assert_exact(model, x)) == {"CONV_2D": 2}


def test_labels_that_forward_needs_are_left_out_of_the_file(tmp_path):
    model, x, target = qat.prepare(NeedsLabels()), torch.randn(8, 6), torch.randn(8, 3)
    result = model(x, target)
    assert result["loss"] == (result["logits"] - target).square().mean()
    report = qat.export(model, tmp_path / "m.tflite")
    assert [end.name for end in (*report.inputs, *report.outputs)] == ["x", "logits"]
    assert "'target'" in report.notes[0]
    assert "'loss'" in report.notes[1]
    assert qat.verify(model, report.path, [(x, target)]).mismatches == 0


def test_bce_loss_on_a_saturated_sigmoid_keeps_its_gradient():
    model = qat.prepare(nn.Sequential(nn.Sigmoid()))
    x = torch.tensor([[-7.0, -8, 8]], requires_grad=True)
    nn.BCELoss(reduction="sum")(model(x), torch.ones(1, 3)).backward()
    assert x.grad[0, 0] == pytest.approx(-1, abs=0.01)
    assert model.eval()(x)[0, 0] == 0


def test_a_direct_call_of_a_submodule_gives_what_it_gives_inside():
    model = nn.Sequential(mlp(), nn.Tanh(), nn.Linear(3, 2))
    x, inside = torch.randn(8, 6), []
    trained(qat.prepare(model), x).eval()
    model[0].register_forward_hook(lambda _, __, y: inside.append(y))
    whole = model(x)
    assert model[0](x).equal(inside[0])
    assert model[2](model[1](model[0](x))).equal(whole)


def test_a_submodule_called_before_the_model_warns():
    model = qat.prepare(mlp())
    with pytest.warns(qat.QatWarning, match="runs in float"):
        model[0](torch.randn(2, 6))


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_copy_trains_as_the_original_and_apart_from_it(duplicate, steps):
    x = images()
    model = trained(qat.prepare(small_cnn()), x, steps=steps)
    twin, before = duplicate(model), copy.deepcopy(model.state_dict())
    trained(twin, 2 * x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert exported(trained(model, 2 * x)) == exported(twin)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(True))
        self.head = nn.Linear(3, 2)

    def forward(self, x):
        return self.head(F.relu(self.block(x) + x).mean((2, 3))).softmax(1)


@pytest.mark.parametrize("backend", [in_the_sweep("aot_eager"), "inductor"])
def test_compiling_with_no_graph_break(backend, device):
    torch.compiler.reset()
    x = images(device=device)
    model = trained(qat.prepare(Residual().to(device)), x, steps=1)
    twin, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True, backend=backend)
    for each in compiled, twin:
        each.zero_grad()
        each(2 * x)[:, 0].sum().backward()
    torch.testing.assert_close(ranges(model), ranges(twin))
    torch.testing.assert_close(model.head.weight.grad, twin.head.weight.grad)
    with torch.no_grad():
        assert compiled.eval()(x).equal(model(x))
    assert exported(compiled) == exported(model)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: torch.stack([m.a(row) for row in x]),
        lambda m, x: m.a(x[0].T.T),
        lambda m, x: m.rnn(2 * x)[0].relu(),
        lambda m, x: m.a(torch._dynamo.graph_break() or x.relu()),
    ],
    ids=["iteration", "T", "LSTM", "graph break"],
)
@pytest.mark.parametrize("steps", [0, 1])
def test_what_the_compiler_cannot_follow_runs_eagerly_and_stays_quantized(function, steps):
    torch.compiler.reset()
    model, x = Net(function, a=nn.Linear(5, 5), rnn=nn.LSTM(5, 5)), torch.randn(2, 3, 5)
    twin = copy.deepcopy(trained(qat.prepare(model), x, steps=steps))
    compiled = torch.compile(model, backend="aot_eager")
    for mode in True, True, False:
        assert compiled.train(mode)(x).equal(twin.train(mode)(x))
