import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.targets import TARGETS
from qat.tflite.runtime import open_on
from tests.helpers import Net, calibrated, trained
from tests.ops.recurrent.test_models import looped

KINDS = [(nn.LSTM, "fused"), (nn.LSTM, "unrolled"), (nn.GRU, "auto"), (nn.GRU, "loop")]


def two_layers(kind, function):
    return Net(function, rnn=kind(5, 8, 2, batch_first=True), head=nn.Linear(8, 3))


@pytest.mark.parametrize(("kind", "form"), KINDS)
def test_frame_by_frame_equals_one_call_on_the_whole(kind, form, target, tmp_path):
    model, x = two_layers(kind, lambda m, x: m.head(m.rnn(x)[0])), torch.randn(4, 49, 5)
    trained(qat.prepare(model, config=qat.Config(target=target, recurrent_lowering=form)), x)
    step = qat.export(model, tmp_path / "step.tflite", streaming=True)
    whole = qat.export(model, tmp_path / "whole.tflite")
    source, *ports = step.inputs
    assert source.shape == (1, 1, 5)
    assert len(ports) == len(step.states) == (4 if kind is nn.LSTM else 2)
    for port, result in zip(ports, step.outputs[1:], strict=True):
        assert step.states[port.name] == result.name
        assert (port.dtype, port.scale, port.zero_point) == (
            result.dtype,
            result.scale,
            result.zero_point,
        )

    frames = torch.randint(-128, 128, (1, 49, 5), dtype=torch.int8)
    runtime, outputs = open_on(TARGETS[target], (tmp_path / "step.tflite").read_bytes()), []
    states = [torch.full(p.shape, p.zero_point, dtype=getattr(torch, p.dtype)) for p in ports]
    for frame in frames.split(1, dim=1):
        y, *states = runtime([frame, *states])
        outputs.append(y)
    assert torch.cat(outputs, 1).equal(
        open_on(TARGETS[target], (tmp_path / "whole.tflite").read_bytes())([frames])[0]
    )
    for path in step.path, whole.path:
        assert qat.verify(model, path, [x]).mismatches == 0


class Characters(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.rnn, self.head = nn.Embedding(9, 5), nn.LSTM(5, 8, 2), nn.Linear(8, 9)

    def forward(self, tokens, state=None):
        y, state = self.rnn(self.table(tokens), state)
        return self.head(y), state


@pytest.mark.parametrize("io", ["int", "float"])
def test_the_states_that_forward_passes_become_those_of_the_file(io, tmp_path):
    model, tokens = qat.prepare(Characters()), torch.randint(9, (12, 3))
    model(tokens, model(tokens)[1])
    report = qat.export(model, tmp_path / "m.tflite", streaming=True, io=io)
    names = [f"rnn_l{level}_{state}" for level in (0, 1) for state in ("hidden", "cell")]
    assert [end.name for end in report.inputs] == ["tokens", *names]
    assert [end.dtype for end in report.inputs] == ["int32", *["int8", "int16"] * 2]
    assert [end.name for end in report.outputs] == ["output_0", *(f"next_{n}" for n in names)]
    result = qat.verify(model, report.path, [tokens, torch.randint(9, (30, 2))])
    assert (result.mismatches, result.elements) == (0, (36 + 60) * 9)


@pytest.mark.parametrize(
    "make",
    [
        lambda: two_layers(nn.GRU, lambda m, x: m.head(m.rnn(x)[0][:, -1]).softmax(1)),
        lambda: two_layers(nn.LSTM, lambda m, x: m.head(m.rnn(x)[1][0][-1])),
        lambda: nn.GRU(5, 4),
        lambda: Net(looped, cell=nn.LSTMCell(5, 8), head=nn.Linear(8, 2)),
        lambda: Net(looped, cell=nn.GRUCell(5, 8), head=nn.Linear(8, 2)),
    ],
)
def test_other_models_that_stream(make, tmp_path):
    x = torch.randn(6, 7, 5)
    model = calibrated(make(), x)
    assert (
        qat.verify(
            model, qat.export(model, tmp_path / "m.tflite", streaming=True).path, [x]
        ).mismatches
        == 0
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: m.both(x)[0], "both.l0_reverse cannot stream: it is bidirectional"),
        (lambda m, x: m.head(m.rnn(x)[0].mean(1)), "mean.* cannot stream"),
        (lambda m, x: m.rnn(x)[0][:, 0], "index cannot stream"),
        (lambda m, x: m.rnn(m.conv(x.mT).mT)[0], "conv cannot stream"),
        (lambda m, x: m.rnn(F.max_pool1d(x.mT, 2).mT)[0], "pools, strides or flattens over time"),
        (lambda m, x: m.rnn(x, torch.ones(2, len(x), 8))[0], "sets its initial state"),
        (lambda m, x: m.conv(x.mT), "needs an LSTM or GRU"),
    ],
)
def test_what_cannot_stream_is_named(function, message, tmp_path):
    model = two_layers(nn.GRU, function)
    model.both, model.conv = nn.GRU(5, 2, bidirectional=True), nn.Conv1d(5, 5, 3, padding=1)
    with pytest.raises(qat.QatError, match=message):
        qat.export(calibrated(model, torch.randn(3, 10, 5)), tmp_path / "m.tflite", streaming=True)
    assert not list(tmp_path.iterdir())
