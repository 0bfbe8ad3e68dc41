"""What differs on aarch64, against an emulated one. The other tests compare there too, if they can.

Each case must first differ at the scales that it was given, or it would show nothing.
"""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.targets import TARGETS
from qat.tflite import ops
from qat.tflite.agreement.proofs import obstacle
from qat.tflite.executor import execute
from qat.tflite.writer import serialize
from tests.helpers import Net, assert_exact, calibrated, op_counts, snr_db
from tests.other_pythons import ARM_PYTHONS, ON_ARM, on_each_arm_python, run_on
from tests.tflite.agreement.test_report import joined, mobile_block, recurrent, transformer
from tests.tflite.test_operators import Case, every_level, random_input


def table(operator):
    def make(case):
        x = case.x((2**case.bits,), case.q(2.0 ** (2 - case.bits), octaves=3))
        is_root = operator.code == "RSQRT"
        output = case.q(x.q.scale**-0.5 / 2**18 if is_root else x.q.scale, 1)
        levels = every_level(x)
        return case.emit(operator, [x], x.shape, output), [
            levels.clamp(min=0) if is_root else levels
        ]

    return make


def product(case):
    x, y = case.x((256, 1)), case.x((256,))
    result = case.emit(ops.Mul(), [x, y], (256, 256), case.q(64 * x.q.scale * y.q.scale, 1))
    return result, [every_level(x)[:, None], every_level(y)]


def reduction(operator, count=500):
    def make(case):
        x = case.x((600, count))
        sums = torch.arange(-300, 300) + count * x.q.zero_point
        rows = ((sums[:, None] + torch.arange(count)) // count).clamp(-128, 127).to(torch.int8)
        output = case.q(2 * x.q.scale / (1 if operator.code == "SUM" else count), 1)
        return case.emit(operator, [x, case.indices("axes", [1])], (600,), output), [rows]

    return make


def log_softmax(case):
    x, operator = case.x((8000, 12), case.q(0.03, 2)), ops.LogSoftmax()
    return case.emit(operator, [x], x.shape, operator.output_quantization), [random_input(x)]


CASES = {
    "int16 GELU": ("reference", 16, table(ops.Gelu())),
    "int16 GELU by tanh": ("xnnpack", 16, table(ops.Gelu(True))),
    "int16 RSQRT": ("reference", 16, table(ops.Rsqrt())),
    "ELU": ("xnnpack", 8, lambda case: table(ops.Elu())(near_ties(case))),
    "HARD_SWISH": ("xnnpack", 8, table(ops.HardSwish())),
    "MUL": ("xnnpack", 8, product),
    "MEAN": ("xnnpack", 8, reduction(ops.Mean())),
    "SUM": ("xnnpack", 8, reduction(ops.Sum())),
    "LOG_SOFTMAX": ("xnnpack", 8, log_softmax),
}


def near_ties(case):
    """Its second scale is two thirds of its first."""
    source = case.q()
    scales = iter([source, case.near_ties(source.scale)])
    case.q = lambda *_, **__: next(scales)
    return case


def many_nodes(name, settles):
    target, bits, make = CASES[name]
    whole, inputs = Case(0, target, bits), []
    for seed in range(30):
        case = Case(seed, target, bits)
        case.graph, case._names = whole.graph, whole._names
        if not settles:
            case.target = replace(
                case.target, exact_on=(), exact_if_free_on=(), scale_adjustments={}
            )
        whole.graph.outputs[f"y{seed}"], values = make(case)
        inputs += values
    return whole.graph, inputs


def verdicts_and_findings(name, settles, python):
    graph, inputs = many_nodes(name, settles)
    runtime, writers = ON_ARM[CASES[name][0]], {node.output: node for node in graph.nodes}
    said = [obstacle(writers[tensor], runtime) is None for tensor in graph.outputs.values()]
    found = run_on(python, runtime, serialize(graph), inputs)
    return said, list(map(torch.equal, execute(graph, inputs), found))


@on_each_arm_python
@pytest.mark.parametrize("name", CASES)
def test_no_node_that_differs_is_called_exact(name, python):
    said, found = verdicts_and_findings(name, False, python)
    assert not all(found)
    assert all(is_equal for is_exact, is_equal in zip(said, found, strict=True) if is_exact)


@on_each_arm_python
@pytest.mark.parametrize("name", CASES)
def test_the_moved_scales_are_exact(name, python):
    said, found = verdicts_and_findings(name, True, python)
    assert all(said)
    assert all(found)


def test_a_table_moves_to_a_scale_with_stable_knots():
    given, moved = (many_nodes("int16 GELU", settles)[0].nodes for settles in (False, True))
    assert any(obstacle(node, ON_ARM["reference"]) for node in given)
    assert not any(obstacle(node, ON_ARM["reference"]) for node in moved)
    for before, after in zip(given, moved, strict=True):
        assert 1 <= after.output.q.scale / before.output.q.scale < 1.013


def classifier():
    def forward(m, x):
        y = F.interpolate(F.elu(m.conv(x)), scale_factor=1.7, mode="bilinear")
        return m.head(y.sum(2).mean(2)).log_softmax(1), y

    return Net(forward, conv=nn.Conv2d(3, 40, 3), head=nn.Linear(40, 50)), torch.randn(8, 3, 12, 12)


def lstm(**options):
    return qat.nn.LSTM(6, 32, **options), torch.randn(20, 4, 6)


MODELS = {
    "cnn": (lambda: mobile_block(F.hardswish, 12), "int8"),
    "classifier": (classifier, "int8"),
    "joined": (joined, "int8"),
    "lstm": (lambda: recurrent(nn.LSTM), "int8"),
    "lstm with peepholes": (lambda: lstm(peepholes=True, cifg=True), "int8"),
    "lstm with a projection": (lambda: lstm(proj_size=24), "int8"),
    "gru": (lambda: recurrent(nn.GRU), "int8"),
    "transformer": (transformer, "int8"),
    "16x8 transformer": (transformer, "int16"),
}


@on_each_arm_python
@pytest.mark.parametrize("target", ["reference", "xnnpack"])
@pytest.mark.parametrize("name", MODELS)
def test_whole_models_are_exact(name, target, python, tmp_path):
    make, activations = MODELS[name]
    model, x = make()
    calibrated(model, x, config=qat.Config(activations, target=target))
    report = qat.export(model, tmp_path / "m.tflite", x, check=False)
    found = qat.verify(model, report.path, [x, 2 * x.flip(-1)], python=python)
    assert (report.runtimes[f"{target} on Arm"], found.mismatches) == ("exact", 0)
    assert found.release.endswith("aarch64")
    for other, distance in found.others.items():
        assert distance.mismatches == 0 or report.runtimes[f"{other} on Arm"] != "exact"


@pytest.mark.parametrize("options", [{"proj_size": 24}, {"layer_norm": True}])
def test_a_fused_lstm_that_neon_computes_otherwise_gets_a_warning(options, tmp_path):
    model, x = lstm(**options)
    calibrated(model, x, config=qat.Config(recurrent_lowering="fused"))
    with pytest.warns(qat.QatWarning, match="reference on Arm: prevented by .* NEON kernel"):
        report = qat.export(model, tmp_path / "m.tflite", x, check=False)
    for python in ARM_PYTHONS:
        assert qat.verify(model, report.path, [x], python=python).mismatches


@pytest.mark.filterwarnings("error::qat.QatWarning")
def test_a_checkpoint_with_a_fused_projection_needs_no_calibration(monkeypatch):
    def make():
        layers = {"rnn": nn.LSTM(6, 16, 2, proj_size=8), "head": nn.Linear(8, 5)}
        return Net(lambda m, x: m.head(m.rnn(x)[0]), **layers)

    x = torch.randn(9, 8, 6)
    with monkeypatch.context() as earlier:
        earlier.setitem(TARGETS, "reference", replace(TARGETS["reference"], exact_on=()))
        old = calibrated(make(), x)
        assert ops.SequenceLstm.code in op_counts(assert_exact(old, x))
        expected, checkpoint = old(x), old.state_dict()
    model = qat.prepare(make())
    model.load_state_dict(checkpoint)
    assert snr_db(model.eval()(x), expected) > 30
    assert ops.SequenceLstm.code not in op_counts(assert_exact(model, x))
