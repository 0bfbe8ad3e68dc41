import pytest
import torch
from torch import nn

import qat
from qat.targets import TARGETS
from qat.tflite.reader import parse
from tests.helpers import (
    Net,
    assert_exact,
    assert_within,
    calibrated,
    check_model,
    images,
    output_scales,
    small_cnn,
    trained,
)
from tests.ops.test_attention import FROM_AN_ARGUMENT, attention
from tests.ops.test_functions import FUNCTIONS, MODULES, after_a_convolution
from tests.sweeps import targets_take_turns


def types(content):
    """Of the tensors that have a scale."""
    return {
        t.name: t.dtype for part in parse(content).subgraphs for t in part.tensors if t.quantization
    }


@targets_take_turns
@pytest.mark.parametrize("name", [*FUNCTIONS, *MODULES])
def test_each_op_in_int16_is_exact_and_far_closer_to_float(name, target):
    model, x = after_a_convolution(name), torch.randn(2, 4, 5, 6)
    config = qat.Config("int16", target=target)
    steps = 32 if name == "maximum" else 256  # what int8 weights leave: one step of int8
    content = check_model(model, x, config=config, steps=steps)
    assert {t.dtype for t in parse(content).subgraphs[0].outputs} == {"int16"}
    assert_exact(trained(model, x), x)


def test_attention_with_a_mask_in_int16(target, tmp_path):
    function, mask = FROM_AN_ARGUMENT["padding"]
    model, x = attention(function).eval(), torch.randn(3, 7, 8)
    expected = model(x, mask)
    calibrated(model, x, mask, config=qat.Config("int16", target=target))
    assert (model(x, mask) - expected).norm() < 0.01 * expected.norm()
    assert_within(192, model(x, mask), expected, output_scales(model, x, mask))
    assert (
        qat.verify(model, qat.export(model, tmp_path / "m.tflite").path, [(x, mask)]).mismatches
        == 0
    )


@pytest.mark.parametrize("activations", ["int8", "int16"])
@pytest.mark.parametrize("per_channel", [True, False])
def test_int4_weights_are_the_trained_integers_in_half_the_bytes(activations, per_channel, target):
    model, x = (
        nn.Sequential(nn.Conv1d(3, 5, 3), nn.Flatten(), nn.Linear(25, 3)),
        torch.randn(8, 3, 7),
    )
    config = qat.Config(activations, "int4", target, per_channel_dense=per_channel)
    if (activations, target) == ("int16", "micro"):  # the file unpacks them itself
        assert_exact(trained(qat.prepare(model, x, config), x), x)
        return
    if (activations, target) == ("int8", "xnnpack"):
        with pytest.raises(qat.QatError, match=rf"(?=.*int4 weights).*target '{target}'"):
            qat.prepare(model, x, config)
        return
    stored = parse(assert_exact(trained(qat.prepare(model, x, config), x), x))
    weights = {t.name: t for t in stored.graph(TARGETS["reference"]).tensors() if t.dtype == "int4"}
    assert [len(stored.constants[t]) for t in weights.values()] == [23, 38]
    real = model[0].weight.detach()
    levels = (real / real.abs().amax((1, 2), keepdim=True) * 7).round()
    assert weights["0.weight"].data[:, 0].mT.equal(levels.to(torch.int8))
    qat.freeze(model)
    assert (model.train()(x) - model.eval()(x)).norm() < 0.01 * model(x).norm()


@pytest.mark.parametrize("width", [6, 7])
@pytest.mark.parametrize("per_channel", [True, False])
def test_dense_int4_at_any_width(width, per_channel, target):
    config = qat.Config(weights="int4", target=target, per_channel_dense=per_channel)
    check_model(nn.Linear(width, 5), torch.randn(3, 2, width), config=config, steps=13)


def test_depthwise_int4(target):
    if target == "xnnpack":
        pytest.skip("it is refused there")
    x = torch.randn(2, 3, 5, 5)
    check_model(
        nn.Conv2d(3, 9, 3, groups=3),
        x,
        config=qat.Config(weights="int4", target=target),
        steps=11,
    )


def test_rules_give_each_layer_its_types_and_training_has_the_requantization(target):
    rules = [qat.Rule("[0-2]", activations="int16"), qat.Rule("5", weights="int4")]
    model, x, seen = (
        qat.prepare(small_cnn(), config=qat.Config(target=target, rules=rules)),
        images(64),
        [],
    )
    for layer in model[2], model[3]:
        layer.register_forward_hook(lambda _, __, y: seen.append(len(y.unique())))
    found = types(assert_exact(trained(model, x), x))
    assert [
        found[n] for n in ("input", "0.weight", "0.bias", "0", "0/int8/quantize", "5.weight", "5")
    ] == [*("int16", "int8", "int64", "int16", "int8", "int4", "int8")]
    assert seen[2] > 256 >= seen[3]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    ("activations", "weights"), [("int16", "int8"), ("int8", "int4"), ("int16", "int4")]
)
def test_recurrent_layers(kind, activations, weights, target):
    model = Net(lambda m, x: m.head(m.rnn(x)[0]), rnn=kind(5, 7, 2), head=nn.Linear(7, 3))
    x, config = torch.randn(40, 2, 5), qat.Config(activations, weights, target)
    steps = 96 if weights == "int8" else 8 if activations == "int8" else 1400
    found = types(check_model(model, x, config=config, steps=steps))
    matrix = next(
        dtype
        for name, dtype in found.items()
        if name.startswith("rnn.l1.weight_h") and "/" not in name
    )
    # At this size, unpacking or giving up the fused op would take more bytes than int4 saves.
    stored = "int8" if target == "micro" or (kind, activations) == (nn.LSTM, "int8") else weights
    assert (found["input_0"], matrix, found["head"]) == (activations, stored, activations)
    assert_exact(trained(model, x), x[:5])


@pytest.mark.parametrize(
    ("layer", "x", "activations"),
    [
        (nn.Embedding(3, 2), torch.ones(1, 2, dtype=torch.int64), "int8"),
        (nn.Conv1d(2, 2, 2, groups=2), torch.ones(1, 2, 3), "int16"),
    ],
)
def test_int4_is_refused_where_there_is_no_kernel(layer, x, activations):
    with pytest.raises(qat.QatError, match=r"kernel for (groups with )?int4 weights"):
        qat.prepare(layer, x, qat.Config(activations, "int4"))


@pytest.mark.parametrize("io", ["int", "float"])
def test_inputs_at_ties_round_as_the_target_does(io, target, tmp_path):
    x = torch.linspace(-1, 2, 64)[None]
    model = calibrated(nn.Linear(64, 64), x, config=qat.Config(target=target))
    report = qat.export(model, tmp_path / "m.tflite", io=io)
    ties = (torch.randint(-80, 160, (50, 64)) + 0.5) * qat.summary(model).layers[0].scale
    assert qat.verify(model, report.path, [ties]).mismatches == 0


@pytest.mark.parametrize("function", [torch.sigmoid, torch.tanh, nn.functional.silu])
@pytest.mark.parametrize("max_abs", [8, 16, 1e6])
def test_int16_ranges_that_the_kernels_treat_specially(function, max_abs, target):
    x = torch.linspace(-max_abs, max_abs, 999)[None]
    model, steps = Net(lambda _, x: function(x)), 700 if max_abs > 16 else 16
    check_model(model, x, config=qat.Config("int16", target=target), steps=steps)


def test_float_input_to_int16_is_refused_on_xnnpack(tmp_path):
    model = calibrated(
        nn.Linear(2, 2), torch.ones(1, 2), config=qat.Config("int16", target="xnnpack")
    )
    with pytest.raises(qat.QatError, match="io='int'"):
        qat.export(model, tmp_path / "m.tflite", io="float")
