import pytest
import torch
from torch import nn

import qat
from qat.numerics.scales import QuantParams
from qat.targets import TARGETS
from qat.tflite import writer
from qat.tflite.reader import parse
from tests.helpers import calibrated, exported


@pytest.fixture
def model():
    return calibrated(nn.Sequential(nn.Linear(3, 2), nn.Tanh()), torch.randn(4, 3))


@pytest.mark.parametrize(
    ("name", "field", "value", "rule"),
    [
        ("input", "quantization", QuantParams((0.0,)), "positive, finite scales"),
        ("input", "quantization", QuantParams((1.0,), 200), "zero point from -128"),
        ("input", "quantization", QuantParams((1.0,)), "a bias at the input's scale"),
        ("0", "dtype", "int32", "zero point of 0|one type"),
        ("0.weight", "quantization", QuantParams((1.0,) * 3, axis=1), "along the output"),
        ("0.weight", "quantization", QuantParams((1.0,) * 2, 1), "weights with a zero point"),
        ("0.weight", "dtype", "int4", "values from -8 to 7"),
        ("0.weight", "shape", (2, 4), "as many values"),
        ("0.bias", "data", None, "one scale|written before it is read"),
    ],
)
def test_a_graph_that_breaks_a_rule_is_not_written(model, name, field, value, rule, monkeypatch):
    monkeypatch.setattr("qat.execute.modes.export.faults_to_avoid", lambda _: [])  # one dense op
    graph = parse(exported(model)).graph(TARGETS["reference"])
    writer.serialize(graph)
    setattr(next(tensor for tensor in graph.tensors() if tensor.name == name), field, value)
    with pytest.raises(qat.QatError, match=rule):
        writer.serialize(graph)


def test_a_model_too_large_for_a_flatbuffer_leaves_the_earlier_file(model, tmp_path, monkeypatch):
    path = tmp_path / "model.tflite"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(writer, "MOST_BYTES", 100)
    with pytest.raises(qat.QatError, match="a flatbuffer holds 100"):
        qat.export(model, path)
    assert path.read_bytes() == b"earlier"
