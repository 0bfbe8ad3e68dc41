import copy

import pytest
import torch
from torch import nn

import qat
from tests.helpers import Net, assert_exact, randomize_norms, snr_db


def with_loud_channel(producer, *readers):
    with torch.no_grad():
        producer.weight[1] *= 80
        producer.bias[1] *= 80
        for reader in readers:
            reader.weight[: len(reader.weight) // getattr(reader, "groups", 1), 1] /= 80


def after_layer_norm(forward):
    model = Net(forward, norm=nn.LayerNorm(8), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    with_loud_channel(model.norm, model.a, model.b)
    return model, (32, 8, 8)


def after_batch_norm(activation):
    layers = nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), activation, nn.Conv1d(8, 4, 3, groups=2)
    model = randomize_norms(nn.Sequential(*layers))
    with_loud_channel(model[1], model[3])
    return model, (32, 4, 16)


def tuned(model, shape):
    """The report, and the float model before and after."""
    original, after, x = copy.deepcopy(model.eval()), copy.deepcopy(model), torch.randn(shape)
    report = qat.tune(qat.prepare(model), [x], snr_db=0, progress=False)
    after.load_state_dict({name: model.state_dict()[name] for name in after.state_dict()})
    return report, original, after, x


@pytest.mark.parametrize(
    "make",
    [
        lambda: after_layer_norm(lambda m, x: m.a(y := m.norm(x)) + m.b(y)),
        lambda: after_batch_norm(nn.ReLU()),
    ],
)
def test_a_loud_channel_moves_into_the_weights_with_no_new_op(make):
    model, shape = make()
    report, original, after, x = tuned(model, shape)
    assert (report.equalized, report.widened) == (1, 0)
    assert snr_db(after(x), original(x)) > 100
    assert snr_db(model(x), original(x)) > max(30, report.before_db + 10)
    assert not any("tuned" in key for key in model.state_dict())
    assert_exact(model, x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: after_layer_norm(lambda m, x: m.a(y := m.norm(x)) + 0.001 * y),
        lambda: after_layer_norm(lambda m, x: m.a(m.norm(x)) + 0.001 * m.a(x)),
        lambda: after_layer_norm(lambda m, x: m.a(m.norm(x)) + 0.001 * m.norm(-x)),
        lambda: after_layer_norm(lambda m, x: m.a(m.norm(x)) + 0.001 * x @ m.a.weight),
        lambda: after_layer_norm(lambda m, x: m.a(m.norm(x).clamp(-100, 100))),
        lambda: after_batch_norm(nn.Hardtanh(0, 100)),
    ],
)
def test_parameters_stay_where_the_float_model_would_change(make):
    _, original, after, _ = tuned(*make())
    assert all(map(torch.equal, original.parameters(), after.parameters()))


def with_a_second_head(m, x):
    y = m.norm(x)
    return (m.a(y), m.b(y)) if m.training else m.a(y)


def with_a_kept_loss(m, x):
    y = m.norm(x)
    m.loss = m.b(y).square().mean() if m.training else None
    return m.a(y)


def with_a_loss_that_needs_labels(m, x, labels=None):
    y = m.norm(x)
    return m.a(y) + (m.b(y) - labels).mean() if m.training else m.a(y)


def with_a_computed_weight(m, x):
    return m.a(m.norm(x)) + 0.01 * nn.functional.linear(x, m.a.weight.tanh())


@pytest.mark.parametrize(
    "forward",
    [with_a_second_head, with_a_kept_loss, with_a_loss_that_needs_labels, with_a_computed_weight],
)
def test_parameters_stay_where_something_outside_the_plan_would_change(forward):
    _, original, after, _ = tuned(*after_layer_norm(forward))
    assert all(map(torch.equal, original.parameters(), after.parameters()))


def test_the_other_tensors_are_still_evened_out_and_training_leaves_no_trace():
    def forward(m, x):
        if m.training:
            m.first.b.bias.data += 1
        return m.first(x), m.drop(m.second(x))

    first, shape = after_layer_norm(lambda m, x: m.a(m.norm(x)))
    second, _ = after_layer_norm(with_a_second_head)
    second.norm.weight.data[1] /= 4  # so that the first output is the worst
    second.function = lambda m, x: m.a(y := m.norm(x)) + (m.b(y) if m.training else 0)
    report, original, after, _ = tuned(
        Net(forward, first=first, second=second, drop=nn.Dropout()), shape
    )
    assert report.equalized == 1
    assert after.second.norm.weight.equal(original.second.norm.weight)
    assert after.first.b.bias.equal(original.first.b.bias)
