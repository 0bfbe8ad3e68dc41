from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.numerics.scales import QuantParams
from qat.targets import TARGETS
from qat.tflite.runtime import open_on
from tests.helpers import Net, calibrated, trained
from tests.ops.recurrent.test_models import looped

pytestmark = pytest.mark.usefixtures("without_arena")

KINDS = [(nn.LSTM, "fused"), (nn.LSTM, "unrolled"), (nn.GRU, "auto"), (nn.GRU, "loop")]


def two_layers(kind, function):
    return Net(function, rnn=kind(5, 8, 2, batch_first=True), head=nn.Linear(8, 3))


@pytest.mark.parametrize(("kind", "form"), KINDS)
def test_frame_by_frame_equals_one_call_on_the_whole(kind, form, target, tmp_path):
    model, x = two_layers(kind, lambda m, x: m.head(m.rnn(x)[0])), torch.randn(4, 12, 5)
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

    frames = torch.randint(-128, 128, (1, 12, 5), dtype=torch.int8)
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


def left(x, amount, **options):
    return F.pad(x, (amount, 0), **options)


def over_time(layer, x):
    return layer(x.mT)[0].mT


def layers(function):
    """Models of [batch, 4, time]."""
    return Net(
        function,
        a=nn.Conv1d(4, 4, 3),
        dilated=nn.Conv1d(4, 4, 3, dilation=3, groups=4),
        strided=nn.Conv1d(4, 4, 5, stride=2),
        same=nn.Conv1d(4, 4, 3, padding=1),
        trimmed=nn.Conv1d(4, 4, 3, padding=4, dilation=2),
        point=nn.Conv1d(4, 4, 1),
        up=nn.ConvTranspose1d(4, 4, 4, stride=2),
        image=nn.Conv2d(1, 2, (3, 2), padding=(1, 0)),
        rnn=nn.GRU(4, 4, batch_first=True),
        both=nn.GRU(1, 2, batch_first=True, bidirectional=True),
        dense=nn.Linear(8, 3),
        steps=Net(None, cell=nn.GRUCell(4, 2), head=nn.Identity()),
        start=nn.Parameter(torch.rand(1, 1, 4)),
        table=nn.Parameter(torch.randn(4, 200)),
    )


def over_frequency(m, x):
    batch, bands, time = x.shape
    y = m.both(x.mT.reshape(batch * time, bands, 1))[0]
    return m.rnn(y.reshape(batch, time, bands, 4).mean(2))[0]


def started(m, x):
    return m.rnn(x.mT, m.start.expand(1, len(x), 4).contiguous())[0]


def swapped(m, x):
    y = m.a(left(x, 2))
    y[:, [0, -1]] = y[:, [3, 1]]
    return y


# Each with the frames that a call takes, and the delay of the result.
CAUSAL = {
    "residual": (lambda m, x: x + m.dilated(left(m.a(left(x, 2)).relu(), 6)), 1, 0),
    "trimmed": (lambda m, x: m.trimmed(m.trimmed(x)[..., :-4])[..., : x.shape[2]], 1, 0),
    "padded once": (lambda m, x: m.a(m.dilated(m.point(left(x, 8)).tanh())), 1, 0),
    "filled": (lambda m, x: m.a(left(x, 2, value=1.5)), 1, 0),
    "joined": (
        lambda m, x: m.a(torch.cat([m.table[None, :, :2].expand(len(x), 4, 2), x], 2)),
        1,
        0,
    ),
    "shifted": (lambda m, x: x - left(x, 1)[..., :-1], 1, 0),
    "strided": (lambda m, x: m.strided(left(m.strided(left(x, 3)), 3)), 4, 0),
    "pooled": (lambda m, x: F.avg_pool1d(left(F.max_pool1d(x, 2), 2), 3, 1), 2, 0),
    "subsampled": (lambda m, x: m.a(left(x, 2))[..., ::3], 3, 0),
    "stacked": (lambda m, x: m.dense(m.a(left(x, 2)).mT.reshape(len(x), -1, 8)), 2, 0),
    "down and up": (lambda m, x: x * m.up(m.strided(left(x, 3)))[..., :-2], 2, 0),
    "repeated": (lambda m, x: m.a(left(F.interpolate(x, scale_factor=2), 2)), 1, 0),
    "image": (lambda m, x: m.image(left(x[:, None], 1)).softmax(2), 1, 0),
    "recurrent": (lambda m, x: m.a(left(over_time(m.rnn, m.a(left(x, 2))), 2)), 1, 0),
    "over frequency": (over_frequency, 1, 0),
    "learned start": (started, 1, 0),
    "last frame": (lambda m, x: m.rnn(m.strided(x).mT)[1], 2, 0),
    "last frames": (lambda m, x: m.dense(m.a(x)[..., -2:].flatten(1)), 1, 0),
    "unpadded": (lambda m, x: m.a(m.dilated(x)), 1, 8),
    "looks ahead": (lambda m, x: x + m.same(m.same(x).relu()), 1, 2),
    "looks ahead, recurrent": (lambda m, x: over_time(m.rnn, m.same(m.same(x))), 1, 2),
    "looks ahead, pooled": (lambda m, x: F.max_pool1d(m.same(x), 3, 2, 1), 2, 1),
    "reflected": (lambda m, x: m.strided(F.pad(m.a(left(x, 2)), (3, 3), "reflect")), 2, 1),
    "listed channels": (swapped, 1, 0),
    "pre-emphasis": (lambda m, x: m.point(torch.cat([x[..., :1], x.diff(dim=2)], 2)), 1, 1),
}


def frame_by_frame(report, x):
    """As firmware would run the file, with nothing but the report."""
    runtime = open_on(TARGETS[report.target], Path(report.path).read_bytes())
    (source, *ports), result = report.inputs, report.outputs[0]
    states = [torch.full(p.shape, p.zero_point or 0, dtype=getattr(torch, p.dtype)) for p in ports]
    outputs, q = [], QuantParams((source.scale,), source.zero_point, bits=int(source.dtype[3:]))
    for frames in TARGETS[report.target].quantize(x, q).split(report.frames_per_call, 2):
        y, *states = runtime([frames, *states])
        outputs.append((y.float() - result.zero_point) * torch.tensor(result.scale))
    return outputs


def assert_streams(model, x, path, **options):
    report = qat.export(model, path, x[: len(x) // 2], streaming=True, check=False, **options)
    x = x[len(x) // 2 :].repeat(1, 1, 2)
    with torch.no_grad():
        expected = model(x)
    outputs = frame_by_frame(report, x)
    found = outputs[-1]
    if longer := [axis for axis, size in enumerate(found.shape) if size != expected.shape[axis]]:
        axis, delay = longer[0], report.delays.get("output_0", 0)
        found = torch.cat(outputs, axis).movedim(axis, 0)[delay:]
        assert len(found) >= expected.shape[axis] - delay - 2
        expected = expected.movedim(axis, 0)[: len(found)]
    assert found.equal(expected)
    return report


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_model_streams_from_its_first_frame(name, tmp_path):
    function, frames, delay = CAUSAL[name]
    index, x = list(CAUSAL).index(name), torch.randn(2, 4, 24)
    config = qat.Config(
        target=("portable", "xnnpack", "reference")[index % 3],
        activations=("int8", "int16")[index % 2],
    )
    model = calibrated(layers(function), x, config=config)
    report = assert_streams(model, x, tmp_path / "m.tflite")
    assert (report.frames_per_call, report.delays.get("output_0", 0)) == (frames, delay)


@pytest.mark.parametrize("name", ["looks ahead, recurrent", "reflected", "over frequency"])
def test_several_sequences_and_frames_a_call(name, target, tmp_path):
    x, path = torch.randn(4, 4, 24), tmp_path / "m.tflite"
    model = calibrated(layers(CAUSAL[name][0]), x, config=qat.Config(target=target))
    assert assert_streams(model, x, path, frames_per_call=6).inputs[0].shape == (2, 4, 6)
    result = qat.verify(model, path, [torch.randn(3, 4, 41)])
    assert result.mismatches == 0 < result.elements


def test_ops_that_exist_only_in_float_stream(tmp_path):
    model = layers(lambda m, x: m.a(left(torch.atan2(x, x.roll(1, 1).abs() + 1), 2)))
    x = torch.randn(2, 4, 8)
    calibrated(model, x, config=qat.Config(allow_float=True))
    report = qat.export(model, tmp_path / "m.tflite", streaming=True, check=False)
    assert qat.verify(model, report.path, [x]).mismatches == 0


def test_verify_sees_a_wrong_frame(tmp_path):
    x, path = torch.randn(2, 4, 24), tmp_path / "m.tflite"
    model = calibrated(layers(CAUSAL["looks ahead"][0]), x)
    assert qat.export(model, path, streaming=True, channels_last=True).mismatches == 0
    model.same.weight.data[0, 0, 0] += 0.3
    assert qat.verify(model, path, [x]).mismatches > 0


def test_the_time_axis_of_an_image_is_the_causal_one_or_is_asked_for(tmp_path):
    x, path = torch.randn(1, 1, 9, 9), tmp_path / "m.tflite"
    causal = Net(lambda m, x: m.conv(F.pad(x, (1, 1, 2, 0))), conv=nn.Conv2d(1, 2, 3))
    assert qat.export(calibrated(causal, x), path, streaming=True).inputs[0].shape == (1, 1, 1, 9)
    model = calibrated(nn.Conv2d(1, 2, 3, padding=1), x)
    with pytest.raises(qat.QatError, match="axis 2 of 'input' or axis 3 of 'input'"):
        qat.export(model, path, streaming=True)
    report = qat.export(model, path, streaming=True, time_axis=-1)
    assert (report.inputs[0].shape, report.delays) == ((1, 1, 9, 1), {"output_0": 1})


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda m, x: m.both(x[:, :1].mT)[0], {}, "both.l0_reverse cannot stream: it is bidirec"),
        (lambda m, x: m.a(x).mean(2), {}, "mean.* cannot stream: it depends on the length"),
        (lambda m, x: m.a(x)[..., 0], {}, "index.* cannot stream: it takes the first frames"),
        (lambda m, x: m.a(x) * x[..., -1:], {}, "mul cannot stream: it combines each frame with"),
        (lambda m, x: m.a(x).softmax(2), {}, "softmax cannot stream"),
        (lambda m, x: m.a(x).flip(2), {}, "flip cannot stream: it works along time"),
        (lambda m, x: m.a(x + m.table[:, : x.shape[2]]), {}, "add cannot stream: it depends on"),
        (lambda m, x: m.a(x) / x.shape[2], {}, "cannot stream|not the same"),
        (lambda m, x: m.a(x).mT @ x, {}, "matmul cannot stream"),
        (lambda m, x: m.same(x)[..., -1], {}, "index cannot stream: it takes the last frame"),
        (lambda m, x: m.rnn(m.same(x).mT)[1], {}, "rnn.l0 cannot stream: it takes the last frame"),
        (lambda m, x: m.same(m.a(x)[..., :-1]), {}, "same cannot stream: it replaces the last"),
        (lambda m, x: looped(m.steps, m.a(left(x, 2)).permute(2, 0, 1)), {}, "a cannot.*nn.LSTM"),
        (lambda m, x: m.dense(m.a(x)), {}, "forward takes no other length along any axis"),
        (lambda m, x: m.strided(x), {"frames_per_call": 3}, "multiple of it that does is 6"),
        (lambda m, x: m.a(x), {"time_axis": 3}, "time_axis=3 is no axis of"),
    ],
)
def test_what_cannot_stream_is_named(function, options, message, tmp_path):
    model = calibrated(layers(function), torch.randn(3, 4, 10))
    with pytest.raises(qat.QatError, match=message):
        qat.export(model, tmp_path / "m.tflite", streaming=True, **options)
    assert not list(tmp_path.iterdir())
