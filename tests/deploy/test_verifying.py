import math

import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qat
from qat.targets import TARGETS
from tests.helpers import Net, calibrated, images, interpreter, litert_outputs, small_cnn


@pytest.fixture
def model():
    return calibrated(small_cnn(), images())


@pytest.fixture
def path(model, tmp_path):
    return qat.export(model, tmp_path / "model.tflite").path


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("options", [{}, {"io": "float"}, {"channels_last": True}], ids=str)
def test_batches_of_any_size_match_the_right_file(size, options, tmp_path):
    def forward(m, a, b):
        total = m.conv(a) + b
        return {"map": total, "mean": total.mean((2, 3))}

    model = calibrated(Net(forward, conv=nn.Conv2d(3, 3, 1)), images(), images()).train()
    path = qat.export(model, tmp_path / "m.tflite", (images(size), images(size)), **options).path
    loader = DataLoader(TensorDataset(images(9), images(9), torch.arange(9)), 4)
    report = qat.verify(model, path, loader)
    assert (report.elements, report.mismatches, report.max_lsb) == (9 * (192 + 3), 0, 0)
    assert report.first_differing_layer is None
    assert str(report).startswith("0 of 1,755 elements differ on target 'reference'")
    assert model.training


@pytest.mark.parametrize("io", ["int", "float"])
@pytest.mark.parametrize("layer", [0, 5])
def test_a_stale_file_is_measured_and_its_first_wrong_layer_named(model, layer, io, tmp_path):
    x, path = images(), tmp_path / "model.tflite"
    step = qat.export(model, path, x).outputs[0].scale
    qat.export(model, path, x, io=io)
    model[layer].weight.data[0] *= -1
    steps = ((model(x).detach() - litert_outputs(path.read_bytes(), [x])[0]) / step).abs().round()
    report = qat.verify(model, path, [x])
    assert report.mismatches == steps.count_nonzero() > 0
    assert report.max_lsb == steps.max()
    assert report.first_differing_layer == str(layer)
    assert f"first at {layer}" in str(report)


def test_a_file_with_other_ranges_differs_at_the_input(model, path):
    qat.calibrate(model, [2 * images()])
    assert qat.verify(model, path, [images()]).first_differing_layer == "input"


@pytest.mark.parametrize("layer", [0, 5])
def test_a_float_layer_does_not_hide_the_wrong_one(layer, tmp_path):
    config = qat.Config(rules=[qat.Rule("[012]", quantize=False)])
    model = calibrated(small_cnn(), images(), config=config)
    path = qat.export(model, tmp_path / "model.tflite").path
    model[layer].weight.data *= -1
    assert qat.verify(model, path, [images()]).first_differing_layer == str(layer)


def test_rounding_in_a_float_output_is_put_down_to_its_layer(tmp_path):
    config = qat.Config(rules=[qat.Rule("5", quantize=False)])
    model = calibrated(small_cnn(), images(), config=config)
    report = qat.verify(model, qat.export(model, tmp_path / "model.tflite").path, [images(64)])
    assert "all in float outputs, first at 5." in str(report)


def test_the_default_interpreters_distance_is_reported(tmp_path):
    model = calibrated(nn.Sequential(small_cnn(), nn.LeakyReLU(0.3)), images())
    x, path = images(256), tmp_path / "model.tflite"
    step = qat.export(model, path, x).outputs[0].scale
    qat.export(model, path, x, io="float")
    outputs = []
    for runtime in Interpreter(str(path)), interpreter(path.read_bytes()):
        outputs.append(runtime.get_signature_runner()(input=x.numpy())["output_0"])
    steps = (abs(outputs[0] - outputs[1]) / step).round()
    report = qat.verify(model, path, [x])
    found = report.others["xnnpack"]
    assert (found.mismatches, found.max_lsb) == ((steps > 0).sum(), steps.max())
    assert found.mismatches
    assert report.others.keys() == {n for n in ("xnnpack", "micro") if TARGETS[n].is_installed}


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "batches is empty"),
        ([torch.ones(0, 3, 8, 8)], "batches is empty"),
        ([torch.full((1, 3, 8, 8), math.nan)], "NaN or infinity"),
        ([torch.ones(1, 3, 9, 9)], "Export the model at the shapes"),
        ([torch.ones(1, 3, 8, 8), torch.ones(1, 3, 9, 9)], "Export the model at the shapes"),
    ],
)
def test_batches_that_the_file_cannot_take_are_refused(model, path, batches, message):
    with pytest.raises(qat.QatError, match=message):
        qat.verify(model, path, batches)


def test_the_file_of_a_model_with_other_outputs_is_refused(path):
    with pytest.raises(qat.QatError, match="the file's outputs have shapes"):
        qat.verify(calibrated(nn.Conv2d(3, 2, 1), images()), path, [images()])


def test_a_truncated_file_is_refused(model, tmp_path):
    path = tmp_path / "cut.tflite"
    size = qat.export(model, path).bytes
    path.write_bytes(path.read_bytes()[: size // 2])
    with pytest.raises(qat.QatError, match=r"cut\.tflite is truncated"):
        qat.verify(model, path, [images()])


def test_a_model_of_16_bit_floats_is_refused(tmp_path):
    model = calibrated(small_cnn(), images())
    qat.export(model, tmp_path / "m.tflite")
    with pytest.raises(qat.QatError, match=r"model\.float\(\)"):
        qat.verify(model.bfloat16(), tmp_path / "m.tflite", [images().bfloat16()])


def test_an_older_file_whose_softmax_aborts_the_runtime_is_an_error(tmp_path, monkeypatch):
    model, x = torch.nn.Sequential(torch.nn.Softmax(1)), torch.zeros(1, 600)
    with monkeypatch.context() as patch:
        patch.setattr("qat.tflite.ops.activations.SOFTMAX_SUM_LIMIT", 1000)
        qat.export(calibrated(model, 4 * torch.randn(1, 600)), tmp_path / "m.tflite", check=False)
    with pytest.raises(qat.QatError, match="would abort"):
        qat.verify(model, tmp_path / "m.tflite", [x])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_the_wrong_layer_after_a_recurrent_one_is_named_on_each_target(kind, target, tmp_path):
    model = Net(lambda m, x: m.head(m.rnn(x)[0].abs()), rnn=kind(3, 4), head=nn.Linear(4, 2))
    x = torch.randn(3, 2, 3)
    path = qat.export(
        calibrated(model, x, config=qat.Config(target=target)), tmp_path / "m", x
    ).path
    model.head.weight.data *= -1
    assert qat.verify(model, path, [x]).first_differing_layer == "head"
