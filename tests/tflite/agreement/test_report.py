"""A verdict of "exact" is held against the real runtimes, and any other must name the layer."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.cli import main
from qat.targets import RUNTIMES
from tests.helpers import Net, calibrated, randomize_norms, snr_db

pytest.importorskip("tflite_micro", reason="there is no wheel for this platform")
EVERYWHERE = {runtime.name: "exact" for runtime in RUNTIMES}


def mobile_block(activation, size):
    def forward(m, x):
        x = activation(m.stem(x))
        y = activation(m.depthwise(x))
        gate = m.excite(y.mean((2, 3), keepdim=True))
        y = y * (F.hardsigmoid(gate) if activation is F.hardswish else gate.sigmoid())
        y = F.avg_pool2d(F.max_pool2d(x + m.project(y), 2), 2)
        return m.head(F.adaptive_avg_pool2d(y, 1).flatten(1)), y

    layers = {
        "stem": nn.Sequential(nn.Conv2d(3, 24, 3, padding=1), nn.BatchNorm2d(24)),
        "depthwise": nn.Conv2d(24, 24, 3, padding=1, groups=24),
        "excite": nn.Conv2d(24, 24, 1),
        "project": nn.Conv2d(24, 24, 1),
        "head": nn.Linear(24, 50),
    }
    return randomize_norms(Net(forward, **layers)), torch.randn(8, 3, size, size)


def mlp():
    layers = nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 50)
    return nn.Sequential(*layers), torch.randn(64, 7, 20)


def recurrent(kind):
    layers = {"rnn": kind(8, 16, batch_first=True), "head": nn.Linear(16, 50)}
    return Net(lambda m, x: m.head(m.rnn(x)[0]), **layers), torch.randn(16, 6, 8)


def transformer(activation="gelu"):
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation=activation, batch_first=True)
    return nn.Sequential(nn.Linear(8, 16), layer), torch.randn(8, 12, 8)


def joined():
    def forward(m, x):
        y = m.first(x)
        return torch.cat([F.silu(y), y + m.second(x), F.leaky_relu(y), y.mean(1, True)], 1)

    return Net(forward, first=nn.Linear(8, 30), second=nn.Linear(8, 30)), torch.randn(256, 8)


def exported_and_verified(made, tmp_path, io="int", **settings):
    model, x = made
    with torch.no_grad():
        expected = model.eval()(x)
    report = qat.export(calibrated(model, x, config=qat.Config(**settings)), tmp_path / "m", io=io)
    verified = qat.verify(model, report.path, [x, 2 * x.flip(-1)])
    assert verified.mismatches == 0
    for name, distance in verified.others.items():
        assert distance.mismatches == 0 or report.runtimes[name] != "exact", name
    actual = model(x)
    assert snr_db(*(y[0] if isinstance(y, tuple) else y for y in (actual, expected))) > 26
    return report, verified


@pytest.mark.parametrize(
    "make",
    [
        lambda: mobile_block(F.hardswish, 8),
        lambda: mobile_block(F.silu, 24),
        lambda: mobile_block(F.relu6, 12),
        mlp,
        lambda: recurrent(nn.GRU),
    ],
    ids=["hardswish", "silu", "relu6", "mlp", "gru"],
)
def test_the_default_file_is_exact_everywhere(make, tmp_path):
    report, _ = exported_and_verified(make(), tmp_path)
    assert report.runtimes == EVERYWHERE
    assert str(report).endswith(f"Interpreter({report.path!r})")


@pytest.mark.parametrize("activations", ["int8", "int16"])
@pytest.mark.parametrize(
    "make",
    [transformer, joined, lambda: recurrent(nn.LSTM), lambda: mobile_block(F.hardswish, 8)],
    ids=["transformer", "joined", "lstm", "cnn"],
)
def test_a_portable_file_is_exact_everywhere(make, activations, tmp_path):
    report, _ = exported_and_verified(make(), tmp_path, target="portable", activations=activations)
    assert report.runtimes == EVERYWHERE
    assert report.arena_bytes


def test_a_portable_file_rounds_a_float_input_alike_everywhere(tmp_path):
    model = calibrated(nn.Linear(1, 1), torch.randn(64, 1), config=qat.Config(target="portable"))
    scale = qat.export(model, tmp_path / "m").inputs[0].scale
    halves = (torch.arange(-100, 100)[:, None] + 0.5) * scale
    report = qat.export(model, tmp_path / "m", halves, io="float")
    verified = qat.verify(model, report.path, [halves])
    assert report.runtimes == EVERYWHERE
    assert {verified.mismatches, *(each.mismatches for each in verified.others.values())} == {0}


def test_the_report_and_inspect_name_the_layer_that_prevents_it(tmp_path, capsys):
    report, verified = exported_and_verified(recurrent(nn.LSTM), tmp_path)
    verdict = "prevented by rnn.l0 (UNIDIRECTIONAL_SEQUENCE_LSTM): its rounding may differ"
    assert (report.runtimes["xnnpack"], report.runtimes["micro"]) == ("exact", verdict)
    assert verified.others["micro"].mismatches
    main(["inspect", report.path])
    assert verdict in capsys.readouterr().out
    assert verdict in str(report)


def test_the_default_target_adds_no_op_to_part_a_shared_scale(tmp_path):
    model, x = joined()  # which would be int16 as an output
    report, _ = exported_and_verified((nn.Sequential(model, nn.Linear(91, 9)), x), tmp_path)
    assert not {"QUANTIZE", "GATHER"} & report.ops.keys()
    assert report.runtimes["xnnpack"].startswith("prevented by")
    assert "BUILTIN_REF" in str(report)


def test_portable_refuses_by_name_what_it_cannot_guarantee():
    model = nn.Sequential(nn.LogSoftmax(-1))
    cause = "log_softmax has no int8 kernel on target 'portable', since the runtimes round it"
    with pytest.raises(qat.QatError, match=cause):
        qat.prepare(model, torch.randn(1, 1, 4, 4), qat.Config(target="portable"))


@pytest.mark.parametrize("name", ["xnnpack", "portable"])
def test_a_square_is_exact_though_xnnpack_computes_it_in_float(name, tmp_path):
    gains = torch.linspace(1, 3, 40).tolist()
    model = Net(lambda m, x: [(x * x).clamp(max=0.3 * gain) for gain in gains])
    x = torch.linspace(-0.7, 1, 256)[None]
    path = qat.export(calibrated(model, x, config=qat.Config(target=name)), tmp_path / "m").path
    assert qat.verify(model, path, [x]).mismatches == 0


def test_a_mean_that_is_always_zero(tmp_path):
    x = torch.tensor([[1e4, -1e4]])
    model = calibrated(Net(lambda m, x: x.mean(1)), x, config=qat.Config(target="portable"))
    assert qat.verify(model, qat.export(model, tmp_path / "m").path, [x, x.abs()]).mismatches == 0


def test_a_long_product_whose_multiplier_is_too_small_to_align(tmp_path):
    made = Net(lambda m, x: x @ x.mT), torch.randn(2, 12, 600)
    report, _ = exported_and_verified(made, tmp_path, target="portable")
    assert report.runtimes == EVERYWHERE
