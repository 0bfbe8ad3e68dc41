"""Seeded random models, trained for a few steps, against the real interpreter."""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import assert_exact, output_scales, randomize_norms, steps_apart, trained
from tests.simulation import rounding_errors
from tests.sweeps import targets_take_turns

UNARY = [
    F.relu,
    F.relu6,
    F.hardtanh,
    torch.sigmoid,
    torch.tanh,
    lambda x: x.clamp(-0.4, 1.7),
    lambda x: x.softmax(1),
    lambda x: x * 0.7,
    lambda x: 1 - x,
    lambda x: x * x.mean(-1, keepdim=True).sigmoid(),
]


class RandomModel(nn.Module):
    """Each step reads the latest value, and some read an earlier one too."""

    def __init__(self, rng, x):
        super().__init__()
        self.layers, self.steps = nn.ModuleList(), []
        values = [x]
        for _ in range(rng.randint(2, 9)):
            self.steps.append(self._draw(rng, values))
            values.append(self.eval()._apply_step(self.steps[-1], values))
        self.outputs = sorted({len(values) - 1, rng.randrange(1, len(values))})

    def _draw(self, rng, values):
        x, kind = values[-1], rng.randrange(9)
        rank = x.dim() - 2
        if kind < 3:
            self.layers.append(self._layer(rng, x.shape[1], rank))
            return len(self.layers) - 1
        if kind == 3 and rank and min(x.shape[2:]) > 1:
            pool = getattr(F, f"{rng.choice(['max', 'avg'])}_pool{rank}d")
            settings = rng.choice([(2,), (3, 2, 1), (3, 1, 1)]) if min(x.shape[2:]) > 2 else (2,)
            return lambda values: pool(values[-1], *settings)
        if kind == 4 and rank:
            shrink = rng.choice(
                [lambda x: x.flatten(1), lambda x: x.flatten(2), lambda x: x.mean(-1)]
            )
            return lambda values: shrink(values[-1])
        if kind in (5, 6):
            other = rng.choice([i for i, value in enumerate(values) if value.shape == x.shape])
            join = rng.choice([torch.add, torch.sub, torch.mul, lambda a, b: torch.cat([a, b], 1)])
            return lambda values: join(values[-1], values[other])
        unary = rng.choice(UNARY)
        return lambda values: unary(values[-1])

    def _layer(self, rng, channels, rank):
        groups = rng.choice([1, channels]) if rank else 1
        width = groups * rng.randint(1, 6 if groups == 1 else 2)
        kernel = rng.randint(1, 3)
        if rank:
            kind = (nn.Conv1d, nn.Conv2d)[rank - 1]
            layer = kind(channels, width, kernel, rng.randint(1, 2), kernel // 2, groups=groups)
        else:
            layer = nn.Linear(channels, width)
        norm = (nn.BatchNorm2d if rank == 2 else nn.BatchNorm1d)(width)
        return nn.Sequential(
            layer, *(m for m in (norm, nn.ReLU(True), nn.Dropout(0.1)) if rng.random() < 0.5)
        )

    def _apply_step(self, step, values):
        return self.layers[step](values[-1]) if isinstance(step, int) else step(values)

    def forward(self, x):
        values = [x]
        for step in self.steps:
            values.append(self._apply_step(step, values))
        return [values[index] for index in self.outputs]


@targets_take_turns
@pytest.mark.filterwarnings("ignore:.*aborts the process")
@pytest.mark.parametrize("seed", range(int(os.environ.get("QAT_RANDOM_MODELS", 100))))
def test_random_model(seed, target, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.randint(1, 4), *(rng.randint(3, 7) for _ in range(rng.choice([0, 1, 2, 2])))]
    x = torch.randn(16, *shape)
    model, x = randomize_norms(RandomModel(rng, x)).to(device).eval(), x.to(device)
    expected = copy.deepcopy(model)(x)

    wide = [qat.Rule("layers.0", activations="int16")] if model.layers and seed % 4 == 1 else []
    activations = "int16" if seed % 4 == 0 else "int8"
    config = qat.Config(activations, "int8", target, wide, per_channel_dense=seed % 3 > 0)
    errors = rounding_errors(model, x, [127] * len(model.layers), config.per_channel_dense, 0)
    qat.prepare(model, config=config)
    qat.calibrate(model, [x])
    outputs = zip(expected, model(x), errors, output_scales(model, x), strict=True)
    for real, actual, error, scale in outputs:
        assert steps_apart(actual, real, scale) <= 1 + 3 * error / scale
        assert (actual - real).abs().mean() <= 0.05 * real.abs().max() + 0.01

    if model.layers:
        trained(model, x)
    io = "float" if seed % 2 and not (wide and target == "xnnpack") else "int"
    assert_exact(model, 2 * torch.randn_like(x[: rng.randint(1, 3)]), io=io)
