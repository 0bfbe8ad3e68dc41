import random

import pytest
import torch
from torch import nn

import qat
from tests.helpers import Net, check_model, op_counts


@pytest.mark.parametrize("seed", range(120))
def test_random_pooling(seed, device):
    rng = random.Random(seed)
    rank = rng.choice([1, 2])

    def per_axis(low, high):
        return tuple(rng.randint(low, high) for _ in range(rank))

    kernel, ceil_mode = per_axis(1, 4), rng.random() < 0.5
    window = (
        kernel,
        rng.choice([None, per_axis(1, 3)]),
        tuple(rng.randint(0, k // 2) for k in kernel),
    )
    kind, arguments = rng.choice([
        ("MaxPool", (*window, 1, False, ceil_mode)),
        ("AvgPool", (*window, ceil_mode, True)),
        ("AvgPool", (*window, ceil_mode, False)),
        ("AdaptiveAvgPool", (per_axis(1, 12),)),
        ("AdaptiveMaxPool", (per_axis(1, 12),)),
    ])  # fmt: skip
    model = nn.Sequential(getattr(nn, f"{kind}{rank}d")(*arguments), *[nn.ReLU()] * (seed % 2))
    x = torch.rand(*rng.choice([(), (2,)]), 3, *per_axis(4, 11), device=device) * 3 - 1
    assert "RELU" not in op_counts(check_model(model, x, steps=1.5))


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        (nn.MaxPool2d(3, 1, 1), {"MAX_POOL_2D": 1}),
        (nn.MaxPool2d(3, 2, 1), {"PAD": 1, "MAX_POOL_2D": 1}),
        (nn.AvgPool2d(3, 1, 1, count_include_pad=False), {"AVERAGE_POOL_2D": 1}),
        (nn.AdaptiveAvgPool2d((2, None)), {"AVERAGE_POOL_2D": 1}),
        (nn.AdaptiveAvgPool2d(1), {"FULLY_CONNECTED": 1}),
    ],
)
def test_usual_pooling_is_one_op(pool, expected):
    counts = op_counts(check_model(pool, torch.rand(2, 1, 8, 8), steps=1))
    counts.pop("RESHAPE", None)
    assert counts == expected


def test_a_max_pool_of_negative_values_pads_with_the_least():
    ops = op_counts(check_model(nn.MaxPool2d(3, 2, 1), torch.randn(2, 3, 8, 8)))
    assert (ops["PAD"], ops["PADV2"]) == (0, 1)


@pytest.mark.parametrize("shape", [(1, 9000), (3, 2, 20_000)])
@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
def test_a_long_row_does_not_overflow_on_xnnpack(reduce, shape):
    x = torch.randn(shape).relu() ** 2
    check_model(Net(lambda _, x: reduce(x, -1)), x, config=qat.Config(target="xnnpack"), steps=4)


@pytest.mark.parametrize("spread", [0.05, 1])
@pytest.mark.parametrize("size", [56, 112])
def test_a_mean_of_many_pixels_stays_int8_on_xnnpack(size, spread):
    x = (torch.randn(2, 8, size, size) + spread * torch.randn(8, 1, 1)).relu() ** 2
    content = check_model(nn.AdaptiveAvgPool2d(1), x, config=qat.Config(target="xnnpack"))
    assert "QUANTIZE" not in op_counts(content)
