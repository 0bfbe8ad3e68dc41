import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import Net, assert_exact, calibrated, op_counts, snr_db

LOUDNESSES = torch.logspace(0, -1, 6)[:, None, None]


def config(activations, **more):
    return qat.Config(activations, target="xnnpack", **{"allow_float": True, **more})


def recurrent(kind):
    return Net(lambda m, x: m.layer(x)[0], layer=kind(96, 40, batch_first=True))


CASES = {
    "norm": (lambda: nn.LayerNorm(96), "int8"),
    "rms": (lambda: nn.RMSNorm(96), "int8"),
    "wide norm": (lambda: nn.LayerNorm(96), "int16"),
    "softmax": (lambda: Net(lambda _, x: x[..., :10].softmax(-1)), "int8"),
    "long softmax": (lambda: nn.Softmax(-1), "int8"),
    "dense": (lambda: nn.Sequential(nn.Linear(96, 48), nn.ReLU6()), "int16"),
    "gru": (lambda: recurrent(nn.GRU), "int8"),
    "lstm": (lambda: recurrent(nn.LSTM), "int16"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_layer_on_float_tensors_is_exact_and_as_near_float_as_on_integers(name, tmp_path):
    make, activations = CASES[name]
    model, x = make(), torch.randn(6, 3, 96) * LOUDNESSES
    expected = model(x)
    plain = calibrated(copy.deepcopy(model), x, config=config(activations, allow_float=False))
    calibrated(model, x, config=config(activations))
    assert_exact(model, 5 * x * (torch.rand(6, 3, 1) < 0.7))  # saturated rows, and even ones
    assert op_counts(assert_exact(model, x))["ROUND"]
    assert not op_counts(assert_exact(plain, x))["DEQUANTIZE"]
    assert snr_db(model(x), expected) > snr_db(plain(x), expected) - 0.3
    report = qat.export(model, tmp_path / "m.tflite", check=False)
    assert report.runtimes["xnnpack"] == report.runtimes["xnnpack on Arm"] == "exact"


def test_a_transformer_block_is_left_to_xnnpack_whole(tmp_path):
    model, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), torch.randn(2, 9, 32)
    calibrated(model, x, config=config("int8"))
    report = qat.export(model, tmp_path / "m.tflite", check=False)
    assert report.delegation == ("XNNPACK runs every op",)


@pytest.mark.parametrize("option", ["dynamic_batch", "streaming"])
def test_the_forms_can_be_resized_and_streamed(option, tmp_path):
    model = Net(
        lambda m, x: m.norm(m.dense(m.conv(F.pad(x, (1, 0))).mT)),
        conv=nn.Conv1d(4, 96, 2),
        dense=nn.Linear(96, 48),
        norm=nn.LayerNorm(48),
    )
    calibrated(model, torch.randn(3, 4, 9), config=config("int16"))
    report = qat.export(model, tmp_path / "m.tflite", check=False, **{option: True})
    assert report.ops["SPLIT"] == report.ops["SUM"] - 1 == 1
    assert qat.verify(model, report.path, [torch.randn(5, 4, 9)]).mismatches == 0


def test_the_first_differing_layer_is_found_past_unpacked_weights(tmp_path):
    model, x = nn.Sequential(nn.Linear(96, 48), nn.Linear(48, 2)), torch.randn(4, 96)
    calibrated(model, x, config=config("int16"))
    path = qat.export(model, tmp_path / "m.tflite", check=False).path
    model[1].bias.data += 0.3
    assert qat.verify(model, path, [x]).first_differing_layer == "1"


def test_a_float_sum_of_any_numbers_is_not_called_exact(tmp_path):
    rules = [qat.Rule("*", quantize=False)]
    model = calibrated(
        Net(lambda _, x: x.sum(1)), torch.randn(2, 9), config=config("int8", rules=rules)
    )
    report = qat.export(model, tmp_path / "m.tflite", check=False)
    assert "(SUM): it runs in float" in report.runtimes["xnnpack on Arm"]
