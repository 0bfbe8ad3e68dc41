import copy

import pytest
import torch
from torch import nn

import qat
from tests.helpers import assert_exact, calibrated, exported, trained

LAYERS = [
    ("Linear", (6, 4), {"bias": False}, (8, 6)),
    ("Conv1d", (4, 6, 3), {"dilation": 2, "groups": 2}, (8, 4, 9)),
    ("Conv2d", (3, 4, 3), {"stride": 2, "padding": 1}, (8, 3, 6, 6)),
    ("Sigmoid", (), {}, (8, 6)),
    ("Tanh", (), {}, (8, 6)),
    ("Softmax", (), {"dim": -1}, (8, 6)),
]


@pytest.mark.parametrize(("name", "args", "kwargs", "shape"), LAYERS)
def test_alone_it_is_pytorchs_module_prepared(name, args, kwargs, shape):
    plain, ours = (getattr(package, name)(*args, **kwargs) for package in (nn, qat.nn))
    x = torch.randn(shape)
    assert isinstance(ours, type(plain))
    ours.load_state_dict(plain.state_dict())
    qat.calibrate(ours, [x])
    assert assert_exact(ours, x) == exported(calibrated(plain, x), x)


@pytest.mark.parametrize(("name", "steps"), [("Sigmoid", 256), ("Tanh", 128)])
def test_a_fixed_output_is_rounded_in_training_too(name, steps):
    y = getattr(qat.nn, name)()(torch.randn(64)) * steps
    assert y.equal(y.round())


def test_fake_quantize_rounds_and_passes_gradients_inside_its_range():
    module = qat.nn.FakeQuantize()
    qat.calibrate(module, [torch.tensor([0.0, 255.0])])
    qat.freeze(module)
    x = torch.tensor([-9.0, 0.4, 7.6, 300.0], requires_grad=True)
    y = module(x)
    y.sum().backward()
    assert y.tolist() == [0, 0, 8, 255]
    assert x.grad.tolist() == [0, 1, 1, 0]


def test_inside_a_prepared_model_it_is_an_ordinary_layer():
    x = torch.randn(8, 6)
    plain = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Identity(), nn.Tanh())
    ours = nn.Sequential(qat.nn.Linear(6, 4), nn.ReLU(), qat.nn.FakeQuantize(), qat.nn.Tanh())
    ours.load_state_dict(plain.state_dict())
    assert exported(calibrated(ours, x)) == exported(calibrated(plain, x))
    assert ours.state_dict().keys() == plain.state_dict().keys()


def test_inside_a_float_model_it_trains_and_keeps_its_ranges():
    model, x = nn.Sequential(qat.nn.Linear(6, 4), nn.GELU()), torch.randn(8, 6)
    restored = copy.deepcopy(model)
    trained(model, x)
    assert not model[0].weight.equal(restored[0].weight)
    restored.load_state_dict(model.state_dict())
    assert restored.eval()(x).equal(model.eval()(x))
    assert_exact(restored[0], x)
