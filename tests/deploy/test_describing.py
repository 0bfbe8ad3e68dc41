"""TFLite metadata. One test needs the tflite-support package, and is skipped without it."""

import json
import zipfile

import flatbuffers
import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import nn

import qat
from qat.deploy.inspecting import describe_file
from qat.tflite.metadata import Metadata, TensorMetadata, pack
from qat.tflite.reader import parse, read
from tests.helpers import Net, calibrated, exported, small_cnn

LABELS = ["cat", "dog", "ñandú", "sea lion", "yak"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


@pytest.fixture(scope="module")
def model():
    config = qat.Config(target="portable", input_ranges={"input": (0, 1)})
    return calibrated(small_cnn(), torch.rand(16, 3, 8, 8), config=config)


def described(model, path, io="uint8", normalization=(0, 255)):
    options = {"io": io, "channels_last": True, "normalization": normalization}
    return qat.export(model, path, labels=LABELS, **options)


def test_the_file_is_an_archive_of_labels_that_verify_and_inspect_take(model, path):
    described(model, path, "float", ([1, 2, 3], 255))
    with zipfile.ZipFile(path) as archive:
        assert archive.read("labels.txt").decode().splitlines() == LABELS
    verified = qat.verify(model, path, [torch.rand(3, 3, 8, 8)])
    assert {verified.mismatches, *(other.mismatches for other in verified.others.values())} == {0}
    text = describe_file(read(path))
    assert "input input: RGB image, mean 1 2 3, std 255 255 255" in text
    assert "output output_0: 5 labels (cat, dog, ñandú, sea lion, yak) in labels.txt" in text
    content = path.read_bytes()
    described(model, path, "float", ([1, 2, 3], 255))
    assert path.read_bytes() == content
    with pytest.raises(qat.QatError, match="fails its checksum"):
        parse(content.replace(b"yak", b"elk"))


def test_the_reader_of_tflite_support_finds_it_all(model, path):
    official = pytest.importorskip("tensorflow_lite_support.metadata.python.metadata")
    described(model, path)
    reader = official.MetadataDisplayer.with_model_file(str(path))
    (found,) = json.loads(reader.get_metadata_json())["subgraph_metadata"]
    (taken,), (given,) = found["input_tensor_metadata"], found["output_tensor_metadata"]
    assert taken["content"]["content_properties"] == {"color_space": "RGB"}
    assert taken["process_units"][0]["options"] == {"mean": [0], "std": [255]}
    assert given["associated_files"] == [{"name": "labels.txt", "type": "TENSOR_AXIS_LABELS"}]
    assert reader.get_associated_file_buffer("labels.txt").decode().splitlines() == LABELS


def with_metadata_added(content, edit=lambda _: None):
    """As the populator of TFLite Support does it: the whole model is written again."""
    model, builder = schema.ModelT.InitFromPackedBuf(content), flatbuffers.Builder()
    data = pack(Metadata([TensorMetadata("image")], [TensorMetadata("scores")], {}))
    model.metadata.append(schema.MetadataT(name="TFLITE_METADATA", buffer=len(model.buffers)))
    model.buffers.append(schema.BufferT(data=np.frombuffer(data, np.uint8)))
    edit(model)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def test_verify_takes_a_file_to_which_another_program_has_only_added_metadata(model, path):
    def reshape(stored):
        stored.subgraphs[0].tensors[-1].shape = [1, 2**30]

    path.write_bytes(with_metadata_added(exported(model)))
    assert qat.verify(model, path, [torch.rand(3, 3, 8, 8)]).mismatches == 0
    path.write_bytes(with_metadata_added(exported(model), reshape))
    with pytest.raises(qat.QatError, match="lacks the checksum"):
        qat.verify(model, path, [torch.rand(3, 3, 8, 8)])


def test_inspect_survives_damaged_metadata(model):
    content = with_metadata_added(exported(model))
    start = content.index(b"M001") - 4
    for position in range(start, start + len(parse(content).entries["TFLITE_METADATA"]), 3):
        damaged = parse(content[:position] + b"\xfe" + content[position + 1 :])
        damaged.metadata.clear()  # or each would be proved exact again
        assert "metadata TFLITE_METADATA" in describe_file(damaged)


def test_labels_go_to_the_output_that_they_fit_or_name():
    heads = Net(
        lambda m, x: (m.a(x), m.b(x), m.b(x).argmax(1)), a=nn.Linear(4, 5), b=nn.Linear(4, 2)
    )
    calibrated(heads, torch.randn(8, 4))
    found = parse(exported(heads, labels=LABELS)).for_tools()
    assert [each.label_file for each in found.outputs] == ["labels.txt", "", ""]
    found = parse(
        exported(heads, labels={"output_2": ["no", "yes"], "output_0": LABELS})
    ).for_tools()
    assert [each.labels_values for each in found.outputs] == [False, False, True]
    assert found.files[found.outputs[2].label_file] == b"no\nyes\n"


def test_a_normalization_that_a_uint8_input_would_not_get_is_warned_of(model, path):
    with pytest.warns(qat.QatWarning, match="reads them as 0 to 1, and not as the normalization"):
        described(model, path, normalization=(127.5, 127.5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": LABELS[1:]}, r"4 labels must fit .* output_0 is \[1, 5\]"),
        ({"labels": "labels.txt"}, "must be a list of names"),
        ({"labels": ["a\nb"] * 5}, "each on one line"),
        ({"labels": {"logits": LABELS}}, "unknown output 'logits'"),
        ({"normalization": (0, 0)}, "no std of 0"),
        ({"normalization": 255}, r"must be \(mean, std\)"),
        ({"normalization": ([1, 2, 3], 1)}, "channels_last=True"),
        ({"normalization": {"x": (0, 1)}}, "unknown input 'x'"),
    ],
)
def test_a_bad_description_is_refused(model, options, message):
    with pytest.raises(qat.QatError, match=message):
        exported(model, **options)


def test_inspect_shows_variable_tensors():
    lstm = Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(4, 6))
    calibrated(lstm, torch.randn(3, 1, 4), config=qat.Config(recurrent_lowering="fused"))
    lines = describe_file(parse(exported(lstm))).splitlines()
    kinds = [line.rpartition(": ")[2] for line in lines if line.startswith("variable ")]
    assert kinds == ["int8[1,6]", "int16[1,6]"]
    assert parse(with_metadata_added(exported(lstm))).is_as_exported
