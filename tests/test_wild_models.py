"""Seeded models of any op, precision and target, with extreme weights and inputs.

Each must equal its runtime, or be refused at `prepare`.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import Net, assert_exact, randomize_norms

UNARY = [
    *(F.relu, F.relu6, F.hardtanh, torch.sigmoid, torch.tanh, F.silu, F.gelu, F.elu, torch.abs),
    *(F.hardswish, F.hardsigmoid, F.leaky_relu, torch.neg, torch.square, F.normalize),
    lambda x: x.clamp(-0.4, 1.7),
    lambda x: x.clamp(min=3),
    lambda x: x.clamp(max=4).exp(),
    lambda x: (x.abs() + 0.1).log(),
    lambda x: (x.abs() + 0.1).rsqrt(),
    lambda x: x.abs().sqrt(),
    lambda x: x.softmax(1),
    lambda x: x.log_softmax(-1),
    lambda x: 1e3 - x * 1e-3,
    lambda x: x * 0,
    lambda x: x - x.mean(-1, keepdim=True),
    lambda x: x.sum(1, keepdim=True),
    lambda x: x.amax(-1, keepdim=True),
    lambda x: x.transpose(1, -1),
    lambda x: x.flatten(1),
    lambda x: x.flip(1)[..., ::2],
    lambda x: F.pad(x, (1, 2), value=0.5),
    lambda x: torch.stack(x.chunk(1, 1) * 2, -1).flatten(-2),
]
SPATIAL = [
    lambda x: x @ x.mT,
    lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    lambda x: F.interpolate(x, scale_factor=2),
    lambda x: F.interpolate(x, 5, mode="linear" if x.dim() == 3 else "bilinear"),
    lambda x: getattr(F, f"max_pool{x.dim() - 2}d")(x, 3, 2, 1),
    lambda x: getattr(F, f"avg_pool{x.dim() - 2}d")(x, 3, 2, 1, count_include_pad=False),
    lambda x: getattr(F, f"adaptive_avg_pool{x.dim() - 2}d")(x, 2),
    lambda x: x.flatten(2),
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.maximum),
    lambda a, b: torch.cat([a, b], 1),
    lambda a, b: a / (b.abs() + 0.5),
    lambda a, b: a * b.mean(1, keepdim=True),
]


def random_layer(rng, x):
    channels, last, rank, width = x.shape[1], x.shape[-1], x.dim() - 2, rng.randint(1, 6)
    makers = [
        lambda: nn.Linear(last, width, rng.random() < 0.7),
        lambda: rng.choice([nn.LayerNorm, nn.RMSNorm])(last),
        lambda: (nn.BatchNorm2d if rank == 2 else nn.BatchNorm1d)(channels),
        lambda: nn.PReLU(channels),
    ]
    if rank:
        kernel, stride, groups = rng.randint(1, 3), rng.randint(1, 2), rng.choice([1, channels])
        conv, transposed, norm = (
            getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "BatchNorm")
        )
        dilation, outputs = rng.randint(1, 2), groups * rng.randint(1, 3)
        options = kernel, stride, dilation * (kernel // 2), dilation, groups
        makers += [
            lambda: conv(channels, outputs, *options),
            lambda: nn.Sequential(conv(channels, outputs, *options), norm(outputs), nn.ReLU(True)),
            lambda: transposed(channels, width, kernel, stride),
        ]
    if rank == 1:
        kind, options_of_rnn = rng.choice([nn.LSTM, nn.GRU]), {"bidirectional": rng.random() < 0.3}
        rnn = kind(last, width, batch_first=True, **options_of_rnn)
        makers += [lambda: Net(lambda m, x: m.rnn(x)[0], rnn=rnn)] * 2
    return rng.choice(makers)()


def make_extreme(rng, layer):
    for parameter in layer.parameters():
        kind, values = rng.randrange(12), parameter.data
        if kind < 2:
            values *= 10 ** rng.uniform(-6, 3)
        elif kind == 2:
            values[0] = 0
        elif kind == 3:
            values.view(-1)[-1] *= 1000


def random_model(rng, x):
    layers, steps, values = nn.ModuleList(), [], [x]
    for _ in range(rng.randint(1, 7)):
        x, kind, sources = values[-1], rng.randrange(10), [-1]
        if kind < 4:
            step = randomize_norms(random_layer(rng, x)).eval()
            make_extreme(rng, step)
        elif kind < 6:
            step = rng.choice(BINARY)
            sources.append(rng.choice([i for i, v in enumerate(values) if v.shape == x.shape]))
        else:
            step = rng.choice(SPATIAL if kind == 6 and x.dim() > 2 else UNARY)
        y = step(*(values[i] for i in sources)).detach()
        if y.numel() < 20_000 and y.abs().max() < 1e12:
            layers.extend([step] if isinstance(step, nn.Module) else [])
            steps.append((step, sources))
            values.append(y)
    outputs = sorted({len(values) - 1, rng.randrange(len(values))})

    def forward(_, x):
        found = [x]
        for step, sources in steps:
            found.append(step(*(found[i] for i in sources)))
        return [found[index] for index in outputs]

    return Net(forward, layers=layers)


def random_config(rng, layers, target):
    def types():
        return rng.choice(["int8", "int8", "int16"]), rng.choice(["int8", "int8", "int8", "int4"])

    rules = [
        qat.Rule(f"layers.{index}", **dict(zip(("activations", "weights"), types(), strict=True)))
        for index in range(len(layers))
        if rng.random() < 0.2
    ]
    return qat.Config(
        *types(),
        target,
        rules,
        per_channel_dense=rng.random() < 0.7,
        fixed_output_ranges=rng.random() < 0.8,
        range_estimator=rng.choice(["ema", "minmax", "percentile", "mse", "learned"]),
        recurrent_lowering=rng.choice(["auto", "auto", "unrolled", "loop"]),
    )


@pytest.mark.filterwarnings("ignore::qat.QatWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("QAT_RANDOM_MODELS", 40))))
def test_wild_model(seed, target, record_property):
    rng = random.Random(f"{seed} {target}")
    torch.manual_seed(seed)
    shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 3))]
    x = torch.randn(4, *shape) * rng.choice([1, 1, 1, 1e-5, 1e4]) + rng.choice([0, 0, 0, 50])
    model = random_model(rng, x)
    try:
        qat.prepare(model, x, random_config(rng, model.layers, target))
    except qat.QatError:
        record_property("refused", True)
        return
    qat.calibrate(model, [x])
    if rng.random() < 0.3:
        model.train()(x)
    for inputs in x, rng.choice([-x, 0 * x, 100 * x, 1e30 * x.sign()]):
        assert_exact(model, inputs[: rng.randint(1, 4)])
