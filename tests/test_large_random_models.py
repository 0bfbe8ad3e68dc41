"""Seeded models with many scales and large tensors, for faults that small ones rarely meet.

A runtime's vector kernels need a long tensor. A table has a wrong entry on perhaps one scale in a
hundred, and shows it only if some value falls on that entry.
"""

import copy
import os
import random

import pytest
import torch
from torch import nn

import qat
from tests.helpers import Net, assert_exact, calibrated, interpreter
from tests.sweeps import targets_take_turns

SEEDS = range(int(os.environ.get("QAT_RANDOM_MODELS", 20)) // 10)


def normalized(rng, width):
    return rng.choice([nn.LayerNorm, nn.RMSNorm])(width)


def joined(rng, width):
    join = rng.choice([torch.add, torch.sub])
    return Net(lambda m, x: join(x, m.dense(x)), dense=nn.Linear(width, width))


def from_given_state(rng, width):
    start = rng.choice([torch.tanh, torch.tanh, torch.sigmoid, torch.clone])
    kind = rng.choice([nn.LSTM, nn.LSTM, nn.LSTM, nn.GRU])

    def forward(m, x):
        h = start(m.encoder(3 * x[:32]))[None]
        state = (h, torch.zeros_like(h)) if kind is nn.LSTM else h
        return m.rnn(x[:64].view(2, 32, width), state)[0]

    return Net(forward, encoder=nn.Linear(width, 16), rnn=kind(width, 16))


BRANCHES = {  # how to make one, how many, their type, and the powers of ten of their inputs
    "norms": (normalized, 60, "int16", (0, 2)),
    "sums": (joined, 8, "int16", (-1, 1)),
    "given states": (from_given_state, 10, "int8", (-1, 0)),
}


@targets_take_turns(seed=0)
@pytest.mark.filterwarnings("ignore::qat.QatWarning")
@pytest.mark.parametrize("family", BRANCHES)
@pytest.mark.parametrize("seed", SEEDS)
def test_branches_at_many_scales(family, seed, target):
    rng = random.Random(f"{family} {seed} {target}")
    torch.manual_seed(seed)
    (make, count, activations, decades), width = BRANCHES[family], rng.choice([4, 8])
    branches = nn.ModuleList(make(rng, width) for _ in range(count))
    model = Net(lambda m, *xs: [f(x) for f, x in zip(m.branches, xs, strict=True)])
    model.branches = branches
    rows = torch.randn(2000, width) * torch.logspace(0, -3, 2000)[:, None]
    inputs = [rows * 10 ** rng.uniform(*decades) for _ in branches]

    expected = copy.deepcopy(model)(*inputs)
    calibrated(model, *inputs, config=qat.Config(activations, target=target))
    details = interpreter(assert_exact(model, *inputs)).get_output_details()
    with torch.no_grad():
        for actual, real, detail in zip(model(*inputs), expected, details, strict=True):
            # A large given state shares the output's scale, and may make its step the larger term.
            half_steps = torch.full_like(real[:100], detail["quantization"][0] / 2)
            assert (actual - real)[:100].norm() <= max(0.05 * real[:100].norm(), half_steps.norm())
