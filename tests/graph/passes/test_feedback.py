import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import qat
from qat.model import version_1
from qat.model.install import prepared_state
from tests.helpers import Net, assert_exact, assert_within, calibrated, interpreter, output_scales


class Named(Net):
    def forward(self, x, state=None):
        return self.function(self, x, torch.zeros_like(x) if state is None else state)


def overlap_add(m, x, tail):
    return m.a(x) + tail, m.b(x)


def running_mean(m, x, mean):
    mean = 0.9 * mean + 0.1 * m.a(x)
    return m.a(x) - mean, mean


def elman(m, x, h):
    h = (m.a(x) + m.b(h)).tanh()
    return m.a(h), h


def reshaped(m, x, tail):
    return m.a(x) + tail, m.b(x[:, None]).flatten(1)


def make(kind, function):
    torch.manual_seed(0)
    return kind(function, a=nn.Linear(8, 8), b=nn.Linear(8, 8)).eval()


def stream(model, frames):
    state, calls, results = torch.zeros(1, 8), [], []
    with torch.no_grad():
        for x in frames:
            calls.append((x, state))
            y, state = model(x, state)
            results.append(y)
    return calls, torch.cat(results)


def feedback(model):
    return dict(prepared_state(model).plans()[0].feedback)


@pytest.mark.parametrize("estimator", ["ema", "learned"])
@pytest.mark.parametrize("kind", [Net, Named])
@pytest.mark.parametrize("function", [overlap_add, running_mean, elman, reshaped])
def test_the_file_with_its_integers_fed_back_equals_eval(function, kind, estimator, tmp_path):
    model, frames = make(kind, function), torch.randn(40, 1, 8) + 1
    calls, expected = stream(model, frames)
    qat.prepare(model, calls[0], qat.Config(range_estimator=estimator))
    qat.calibrate(model, calls[:-1])
    if estimator == "learned":
        model._qat_steps.data.uniform_(0, 0.02)
    report = qat.export(model, tmp_path / "m.tflite", calls[0])
    (x_in, state_in), (y_out, state_out) = report.inputs, report.outputs
    assert feedback(model) == {"1": state_in.name}
    assert (state_in.scale, state_in.zero_point) == (state_out.scale, state_out.zero_point)

    run = interpreter((tmp_path / "m.tflite").read_bytes()).get_signature_runner()
    state, found = np.full((1, 8), state_in.zero_point, "int8"), []
    for x in frames:
        steps = ((x / x_in.scale).round() + x_in.zero_point).clamp(-128, 127).to(torch.int8)
        results = run(**{x_in.name: steps.numpy(), state_in.name: state})
        state = results[state_out.name]
        found.append((torch.tensor(results[y_out.name]).float() - y_out.zero_point) * y_out.scale)
    assert torch.cat(found).equal(stream(model, frames)[1])
    assert_within(4, torch.cat(found)[:-1], expected[:-1], [y_out.scale])


@pytest.mark.parametrize("kind", [Net, Named])
def test_a_state_that_was_only_given_as_zeros_has_the_range_of_its_next_value(kind):
    model, x = make(kind, overlap_add), torch.randn(64, 8)
    twin, state = copy.deepcopy(model), 0.1 * model.b(x).detach()
    calibrated(model, x, torch.zeros_like(x))
    assert (model(0 * x, state)[0] - twin(0 * x, state)[0]).abs().max() < 0.03
    assert_exact(model, x, state)


def test_a_state_that_training_leaves_out_can_be_exported():
    model, x = make(Named, lambda m, x, old: (m.a(x) + old, m.b(x))), torch.randn(64, 8)
    assert_exact(calibrated(model, x), x, model(x)[1].detach())


def test_a_pair_that_only_looks_like_a_state_keeps_its_precision():
    model = make(Net, lambda m, x, y: (x + y, 100 * (x - y)))
    inputs = torch.randn(64, 8), torch.randn(64, 8)
    expected = model(*inputs)
    assert_within(2, calibrated(model, *inputs)(*inputs), expected, output_scales(model, *inputs))


def test_two_towers_are_no_state():
    model = make(Net, lambda m, x, y: (m.a(x), m.b(y)))
    assert feedback(calibrated(model, torch.randn(4, 8), torch.randn(4, 8))) == {}


def test_a_recurrent_layers_states_are_paired_in_any_order():
    def swapped(m, x, h, c):
        y, (h, c) = m.lstm(x, (h, c))
        return c, y, h

    model, state = Net(swapped, lstm=nn.LSTM(4, 8)), torch.rand(1, 2, 8)
    calibrated(model, torch.randn(1, 2, 4), state, state.clone())
    assert feedback(model) == {"2": "input_1", "0": "input_2"}


@pytest.mark.parametrize(
    ("kind", "expected"), [(nn.GRUCell, {"": "hx"}), (nn.LSTMCell, {"0": "hx.0", "1": "hx.1"})]
)
def test_a_cells_result_is_paired_with_its_state(kind, expected):
    cell, x = kind(4, 8), torch.randn(2, 4)
    with torch.no_grad():
        state = cell(x)
    assert feedback(calibrated(cell, x, state)) == expected


def test_a_state_that_is_the_only_result_is_known_by_its_name(tmp_path):
    model = make(Named, lambda m, x, total: 0.9 * total + m.a(x))
    inputs = torch.randn(64, 8), torch.randn(64, 8)
    report = qat.export(calibrated(model, *inputs), tmp_path / "m.tflite", inputs)
    given, returned = report.inputs[1], report.outputs[0]
    assert (given.scale, given.zero_point) == (returned.scale, returned.zero_point)


@pytest.mark.filterwarnings("error::qat.QatWarning")
def test_a_model_of_version_1_with_a_learned_scale_at_each_end_of_a_state():
    model, inputs = make(Named, overlap_add), (torch.randn(64, 8), torch.randn(64, 8))
    config = qat.Config(range_estimator="learned")
    fresh = qat.prepare(copy.deepcopy(model), inputs, config)
    qat.calibrate(qat.prepare(model, inputs, config), [inputs])
    # As it comes out of a pickle: with the old names, and one scale more.
    state = prepared_state(model)
    plan, learned = state.plans()[0], state.observer.learned
    names = version_1.old_names(plan, state.modules)
    old = [names[name][0] for name in (*learned.positions, "input state")]
    assert len(set(old)) == len(learned.positions) + 1
    learned.positions = {name: position for position, name in enumerate(old)}
    model._qat_steps.data = torch.linspace(0, 0.02, len(old))
    state.observer.add([version_1.marked("input state")])
    model = pickle.loads(pickle.dumps(model))

    content = assert_exact(model.eval(), *inputs)
    fresh.load_state_dict(model.state_dict())
    assert assert_exact(fresh.eval(), *inputs) == content
