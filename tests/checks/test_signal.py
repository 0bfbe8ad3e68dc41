"""Each kind of lost signal is planted, and must be named. Its remedy must then work."""

import copy
import re
import warnings

import pytest
import torch
from torch import nn

import qat
from qat.model.install import prepared_state
from tests.helpers import Net, images, randomize_norms, small_cnn, snr_db, trained


def told(function, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args, **options)
    return [str(each.message) for each in caught if each.category is qat.QatWarning]


def mlp(depth=2):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(16, 16), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(16, 4)).eval()


def checked(model, *inputs, config=None):
    qat.prepare(model, config=config)
    assert told(qat.calibrate, model, [inputs]) == []
    return model


def scale_ranges(model, factor, *names):
    observer = prepared_state(model).observer
    rows = [row for name, row in observer.rows.items() if name.startswith(names)]
    assert rows
    observer.table[rows, :2] *= factor
    observer.load(observer.as_dict())


def division():
    b = torch.logspace(-3.5, 0, 1000)[None]
    return Net(lambda m, a, b: a / (b + 1e-5)), (b * torch.rand(1, 1000), b)


def logarithm():
    x = torch.randn(2, 1000) * torch.logspace(-3, 0, 1000)
    return Net(lambda m, x: (x.abs() + 1e-6).log()), (x,)


def boxes_and_scores():
    def head(m, x):
        return torch.cat([m.box(x).sigmoid() * 64000, m.score(x).sigmoid()], 1)

    return Net(head, box=nn.Linear(8, 4), score=nn.Linear(8, 3)), (torch.randn(64, 8),)


def counting_cell():
    """Too slowly to be told from one that drifts."""
    lstm = nn.LSTM(1, 1, batch_first=True)
    for parameter in lstm.parameters():
        parameter.data.zero_()
    lstm.bias_ih_l0.data[:] = torch.tensor([8.0, 8, 0, 8])
    lstm.weight_ih_l0.data[2] = 0.23
    x = torch.cat([torch.ones(1, 400, 1), -torch.ones(1, 420, 1)], 1)
    return Net(lambda m, x: m.lstm(x)[0], lstm=lstm), (x,)


def masked_logits():
    def logits(m, x, mask):
        return m.head(x) + mask

    mask = -1e9 * (torch.rand(64, 4) < torch.tensor([0.5, 0.5, 0.5, 0]))
    return Net(logits, head=nn.Linear(8, 4)), (torch.randn(64, 8), mask)


def loud_channel():
    def quiet_part(m, x):
        return m.head(m.wide(x)[:, 1:])

    wide = nn.Linear(8, 9)
    wide.weight.data[0] *= 300
    return Net(quiet_part, wide=wide, head=nn.Linear(8, 4)), (torch.randn(64, 8),)


@pytest.mark.parametrize(
    ("make", "layer", "cause"),
    [
        (division, "div", "too few levels"),
        (logarithm, "log", "too few levels"),
        (boxes_and_scores, "sigmoid", "shared scale"),
        (counting_cell, "lstm", "saturated cell"),
        (masked_logits, "add", "mask as data"),
        (loud_channel, "head", "too few levels"),
    ],
)
def test_a_lost_signal_is_named_and_its_remedy_works(make, layer, cause, tmp_path):
    inner, inputs = make()
    model = Net(lambda m, *x: m.inner(*x), inner=inner).eval()
    twin, expected = copy.deepcopy(model), model(*inputs)
    (message,) = told(qat.calibrate, qat.prepare(model), [inputs])
    assert re.match(rf"inner\S*{layer}.* loses the signal \({cause}\): ", message)
    assert told(qat.export, model, tmp_path / "m.tflite", inputs)[-1] == message

    (remedy,) = re.findall(r"Config\(.*\)", message)
    checked(twin, *inputs, config=eval(remedy, vars(qat)))
    assert snr_db(twin(*inputs)[..., -1], expected[..., -1]) > 20


@pytest.mark.parametrize("factor", [0.1, 40], ids=["narrow", "wide"])
def test_a_planted_stale_range(factor, tmp_path):
    x = torch.randn(64, 16)
    model = checked(mlp(), x)
    scale_ranges(model, factor, "2 after 0")
    (message,) = told(qat.export, model, tmp_path / "m.tflite")
    assert re.match(r"2 loses the signal \(stale range\): its result is [\d.]+ dB from", message)
    assert "qat.calibrate" in message
    qat.calibrate(model, [x])
    assert told(qat.export, model, tmp_path / "m.tflite") == []


@pytest.mark.parametrize(
    "edit",
    [
        lambda m, louder: setattr(m, "head", louder),
        lambda m, louder: m.head.load_state_dict(louder.state_dict()),
        lambda m, _: m.head.weight.data.mul_(10),
        lambda m, _: setattr(m, "gain", 10.0),
    ],
    ids=["replaced", "loaded", "scaled", "attribute"],
)
def test_an_edit_after_calibration(edit, tmp_path):
    model = Net(lambda m, x: m.head(x) * m.gain, head=nn.Linear(8, 4), gain=1.5).eval()
    louder = nn.Linear(8, 4)
    louder.weight.data *= 10
    edit(checked(model, torch.randn(64, 8)), louder)
    (message,) = told(qat.export, model, tmp_path / "m.tflite")
    assert re.match(r"(head|mul) loses the signal \(stale range\)", message)


def test_a_quiet_input_of_a_concatenation_that_does_no_harm(tmp_path):
    model = Net(lambda m, x: m.head(torch.cat([x, x * 0.02], 1)), head=nn.Linear(16, 4))
    checked(model.eval(), torch.randn(64, 8))
    assert told(qat.export, model, tmp_path / "m.tflite") == []


def test_clipped_outliers():
    x = torch.randn(4096, 16)
    x[0, 0] = 500
    model = qat.prepare(mlp(0), config=qat.Config(range_estimator="percentile"))
    (message,) = told(qat.calibrate, model, [x])
    assert re.match(r"input loses the signal \(clipping\).*range_estimator='minmax'", message)


def test_like_findings_make_one_warning(tmp_path):
    model = checked(mlp(12), torch.randn(64, 16))
    scale_ranges(model, 0.1, *"0123456789")
    (message,) = told(qat.export, model, tmp_path / "m.tflite")
    assert re.search(r"The same holds for 1\d more: ", message)
    assert len(message) < 300


@pytest.mark.parametrize("count", [1, 6])
def test_many_layers_with_too_few_levels_lead_to_tune(count):
    parts = nn.ModuleList(loud_channel()[0] for _ in range(count))
    model = Net(lambda m, x: [part(x) for part in m.parts], parts=parts)
    x = torch.randn(64, 8)
    (message,) = told(qat.calibrate, qat.prepare(model), [x])
    assert "(too few levels)" in message
    assert ("qat.tune" in message) == (count > 1)
    assert qat.tune(model, [x], progress=False).after_db > 25


def test_noise_that_only_adds_up_is_a_note(tmp_path):
    layers = [nn.Linear(32, 32, bias=False) for _ in range(14)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=0.5)
    model = nn.Sequential(*(each for layer in layers for each in (layer, nn.Tanh()))).eval()
    checked(model, torch.randn(32, 32))
    with warnings.catch_warnings(action="error"):
        report = qat.export(model, tmp_path / "m.tflite")
    assert report.snr_db < 20
    assert "noise adds up over the layers" in report.notes[-1]


@pytest.mark.parametrize("recurrent", [False, True])
def test_int4_weights_raise_no_alarm(recurrent, tmp_path):
    model, x = randomize_norms(small_cnn()), images(32)
    if recurrent:
        model, x = Net(lambda m, x: m.gru(x)[0], gru=nn.GRU(32, 32)), torch.randn(6, 8, 32)
        model.gru.weight_ih_l0.data[:, 0] *= 4
    trained(checked(model, x, config=qat.Config(weights="int4")), x)
    with warnings.catch_warnings(action="error"):
        assert qat.export(model, tmp_path / "m.tflite").snr_db < 20


def test_int4_weights_at_aligned_scales_raise_no_alarm():
    layers = [nn.Conv2d(32, 32, 3, padding=1, groups=32, bias=False) for _ in range(8)]
    for layer in layers:
        layer.weight.data -= layer.weight.data.mean((2, 3), keepdim=True)
    config = qat.Config(weights="int4", target="portable")
    checked(nn.Sequential(*layers), torch.randn(4, 32, 8, 8), config=config)


def test_the_check_can_be_switched_off(tmp_path):
    model, inputs = logarithm()
    assert told(qat.calibrate, qat.prepare(model), [inputs], check=False) == []
    assert told(qat.export, model, tmp_path / "m.tflite", check=False) == []
