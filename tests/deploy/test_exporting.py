import copy
import errno
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import qat
from qat.tflite.reader import parse
from tests.helpers import (
    Net,
    assert_exact,
    calibrated,
    exported,
    images,
    interpreter,
    litert_outputs,
    op_counts,
    small_cnn,
    trained,
)


@pytest.fixture
def model():
    return calibrated(small_cnn(), images())


def operators(content):
    return parse(content).subgraphs[0].operators


def test_the_report_describes_the_file(model, tmp_path):
    path = tmp_path / "new folder" / "model.tflite"
    report, content = qat.export(model, path), path.read_bytes()
    assert (report.bytes, report.ops, report.notes) == (len(content), op_counts(content), ())
    runtime = interpreter(content)
    details = runtime.get_input_details() + runtime.get_output_details()
    for info, detail in zip(report.inputs + report.outputs, details, strict=True):
        assert info.shape == tuple(detail["shape"])
        assert (info.scale, info.zero_point) == detail["quantization"]
    assert runtime.get_signature_list() == {
        "serving_default": {"inputs": ["input"], "outputs": ["output_0"]}
    }
    *_, import_line, open_line = str(report).splitlines()
    names = {}
    exec(f"{import_line.strip()}\nopened = {open_line.strip()}", names)
    assert names["opened"].get_signature_list() == runtime.get_signature_list()


def test_shapes_are_the_examples_or_the_last_seen_at_batch_one(tmp_path):
    model, path = calibrated(nn.Conv2d(3, 4, 3), images()), tmp_path / "model.tflite"
    model(torch.randn(5, 3, 6, 7))
    assert qat.export(model, path).inputs[0].shape == (1, 3, 6, 7)
    assert qat.export(model, path, images(2)).outputs[0].shape == (2, 4, 6, 6)


def test_the_file_is_integer_only_with_names_from_module_paths():
    stem = nn.Sequential(nn.Conv2d(3, 4, 1))
    model = Net(lambda m, x: m.head(m.stem(x).mean((2, 3))), stem=stem, head=nn.Linear(4, 2))
    found = operators(exported(calibrated(model, images())))
    assert {t.dtype for op in found for t in op.inputs + op.outputs} == {"int8", "int32"}
    for op, path in zip(
        [op for op in found if op.code == "CONV_2D"], ["stem.0", "head"], strict=True
    ):
        assert all(t.name.startswith(path) for t in op.inputs[1:] + op.outputs)


def test_float_io_adds_only_the_two_conversions(model):
    x = images()
    plain, wrapped = assert_exact(model, x), assert_exact(model, x, io="float")
    codes = [op.code for op in operators(wrapped)]
    assert (codes[0], codes[-1]) == ("QUANTIZE", "DEQUANTIZE")
    assert op_counts(wrapped) - op_counts(plain) == {"QUANTIZE": 1, "DEQUANTIZE": 1}


@pytest.mark.parametrize(("kind", "shape"), [(nn.Conv1d, (2, 3, 9)), (nn.Conv2d, (2, 3, 6, 7))])
def test_channels_last_needs_no_transpose(kind, shape):
    x = torch.randn(shape)
    model = calibrated(nn.Sequential(kind(3, 4, 3), nn.ReLU(), kind(4, 5, 1)), x)
    content = exported(model, x, channels_last=True)
    assert "TRANSPOSE" not in op_counts(content)
    (output,) = litert_outputs(content, [x.movedim(1, -1).contiguous()])
    assert output.movedim(-1, 1).equal(model(x))


def test_the_same_model_gives_the_same_bytes(model):
    content, restored = exported(model), qat.prepare(small_cnn())
    restored.load_state_dict(model.state_dict())
    assert exported(model.train()) == content
    assert model.training
    assert exported(copy.deepcopy(model)) == content
    assert exported(restored, images(1)) == content


def test_another_process_gives_the_same_bytes(model, tmp_path):
    torch.save(model, tmp_path / "model.pt")
    code = "import qat, torch; qat.export(torch.load('model.pt', weights_only=False), 'm.tflite')"
    environment = {**os.environ, "PYTHONHASHSEED": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "m.tflite").read_bytes() == exported(model)


@pytest.mark.parametrize("match", ["5", nn.Linear])
def test_a_rule_keeps_a_layer_in_float(match, tmp_path):
    config, x = qat.Config(rules=[qat.Rule(match, quantize=False)]), images()
    model = calibrated(small_cnn(), x, config=config)
    report = qat.export(model, tmp_path / "model.tflite", x)
    content = (tmp_path / "model.tflite").read_bytes()
    types = {op.code: op.inputs[1].dtype for op in operators(content) if len(op.inputs) == 3}
    assert types == {"CONV_2D": "int8", "FULLY_CONNECTED": "float32"}
    assert ["runs in float" in note for note in report.notes] == [True]
    torch.testing.assert_close(litert_outputs(content, [x])[0], model(x))


@pytest.mark.parametrize(
    ("config", "scales"),
    [
        (qat.Config(), [4, 2]),
        (qat.Config(per_channel_dense=False), [1, 1]),
        (qat.Config(rules=[qat.Rule("1", per_channel_dense=False)]), [4, 1]),
    ],
)
def test_per_channel_dense_reaches_the_file(config, scales):
    x = torch.randn(8, 3)
    model = calibrated(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), x, config=config)
    layers = [op for op in operators(assert_exact(model, x)) if op.code != "RESHAPE"]
    assert [len(op.inputs[1].q.scales) for op in layers] == scales


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda m: m, {}, "not prepared"),
        (qat.prepare, {}, "seen no data"),
        (lambda m: qat.prepare(m, images()), {}, "seen no data"),
        (lambda m: calibrated(m, images()), {"io": "int4"}, "Use 'int', 'uint8' or 'float'"),
        (lambda m: calibrated(m, images()), {"streaming": True}, "takes no other length"),
    ],
)
def test_a_refusal_keeps_the_old_file_and_a_usable_model(make, options, message, tmp_path):
    model, path = make(small_cnn()), tmp_path / "model.tflite"
    path.write_bytes(b"old")
    with pytest.raises(qat.QatError, match=message):
        qat.export(model, path, **options)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
    assert trained(model, images()).eval()(images()).isfinite().all()


def test_a_full_disk_leaves_no_half_written_file(model, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "model.tflite").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(qat.QatError, match=r"model\.tflite: No space"):
        qat.export(model, tmp_path / "model.tflite")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_restored_model_asks_for_shapes(model):
    restored = qat.prepare(small_cnn())
    restored.load_state_dict(model.state_dict())
    with pytest.raises(qat.QatError, match="Pass example_inputs"):
        exported(restored)


def test_a_hook_on_the_model_may_look_but_not_change(model):
    content = exported(model)
    model.register_forward_hook(lambda *_: None)
    assert exported(model) == content
    model.register_forward_hook(lambda _, __, output: output + 1)
    with pytest.raises(qat.QatError, match="hook on the model itself"):
        exported(model)
