"""The forms on plain int32. A sum that wraps would be exact too, so each is compared with float."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import qat
from qat.numerics.scales import QuantParams
from qat.ops.int32 import Int32
from qat.ops.int32_attention import bytes_of, int32_softmax
from qat.ops.int32_norm import Settings, int32_norm
from qat.targets import TARGETS
from qat.tflite.builder import Builder
from qat.tflite.executor import execute
from qat.tflite.ops.activations import INT16_UNIT, PROBABILITY
from tests.helpers import (
    Net,
    assert_exact,
    calibrated,
    check_model,
    op_counts,
    snr_db,
)

XNNPACK = qat.Config(target="xnnpack")
quick = settings(max_examples=40, derandomize=True, deadline=None)


def run(lower, levels, q):
    builder = Builder(TARGETS["xnnpack"])
    results = lower(builder, builder.input("x", tuple(levels.shape), q, "int32"))
    results = results if isinstance(results, tuple) else (results,)
    builder.graph.outputs = dict(zip("ab", results, strict=False))
    found = zip(results, execute(builder.graph, [levels]), strict=True)
    return sum(t.q.dequantize(x).double() if t.quantization else x for t, x in found)


def extreme_rows(size, q):
    least, greatest = q.limits
    rows = torch.randint(least, greatest + 1, (7, size))
    rows[1], rows[2], rows[3], rows[4] = least, greatest, least, greatest
    rows[3, 0], rows[4, 0] = greatest, least
    rows[5] = torch.where(torch.arange(size) % 2 == 0, least, greatest)
    rows[6] //= 8
    return rows.to(q.dtype)


def test_the_reciprocal_root_is_near_at_every_size():
    x = torch.logspace(4, 30.99, 2000, base=2, dtype=torch.float64).int()[:, None]
    found = run(lambda builder, x: Int32(builder).over_root(2**29, x), x, None)
    errors = (found * x.double().sqrt() / 2**29 - 1).abs()
    assert (errors < 6e-4 + 0.6 / x.double().sqrt()).all()


@quick
@given(
    size=st.sampled_from([16, 17, 100, 768, 7999]),
    bits=st.sampled_from([8, 16]),
    centres=st.booleans(),
    zero_point=st.integers(-128, 127),
    eps=st.sampled_from([1e-12, 1e-5, 1e-2]),
    seed=st.integers(0, 99),
)
def test_a_norm_of_extreme_rows_is_near_float(size, bits, centres, zero_point, eps, seed):
    torch.manual_seed(seed)
    source = QuantParams((16 / 2**bits,), zero_point * (bits == 8), bits=bits)
    output = QuantParams((12 / 2**bits,), seed * (bits == 8), bits=bits)
    levels, weight, bias = extreme_rows(size, source), 2 * torch.rand(size) - 1, torch.randn(size)
    options = Settings(centres, eps, weight, bias)
    found = run(lambda builder, x: int32_norm(builder, x, options, output), levels, source)
    x = (levels.double() - source.zero_point) * source.scale
    normal = (F.layer_norm if centres else F.rms_norm)(x, [size], eps=eps)
    scale, lowest, highest = output.row
    expected = (normal * weight + bias).clamp(lowest * scale, highest * scale)
    # The mean is rounded, to a step of int16 or a quarter of one of int8.
    of_mean = centres * source.scale / (8 if bits == 8 else 2) / (x.var(1) + eps).sqrt()[:, None]
    of_gains = (0.01 if bits == 8 else 0.005) * (normal.abs() + 1)
    assert ((found - expected).abs() <= scale + (of_mean + of_gains) * (weight.abs() + 1)).all()


@quick
@given(size=st.sampled_from([1, 2, 64, 65, 2048]), scale=st.floats(1e-4, 10), is_wide=st.booleans())
def test_a_softmax_of_extreme_rows_is_within_a_step_of_int8(size, scale, is_wide):
    torch.manual_seed(size)
    source, output = QuantParams((scale,), 5), INT16_UNIT if is_wide else PROBABILITY
    levels = extreme_rows(size, source)
    found = run(lambda builder, x: int32_softmax(builder, x, output), levels, source)
    expected = source.dequantize(levels).double().softmax(-1)
    # Equal terms all err alike, and so may move the sum by the error of a root.
    of_sum = expected * (1 - expected) * min(1, size**0.5 / 255)
    assert ((found - expected).abs() <= 1 / 256 + of_sum).all()


def test_two_bytes_add_up_to_every_int16():
    every = torch.arange(-(2**15), 2**15).short()
    assert run(bytes_of, every, INT16_UNIT).equal(every.double() / 2**15)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_an_int8_norm_needs_no_int16(norm):
    ops = op_counts(check_model(norm(48), torch.randn(2, 5, 48), config=XNNPACK))
    assert ops["BITCAST"] == 2
    assert not ops["QUANTIZE"]


@pytest.mark.parametrize("loudness", [1, 0.01])  # at which epsilon matters
def test_an_int16_norm_is_exact_and_near_float(loudness):
    model, x = nn.LayerNorm(48), torch.randn(9, 48) * torch.logspace(0, -1, 9)[:, None] * loudness
    expected = model(x)
    calibrated(model, x, config=qat.Config("int16", target="xnnpack"))
    assert not op_counts(assert_exact(model, x))["RSQRT"]
    assert snr_db(model(x), expected) > 65


@pytest.mark.parametrize(("keys", "products"), [(64, 2), (150, 3)])
def test_attention_multiplies_only_int8(keys, products):
    model = Net(lambda _, *x: F.scaled_dot_product_attention(*x))
    x = [torch.randn(1, 2, keys, 16) for _ in range(3)]
    expected = model(*x)
    ops = op_counts(assert_exact(calibrated(model, *x, config=XNNPACK), *x))
    assert (ops["BATCH_MATMUL"], ops["SOFTMAX"], ops["GATHER"]) == (products, 0, 0)
    assert snr_db(model(*x), expected) > 26


PRODUCTS = {
    "clamped": (lambda _, scores, v: (scores.softmax(-1) @ v).relu(), 0),
    "of one sign": (lambda _, scores, v: scores.softmax(-1) @ v, 0.4),
    "of negative shares": (lambda _, scores, v: ((3 * scores).softmax(-1) * -1) @ v, 1),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_whose_parts_would_leave_its_range_is_as_near_float_as_elsewhere(name):
    function, mean = PRODUCTS[name]
    x = 1.5 * torch.randn(16, 1, 300), torch.randn(16, 300, 4) + mean
    model, other = calibrated(Net(function), *x, config=XNNPACK), calibrated(Net(function), *x)
    assert_exact(model, *x)
    assert snr_db(model(*x), function(None, *x)) > snr_db(other(*x), function(None, *x)) - 2


@pytest.mark.parametrize("option", ["dynamic_batch", "streaming"])
def test_the_forms_can_be_resized_and_streamed(option, tmp_path):
    layers = nn.Conv1d(4, 16, 2), Net(lambda _, x: x.mT), nn.LayerNorm(16), nn.Softmax(-1)
    model = calibrated(nn.Sequential(*layers), torch.randn(3, 4, 9), config=XNNPACK)
    report = qat.export(model, tmp_path / "m.tflite", check=False, **{option: True})
    assert report.ops["BITCAST"] == 4
    assert qat.verify(model, report.path, [torch.randn(5, 4, 9)]).mismatches == 0
