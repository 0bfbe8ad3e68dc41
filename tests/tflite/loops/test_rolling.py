"""Python loops that become a WHILE."""

import pytest
import torch
from torch import nn

import qat
from tests.helpers import Net, assert_exact, calibrated, exported, op_counts

pytestmark = pytest.mark.usefixtures("without_arena")


def gated(m, x, h):
    gate, new = (m.first(x) + m.second(h)).chunk(2, -1)
    gate = gate.sigmoid()
    return gate * h + (1 - gate) * new.tanh()


def run(m, frames, step=gated):
    h, outputs = frames[0].new_zeros(len(frames[0]), 4), []
    for frame in frames:
        outputs.append(h := step(m, frame, h))
    return outputs


def custom(m, x):
    return torch.stack(run(m, x.unbind(1)), 1)


def both_ways(m, x):
    forward, backward = run(m, x.unbind(1)), run(m, x.unbind(1)[::-1])[::-1]
    return torch.cat([torch.stack(forward, 1), torch.stack(backward, 1)], 2)


def two_loops(m, x):
    return run(m, run(m, x.unbind(1)), lambda m, x, h: m.gru(x, h))[-1]


def lstm_cell(m, x):
    state, outputs = None, []
    for t in range(x.shape[1]):
        state = m.lstm(x[:, t], state)
        outputs.append(m.head(state[0])[:, None])
    return torch.cat(outputs, 1), state[1]


def two_steps_back(m, x):
    context, outputs = m.head(x.mean(1)), [x[:, 0], x[:, 1]]
    for _ in range(x.shape[1]):
        outputs.append((m.head(outputs[-2]) + outputs[-1] + context).tanh())
    return torch.stack(outputs)


def written_in_place(m, x):
    y, h = x.new_zeros(x.shape), x[:, 0]
    for t in range(x.shape[1]):
        y[:, t] = h = gated(m, x[:, t], h)
    return y


def each_frame(m, x):
    results = (m.conv(frame[:, None, None]) for frame in x.unbind(1))
    return torch.stack([each for y in results for each in (y, y.relu())], 1)


def make(function, **options):
    layers = {"first": nn.Linear(4, 8), "second": nn.Linear(4, 8), "head": nn.Linear(4, 4)}
    cells = {"gru": nn.GRUCell(4, 4), "lstm": nn.LSTMCell(4, 4), "conv": nn.Conv2d(1, 2, 1)}
    model = Net(function, **layers, **cells)
    return calibrated(model, torch.randn(8, 9, 4), config=qat.Config(**options))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (both_ways, "micro"),
        (two_loops, "reference"),
        (lstm_cell, "micro"),
        (two_steps_back, "xnnpack"),
        (written_in_place, "micro"),
        (each_frame, "portable"),
    ],
)
def test_the_file_does_not_grow_with_length(function, name):
    model = make(function, activations="int16", target=name, recurrent_lowering="loop")
    short = op_counts(exported(model, torch.randn(2, 8, 4)))
    assert op_counts(assert_exact(model, torch.randn(2, 10, 4))) == short
    assert short["WHILE"] == 1 + (function in (both_ways, two_loops))


def test_where_time_matters_more_only_long_loops_are_rolled(monkeypatch):
    monkeypatch.setattr("qat.execute.loops.MOST_UNROLLED_STEPS", 8)
    model = make(lstm_cell, target="xnnpack")
    assert "WHILE" not in op_counts(exported(model, torch.randn(1, 8, 4)))
    assert op_counts(assert_exact(model, torch.randn(1, 9, 4)))["WHILE"] == 1


def test_by_default_a_short_loop_is_rolled_unless_its_copies_cost_more():
    model = make(lstm_cell)
    counts = op_counts(assert_exact(model, torch.randn(1, 9, 4)))
    assert counts["WHILE"] == 1
    assert counts["UNIDIRECTIONAL_SEQUENCE_LSTM"] < 5
    assert "WHILE" not in op_counts(exported(model, torch.randn(1024, 9, 4)))


def test_int8_steps_keep_the_arithmetic_of_their_target():
    model = make(custom, target="xnnpack", recurrent_lowering="loop")
    assert op_counts(assert_exact(model, torch.randn(64, 16, 4)))["WHILE"] == 1


def test_what_cannot_take_a_while_stays_unrolled():
    x, model = torch.randn(1, 34, 4), make(each_frame, recurrent_lowering="unrolled")
    assert "WHILE" not in op_counts(exported(model, x))
    model = make(each_frame, recurrent_lowering="loop")
    assert "WHILE" not in op_counts(exported(model, x[:, :6], dynamic_batch=True))
