import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import Net, assert_exact, calibrated, check_model, interpreter, op_counts, snr_db

KEYS = 600


def tokens(count=KEYS):
    """Queries whose rows go from flat to peaked, with keys and values."""
    queries = torch.randn(1, 2, 12, 8) * torch.linspace(0, 2, 12)[:, None]
    return queries, torch.randn(1, 2, count, 8), torch.randn(1, 2, count, 8) + 1


def shares(q, k):
    return (q @ k.mT / 8**0.5).softmax(-1)


def fused(m, q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def zeroed(m, q, k, v):
    return shares(q, k).masked_fill(torch.arange(k.shape[2]) % 3 == 0, 0) @ v


SPELLINGS = {
    "fused": fused,
    "dropout": lambda m, q, k, v: F.dropout(shares(q, k), 1e-9, m.training) @ v,
    "transposed": lambda m, q, k, v: (v.mT @ shares(q, k).mT).mT,
    "einsum": lambda m, q, k, v: torch.einsum("bhqk,bhkd->bhqd", shares(q, k), v),
    "zeroed": zeroed,
    "scaled": lambda m, q, k, v: (shares(q, k) * torch.tensor([1, 0.5])[:, None, None]) @ v,
    "pooling": lambda m, q, k, v: (shares(q, k)[..., None] * v[:, :, None]).sum(3),
    "constant": lambda m, q, k, v: shares(q, k + v) @ torch.linspace(0, 1, KEYS)[:, None],
    "dense": lambda m, q, k, v: F.linear(shares(q, k + v), torch.linspace(0, 1, KEYS)[None]),
    "module": lambda m, q, k, v: m.mha(q[0], k[0], v[0])[0],
}


def attention(function):
    return Net(function, mha=nn.MultiheadAttention(8, 2, batch_first=True)).eval()


def assert_each_row_is_right(model, expected, *inputs, least=25):
    with torch.no_grad():
        results = [model.eval()(*inputs)]
    results += [model(*inputs), copy.deepcopy(model).train()(*inputs)]
    assert results[0].equal(results[1])
    for result in results:
        rows = zip(result.unbind(-2), expected.unbind(-2), strict=True)
        assert min(snr_db(*pair) for pair in rows) > least


@pytest.mark.parametrize("name", SPELLINGS)
def test_attention_over_many_keys(name):
    model, inputs = attention(SPELLINGS[name]), tokens()
    expected = model(*inputs)
    assert_each_row_is_right(calibrated(model, *inputs), expected, *inputs)
    assert_exact(model, *inputs)


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_masked_keys_get_no_share_however_many(activations, target):
    def forward(m, q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, keep)

    q, k, v = tokens(1500)
    keep = torch.arange(1500) < torch.logspace(0, 3.2, 12)[:, None]
    model, config = Net(forward), qat.Config(activations, target=target)
    expected = model(q, k, v, keep)
    calibrated(model, q, k, v, keep, config=config)
    assert_each_row_is_right(model, expected, q, k, v, keep)
    assert model(q, k, v, keep)[:, :, 0].equal(
        model(q, k, F.pad(v[:, :, :1], (0, 0, 0, 1499)), keep)[:, :, 0]
    )
    assert_exact(model, q, k, v, keep)


def test_a_sink_leaves_the_other_keys_their_half():
    scores, v = torch.randn(4, 1500) / 2, torch.ones(1500, 1)
    scores[:, 0], v[0] = 7.4, 0
    model = Net(lambda m, scores, v: scores.softmax(-1) @ v)
    expected = model(scores, v)
    assert (calibrated(model, scores, v)(scores, v) - expected).abs().max() < 0.01


@pytest.mark.parametrize("fixed", [True, False])
def test_the_length_of_the_call_decides_and_needs_no_new_range(fixed):
    config, short, long = qat.Config(fixed_output_ranges=fixed), tokens(64), tokens()
    model, other = attention(fused), attention(fused)
    expected = model(*long)
    qat.prepare(other, config=config).load_state_dict(
        calibrated(model, *short, config=config).state_dict()
    )
    assert snr_db(other(*long)[:, :, :6], expected[:, :, :6]) > 30
    assert_exact(other, *long)
    counts = op_counts(assert_exact(other, *short))
    assert (counts["SOFTMAX"], counts["QUANTIZE"]) == (1, not fixed)


def test_one_plan_serves_both_lengths_where_time_comes_first():
    model = Net(lambda m, x: m.mha(x[:4], x, x)[0], mha=nn.MultiheadAttention(8, 2))
    calibrated(model, torch.randn(8, 1, 8))
    assert_exact(model, torch.randn(200, 1, 8))


def test_probabilities_are_an_int16_output_only_beside_their_product(tmp_path):
    def forward(m, q, k, v):
        return (both := shares(q, k)), both @ v, shares(q, v).mT

    model, inputs = Net(forward), tokens(100)
    report = qat.export(calibrated(model, *inputs), tmp_path / "m.tflite", io="uint8", check=False)
    assert [end.dtype for end in report.outputs] == ["int16", "uint8", "uint8"]
    assert "'output_0' is int16" in report.notes[0]
    assert qat.verify(model, report.path, [inputs]).mismatches == 0


def head(join):
    def forward(m, x):
        return join(m.box(x).sigmoid() * 640, m.score(x))

    return Net(forward, box=nn.Linear(8, 4), score=nn.Linear(8, 4)).eval()


def in_place(boxes, logits):
    both = torch.cat([boxes / 640, logits.sigmoid()], 1)
    both[:, :4] = both[:, :4] * 640
    return both


# Each has the scores as the second half of its elements in a row.
JOINS = {
    "fixed range": lambda boxes, logits: torch.cat([boxes, logits.sigmoid()], 1),
    "observed range": lambda boxes, logits: torch.cat([boxes, logits], 1),
    "stacked": lambda boxes, logits: torch.stack([boxes, logits], 2).mT.flatten(1),
    "joined again": lambda b, s: torch.cat([torch.cat([b, s[:, :2]], 1), s[:, 2:].relu()], 1),
    "written in place": in_place,
}


@pytest.mark.parametrize("name", JOINS)
def test_unlike_tensors_that_are_joined_at_the_end(name, target):
    model, x = head(JOINS[name]), torch.randn(32, 8)
    expected, config = model(x), qat.Config(target=target)
    untrained = qat.prepare(copy.deepcopy(model), config=config).train()
    calibrated(model, x, config=config)
    with torch.no_grad():
        results = [model(x)]
    for result in *results, model(x), untrained(x), untrained(x):
        assert snr_db(result[:, :4], expected[:, :4]) > 35
        assert snr_db(result[:, 4:], expected[:, 4:]) > 30
    assert results[0].equal(model(x))
    assert_exact(model, x)


@pytest.mark.parametrize(
    ("io", "dtype"), [("int", "int16"), ("uint8", "int16"), ("float", "float32")]
)
def test_the_joined_output_stays_one(io, dtype, tmp_path):
    model, x = head(JOINS["stacked"]), torch.randn(32, 8)
    qat.calibrate(qat.prepare(model), [x])
    report = qat.export(model, tmp_path / "m.tflite", io=io)
    assert [(end.shape, end.dtype) for end in report.outputs] == [((1, 8), dtype)]
    assert report.mismatches == 0


@pytest.mark.parametrize(("gain", "conversions"), [(1.5, 0), (5, 1)])
def test_like_tensors_stay_int8(gain, conversions):
    model, x = Net(lambda _, x: torch.cat([x * gain, x + 0.1], 1)), torch.randn(32, 8)
    content = check_model(model, x)
    assert interpreter(content).get_output_details()[0]["dtype"] == np.int8
    assert op_counts(content)["QUANTIZE"] == conversions
