import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import qat
from qat.quantizers.learned_scales import learned_factor
from tests.helpers import Net, assert_exact, images, small_cnn, stored_entries, trained

LEARNED = qat.Config(weights="int4", range_estimator="learned")


def scales(model):
    return stored_entries(model.state_dict(), "learned")


@pytest.fixture
def model():
    return trained(qat.prepare(small_cnn(), images(), LEARNED), images())


def test_every_scale_is_trained_and_the_file_has_them(model):
    assert len(scales(model)) == 5
    assert all(scales(model).values())
    content = assert_exact(model, images())
    model._qat_steps.data.zero_()
    assert assert_exact(model, images()) != content


def test_training_finds_a_finer_scale_when_only_the_small_values_count():
    x = torch.cat([torch.randn(512, 1), torch.tensor([[-200.0], [200.0]])])
    model = qat.prepare(Net(lambda _, x: x * 1), x, qat.Config(range_estimator="learned"))
    optimizer, errors = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(60):
        optimizer.zero_grad()
        errors.append((model(x) - x)[:-2].square().mean())
        errors[-1].backward()
        optimizer.step()
    assert errors[-1] < errors[0] / 10


@pytest.mark.parametrize(("kind", "rate"), [(torch.optim.Adam, 0.3), (torch.optim.SGD, 3.0)])
def test_a_high_learning_rate_leaves_a_classifier_that_works(kind, rate):
    x = torch.randn(256, 8)
    labels = x[:, :4].argmax(1)
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4)
    model = copy.deepcopy(qat.prepare(nn.Sequential(*layers), x, LEARNED))
    optimizer = kind(model.parameters(), rate)
    for _ in range(60):
        before = learned_factor(model._qat_steps)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        after = learned_factor(model._qat_steps)
        assert (after / before).log().abs().max() < 0.031
    assert after.max() < 1.5
    assert (model.eval()(x).argmax(1) == labels).float().mean() > 0.9


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_weights(kind):
    x = torch.randn(6, 2, 5)
    model = trained(qat.prepare(kind(5, 7), x, LEARNED), x)
    assert scales(model)["l0 weights"] != 0
    assert_exact(model, x)


def test_it_needs_an_example():
    with pytest.raises(qat.QatError, match="needs example_inputs"):
        qat.prepare(small_cnn(), config=LEARNED)


@pytest.mark.parametrize("is_early", [True, False])
def test_an_optimizer_made_before_prepare_is_reported(is_early):
    model = small_cnn()
    early = torch.optim.SGD(model.parameters(), 0.01)
    qat.prepare(model, images(), LEARNED)
    optimizer = early if is_early else torch.optim.SGD(model.parameters(), 0.01)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            optimizer.zero_grad()
            model(images()).square().mean().backward()
            optimizer.step()
    assert sum("optimizer lacks" in str(w.message) for w in caught) == is_early


def test_checkpoints_copies_and_pickles_keep_the_scales(model):
    fresh, file, x = qat.prepare(small_cnn(), images(), LEARNED), io.BytesIO(), images()
    fresh.load_state_dict(model.state_dict())
    torch.save(model, file)
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in fresh, copy.deepcopy(model), pickled:
        assert twin.eval()(x).equal(model.eval()(x))
        assert scales(trained(twin, x)) != scales(model)
    with pytest.raises(qat.QatError, match="has learned scales"):
        qat.prepare(small_cnn()).load_state_dict(model.state_dict())
    fresh.load_state_dict(small_cnn().state_dict())
    assert not any(scales(fresh).values())


def test_freezing_holds_the_steps_against_weight_decay(model):
    qat.freeze(model)
    before, optimizer = scales(model), torch.optim.AdamW(model.parameters(), 0.1, weight_decay=1)
    model.train()(images()).square().mean().backward()
    optimizer.step()
    assert scales(model) == before
    qat.freeze(model, ranges=False)
    assert scales(model) == before


def test_compiled_training_gives_the_same_gradient(model):
    twin, x = copy.deepcopy(model), images()
    for each in model, twin:
        each.train()(x)
        each.zero_grad()
    model(x).square().mean().backward()
    torch.compile(twin, backend="aot_eager", fullgraph=True)(x).square().mean().backward()
    torch.testing.assert_close(twin._qat_steps.grad, model._qat_steps.grad)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_gives_the_same_gradient(reentrant):
    def forward(m, x):
        x = m.first(x)
        return checkpoint(m.rest, x, use_reentrant=reentrant) if m.saves else m.rest(x)

    model = qat.prepare(
        Net(forward, first=nn.Conv2d(3, 3, 1), rest=small_cnn(), saves=False), images(), LEARNED
    )
    twin, x = copy.deepcopy(model), images()
    twin.saves = True
    for each in model, twin:
        each(x).square().mean().backward()
    torch.testing.assert_close(twin._qat_steps.grad, model._qat_steps.grad)
