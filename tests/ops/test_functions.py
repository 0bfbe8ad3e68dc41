"""Each op against float and against its target, and then through a training step."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.intercept.pytrees import tensors_in
from qat.tflite.reader import parse
from tests.helpers import (
    Net,
    assert_exact,
    calibrated,
    check_model,
    exported,
    litert_outputs,
    on_int8_levels,
    op_counts,
    randomize_norms,
    trained,
)

WEIGHTS = torch.linspace(-1, 2, 42).view(6, 7)
FUNCTIONS = {
    "log_softmax": lambda x: F.log_softmax(x, 1),
    "normalize": lambda x: F.normalize(x, dim=2),
    "expand": lambda x: x[:, :1].expand(3, -1, 2, -1, -1) + x.mean(1, True).expand_as(x)[:, :2],
    "constant pad": lambda x: F.pad(x, (1, 2, 0, 1), value=9.0),
    "cropping pad": lambda x: F.pad(x, (2, -1, -2, 0, 1, 0)),
    "reflect pad": lambda x: F.pad(x, (2, 1, 3, 0), "reflect"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(torch.cat([x, -x], 1), 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x[:, :, :4], 2),
    "channel shuffle": lambda x: F.max_pool2d(
        x.view(2, 2, 2, 5, 6).transpose(1, 2).flatten(1, 2), 2
    ),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "nearest to a size": lambda x: F.interpolate(x, (7, 11)),
    "nearest-exact": lambda x: F.interpolate(x, (8, 4), mode="nearest-exact"),
    "bilinear": lambda x: F.interpolate(x, (9, 13), mode="bilinear"),
    "aligned": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
    "linear": lambda x: F.interpolate(x[:, :, 0], scale_factor=3, mode="linear"),
    "square": lambda x: x.square() + x**2,
    "sqrt": lambda x: (x.abs() + 0.5).sqrt(),
    "rsqrt": lambda x: (x.abs() + 1).rsqrt(),
    "neg and abs": lambda x: -abs(x),
    "div by a number": lambda x: x / 3,
    "div by a constant": lambda x: x / torch.arange(2, 8),
    "div": lambda x: x / (x.abs().mean(1, True) + 1),
    "div of a number": lambda x: 2 / (x.sigmoid() + 1) + (x.exp() + 9).reciprocal(),
    "log": lambda x: (x.abs() + 1).log(),
    "maximum": lambda x: torch.maximum(x, 2 * x.flip(1)).min(x.tanh()),
    "minimum of a constant": lambda x: torch.minimum(x, WEIGHTS[:, 0]),
    "sum": lambda x: (x.sum((2, 3)), x.sum(1, keepdim=True).relu()),
    "amax": lambda x: (x.amax(1), x.min(-1).values, x.max()),
    "matmul": lambda x: x @ x.mT,
    "matmul of a constant": lambda x: ((x @ WEIGHTS).relu(), WEIGHTS[:, :5] @ x, x @ WEIGHTS[:, 0]),
    "bmm": lambda x: torch.bmm(x[0].mT, x[1]),
    "hardswish": lambda x: F.hardswish(3 * x, inplace=True),
    "hardsigmoid": lambda x: F.hardsigmoid(3 * x),
    "silu": lambda x: F.silu(2 * x, inplace=True),
    "gelu": lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")),
    "elu": F.elu,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "layer_norm": lambda x: F.layer_norm(x, (5, 6)),
    "rms_norm": lambda x: F.rms_norm(x, (6,), WEIGHTS[:, 0]),
}
MODULES = {
    "PReLU": lambda: nn.PReLU(4),
    "one slope": nn.PReLU,
    "LayerNorm": lambda: nn.LayerNorm(6, eps=0.1),
    "lone norm": lambda: nn.Sequential(nn.ReLU(), nn.BatchNorm2d(4), nn.ReLU6()),
    "lone norm of vectors": lambda: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(120)),
    "lone norm of sequences": lambda: nn.Sequential(
        nn.Flatten(2), nn.Linear(30, 4), nn.BatchNorm1d(4)
    ),
    "transposed": lambda: nn.Sequential(
        nn.ConvTranspose2d(4, 3, 2, 2), nn.BatchNorm2d(3), nn.ReLU()
    ),
    "transposed, same": lambda: nn.ConvTranspose2d(4, 3, 4, 2, 1),
    "transposed, cropped": lambda: nn.ConvTranspose2d(4, 3, (3, 2), (2, 3), (1, 0), (1, 2)),
    "transposed 1-D": lambda: nn.Sequential(
        nn.Flatten(2), nn.ConvTranspose1d(4, 2, 5, 3, 2, bias=False)
    ),
    "reflecting convolution": lambda: nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
}


def after_a_convolution(name):
    layer = MODULES[name]() if name in MODULES else FUNCTIONS[name]
    for parameter in layer.parameters() if name in MODULES else ():
        parameter.data.normal_()
    return randomize_norms(
        Net(lambda m, x: m.layer(m.first(x)), first=nn.Conv2d(4, 4, 1), layer=layer)
    )


@pytest.mark.parametrize("name", [*FUNCTIONS, *MODULES])
def test_op(name, target):
    model, x = after_a_convolution(name), on_int8_levels(torch.randn(2, 4, 5, 6))
    steps = {"log": 4, "sum": 4, "maximum": 2, "log_softmax": 1}.get(name, 3)
    content = check_model(model, x, config=qat.Config(target=target), steps=steps)
    assert not [t for t in parse(content).subgraphs[0].tensors if t.dtype == "float32"]
    assert_exact(trained(model, x), x)
    assert 0 < model.first.weight.grad.abs().sum() < torch.inf


@pytest.mark.parametrize("name", [*FUNCTIONS, *MODULES])
def test_op_under_a_rule_that_keeps_it_in_float(name):
    model, x = after_a_convolution(name), torch.randn(2, 4, 5, 6)
    calibrated(model, x, config=qat.Config(rules=[qat.Rule("*", quantize=False)]))
    content = exported(model, x)
    assert not {"QUANTIZE", "DEQUANTIZE"} & set(op_counts(content))
    torch.testing.assert_close(
        litert_outputs(content, [x]), tensors_in(model(x)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    "function",
    [lambda x: x.argmax(1), lambda x: x.argmin(-1, True), torch.argmax, lambda x: x.max(2)[1]],
)
def test_the_first_of_equal_extremes_wins(function, target):
    model = Net(lambda m, x: function(m.first(x).relu()), first=nn.Conv2d(4, 4, 1))
    x = torch.randn(2, 4, 5, 6)
    content = exported(calibrated(model, x, config=qat.Config(target=target)), 9 * x)
    assert litert_outputs(content, [9 * x], target)[0].long().equal(model(9 * x))


@pytest.mark.parametrize("function", [torch.sigmoid, torch.tanh, lambda x: x.log_softmax(1)])
def test_observed_ranges_in_place_of_the_fixed_ones(function):
    model, x = Net(lambda m, x: function(x)), 0.2 * torch.randn(64, 3)
    steps = 2 if function in (torch.sigmoid, torch.tanh) else 6
    content = check_model(model, x, config=qat.Config(fixed_output_ranges=False), steps=steps)
    assert op_counts(content)["QUANTIZE"] == 1
    assert parse(content).subgraphs[0].outputs[0].q.scale == pytest.approx(
        float(function(x).max().clamp(min=0) - function(x).min().clamp(max=0)) / 255, rel=1e-5
    )
    assert_exact(
        trained(
            qat.prepare(
                Net(lambda m, x: function(m.a(x)), a=nn.Linear(3, 3)),
                config=qat.Config(fixed_output_ranges=False),
            ),
            x,
        ),
        x,
    )


def test_ops_with_no_integer_kernel_are_all_listed_with_the_way_out():
    with pytest.raises(
        qat.QatError, match=r"cumprod has no integer kernel.*cumsum has no.*allow_float=True"
    ):
        qat.prepare(Net(lambda m, x: x.cumprod(1).cumsum(1)), torch.ones(2, 3))


@pytest.mark.parametrize(
    "function", [torch.cos, F.softplus, F.mish, torch.floor, lambda x: x**3, lambda x: x.cumsum(0)]
)
def test_allow_float_brackets_a_run_of_float_ops_once(function, tmp_path):
    model = Net(
        lambda m, x: m.b(function(m.a(x).sin().mT[1:])), a=nn.Linear(3, 4), b=nn.Linear(5, 2)
    )
    x = torch.randn(2, 5, 3)
    report = qat.export(
        calibrated(model, x, config=qat.Config(allow_float=True)), tmp_path / "m.tflite", x
    )
    assert (report.ops["QUANTIZE"], report.ops["DEQUANTIZE"]) == (1, 1)
    assert "sin (sin) runs in float; exactness ends there" in report.notes
    assert qat.verify(model, report.path, [x]).max_lsb <= 1


def test_a_concatenation_that_crowds_an_input_even_in_int16_is_reported():
    model = calibrated(
        Net(lambda m, x: torch.cat([128 * 300 * x, x.sigmoid()], 1)), torch.rand(8, 4)
    )
    with pytest.warns(qat.QatWarning, match="sigmoid loses the signal .* leaves it only 2 levels"):
        exported(model, check=True)


def test_a_relu_before_a_permute_and_an_add_keeps_its_own_range():
    model = calibrated(Net(lambda m, x: x.relu().mT + 50 * x), torch.randn(2, 4, 4))
    scales = {op.code: op.outputs[0].q for op in parse(exported(model)).subgraphs[0].operators}
    assert scales["RELU"].zero_point == -128
    assert scales["RELU"].scale < scales["ADD"].scale / 50


@pytest.mark.parametrize("function", [torch.sqrt, torch.rsqrt, torch.log, lambda x: 1 / x])
def test_an_operand_that_rounds_to_zero_leaves_training_finite(function, target):
    model, x = Net(lambda m, x: function(x)), torch.tensor([[1e-4, 1, 9]], requires_grad=True)
    y = qat.prepare(model, config=qat.Config(target=target))(x)
    y.sum().backward()
    assert torch.cat([y, x.grad]).isfinite().all()
    assert_exact(model, x.detach())


@pytest.mark.parametrize("function", [torch.log, torch.rsqrt, torch.reciprocal])
def test_at_zero_training_gives_what_eval_does(function, target):
    x = torch.tensor([[0, 0.5, 2, 9]])
    model = Net(lambda m, x: function(x + 1e-4))
    qat.freeze(calibrated(model, x, config=qat.Config(target=target)))
    assert model.train()(x)[0, 0] == model.eval()(x)[0, 0]
    assert model(x)[0, 0] == pytest.approx(float(function(torch.tensor(1e-4))), rel=0.01)


def test_training_keeps_the_logarithm_of_an_offset():
    x = torch.tensor([[0, 0.5, 2, 9]])
    model = calibrated(Net(lambda m, x: (x + 1e-6).log()), x).train()
    for _ in range(100):
        y = model(x)
    assert y[0, 0] == pytest.approx(-13.8, abs=0.2)


@pytest.mark.parametrize("token", [-1, 20])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_a_token_outside_the_table_raises_as_in_float(token, training, gradients):
    model = calibrated(nn.Embedding(20, 4), torch.arange(20)[:, None]).train(training)
    with torch.set_grad_enabled(gradients), pytest.raises(IndexError, match="out of range"):
        model(torch.tensor([[token]]))


@pytest.mark.parametrize("size", [1e5, 4e5, 1e7, 1e12])
def test_int16_hardsigmoid_saturates_for_huge_inputs(size, target):
    x = torch.tensor([[-1, -0.7, -0.01, 0, 0.01, 0.7, 1]]) * size
    model = calibrated(nn.Hardsigmoid(), x, config=qat.Config("int16", target=target))
    torch.testing.assert_close(model(x), F.hardsigmoid(x), rtol=0, atol=2**-14)
    assert_exact(model, x)


@pytest.mark.parametrize("gain", [100, 300, 1e4, 1e6])
def test_a_faint_hard_swish_at_a_scale_that_a_loud_tensor_sets(gain, target):
    model = Net(lambda m, x: torch.cat([F.hardswish(x), gain * x]))
    check_model(model, torch.randn(64, 8), config=qat.Config(target=target))
