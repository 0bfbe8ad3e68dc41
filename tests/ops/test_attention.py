import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import (
    Net,
    assert_exact,
    assert_within,
    calibrated,
    check_model,
    op_counts,
    output_scales,
    trained,
)
from tests.sweeps import targets_take_turns

LENGTHS = torch.tensor([7, 3, 5])
KEEP = torch.arange(7) < LENGTHS[:, None]
CAUSAL = nn.Transformer.generate_square_subsequent_mask(7)


def heads(m, x):
    return m.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind()


def by_hand(m, x, apply_mask):
    q, k, v = heads(m, x)
    return apply_mask(q @ k.mT / 2).softmax(-1) @ v


def sdpa(m, x, mask=None, **options):
    return F.scaled_dot_product_attention(*heads(m, x), mask, **options)


def attention(function):
    mha = nn.MultiheadAttention(8, 2, dropout=0.1, batch_first=True)
    return Net(function, qkv=nn.Linear(8, 24), mha=mha, table=nn.Embedding(9, 8))


CONSTANT_MASKS = [
    sdpa,
    lambda m, x: sdpa(m, x, is_causal=True, scale=2.0),
    lambda m, x: sdpa(m, x, CAUSAL - torch.arange(7) / 2),
    lambda m, x: by_hand(m, x, lambda s: s + CAUSAL),
    lambda m, x: by_hand(m, x, lambda s: s.masked_fill_(CAUSAL < 0, -1e9)),
    lambda m, x: m.mha(x, x, x, attn_mask=CAUSAL),
    lambda m, x: m.mha(x[0, :2], x[1], x[1], average_attn_weights=False),
]


@targets_take_turns
@pytest.mark.parametrize("function", CONSTANT_MASKS)
def test_constant_masks(function, target):
    model, x = attention(function), torch.randn(3, 7, 8)
    steps = [6, 1.5] if function is CONSTANT_MASKS[-1] else 3.5
    check_model(model, x, config=qat.Config(target=target), steps=steps)
    assert_exact(trained(model, x), x)


FROM_AN_ARGUMENT = {
    "bool": (lambda m, x, keep: sdpa(m, x, keep[:, None, None]), KEEP),
    "and causal": (lambda m, x, keep: sdpa(m, x, keep[:, None, None] & (CAUSAL == 0)), KEEP),
    "padding": (lambda m, x, pad: m.mha(x, x, x, pad, attn_mask=CAUSAL < 0)[0], ~KEEP),
    "filled": (
        lambda m, x, keep: by_hand(
            m, x, lambda s: s.masked_fill(keep[:, None, None] == 0, -torch.inf)
        ),
        KEEP.long(),
    ),
    "added": (
        lambda m, x, keep: by_hand(m, x, lambda s: (1.0 - keep[:, None, None].float()) * -1e4 + s),
        KEEP.long(),
    ),
    "lengths": (lambda m, x, n: m.mha(x, x, x, torch.arange(7) >= n[:, None])[0], LENGTHS),
    "float": (lambda m, x, mask: m.mha(x, x, x, mask)[0], torch.where(KEEP, 0, -torch.inf)),
}


@targets_take_turns(name="padding")
@pytest.mark.parametrize("name", FROM_AN_ARGUMENT)
def test_a_mask_from_an_argument_is_an_input_of_the_file(name, target, tmp_path):
    function, mask = FROM_AN_ARGUMENT[name]
    model, x = attention(function).eval(), torch.randn(3, 7, 8)
    expected = model(x, mask)
    calibrated(model, x, mask, config=qat.Config(target=target))
    assert (model(x, mask) - expected).norm() < 0.04 * expected.norm()
    assert_within(4.5, model(x, mask), expected, output_scales(model, x, mask))
    assert len(trained(model, x, mask)(x, mask).unique()) <= 256

    report = qat.export(model, tmp_path / "m.tflite")
    assert [end.shape[0] for end in report.inputs] == [1, 1]
    assert qat.verify(model, report.path, [(x, mask), (3 * x, mask.flip(0))]).mismatches == 0
    assert all(layer.snr_db > 10 for layer in qat.summary(model, [(x, mask)]).layers)
    noisy = torch.where(KEEP[..., None], x, 100)
    assert model.eval()(noisy, mask)[..., :3, :].equal(model(x, mask)[..., :3, :])


def test_a_mask_from_the_token_numbers(target):
    def forward(m, tokens):
        x = m.table(tokens)
        return m.mha(x, x, x, key_padding_mask=tokens == 0)[0]

    model, tokens = attention(forward), torch.randint(1, 9, (3, 7)) * KEEP
    assert (
        op_counts(check_model(model, tokens, config=qat.Config(target=target), steps=4))["EQUAL"]
        == 1
    )
    assert len(trained(model, tokens)(tokens).unique()) <= 256


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x, keep: x.masked_fill(keep[..., None], -1e9).mean(1), "only before a softmax"),
        (lambda m, x, keep: x + torch.tensor(-torch.inf), "only before a softmax"),
        (lambda m, x, keep: m.mha(x, x, x, keep.cumprod(1) > 0)[0], "made with cumprod"),
    ],
)
def test_masks_that_are_refused(function, message):
    with pytest.raises(qat.QatError, match=message):
        qat.prepare(attention(function), (torch.randn(3, 7, 8), KEEP))


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_transformer_encoder_with_both_masks(batch_first, norm_first, tmp_path):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first, norm_first=norm_first)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(3, 7, 16)
    batch = {
        "src": x if batch_first else x.transpose(0, 1),
        "mask": CAUSAL,
        "src_key_padding_mask": torch.where(KEEP, 0, -torch.inf),
    }
    expected = model(**batch)
    qat.calibrate(qat.prepare(model), [batch])
    assert (model(**batch) - expected).norm() < 0.05 * expected.norm()
    assert_within(3, model(**batch), expected, output_scales(model, **batch))
    model.train()(**batch).sum().backward()
    report = qat.export(model, tmp_path / "m.tflite")
    assert [end.shape for end in report.inputs] == [
        (1, 7, 16) if batch_first else (7, 1, 16),
        (7, 7),
        (1, 7),
    ]
    assert qat.verify(model, report.path, [batch, {**batch, "mask": CAUSAL.T}]).mismatches == 0
