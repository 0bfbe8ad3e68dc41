"""CMSIS-NN cannot be installed. Each of CASES failed on it, and passed once it was rewritten."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.numerics.fixed_point import rescale
from qat.targets import TARGETS
from qat.tflite.reader import parse
from tests.helpers import Net, assert_exact, calibrated, check_model, exported, op_counts

pytestmark = pytest.mark.usefixtures("without_arena")

pytest.importorskip("tflite_micro", reason="there is no wheel for this platform")

CMSIS = "micro with CMSIS-NN"
INT16, INT4, PER_TENSOR = (
    {"activations": "int16"},
    {"weights": "int4"},
    {"per_channel_dense": False},
)


def clamped(layer):
    return nn.Sequential(layer, nn.Hardtanh())


def function(of):
    return Net(lambda _, x: of(x))


def scale_per_row(node):
    return node.operator.code == "FULLY_CONNECTED" and len(node.inputs[1].q.scales) > 1


def not_rows(node):
    return node.operator.code == "FULLY_CONNECTED" and len(node.output.shape) != 2


def grouped(node):
    return node.operator.code == "CONV_2D" and node.inputs[0].shape[3] > node.inputs[1].shape[3]


def one_row(node):
    return node.operator.code == "CONV_2D" and node.inputs[0].shape[1] == 1


def int4(node):
    return any(tensor.dtype == "int4" for tensor in node.inputs)


def fused(node):
    return bool(getattr(node.operator, "fused_activation_function", 0))


def not_in_full(node):
    if node.operator.code != "TRANSPOSE_CONV":
        return False
    (_, weights, x, _), strides = node.inputs, (node.operator.stride_h, node.operator.stride_w)
    sizes = zip(x.shape[1:3], weights.shape[1:3], strides, node.output.shape[1:3], strict=True)
    return any(taps < step or size != (n - 1) * step + taps for n, taps, step, size in sizes)


def five_axes(node):
    takes_five = node.operator.code in ("RESHAPE", "CONCATENATION", "SLICE", "QUANTIZE")
    return len(node.output.shape) == 5 and not takes_five


def matrix(node):
    return node.operator.code == "TRANSPOSE" and len(node.output.shape) != 3


def upsampling(*settings):
    return nn.ConvTranspose2d(3, 2, *settings)


IMAGE, FIVE = (1, 3, 4, 5), (2, 3, 2, 3, 4)
# The model, its input's shape, its config, the reason given, and what no node may then be.
CASES = {
    "16x8 Linear": (lambda: nn.Linear(8, 3), (2, 8), INT16, "one weight scale", scale_per_row),
    "per-tensor Linear": (lambda: nn.Linear(8, 3), (2, 3, 8), PER_TENSOR, "only two", not_rows),
    "Linear on five axes": (lambda: nn.Linear(4, 3), FIVE, {}, "two to four", not_rows),
    "Linear on one axis": (lambda: nn.Linear(4, 3), (4,), {}, "two to four", not_rows),
    "int16 groups": (lambda: nn.Conv2d(6, 9, 2, groups=3), (1, 6, 3, 3), INT16, "groups", grouped),
    "int4 groups": (lambda: nn.Conv2d(80, 80, 1, groups=2), (1, 80, 3, 3), INT4, "groups", grouped),
    "small int4 groups": (lambda: nn.Conv2d(6, 6, 1, groups=2), (1, 6, 3, 3), INT4, "groups", int4),
    "int4 depthwise": (lambda: nn.Conv2d(3, 6, 2, groups=3), IMAGE, INT4, "int4", int4),
    "row left over": (lambda: nn.Conv1d(4, 3, 3, 2), (1, 4, 10), {}, "single row", one_row),
    "row padded": (lambda: nn.Conv1d(4, 3, 5, 2, 2), (1, 4, 9), {}, "single row", one_row),
    "int16 clamp": (
        lambda: nn.Sequential(upsampling(2, 2), nn.ReLU()),
        IMAGE,
        INT16,
        "drop",
        fused,
    ),
    "int8 clamp": (lambda: clamped(upsampling(3, 2)), IMAGE, {}, "drops", fused),
    "padding 1": (lambda: upsampling(4, 2, 1), IMAGE, {}, "misplaces", not_in_full),
    "wide stride": (lambda: upsampling(2, 3), (2, 3, 4, 5), {}, "misplaces", not_in_full),
    "output padding": (lambda: upsampling(5, 3, 0, 2), IMAGE, {}, "misplaces", not_in_full),
    "permute": (lambda: function(lambda x: x.permute(3, 1, 4, 0, 2)), FIVE, {}, "four", five_axes),
    "pad": (
        lambda: function(lambda x: F.pad(x, [1, 0] * 5, value=1.0)),
        FIVE,
        {},
        "four",
        five_axes,
    ),
    "clamp": (lambda: function(lambda x: x.clamp(1, 8)), FIVE, {}, "four", five_axes),
    "matmul": (lambda: function(lambda x: x @ x[:1, :, :1].mT), FIVE, {}, "four", five_axes),
    "long rows": (lambda: function(lambda x: x.T), (9, 9400), {}, "offsets", matrix),
}


def nodes(content, target):
    return list(parse(content).graph(TARGETS[target]).walk())


@pytest.mark.filterwarnings("error::qat.QatWarning")
@pytest.mark.parametrize("name", CASES)
def test_each_fault_is_found_and_avoided(name, monkeypatch):
    make, shape, options, reason, is_faulty = CASES[name]
    model, x = make(), 3 * torch.randn(shape)
    steps = 40 if options is INT4 else 300 if options is INT16 else 3  # the weights' rounding
    config = qat.Config(target="micro", **options)
    content = check_model(model, x, config=config, steps=steps)
    assert not any(map(is_faulty, nodes(content, "micro")))

    monkeypatch.setattr("qat.execute.modes.export.avoid_faults", lambda *_: {})
    with pytest.warns(qat.QatWarning, match=f"{CMSIS}: prevented by .*{reason}"):
        assert any(map(is_faulty, nodes(exported(model, x), "micro")))


@pytest.mark.parametrize("name", ["per-tensor Linear", "row padded", "padding 1", "int8 clamp"])
def test_a_rewritten_file_is_still_portable(name, tmp_path):
    make, shape, options, _, is_faulty = CASES[name]
    x = 3 * torch.randn(shape)
    model = calibrated(make(), x, config=qat.Config(target="portable", **options))
    report = qat.export(model, tmp_path / "m.tflite", x, check=False)
    assert not any(map(is_faulty, nodes((tmp_path / "m.tflite").read_bytes(), "portable")))
    found = qat.verify(model, report.path, [x, -x])
    assert [each.mismatches for each in (found, *found.others.values())] == [0] * 4


def test_the_default_target_keeps_its_form_and_reports_the_fault(tmp_path):
    model = calibrated(upsampling(4, 2, 1), torch.randn(IMAGE))
    report = qat.export(model, tmp_path / "m.tflite", check=False)
    assert "SLICE" not in report.ops
    assert report.runtimes["micro"] == "exact"
    assert "(TRANSPOSE_CONV): it misplaces rows" in report.runtimes[CMSIS]


def multipliers_in_both_precisions(node):
    first, second, output = (tensor.q.scale for tensor in (*node.inputs[:2], node.output))
    return first * second / output, float(np.float32(first) * np.float32(second)) / output


@pytest.mark.filterwarnings("error::qat.QatWarning")
@pytest.mark.parametrize("target", ["micro", "portable"])
def test_an_int16_product_moves_off_a_tie_of_its_multiplier(target):
    for peak in torch.linspace(0.6, 1.4, 8):  # a square has the multiplier 1 / 32767
        x = peak * torch.eye(2)
        config = qat.Config("int16", target=target)
        content = check_model(function(lambda x: x @ x), x, config=config, steps=5)
        (node,) = (n for n in nodes(content, target) if n.operator.code == "BATCH_MATMUL")
        assert len({int(m * 2**29 + 0.5) for m in multipliers_in_both_precisions(node)}) == 1


@pytest.mark.parametrize("target", ["micro", "portable"])
@pytest.mark.parametrize("slope", [0, 0.1])
def test_an_int16_relu_that_float32_would_change_is_a_maximum(target, slope):
    config, rewritten = qat.Config("int16", target=target), 0
    for least in -(2**0.5), -(3**0.5), -(5**0.5), -(7**0.5):
        model = nn.LeakyReLU(slope) if slope else nn.ReLU()
        counts = op_counts(check_model(model, torch.linspace(least, 1, 2**16), config=config))
        assert counts["MAXIMUM"] + counts["RELU"] + counts["LEAKY_RELU"] == 1
        rewritten += counts["MAXIMUM"]
    assert rewritten


@pytest.mark.parametrize("slope", [-0.3, 0.7, 1.6])
def test_a_steep_int16_leaky_relu_is_portable(slope):
    x, config = torch.linspace(-(3**0.5), 1, 2**16), qat.Config("int16", target="portable")
    assert "LEAKY_RELU" not in op_counts(check_model(nn.LeakyReLU(slope), x, config=config))


def test_a_dense_layer_that_float32_would_change_is_a_convolution():
    config, codes = qat.Config(target="micro", **PER_TENSOR), []
    for _ in range(12):
        content = check_model(nn.Linear(2048, 8), torch.randn(2, 2048), config=config, steps=4)
        (node,) = (n for n in nodes(content, "micro") if n.operator.code != "RESHAPE")
        codes.append(node.operator.code)
        if codes[-1] == "FULLY_CONNECTED":
            each = multipliers_in_both_precisions(node)
            sums = torch.arange(int(255 / each[0]))
            sums = torch.cat([-sums, sums])
            low, high = (limit - node.output.q.zero_point for limit in (-128, 127))
            assert torch.equal(*(rescale(sums, m).clamp(low, high) for m in each))
    assert set(codes) == {"FULLY_CONNECTED", "CONV_2D"}


@pytest.mark.filterwarnings("error::qat.QatWarning")
def test_an_int16_softmax_is_not_called_exact(tmp_path):
    model = calibrated(nn.Softmax(1), torch.randn(2, 5), config=qat.Config("int16", target="micro"))
    report = qat.export(model, tmp_path / "m.tflite", check=False)
    assert "(SOFTMAX): it runs in float on the device" in report.runtimes[CMSIS]


def spotter(function=lambda m, x: m.head(m.lstm(x)[0][:, -1])):
    return Net(function, lstm=nn.LSTM(4, 6, batch_first=True), head=nn.Linear(6, 3))


@pytest.mark.filterwarnings("error::qat.QatWarning")
def test_a_default_lstm_streams_without_the_fused_op(tmp_path):
    x = torch.randn(4, 5, 4)
    model = calibrated(spotter(), x, config=qat.Config(target="micro"))
    report = qat.export(model, tmp_path / "m.tflite", streaming=True, check=False)
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" not in report.ops
    assert report.runtimes[CMSIS] == "exact"
    assert qat.verify(model, report.path, [x]).mismatches == 0


@pytest.mark.parametrize("use", ["streaming", "given", "constant", "cell", "cell in float"])
def test_a_fused_lstm_with_state_gets_a_warning(use):
    ones, inputs = torch.ones(1, 1, 6), [torch.randn(1, 5, 4)]
    functions = {
        "streaming": lambda m, x: m.lstm(x)[0],
        "given": lambda m, x, h, c: m.lstm(x, (h, c))[0],
        "constant": lambda m, x: m.lstm(x, (ones, ones))[0],
    }
    model = spotter(functions.get(use, lambda m, x: m.head(m.lstm(x)[1][1])))
    inputs += [ones / 2, ones] * (use == "given")
    rules = [qat.Rule("head", quantize=False)] * (use == "cell in float")
    config = qat.Config(target="micro", recurrent_lowering="fused", rules=rules)
    calibrated(model, *inputs, config=config)
    with pytest.warns(qat.QatWarning, match=f"{CMSIS}.*ignores the state tensors"):
        exported(model, tuple(inputs), streaming=use == "streaming")


@pytest.mark.filterwarnings("error::qat.QatWarning")
def test_a_fused_lstm_over_a_whole_sequence_gets_none():
    config = qat.Config(target="micro", recurrent_lowering="fused")
    content = exported(calibrated(spotter(), torch.randn(2, 5, 4), config=config))
    assert op_counts(content)["UNIDIRECTIONAL_SEQUENCE_LSTM"] == 1


@pytest.mark.filterwarnings("ignore:the checkpoint was saved with another Config")
@pytest.mark.parametrize("has_plan", [False, True])
def test_a_checkpoint_of_the_fused_form_needs_no_calibration(has_plan, tmp_path):
    x, old = torch.randn(8, 5, 4), spotter()
    new = qat.prepare(copy.deepcopy(old), x if has_plan else None, qat.Config(target="micro"))
    calibrated(old, x, config=qat.Config(target="micro", recurrent_lowering="fused"))
    new.load_state_dict(old.state_dict())
    report = qat.export(new, tmp_path / "m.tflite", x, check=False)
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" not in report.ops
    with torch.no_grad():
        assert (new.eval()(x) - old(x)).abs().max() <= 3 * report.outputs[0].scale


def test_int4_weights_for_int16_input_stay_packed_and_are_unpacked_once():
    x, sizes = torch.randn(5, 1, 48), {}
    for weights in "int8", "int4":
        model = calibrated(nn.GRU(48, 48), x, config=qat.Config(weights=weights, target="micro"))
        sizes[weights] = len(content := assert_exact(model, x))
    assert op_counts(content)["FULLY_CONNECTED"] == 2
    assert sizes["int8"] - sizes["int4"] > 3 * 48 * 48 - 4 * 250  # less four more ops
