import copy

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import nn

import qat
from qat.deploy.inspecting import describe_file
from qat.targets import TARGETS
from qat.tflite.isolated import release_on
from qat.tflite.reader import parse, read
from qat.tflite.runtime import open_on
from qat.tflite.writer import with_names
from tests.helpers import Net, assert_exact, calibrated, exported, images, small_cnn
from tests.other_pythons import on_each_old_python, run_on

pytestmark = pytest.mark.usefixtures("without_arena")


def stored_tensors(content):
    return schema.ModelT.InitFromPackedBuf(content).subgraphs[0].tensors


def recurrent():
    layers = {"gru": nn.GRU(4, 8, batch_first=True), "head": nn.Linear(8, 3)}
    return Net(lambda m, x: m.head(m.gru(x)[0]), **layers), torch.randn(2, 5, 4)


@pytest.mark.parametrize(
    ("target", "activations", "scaled_biases"),
    [
        ("micro", "int8", 0),
        ("reference", "int8", 2),
        ("xnnpack", "int8", 2),
        ("xnnpack", "int16", 0),
        ("portable", "int8", 2),
    ],
)
def test_a_stripped_file_is_exact_and_reads_as_the_whole_one(target, activations, scaled_biases):
    x, config = images(2), qat.Config(activations, target=target)
    model = calibrated(small_cnn(), x, config=config)
    whole, stripped = exported(model, x), assert_exact(model, x, strip=True)
    assert len(stripped) < len(whole)

    tensors, sums = stored_tensors(stripped), (schema.TensorType.INT32, schema.TensorType.INT64)
    assert sum(tensor.name is not None for tensor in tensors) == 2
    assert sum(t.type in sums and t.quantization is not None for t in tensors) == scaled_biases
    found, wanted = (
        [(t.shape, t.quantization) for t in parse(each).subgraphs[0].tensors]
        for each in (stripped, whole)
    )
    assert found == wanted
    assert " #2\n" in describe_file(parse(stripped))


@pytest.mark.parametrize(
    "options",
    [{}, {"streaming": True, "internal_states": True}, {"signatures": ["gru", "head"]}],
    ids=["loop", "variables", "signatures"],
)
def test_verify_takes_a_stripped_file(options, tmp_path):
    (model, x), path = recurrent(), tmp_path / "model.tflite"
    calibrated(model, x, config=qat.Config(recurrent_lowering="loop"))
    qat.export(model, path, x, check=False, strip=True, **options)
    report = qat.verify(model, path, [x])
    assert (report.mismatches, report.elements > 0) == (0, True)


def test_the_first_differing_layer_is_still_named(tmp_path):
    x, path = images(2), tmp_path / "model.tflite"
    model = calibrated(small_cnn(), x, config=qat.Config(target="micro"))
    qat.export(model, path, x, check=False, strip=True)
    for name in "5", "0":
        changed = copy.deepcopy(model)
        changed.get_submodule(name).bias.data += 0.3
        assert qat.verify(changed, path, [x]).first_differing_layer == name


def test_constants_stay_aligned_when_names_are_put_back():
    stripped = exported(calibrated(small_cnn(), images()), images(1), strip=True)
    content = with_names(stripped, {"#2": "named"})
    assert stored_tensors(content)[2].name == b"named"
    start = np.frombuffer(content, np.uint8).ctypes.data
    buffers = schema.ModelT.InitFromPackedBuf(content).buffers
    assert {(b.data.ctypes.data - start) % 16 for b in buffers if b.data is not None} == {0}


@pytest.mark.parametrize("dynamic_batch", [False, True])
def test_it_is_named_in_a_file_with_further_nodes(dynamic_batch, tmp_path):
    layers = nn.Linear(6, 6), nn.Softmax(-1), nn.Flatten(), nn.Linear(18, 4), nn.Linear(4, 2)
    x, path = torch.randn(2, 3, 6), tmp_path / "model.tflite"
    model = calibrated(nn.Sequential(*layers), x, config=qat.Config(target="xnnpack"))
    qat.export(model, path, check=False, strip=True, dynamic_batch=dynamic_batch)
    model[3].bias.data += 0.3
    assert qat.verify(model, path, [x]).first_differing_layer == "3"


def test_it_is_known_as_ours_after_a_tool_has_added_metadata(tmp_path):
    model, path = calibrated(small_cnn(), images()), tmp_path / "model.tflite"
    qat.export(model, path, check=False, strip=True, normalization=(0.0, 1.0))
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    assert read(path).is_as_exported


@on_each_old_python
@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_older_releases_run_it(python, activations):
    target = TARGETS["reference" if release_on(python, TARGETS["reference"]) else "micro"]
    config = qat.Config(activations, target="micro", per_channel_dense=False)
    model, x = calibrated(small_cnn()[:3], images(), config=config), images(1)
    whole, stripped = (exported(model, x, strip=s, channels_last=True) for s in (False, True))
    inputs = [parse(whole).subgraphs[0].inputs[0].q.quantize(x.permute(0, 2, 3, 1))]
    assert run_on(python, target, stripped, inputs)[0].equal(open_on(target, whole)(inputs)[0])
