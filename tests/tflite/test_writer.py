import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import qat
from qat.targets import TARGETS
from qat.tflite.reader import parse, read
from tests.helpers import calibrated, exported, images, small_cnn


@pytest.fixture(scope="module")
def content():
    return exported(calibrated(small_cnn(), images()))


def test_buffers_start_on_16_byte_boundaries(content):
    model = schema.Model.GetRootAs(content)
    start = np.frombuffer(content, np.uint8).ctypes.data
    buffers = [model.Buffers(i) for i in range(model.BuffersLength())]
    offsets = [b.DataAsNumpy().ctypes.data - start for b in buffers if b.DataLength()]
    assert len(offsets) > 4
    assert all(offset % 16 == 0 for offset in offsets)


def test_equal_shapes_and_qparams_are_stored_once(content):
    main = schema.Model.GetRootAs(content).Subgraphs(0)
    stored = [main.Tensors(i) for i in range(main.TensorsLength())]
    tensors = parse(content).subgraphs[0].tensors
    shapes = {each.ShapeAsNumpy().ctypes.data for each in stored}
    qparams = {q._tab.Pos for each in stored if (q := each.Quantization())}
    assert len(shapes) == len({t.shape for t in tensors}) < len(tensors)
    quantized = [t.quantization for t in tensors if t.quantization]
    assert len(qparams) == len(set(quantized)) < len(quantized)


def test_every_truncation_is_refused(content):
    for length in [*range(0, len(content), 37), len(content) - 1]:
        with pytest.raises(qat.QatError, match="truncated"):
            parse(content[:length])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(qat.QatError, match=r"absent\.tflite: No such file"):
        read(tmp_path / "absent.tflite")


def test_an_operator_that_the_executor_lacks_is_named(content):
    stored = parse(content)
    stored.subgraphs[0].operators[0].code = "SVDF"
    with pytest.raises(qat.QatError, match="no SVDF"):
        stored.graph(TARGETS["reference"])
