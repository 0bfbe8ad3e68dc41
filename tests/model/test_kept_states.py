"""States that a model keeps in its attributes, or takes and returns in any form."""

import copy
import pickle
from collections import deque
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import qat
from qat.deploy.inspecting import describe_file
from qat.runner.running import file_predictor
from qat.targets import TARGETS
from qat.tflite.reader import read
from qat.tflite.runtime import open_on
from tests.helpers import Net, snr_db, trained

pytestmark = pytest.mark.filterwarnings("error::qat.QatWarning")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.state = nn.LSTM(4, 4, batch_first=True), None

    def forward(self, x):
        if self.state is not None and self.state[0].shape[1] != len(x):
            self.state = None
        y, state = self.rnn(x, self.state)
        self.state = tuple(each.detach() for each in state)
        return y


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3)
        self.register_buffer("cache", torch.zeros(2, 4, 2))

    def forward(self, x):
        x = torch.cat([self.cache, x.mT], 2)
        self.cache.copy_(x[:, :, -2:].detach())
        return self.conv(x).mT


def elman(m, x):
    h = torch.zeros_like(x) if m.memory.get("h") is None else m.memory["h"]
    h = (m.a(x) + m.b(h)).tanh()
    m.memory["h"] = h.detach()
    return m.a(h)


def shifted(m, x):
    m.window[:, :-1] = m.window[:, 1:].clone()
    m.window[:, -1:] = m.a(x).detach()
    return m.b(m.window.sum(1, keepdim=True)) + m.a(x)


def delayed(m, x):
    y = m.a(x) + m.b(m.queue[0]) + m.older
    m.queue.append(x.tanh())
    m.older, m.old = m.old, x
    return y


def averaged(m, x):
    m.mean.data.copy_(0.5 * m.mean + m.a(x))
    return m.b(x - m.mean)


def net(function, **states):
    return Net(function, a=nn.Linear(4, 4), b=nn.Linear(4, 4), **states)


def zeros():
    return torch.zeros(2, 1, 4)


KEEPERS = {
    "from None": (Recurrent, ["state_0", "state_1"]),
    "buffer": (Cached, ["cache"]),
    "dict": (lambda: net(elman, memory={}), ["memory_h"]),
    "slices": (lambda: net(shifted, window=torch.zeros(2, 3, 4)), ["window"]),
    "parameter": (lambda: net(averaged, mean=nn.Parameter(zeros(), False)), ["mean"]),
    "queue": (
        lambda: net(delayed, queue=deque([zeros(), zeros()], 2), old=zeros(), older=zeros()),
        ["queue_0", "queue_1", "old", "older"],
    ),
}


def run_file(report, frames, target="reference"):
    """The first output, call after call, with the states' integers fed back."""
    runtime = open_on(TARGETS[target], read(report.path).content)
    first, out = report.inputs[0], report.outputs[0]
    states = {
        t.name: torch.full(t.shape, t.zero_point, dtype=getattr(torch, t.dtype))
        for t in report.inputs[1:]
    }
    assert states.keys() == report.states.keys()
    found = []
    for x in frames:
        steps = ((x / first.scale).round() + first.zero_point).clamp(-128, 127).to(torch.int8)
        results = runtime([steps.reshape(first.shape), *states.values()])
        named = dict(zip([t.name for t in report.outputs], results, strict=True))
        states = {name: named[output] for name, output in report.states.items()}
        found.append((results[0].float() - out.zero_point) * out.scale)
    return torch.stack(found)


def run(model, frames):
    with torch.no_grad():
        return torch.stack([model.eval()(x) for x in frames])


@pytest.mark.parametrize("kind", KEEPERS)
def test_a_kept_state_is_a_state_of_the_file(kind, tmp_path):
    (make, names), frames = KEEPERS[kind], list(torch.randn(12, 2, 1, 4))
    model = make()
    reference = copy.deepcopy(model)
    qat.prepare(model, frames[0])
    fresh = copy.deepcopy(model)
    qat.calibrate(model, frames)
    report = qat.export(model, tmp_path / "m.tflite", frames[0])
    assert report.states == {name: f"next_{name}" for name in names}
    assert report.mismatches == 0
    assert qat.verify(model, report.path, frames[:4]).mismatches == 0

    ranges = {key: x for key, x in model.state_dict().items() if "_qat" in key}
    fresh.load_state_dict({**fresh.state_dict(), **ranges})
    ours = run(fresh, frames)
    assert torch.equal(run_file(report, frames), ours)
    assert snr_db(ours, run(reference, frames)) > 25


def test_layers_that_read_only_the_state_are_trained_quantized():
    model, x = qat.prepare(net(elman, memory={})), torch.randn(8, 1, 4)
    trained(model, x)
    assert model.b.weight.grad.any()
    assert any(row.name == "b" and row.weight_dtype == "int8" for row in qat.summary(model).layers)


def test_the_file_has_another_batch_size_than_the_kept_state(tmp_path):
    frozen = nn.Parameter(torch.zeros(2, 5, 4), False)
    for model in Recurrent(), Cached(), net(averaged, mean=frozen):
        qat.calibrate(qat.prepare(model), list(torch.randn(3, 2, 5, 4)))
        twin = pickle.loads(pickle.dumps(model))
        for each, example in (model, None), (twin, torch.randn(1, 5, 4)):
            report = qat.export(each, tmp_path / "m.tflite", example, io="float", check=False)
            assert report.inputs[0].shape == (1, 5, 4)
            assert all(t.scale for t in report.inputs[1:])
        assert qat.verify(model, report.path, list(torch.randn(2, 2, 5, 4))).mismatches == 0


@pytest.mark.parametrize("make", [Recurrent, Cached])
def test_with_streaming_a_model_that_keeps_its_state_takes_one_frame(make, tmp_path):
    model, x = qat.prepare(make()), torch.randn(2, 9, 4)
    qat.calibrate(model, [x])
    report = qat.export(model, tmp_path / "m.tflite", streaming=True)
    assert (report.inputs[0].shape, report.mismatches) == ((1, 1, 4), 0)
    checked = qat.verify(model, report.path, [x])
    assert (checked.elements, checked.mismatches) == (x.numel(), 0)


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(4, 6), nn.Linear(6, 3)

    def forward(self, state, x):
        h, c = self.cell(x, (state[0], state[1]))
        return torch.stack([h, c]), self.head(h)


@dataclass
class Memory:
    cache: torch.Tensor
    hidden: list


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.cell = nn.Linear(8, 4), nn.GRUCell(4, 4)

    def forward(self, state, x):
        h = self.cell(self.a(torch.cat([state.cache, x], 1)), state.hidden[0])
        return Memory(x, [h]), h * 2


class Flat(Mixed):
    def forward(self, state, x):
        cache, h = state.split(4, 1)
        memory, y = super().forward(Memory(cache, [h]), x)
        return torch.cat([memory.cache, *memory.hidden], 1), y


TAKERS = {
    "stacked": (Stacked, lambda: torch.zeros(2, 2, 6)),
    "dataclass": (Mixed, lambda: Memory(torch.zeros(2, 4), [torch.zeros(2, 4)])),
    "flat": (Flat, lambda: torch.zeros(2, 8)),
}


def stepped(model, state, frames):
    calls, results = [], []
    with torch.no_grad():
        for x in frames:
            calls.append((state, x))
            state, y = model.eval()(state, x)
            results.append(y)
    return calls, torch.stack(results)


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        ("stacked", "reference"),
        ("stacked", "micro"),
        ("dataclass", "xnnpack"),
        ("flat", "portable"),
    ],
)
def test_a_state_in_any_form_comes_back_at_its_scale(kind, target, tmp_path):
    (make, start), frames = TAKERS[kind], list(torch.randn(12, 2, 4))
    calls, expected = stepped(model := make(), start(), frames)
    qat.calibrate(qat.prepare(model, calls[0], qat.Config(target=target)), calls)
    ours = stepped(model, start(), frames)[1]
    assert snr_db(ours, expected) > 28
    plain = qat.export(model, tmp_path / "plain.tflite", calls[0], check=False)
    report = qat.export(model, tmp_path / "m.tflite", calls[0], streaming=True)
    assert plain.states == report.states != {}
    assert torch.equal(run_file(report, frames, target), ours)
    assert qat.verify(model, report.path, calls[:2]).mismatches == 0


def test_a_stream_with_a_stacked_state_equals_eval_call_after_call(tmp_path):
    def forward(m, x, state):
        y, (h, c) = m.rnn(x, (state[0], state[1]))
        return y, torch.stack([h, c])

    batch = torch.randn(3, 5, 4), torch.zeros(2, 2, 3, 6)
    model = qat.prepare(Net(forward, rnn=nn.LSTM(4, 6, 2, batch_first=True)), batch)
    qat.calibrate(model, [batch])
    report = qat.export(model, tmp_path / "m.tflite", streaming=True)
    assert [t.shape for t in report.inputs] == [(1, 1, 4), (2, 2, 1, 6)]
    checked = qat.verify(model, report.path, [batch])
    assert (checked.elements, checked.mismatches) == (3 * 5 * 6, 0)


@pytest.mark.parametrize("target", ["reference", "xnnpack", "micro"])
def test_states_inside_the_file(target, tmp_path):
    def forward(m, x):
        x = m.conv(nn.functional.pad(x.mT, (2, 0))).relu().mT
        return m.rnn(x)[0]

    model = Net(forward, conv=nn.Conv1d(4, 4, 3), rnn=nn.GRU(4, 4, batch_first=True))
    x = torch.randn(2, 8, 4) + 1
    qat.calibrate(qat.prepare(model, x, qat.Config(target=target)), [x])
    report = qat.export(model, tmp_path / "m.tflite", streaming=True, internal_states=True)
    assert (len(report.inputs), len(report.outputs), len(report.variables)) == (1, 1, 2)
    counts = [
        report.ops[op] for op in ("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
    ]
    assert counts == [1, 4, 2, 4]
    found = run_file(report, x[0], target)
    assert torch.equal(found.reshape(8, 4), model.eval()(x)[0])
    assert torch.equal(file_predictor(report)(x), model(x))
    checked = qat.verify(model, report.path, [x, x])
    assert checked.mismatches == 0
    assert not any(other.failure for other in checked.others.values())
    assert f"variable {report.variables[0].name}: " in describe_file(read(report.path))

    model.rnn.weight_hh_l0.data.neg_()
    assert qat.verify(model, report.path, [x]).first_differing_layer


def test_a_models_own_states_inside_a_c_array(tmp_path):
    model, frames = net(elman, memory={}), list(torch.randn(5, 2, 1, 4))
    qat.calibrate(qat.prepare(model, frames[0], qat.Config(target="micro")), frames)
    report = qat.export(model, tmp_path / "m.h", internal_states=True)
    source = (tmp_path / "m.h").read_text()
    assert "m_variable_count = 1;" in source
    assert all(f"resolver.Add{name}()" in source for name in ("CallOnce", "VarHandle"))
    assert "MicroResourceVariables::Create" in str(report)
    for batches in frames, [x[:1] for x in frames]:
        assert qat.verify(model, report.path, batches).mismatches == 0
    model.b.weight.data.neg_()  # which only a later call shows
    assert qat.verify(model, report.path, frames[:1]).mismatches == 0
    assert qat.verify(model, report.path, frames).mismatches > 0


def test_a_kept_state_behind_a_front_end_that_is_outside(tmp_path):
    front = Net(lambda _, x: torch.from_numpy(x.numpy().cumsum(-1)))
    model, frames = nn.Sequential(front, net(elman, memory={})), list(torch.randn(5, 2, 1, 4))
    qat.prepare(model, frames[0], qat.Config(rules=[qat.Rule("0", outside=True)]))
    qat.calibrate(model, frames)
    report = qat.export(model, tmp_path / "m.tflite")
    assert [t.name for t in report.inputs] == ["0.output", "self_1_memory_h"]
    assert qat.verify(model, report.path, frames).mismatches == 0


def growing(m, x):
    m.past = x if m.past is None else torch.cat([m.past, x], 1)
    return m.a(m.past).mean(1)


def from_first_frame(m, x):
    m.past = x if m.past is None else 0.9 * m.past + 0.1 * x
    return m.a(x - 0.5 * m.past)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (growing, {}, "kept between calls in 'past'.*keep their shapes"),
        (from_first_frame, {}, "while 'past' is empty, forward computes something other"),
        (
            lambda m, x: m.a(x),
            {"internal_states": True},
            "internal_states needs a file with states",
        ),
    ],
)
def test_refusals(function, options, message, tmp_path):
    model, x = qat.prepare(net(function, past=None)), torch.randn(2, 1, 4)
    qat.calibrate(model, [x, x, x], check=False)
    with pytest.raises(qat.QatError, match=message):
        qat.export(model, tmp_path / "m.tflite", x, **options)


def test_a_model_with_states_compiles_with_no_graph_break():
    def forward(m, x):
        y = m.a(x) + m.assigned + m.written
        m.assigned = y.tanh().detach()
        m.written.copy_(x)
        return y

    torch.compiler.reset()
    model, (first, x) = net(forward, assigned=zeros()), torch.randn(2, 2, 1, 4)
    model.register_buffer("written", zeros())
    qat.prepare(model, first)(first)
    twin, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True, backend="eager")
    assert compiled(x).equal(twin(x))
    assert run(model, [x]).equal(run(twin, [x]))  # from the states that the call left
