"""Seeded programs with masks, flags, loops, states, and edits after calibration.

Each file must be near its float model on new data, or else `export` must name the layer that is
not. Only an edit may lead to a refusal, and only for the ranges that it leaves unknown.
"""

import copy
import os
import random
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import litert_outputs, snr_db

COUNT = int(os.environ.get("QAT_RANDOM_PROGRAMS", 25))
BATCH, STEPS, WIDTH = 24, 5, 16
NEAR_FLOAT_DB = 15

# How the argument is made from a bool that is true where a step is kept, and how it is applied.
MASKS = [
    (lambda keep: keep, lambda s, m: s.masked_fill(~m[:, None], -torch.inf)),
    (lambda keep: keep.long(), lambda s, m: s.masked_fill(m[:, None] == 0, -1e9)),
    (lambda keep: keep.float(), lambda s, m: s + (1 - m[:, None]) * -1e4),
    (lambda keep: (~keep).float(), lambda s, m: s - 1e9 * m[:, None]),
    (lambda keep: ~keep * torch.finfo().min, lambda s, m: s + m[:, None]),
    (lambda keep: keep, lambda s, m: torch.where(m[:, None], s, -1e9)),
    (
        lambda keep: keep.sum(1),
        lambda s, n: s.masked_fill(torch.arange(STEPS) > n[:, None, None] - 1, -1e9),
    ),
    (lambda keep: keep, lambda s, _: s - 1e9 * (1 - torch.ones(STEPS, STEPS).tril())),
    (lambda keep: torch.randn(keep.shape), lambda s, bias: s + bias[:, None]),
]


def dense():
    return nn.Linear(WIDTH, WIDTH)


class Attention(nn.Module):
    def __init__(self, apply_mask):
        super().__init__()
        self.query, self.key, self.value, self.apply_mask = dense(), dense(), dense(), apply_mask

    def forward(self, x, mask, _):
        scores = self.query(x) @ self.key(x).mT / 4
        return x + self.apply_mask(scores, mask).softmax(-1) @ self.value(x)


class LoopOverWeights(nn.Module):
    def __init__(self, rng):
        super().__init__()
        gain = rng.choice([1, 30, 0.03])
        weights = [torch.randn(WIDTH, WIDTH) / 3 * each for each in (1, gain, 1 / gain)]
        self.weights = nn.ParameterList(weights)

    def forward(self, x, *_):
        for weight in self.weights:
            x = F.leaky_relu(F.linear(x, weight), 0.3)
        return x


class LoopOverTime(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.input, self.recurrent = dense(), dense()

    def forward(self, x, *_):
        h, steps = x.new_zeros(len(x), WIDTH), []
        for frame in x.unbind(1):
            steps.append(h := (self.input(frame) + self.recurrent(h)).tanh())
        return torch.stack(steps, 1)


class Flagged(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.first, self.second, self.is_swapped = dense(), dense(), False

    def forward(self, x, _, flag):
        return self.second(x) * 3 if flag != self.is_swapped else self.first(x).relu()


class DecodedInEval(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.dense = dense()

    def forward(self, x, *_):
        return self.dense(x) if self.training else self.dense(x) * 2 + 0.5


class Recurrent(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.rnn = rng.choice([nn.GRU, nn.LSTM])(WIDTH, WIDTH, batch_first=True)

    def forward(self, x, *_):
        return x + self.rnn(x)[0]


class Program(nn.Module):
    def __init__(self, rng, apply_mask):
        super().__init__()
        kinds = [LoopOverWeights, LoopOverTime, Flagged, DecodedInEval, Recurrent]
        blocks = [Attention(apply_mask), *(kind(rng) for kind in rng.sample(kinds, 2))]
        self.blocks = nn.ModuleList(rng.sample(blocks, rng.randint(1, 3)))
        self.head, self.gain = dense(), 1.5

    def forward(self, x, mask, state=None, flag=False):
        for block in self.blocks:
            x = block(x, mask, flag)
        y = self.head(x) * self.gain
        if state is None:
            return (y,)
        state = 0.5 * state + y.mean(1)
        return y + state[:, None], state


def scale_a_weight(model, rng):
    rng.choice([p for p in model.parameters() if p.dim() == 2]).data.mul_(rng.choice([8, 0.02]))


def replace_the_head(model, rng):
    model.head = dense()
    model.head.weight.data.mul_(rng.choice([1, 10]))


def swap_the_branches(model, _):
    for block in model.blocks:
        block.is_swapped = True


EDITS = [
    scale_a_weight,
    replace_the_head,
    swap_the_branches,
    lambda model, rng: setattr(model, "gain", rng.choice([20.0, 0.01, 1.6])),
    lambda model, _: model.blocks.insert(0, DecodedInEval(None).eval()),
]


def outcome(seed, path):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    make_mask, apply_mask = rng.choice(MASKS)
    has_state, flag = rng.random() < 0.4, rng.random() < 0.5

    def batch():
        keep = torch.arange(STEPS) < torch.randint(1, STEPS + 1, (BATCH, 1))
        given = {"x": torch.randn(BATCH, STEPS, WIDTH), "mask": make_mask(keep), "flag": flag}
        return {**given, "state": torch.randn(BATCH, WIDTH) / 2} if has_state else given

    model = Program(rng, apply_mask).eval()
    twin = copy.deepcopy(model)
    target = rng.choice(["reference", "xnnpack"])
    qat.prepare(model, config=qat.Config(target=target))
    qat.calibrate(model, [batch(), batch()], check=False)
    if rng.random() < 0.4:
        optimizer, mode = torch.optim.Adam(model.parameters(), 0.005), rng.random() < 0.7
        for _ in range(4):
            optimizer.zero_grad()
            (model.train(mode)(**batch())[0] - 1).square().mean().backward()
            optimizer.step()
        twin.load_state_dict(model.eval().state_dict(), strict=False)
    edit = rng.choice(EDITS) if rng.random() < 0.5 else None
    for each in (model, twin) if edit else ():
        torch.manual_seed(seed + 1)
        edit(each, random.Random(seed))

    new = batch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            report = qat.export(model, path, new, io="float")
        except qat.QatError as error:
            if not (edit and re.search(r"ha(s|ve) seen no data", str(error))):
                raise
            return "refused"
    assert report.mismatches == 0
    if caught:
        paths = "|".join(re.escape(name) for name, _ in model.named_modules() if name)
        named = rf"({paths}|x|mask|state|mul|add|mean)\b.* loses the signal"
        assert all(re.match(named, str(each.message)) for each in caught), caught[0].message
        return "warned" if edit else "warned with no edit"
    actual = litert_outputs(path.read_bytes(), [new[each.name] for each in report.inputs], target)
    assert min(map(snr_db, actual, twin(**new))) > NEAR_FLOAT_DB
    return "near float"


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_program_ends_near_float_or_is_told(seed, tmp_path, record_property):
    record_property("outcome", outcome(seed, tmp_path / "m.tflite"))
