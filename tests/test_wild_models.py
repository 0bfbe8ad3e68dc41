"""Seeded models of any op, precision and target, with extreme weights and inputs.

Each must equal its runtime and be as near to float as rounding allows, or else be refused at
`prepare` for the reasons that docs/ops.md gives.
"""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import Net, assert_exact, output_scales, randomize_norms, steps_apart
from tests.simulation import rounding_errors
from tests.sweeps import targets_take_turns


def resize_linearly(x):
    return F.interpolate(x, 5, mode="linear" if x.dim() == 3 else "bilinear")


def log_softmax(x):
    return x.log_softmax(-1)


UNAVAILABLE_ON_PORTABLE = {log_softmax: "log_softmax"}
UNARY = [
    *(F.relu, F.relu6, F.hardtanh, torch.sigmoid, torch.tanh, F.silu, torch.abs),
    *(F.hardswish, F.hardsigmoid, F.leaky_relu, torch.neg, torch.square),
    F.gelu,
    F.elu,
    F.normalize,
    lambda x: x.clamp(-0.4, 1.7),
    lambda x: x.clamp(min=3),
    lambda x: x.clamp(max=4).exp(),
    lambda x: (x.abs() + 0.1).log(),
    lambda x: (x.abs() + 0.1).rsqrt(),
    lambda x: x.abs().sqrt(),
    lambda x: x.softmax(1),
    log_softmax,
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
    resize_linearly,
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


def from_given_states(m, x):
    h = torch.stack([m.start(x[:, 0]).tanh()] * (1 + m.rnn.bidirectional))
    return m.rnn(x, (h, 2 * h) if isinstance(m.rnn, nn.LSTM) else h)[0]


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
        makers += [lambda: Net(from_given_states, rnn=rnn, start=nn.Linear(last, width))] * 2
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
            if isinstance(step, nn.Module):
                step = len(layers.append(step)) - 1
            steps.append((step, sources))
            values.append(y)
    outputs = sorted({len(values) - 1, rng.randrange(len(values))})

    def forward(m, x):
        found = [x]
        for step, sources in steps:
            function = m.layers[step] if isinstance(step, int) else step
            found.append(function(*(found[i] for i in sources)))
        return [found[index] for index in outputs]

    functions = [step for step, _ in steps if callable(step)]
    widest = max(value[0].numel() for value in values)
    return Net(forward, layers=layers, functions=functions, widest=widest).eval()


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


def types_of(config, index):
    """The activations and weights that are asked of a layer."""
    asked = next((rule for rule in config.rules if rule.match == f"layers.{index}"), config)
    return asked.activations, asked.weights


def obstacle(module, activations, weights, target):
    """What a refusal must say of this module, if it cannot have these types."""
    op = type(module).__name__.lower().replace("transpose", "_transpose")
    if weights != "int4" or not op.startswith(("linear", "conv", "lstm", "gru")):
        return None
    is_wide = activations == "int16" or op in ("lstm", "gru")
    lack = f"{op} has no {'int16' if is_wide else 'int8'} kernel for "
    if is_wide:
        is_lacking = getattr(module, "groups", 1) > 1 and target != "micro"
        return f"{lack}groups with int4 weights" if is_lacking else None
    varies = op != "linear" and target == "xnnpack"
    return f"{lack}int4 weights on target 'xnnpack', since its rounding depends" if varies else None


def expected_refusals(model, config):
    """Each cause, with the module that it lies in."""
    found = set()
    for index, layer in enumerate(model.layers):
        for path, module in layer.named_modules(prefix=f"layers.{index}"):
            if cause := obstacle(module, *types_of(config, index), config.target):
                found.add((cause, repr(path)))
    return found


def assert_refused(model, x, config, refusals):
    with pytest.raises(qat.QatError, match="cannot quantize the model") as caught:
        qat.prepare(model, x, config)
    problems = str(caught.value).split("; ")
    named = [{each for each in refusals if all(w in problem for w in each)} for problem in problems]
    assert all(named), "a cause that was not predicted"
    for cause, place in refusals:  # a cause is named once, and its other places are counted
        found = [problem for problem in problems if cause in problem]
        assert any(place in problem or "more place" in problem for problem in found)


def error_bounds(model, x, config):
    limits = [7 if "int4" in types_of(config, i) else 127 for i in range(len(model.layers))]
    clips = 0 if config.range_estimator in ("ema", "minmax") else 0.02
    errors = rounding_errors(model, x, limits, config.per_channel_dense, clips)
    return [3 * error for error in errors]


@targets_take_turns
@pytest.mark.filterwarnings("ignore::qat.QatWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("QAT_RANDOM_MODELS", 40))))
def test_wild_model(seed, target, record_property):
    rng = random.Random(f"{seed} {target}")
    torch.manual_seed(seed)
    shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 3))]
    x = torch.randn(4, *shape) * rng.choice([1, 1, 1, 1e-5, 1e4]) + rng.choice([0, 0, 0, 50])
    model = random_model(rng, x)
    config = random_config(rng, model.layers, target)
    if refusals := expected_refusals(model, config):
        record_property("refused", True)
        assert_refused(model, x, config, refusals)
        return

    expected, bounds = copy.deepcopy(model)(x), error_bounds(model, x, config)
    qat.prepare(model, x, config)
    qat.calibrate(model, [x])
    with torch.no_grad():
        outputs = zip(model(x), expected, bounds, output_scales(model, x), strict=True)
        for actual, real, bound, scale in outputs:
            assert steps_apart(actual, real, scale) <= 1 + bound / scale

    if rng.random() < 0.3:
        model.train()(x)
    for inputs in x, rng.choice([-x, 0 * x, 100 * x, 1e30 * x.sign()]):
        assert_exact(model, inputs[: rng.randint(1, 4)])
    if target == "xnnpack" or rng.random() < 0.2:  # for vector kernels, and rare table entries
        count = min(2**16 // model.widest, 1024)
        assert_exact(model, x[torch.arange(count) % 4] * (2 * torch.rand(count, *shape) - 0.5))
