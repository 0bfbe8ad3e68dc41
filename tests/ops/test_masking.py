import copy
import math
import os
from itertools import cycle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.targets import TARGETS
from tests.helpers import Net, assert_exact, exported, interpreter, op_counts, ranges, trained

T = torch.arange(6)
LENGTHS = torch.tensor([2, 3, 6, 4])
KEEP = LENGTHS[:, None] > T
ONES = KEEP.float()
LOWER = torch.ones(6, 6).tril()
DISTANCE = -(T[:, None] - T).abs().float()
LEAST = torch.finfo().min


def attention(apply):
    """`apply` takes scores of [batch, queries, keys], and the other arguments."""

    def forward(m, x, *masks):
        return apply(m.q(x) @ m.k(x).mT, *masks).softmax(-1) @ m.v(x)

    return Net(forward, **{name: nn.Linear(8, 8) for name in "qkv"})


def fill(scores, blocked):
    return scores.masked_fill(blocked[:, None], -1e9)


def assigned(scores, keep):
    scores[~keep[:, None].expand_as(scores)] = -math.inf
    return scores


def written(scores, keep):
    bias = torch.zeros(len(keep), 6, 6)
    bias[:, :, :4] = bias[:, :, :4].masked_fill(keep[:, None, :4] == 0, LEAST)
    return scores + bias


def snr(actual, expected):
    return float(20 * torch.log10(expected.norm() / (actual - expected).norm()).detach())


def check(model, *masks, target="reference", activations="int8", least=27):
    """Calibrates and exports on some masks, and then runs on others."""
    x, others = torch.randn(4, 6, 8), [m.roll(1, 0) if len(m) == 4 else m for m in masks]
    float_model = copy.deepcopy(model).eval()
    qat.prepare(model, config=qat.Config(activations, target=target)).eval()
    qat.calibrate(model, [(x, *masks), (x, *others)])
    for given in masks, others:
        assert snr(model(x, *given), float_model(x, *given)) > least
    content = assert_exact(model, x, *others)
    assert content == exported(model, (x, *map(torch.zeros_like, masks)))
    qat.freeze(model)
    assert snr(model.train()(x, *masks), float_model(x, *masks)) > least
    return content


SPELLINGS = {
    "float ones": (lambda s, m: s + (1.0 - m[:, None]) * -1e4, ONES),
    "float zeros": (lambda s, m: s + m[:, None] * -1e9, 1 - ONES),
    "subtracted": (lambda s, m: s - 1e9 * (1 - m.unsqueeze(1)), ONES),
    "integer sum": (lambda s, m: s + (m[:, None] - 1) * 10000, KEEP.long()),
    "bytes": (lambda s, m: fill(s, m == 0), KEEP.byte()),
    "bool product": (lambda s, m: s + ~m[:, None] * LEAST, KEEP),
    "additive least": (lambda s, m: s + m[:, None], (1 - ONES) * LEAST),
    "additive infinite": (lambda s, m: m[:, None] + s, ONES.log()),
    "additive mild": (lambda s, m: s.add_(m[:, None]), (1 - ONES) * -100),
    "logarithm": (lambda s, m: s + m[:, None].log(), ONES),
    "equals one": (lambda s, m: fill(s, m == 1), 1 - ONES),
    "to bool": (lambda s, m: fill(s, (1 - m).bool()), ONES),
    "below a half": (lambda s, m: fill(s, m < 0.5), ONES),
    "length less one": (lambda s, n: fill(s, n[:, None] - 1 < T), LENGTHS),
    "length in float": (lambda s, n: fill(s, n[:, None].float() + 1 <= T), LENGTHS),
    "strided length": (lambda s, n: fill(s, ((n - 1) // 2 + 1)[:, None] <= T), 2 * LENGTHS),
    "rounded length": (lambda s, n: fill(s, (n / 3).ceil().clamp(1, 5)[:, None] <= T), 3 * LENGTHS),
    "relative length": (lambda s, n: fill(s, (n * 6).round().long()[:, None] <= T), LENGTHS / 6),
    "counted": (lambda s, m: fill(s, m.sum(1, keepdim=True) <= T), KEEP),
    "running sum": (lambda s, m: fill(s, (~m).cumsum(1) > 0), KEEP),
    "any feature": (lambda s, m: fill(s, ~m.any(-1)), torch.stack([KEEP, KEEP & (T > 1)], 2)),
    "class token": (lambda s, m: fill(s, ~torch.cat([m.new_ones(4, 1), m[:, :-1]], 1)), KEEP),
    "padded": (lambda s, m: fill(s, F.pad(m, (1, 0), value=1)[:, :6] == 0), KEEP.long()),
    "every other": (lambda s, m: fill(s, ~m[:, ::2]), KEEP.repeat_interleave(2, 1)),
    "indexed": (lambda s, m: fill(s, ~m[torch.arange(4)[:, None], T]), KEEP),
    "where": (lambda s, m: torch.where(m[:, None], s, -1e9), KEEP),
    "where reversed": (lambda s, m: torch.where(m[:, None] == 0, torch.tensor(LEAST), s), ONES),
    "where full": (lambda s, m: s.where(m[:, None] > 0, -9e15 * torch.ones_like(s)), KEEP.long()),
    "where added": (lambda s, m: s + torch.where(m[:, None] > 0, 0.0, -math.inf), ONES),
    "assigned": (assigned, KEEP),
    "written": (written, KEEP.long()),
    "inverted": (lambda s, m: s + (1 - m).masked_fill((1 - m).bool(), LEAST)[:, None], ONES),
    "both sides": (lambda s, m: s.masked_fill(m[:, None] * m[..., None] == 0, -1e9), ONES),
    "scaled after": (lambda s, m: fill(s, ~m) / 8**0.5, KEEP),
    "divided after": (lambda s, m: (s + m[:, None]) / torch.tensor(0.5), (1 - ONES) * -1e4),
    "floored after": (lambda s, m: torch.max(s + m[:, None], torch.tensor(LEAST)), ONES.log()),
    "least of two": (lambda s, m: s.masked_fill(torch.min(m[:, None], LOWER) == 0, -1e9), ONES),
    "rectified": (lambda s, n: s - 1e4 * (T + 1.0 - n[:, None, None]).relu(), LENGTHS),
    "causal": (lambda s: s - 1e9 * (1 - LOWER),),
    "causal product": (lambda s: s * LOWER + -1e4 * (1 - LOWER),),
    "causal where": (lambda s: torch.where(LOWER.bool(), s, torch.full([], LEAST)),),
    "causal mild": (lambda s: s + (1 - LOWER) * -100,),
    "causal product with padding": (lambda s, m: s + (1 - m[:, None] * LOWER) * -1e4, ONES),
    "causal and padding": (
        lambda s, m: s.masked_fill(m[:, None] & LOWER.bool() == 0, -1e4),
        KEEP.long(),
    ),
    "two arguments": (lambda s, a, b: s.masked_fill(a[:, None] | b, -1e9), ~KEEP, LOWER == 0),
    "two sums": (lambda s, a, b: s + a[:, None] + b, ONES.log(), LOWER.log()),
    "bias": (lambda s, b: s + b, DISTANCE / 4),
    "steep bias": (lambda s, b: s + b, 300 * DISTANCE + 500),
    "bias then padding": (lambda s, m: fill(s + 40 * DISTANCE, ~m), KEEP),
    "padding then bias": (lambda s, m: fill(s, ~m) + DISTANCE / 2, KEEP),
    "bias with padding": (lambda s, m: s + (DISTANCE + (1.0 - m[:, None]) * LEAST), KEEP.long()),
    "bias of positions": (lambda s, n: s - 0.5 * (n[:, None] - n[..., None]).abs(), KEEP.cumsum(1)),
    "reshaped": (lambda s, m: (fill(s, ~m).view(4, 2, 3, 6) + DISTANCE[:3]).view(4, 6, 6), KEEP),
}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        (name, target)
        for index, name in enumerate(SPELLINGS)
        for turn, target in enumerate(TARGETS)
        if os.environ.get("QAT_EVERY_MASK") or index % len(TARGETS) == turn
    ],
)
def test_a_spelling_is_exact_and_near_float(name, target):
    """The targets take turns, unless QAT_EVERY_MASK is set."""
    apply, *masks = SPELLINGS[name]
    check(attention(apply), *masks, target=target)


@pytest.mark.parametrize("name", ["float ones", "steep bias", "scaled after"])
def test_in_int16(name, target):
    apply, *masks = SPELLINGS[name]
    check(attention(apply), *masks, target=target, activations="int16", least=35)


def test_a_bias_through_pytorchs_own_attention(target):
    def forward(m, x, bias, padding):
        x = m.mha(x, x, x, padding, attn_mask=bias.repeat(8, 1, 1))[0]
        return F.scaled_dot_product_attention(x, x, x, bias)

    model = Net(forward, mha=nn.MultiheadAttention(8, 2, batch_first=True))
    check(model, 2 * DISTANCE, (1 - ONES) * -1e4, target=target)


def test_zeros_after_the_softmax_and_before_a_sum(target):
    def forward(m, x, keep):
        shares = fill(m.q(x) @ x.mT, keep == 0).softmax(-1).masked_fill(keep[..., None] == 0, 0)
        return torch.where(keep[..., None] > 0, m.v(shares @ x), 0.0).sum(1)

    check(Net(forward, q=nn.Linear(8, 8), v=nn.Linear(8, 8)), KEEP.long(), target=target)


def test_zeros_and_choices_by_the_labels_belong_to_the_loss(tmp_path):
    class Model(nn.Linear):
        def forward(self, x, labels):
            y = super().forward(x)
            return y, y.masked_fill(labels == 0, 0).sum() + torch.where(labels > 0, y, -y).sum()

    model, batch = qat.prepare(Model(8, 6)), (torch.randn(4, 8), KEEP.long())
    model(*batch)[1].backward()
    model.eval()(*batch)
    report = qat.export(model, tmp_path / "m.tflite")
    assert (len(report.inputs), len(report.outputs)) == (1, 1)


def test_a_softmax_over_another_axis(target):
    def forward(m, x, bias):
        return ((m.score(x) + bias[..., None]).softmax(1) * x).sum(1)

    check(Net(forward, score=nn.Linear(8, 1)), (1 - ONES) * -1e9 - T, target=target)


def test_a_float_mask_that_is_also_data(target):
    inner = attention(SPELLINGS["float ones"][0])
    model = Net(lambda m, x, keep: (m.inner(x, keep) * keep[..., None]).sum(1), inner=inner)
    check(model, ONES, target=target)


def test_a_mask_from_the_features(target):
    model = Net(lambda m, x: m.inner(x, (x[..., 1] > 0.5) & (T > 0)), inner=attention(fill))
    check(model, target=target)


@pytest.mark.parametrize("name", ["bool product", "length less one", "assigned"])
def test_truth_values_and_integers_need_no_float(name):
    apply, mask = SPELLINGS[name]
    details = interpreter(check(attention(apply), mask)).get_tensor_details()
    assert "float32" not in {detail["dtype"].__name__ for detail in details}


def test_layers_share_the_operators_of_a_mask():
    layers = [attention(SPELLINGS["equals one"][0]) for _ in range(2)]
    model = Net(lambda m, x, pad: m.b(m.a(x, pad), pad), a=layers[0], b=layers[1])
    counts = op_counts(check(model, 1 - ONES))
    assert (counts["EQUAL"], counts["MINIMUM"]) == (1, 2)


def test_a_learned_bias_beside_a_mask_gets_its_gradient():
    def forward(m, x, keep):
        return (m.q(x) @ x.mT + (m.bias + (1 - keep[:, None]) * -1e9)).softmax(-1) @ x

    model = Net(forward, q=nn.Linear(8, 8), bias=nn.Parameter(torch.zeros(6, 6)))
    x = torch.randn(4, 6, 8)
    trained(qat.prepare(model), x, ONES)
    assert model.bias.abs().min() > 0
    assert_exact(model, x, ONES)


def test_a_skip_connection_before_a_softmax_is_data():
    model, x = Net(lambda m, x: (m.a(x) + x).softmax(-1), a=nn.Linear(8, 8)), torch.randn(4, 8)
    qat.calibrate(qat.prepare(model), [x])
    assert interpreter(assert_exact(model, x)).get_input_details()[0]["dtype"].__name__ == "int8"


def test_ranges_that_a_bias_had_as_data_still_load():
    def build(activation):
        return qat.prepare(
            Net(lambda m, x, b: activation(m.a(x) + b * 2), a=nn.Linear(6, 6)), (DISTANCE, DISTANCE)
        )

    before, after = build(lambda s: s), build(lambda s: s.softmax(-1))
    qat.calibrate(before, [(LOWER, DISTANCE)])
    assert len(ranges(before)) == 5
    after.load_state_dict(before.state_dict())
    assert_exact(after, LOWER, DISTANCE)


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda s, m: fill(s, m.long().sort().values == 0), "made with sort"),
        (lambda s, m: fill(s, m == 0).tanh(), "only before a softmax"),
    ],
)
def test_what_is_refused(apply, message):
    with pytest.raises(qat.QatError, match=message):
        qat.prepare(attention(apply), (torch.randn(4, 6, 8), ONES))


def test_a_mask_of_four_axes_has_its_channels_last_too(tmp_path):
    def forward(m, x, keep):
        return F.scaled_dot_product_attention(m.q(x), x, x, keep)

    x, keep = torch.randn(4, 2, 6, 8), torch.rand(4, 2, 6, 6) < 0.7
    model = qat.prepare(Net(forward, q=nn.Linear(8, 8)))
    qat.calibrate(model, [(x, keep)])
    report = qat.export(model, tmp_path / "m.tflite", (x, keep), channels_last=True)
    assert report.inputs[1].shape == (4, 6, 6, 2)
    assert qat.verify(model, report.path, [(x, keep)]).mismatches == 0


SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = {**SIZES, "use_cache": False, "initializer_range": 0.2, "eos_token_id": 1}
TRANSFORMERS = {
    "GPT2Model": ("eager", {**DECODER, "bos_token_id": 1, "activation_function": "gelu"}),
    "LlamaModel": ("sdpa", {**DECODER, "intermediate_size": 16}),
    "BloomModel": ("eager", DECODER),  # whose ALiBi comes from the mask
    "T5EncoderModel": ("eager", {**SIZES, "d_kv": 8, "d_ff": 16}),  # with a learned bias
}


@pytest.mark.parametrize(("name", "target"), [*zip(TRANSFORMERS, cycle(TARGETS))])
def test_models_of_transformers(name, target):
    kind = getattr(pytest.importorskip("transformers"), name)
    implementation, sizes = TRANSFORMERS[name]
    inner = kind(kind.config_class(**sizes, attn_implementation=implementation))
    model = Net(lambda m, x, keep: m.inner(x, attention_mask=keep)[0], inner=inner).eval()
    tokens, keep = torch.randint(50, (4, 6)), KEEP.long()
    expected = model(tokens, keep)
    qat.calibrate(qat.prepare(model, config=qat.Config(target=target)), [(tokens, keep)])
    assert snr(model(tokens, keep), expected) > 24
    assert_exact(model, tokens, keep)
    assert model(tokens.where(KEEP, 7), keep)[KEEP].equal(model(tokens, keep)[KEEP])
