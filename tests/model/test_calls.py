import copy
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import qat
from tests.helpers import (
    assert_exact,
    assert_within,
    calibrated,
    exported,
    images,
    output_scales,
    ranges,
    small_cnn,
    trained,
)


def test_training_learns(device):
    x, labels = images(32, device), torch.randint(5, (32,), device=device)
    model = qat.prepare(small_cnn().to(device))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    assert model.eval()(x).argmax(1).equal(labels)
    assert_exact(model, x)


def test_the_dropout_rate_survives():
    model = qat.prepare(nn.Sequential(nn.Sigmoid(), nn.Dropout(0.3), nn.Flatten()))
    x = torch.rand(100, 100)
    assert (model(x) == 0).float().mean() == pytest.approx(0.3, abs=0.02)
    assert model.eval()(x).all()


@pytest.mark.parametrize("momentum", [0.37, None])
def test_batch_norm_keeps_its_momentum_and_epsilon_after_an_example_of_one(momentum):
    twin = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4, eps=2, momentum=momentum))
    model, x = qat.prepare(copy.deepcopy(twin), torch.randn(1, 6)), torch.randn(64, 6) + 1
    for mode in True, True, False:
        actual = model.train(mode)(x)
        assert_within(2, actual, twin.train(mode)(x), output_scales(model, x))
    torch.testing.assert_close(model[1].state_dict(), twin[1].state_dict(), rtol=0, atol=0.01)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_bad_batch_reaches_the_loss_and_poisons_nothing(bad, steps_before, device):
    x = images(device=device)
    model = trained(qat.prepare(small_cnn().to(device), x), x, steps=steps_before)
    before, spoiled = ranges(model), x.clone()
    spoiled[0, 0, 0, 0] = bad
    assert model(spoiled).sum().isnan()
    torch.testing.assert_close(ranges(model), before, rtol=0, atol=0)
    assert_exact(trained(model, x), x)


def test_nan_reaches_the_output_of_eval():
    model, x = calibrated(small_cnn(), images()), images()
    x[0, 0, 0, 0] = math.nan
    assert model(x).isnan().any(dim=1).tolist() == [True] + [False] * 7


def test_a_training_step_reads_nothing_back_from_the_device(device):
    class Forbid(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {
                *func.tags
            }
            return func(*args, **(kwargs or {}))

    x = images(device=device)
    model = trained(qat.prepare(small_cnn().to(device)), x)
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with Forbid():
            model(x).sum().backward()
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    # The meta device has no values, so `tolist` and `numpy` would fail there too.
    model.to("meta")(x.to("meta")).sum().backward()


def test_eval_is_the_same_in_every_grad_mode_and_under_autocast(device):
    x = images(device=device)
    model = qat.prepare(small_cnn().to(device))
    with torch.inference_mode():
        model(x)
    with torch.autocast(device.type, torch.bfloat16):
        assert trained(model, x)(x).dtype == torch.bfloat16
    expected = model.eval()(x)
    assert torch.autograd.grad(expected.sum(), model[0].weight)[0].any()
    for mode in torch.no_grad(), torch.inference_mode(), torch.autocast(device.type):
        with mode:
            assert model(x).equal(expected)


def test_eval_before_any_data_warns_and_is_float():
    twin, x = small_cnn().eval(), images()
    with pytest.warns(qat.QatWarning, match="seen no data"):
        assert qat.prepare(copy.deepcopy(twin))(x).equal(twin(x))


def test_eval_does_not_depend_on_the_batch():
    model, x = calibrated(small_cnn(), images()), images()
    assert torch.cat([model(row) for row in x.split(1)]).equal(model(x))
    assert exported(model) == exported(model, x[:1])
