import copy

import pytest
import torch

import qat
from tests.helpers import calibrated, images, ranges, small_cnn


def test_types_scales_bytes_and_arithmetic(tmp_path):
    model = calibrated(small_cnn(), images())
    summary = qat.summary(model)
    first, conv, *_, dense = summary.layers
    assert (first.op, first.dtype, first.bytes) == ("input", "int8", 0)
    assert (conv.name, conv.op, conv.weight_dtype) == ("0", "conv2d+batch_norm+clamp", "int8")
    assert (conv.bytes, conv.operations) == (8 * 27 + 8 * 4, 8 * 64 * 27)
    assert (dense.bytes, dense.operations) == (5 * 128 + 5 * 4, 5 * 128)
    assert (dense.clipped, dense.snr_db) == (None, None)
    (output,) = qat.export(model, tmp_path / "model.tflite").outputs
    assert (dense.scale, dense.zero_point) == (output.scale, output.zero_point)
    assert str(summary).splitlines()[-1].split()[:2] == ["total", "908"]


def test_clipping_and_error_are_measured_against_the_float_model():
    plain, x = small_cnn().eval(), 2 * images(16)
    model = calibrated(copy.deepcopy(plain), images())
    before = ranges(model)
    first, *_, last = qat.summary(model, x.split(5)).layers
    integers = (x / first.scale).round() + first.zero_point
    assert first.clipped == int(((integers < -128) | (integers > 127)).sum()) / x.numel() > 0
    with torch.no_grad():
        ratio = plain(x).square().sum() / (model(x) - plain(x)).square().sum()
    assert last.snr_db == pytest.approx(10 * float(ratio.log10()), abs=1e-3)
    torch.testing.assert_close(ranges(model), before, rtol=0, atol=0)


def test_a_float_layer_has_no_scale():
    config = qat.Config(rules=[qat.Rule("5", quantize=False)])
    last = qat.summary(calibrated(small_cnn(), images(), config=config), [images()]).layers[-1]
    assert (last.dtype, last.weight_dtype, last.scale) == ("float32", "float32", None)
    assert (last.bytes, last.clipped) == (4 * (5 * 128 + 5), 0)


def test_an_empty_batch_counts_for_nothing():
    model, x = calibrated(small_cnn(), images()), images()
    assert qat.summary(model, [x[:0], x]) == qat.summary(model, [x])


def test_a_model_without_ranges_is_refused():
    with pytest.raises(qat.QatError, match="seen no data"):
        qat.summary(qat.prepare(small_cnn(), images()))
