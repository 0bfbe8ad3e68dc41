"""What a file says of older releases, held against their wheels where those are named."""

import functools

import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert import schema_py_generated as schema
from torch import nn

import qat
from qat.cli import main
from qat.targets import TARGETS, needs
from qat.tflite import ops
from qat.tflite.executor import execute
from qat.tflite.isolated import release_on
from qat.tflite.reader import read
from qat.tflite.runtime import open_on
from qat.tflite.writer import serialize
from tests.helpers import Net, calibrated, litert_outputs, op_counts
from tests.other_pythons import on_each_old_python, run_on
from tests.tflite.agreement.test_report import mlp, mobile_block, recurrent, transformer
from tests.tflite.test_operators import INT16, MAKERS, Case, random_input

OLD, OLD_MICRO = "tflite-runtime 2.14", "TensorFlow Lite Micro of 2024-03-28"
WHEELS = {
    "tflite_runtime 2.14": (OLD,),
    "ai_edge_litert 1.4": (OLD, "LiteRT 1.4"),
    "ai_edge_litert 2.1.6": (OLD, "LiteRT 1.4", "LiteRT 2.1.6"),
    "tflite_micro 0.dev20240328": (OLD_MICRO,),
}


@functools.cache
def releases_of(python):
    """Those whose files it must run."""
    found = release_on(python, TARGETS["reference"]) or release_on(python, TARGETS["micro"])
    return next(titles for wheel, titles in WHEELS.items() if found.startswith(wheel))


def decoder():
    def forward(m, x):
        y = F.pixel_shuffle(F.elu(m.up(x).relu() - 0.2), 2).flip(2)
        return (y.sigmoid() + 0.1).log().exp()

    return Net(forward, up=nn.ConvTranspose2d(3, 8, 2, 2)), torch.randn(4, 3, 5, 5)


# Each model, its settings, and the version that its file needs unless another is asked for.
MODELS = {
    "cnn": (lambda: mobile_block(F.hardswish, 8), {}, "2.14.0"),
    "sequence mlp": (mlp, {}, "2.14.0"),
    "xnnpack mlp": (mlp, {"target": "xnnpack"}, "2.14.0"),
    "16x8 mlp": (mlp, {"activations": "int16"}, "2.14.0"),
    "int4 mlp": (mlp, {"weights": "int4"}, "2.20.0"),
    "lstm": (lambda: recurrent(nn.LSTM), {}, "2.14.0"),
    "gru": (lambda: recurrent(nn.GRU), {}, "2.21.0"),
    "gru loop": (lambda: recurrent(nn.GRU), {"recurrent_lowering": "loop"}, "2.21.0"),
    "transformer": (transformer, {}, "2.21.0"),
    "16x8 transformer": (transformer, {"activations": "int16"}, "2.20.0"),
    "portable transformer": (transformer, {"target": "portable"}, "2.21.0"),
    "decoder": (decoder, {}, "2.21.0"),
}


def prepared(name):
    make, settings, _ = MODELS[name]
    model, x = make()
    return calibrated(model, x[:4], config=qat.Config(**settings)), x[:4]


def stated_version(path):
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    (entry,) = (each for each in model.metadata if each.name == b"min_runtime_version")
    return bytes(model.buffers[entry.buffer].data).rstrip(b"\0").decode()


@pytest.mark.parametrize("name", MODELS)
def test_a_file_for_an_older_release_gives_the_same_integers(name, tmp_path):
    (model, x), usual, older = prepared(name), tmp_path / "usual", tmp_path / "older"
    report = qat.export(model, usual, x, check=False)
    assert report.min_runtime_version == stated_version(usual) == MODELS[name][2]
    report = qat.export(model, older, x, check=False, min_runtime_version="2.14")
    assert report.min_runtime_version == stated_version(older) == "2.14.0"
    assert qat.verify(model, older, [x, 3 * x.flip(-1)]).mismatches == 0
    graphs = [read(path).graph(TARGETS[report.target]) for path in (usual, older)]
    inputs = list(map(random_input, graphs[0].inputs.values()))
    assert all(map(torch.equal, *(execute(graph, inputs) for graph in graphs)))


@on_each_old_python
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("version", [None, "2.14"])
def test_a_release_runs_the_models_that_say_so(name, version, python, tmp_path):
    model, x = prepared(name)
    report = qat.export(model, tmp_path / "m", x, check=False, min_runtime_version=version)
    is_stated = any(need.startswith(releases_of(python)) for need in report.oldest_releases)
    assert is_stated or name not in ("cnn", "sequence mlp")
    if is_stated:
        found = qat.verify(model, report.path, [x], python=python)
        assert found.snr_db > qat.verify(model, report.path, [x]).snr_db - 1
        assert not any(each.failure for each in found.others.values())
        if name in ("cnn", "sequence mlp", "gru"):
            assert found.mismatches == 0
            assert all(each.max_lsb <= 1 for each in found.others.values())  # optimized kernels


@on_each_old_python
@pytest.mark.parametrize("bits", [8, 16])
def test_a_release_runs_the_operators_that_say_so(bits, python):
    target, compared = "micro" if OLD_MICRO in releases_of(python) else "reference", set()
    for code in MAKERS if bits == 8 else sorted(INT16):
        for seed in range(8):
            case = Case(seed, target, bits)
            case.graph.outputs["y"] = MAKERS[code](case, ops.OPERATORS[code])
            if any(need.release.title in releases_of(python) for need in needs([case.graph])):
                inputs = list(map(random_input, case.graph.inputs.values()))
                (found,) = run_on(python, case.target, serialize(case.graph), inputs)
                steps = (found.double() - execute(case.graph, inputs)[0].double()).abs().max()
                assert steps <= 2, f"{code}, seed {seed}"
                compared.add(code)
    assert len(compared) > len(INT16) / 2


@on_each_old_python
@pytest.mark.parametrize("target", ["reference", "xnnpack", "micro"])
@pytest.mark.parametrize("code", [*ops.FLOAT_ONLY, "ELU"])
def test_a_release_runs_the_float_operators_that_say_so(code, target, python):
    case = Case(0, target)
    x = case.input("x", (2, 4), None)
    others = [x] * (code in ("DIV", "POW", "FLOOR_MOD")) + [case.indices("axis", 1)] * (
        code == "CUMSUM"
    )
    case.graph.outputs["y"] = case.emit(ops.OPERATORS[code](), [x, *others], x.shape, None)
    is_stated = any(need.release.title in releases_of(python) for need in needs([case.graph]))
    if not (is_stated and release_on(python, case.target)):
        pytest.skip("the file is not for this release")
    content, inputs = serialize(case.graph), [torch.rand(2, 4) + 1]
    expected = open_on(case.target, content)(inputs)
    torch.testing.assert_close(run_on(python, case.target, content, inputs), expected)


def test_the_report_and_inspect_name_the_layer_that_needs_a_later_release(tmp_path, capsys):
    model, x = prepared("gru")
    report = qat.export(model, tmp_path / "m", x)
    need = report.oldest_releases[0]
    assert need.startswith("LiteRT 2.1.6 or later, since rnn")
    assert need.endswith("is int16 QUANTIZE and LiteRT 1.4 lacks that kernel")
    main(["inspect", report.path])
    assert need in capsys.readouterr().out
    assert need in str(report)


@pytest.mark.parametrize("shape", [(5, 20), (5, 7, 20)])
def test_dense_layers_are_convolutions_between_two_reshapes(shape, tmp_path):
    x = torch.randn(shape)
    model = calibrated(mlp()[0][:3], x)
    qat.export(model, tmp_path / "m", x, dynamic_batch=True)
    content = (tmp_path / "m").read_bytes()
    assert op_counts(content) == {"RESHAPE": 2, "CONV_2D": 2}
    assert litert_outputs(content, [x])[0].equal(model(x))


def test_a_version_that_cannot_be_met_is_refused_by_layer(tmp_path):
    x = torch.randn(4, 9)
    model = calibrated(Net(lambda _, x: x.sum(1)), x, config=qat.Config("int16"))
    with pytest.raises(qat.QatError, match=r"cannot be met: sum is int16 SUM and LiteRT 2\.1\.6"):
        qat.export(model, tmp_path / "m", min_runtime_version="2.14")


@pytest.mark.parametrize("version", ["2.13", "1.4.0", 2.14, "old", ""])
def test_an_unknown_version_is_refused(version, tmp_path):
    model = calibrated(nn.Linear(2, 2), torch.randn(4, 2))
    with pytest.raises(qat.QatError, match="Use TensorFlow's number"):
        qat.export(model, tmp_path / "m", min_runtime_version=version)
