import random

import pytest
import torch
from torch import nn

import qat
from qat.targets import TARGETS
from qat.tflite.reader import parse
from tests.helpers import (
    assert_exact,
    assert_within,
    calibrated,
    check_model,
    exported,
    op_counts,
    op_counts_but_reshapes,
    output_scales,
    randomize_norms,
    trained,
)

NOT_ALIGNING = "xnnpack"  # a target that stores the very scales of training


def constants(content):
    return {
        t.name: t
        for t in parse(content).graph(TARGETS["reference"]).tensors()
        if t.data is not None
    }


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(60))
def test_random_convolution(seed, device):
    rng = random.Random(seed)
    rank, groups = rng.choice([1, 2]), rng.choice([1, 1, 2, 3])

    def per_axis(low, high):
        return tuple(rng.randint(low, high) for _ in range(rank))

    padding = rng.choice(["same", "valid", per_axis(0, 3), per_axis(0, 1)])
    convolution = (nn.Conv1d, nn.Conv2d)[rank - 1](
        *(groups * rng.randint(1, 3), groups * rng.randint(1, 3), per_axis(1, 4)),
        *(1 if padding == "same" else per_axis(1, 3), padding, per_axis(1, 2), groups),
        bias=rng.random() < 0.5,
    )
    batch = rng.choice([(), (1,), (3,)])
    x = torch.randn(*batch, convolution.in_channels, *per_axis(7, 12), device=device)
    check_model(convolution.to(device), x, steps=3)


@pytest.mark.parametrize("shape", [(6,), (4, 6), (2, 3, 6), (2, 1, 3, 6)])
@pytest.mark.parametrize("bias", [True, False])
def test_linear(shape, bias, device):
    model = nn.Linear(6, 5, bias, device=device)
    assert op_counts_but_reshapes(check_model(model, torch.randn(shape, device=device))) == {
        "CONV_2D": 1
    }


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (lambda: nn.Linear(6, 5), lambda: nn.BatchNorm1d(5, eps=0.3), (16, 6)),
        (
            lambda: nn.Conv1d(6, 5, 1, bias=False),
            lambda: nn.BatchNorm1d(5, affine=False),
            (4, 6, 3),
        ),
        (lambda: nn.Conv2d(6, 6, 2, groups=6), lambda: nn.BatchNorm2d(6), (4, 6, 3, 3)),
    ],
)
def test_batch_norm_folds(layer, norm, shape, per_channel):
    model = randomize_norms(nn.Sequential(layer(), norm(), nn.ReLU()))
    config = qat.Config(per_channel_dense=per_channel)
    counts = op_counts(check_model(model, torch.randn(shape), config=config, steps=3))
    assert sum(counts.values()) - counts["TRANSPOSE"] - counts["RESHAPE"] == 1


@pytest.mark.parametrize("per_channel", [True, False])
def test_training_rounds_weights_as_the_folded_ones_are(per_channel):
    model = randomize_norms(nn.Sequential(nn.Linear(40, 30, bias=False), nn.BatchNorm1d(30)))
    # No bias, since training does not round it.
    model[1].running_mean.zero_()
    model[1].bias.data.zero_()
    x = torch.randn(64, 40)
    calibrated(model, x, config=qat.Config(target=NOT_ALIGNING, per_channel_dense=per_channel))
    qat.freeze(model)
    # A channel that the file rounds away is kept alive in training, so that its gain can grow.
    alive = constants(exported(model))["0.weight"].data.flatten(1).any(dim=1)
    assert alive.sum() >= 29
    assert (model.train()(x) != model.eval()(x))[:, alive].float().mean() < 0.001


@pytest.mark.parametrize(("per_channel", "dense_scales"), [(True, 3), (False, 1)])
def test_types_scales_and_layouts_of_constants(per_channel, dense_scales):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 1), nn.Conv2d(4, 8, (2, 3), groups=4), nn.Flatten(), nn.Linear(8, 3)
    )
    config = qat.Config(target=NOT_ALIGNING, per_channel_dense=per_channel)
    calibrated(model, torch.randn(4, 2, 2, 3), config=config)
    found = constants(exported(model))
    expected = {
        "0": ((4, 1, 1, 2), 4, 0),
        "1": ((1, 2, 3, 8), 8, 3),
        "3": ((3, 1, 1, 8) if per_channel else (3, 8), dense_scales, 0),
    }
    for name, (shape, scales, axis) in expected.items():
        weight = found[f"{name}.weight"]
        assert (weight.shape, len(weight.q.scales), weight.q.axis) == (shape, scales, axis)
        assert (weight.dtype, weight.q.zero_point, found[f"{name}.bias"].dtype) == (
            "int8",
            0,
            "int32",
        )
        assert weight.data.int().abs().max() == 127


@pytest.mark.parametrize("weight", [0, 1e-30, 1e-9])
@pytest.mark.parametrize("input_size", [1, 1e-6, 0])
@pytest.mark.parametrize("layer", [lambda: nn.Linear(1, 2), lambda: nn.Conv1d(1, 2, 1)])
def test_a_dead_channel_puts_out_its_bias(weight, input_size, layer):
    model, x = layer(), input_size * torch.randn(8, 1, 1)
    model.weight.data[0], model.bias.data[0] = weight, 3
    calibrated(model, x)
    assert_exact(model, x)
    (scale,) = output_scales(model, x)
    for mode in True, False:
        dead = model.train(mode)(x).view(8, 2)[:, 0]
        assert_within(0.51, dead, torch.full((8,), 3.0), [scale])


def test_a_weight_scale_widens_in_training_too():
    model, x = nn.Linear(1, 1), torch.tensor([[1e-5], [0]], requires_grad=True)
    model.weight.data[:], model.bias.data[:] = 0.011, 0.5
    weight = constants(exported(calibrated(model, x, config=qat.Config(target=NOT_ALIGNING))))[
        "linear.weight"
    ]
    assert 0 < weight.data < 10
    model.train()(x).sum().backward()
    assert float(x.grad[0]) == pytest.approx(int(weight.data) * weight.q.scale, rel=1e-5)


def test_a_wide_layer_cannot_overflow():
    model, x = nn.Conv1d(80_000, 1, 1), torch.tensor([0.0, 1]).expand(1, 80_000, 2).contiguous()
    model.weight.data.fill_(0.01)
    check_model(model, x)


def test_a_batch_norm_gain_of_zero_can_learn():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    nn.init.zeros_(model[1].weight)
    x = torch.randn(16, 4)
    trained(qat.prepare(model), x)
    assert model[1].weight.abs().min() > 0
    assert_exact(model, x)
