import torch
from torch import nn

import qat
from qat.checks.rows import rows_to_check
from qat.model.install import prepared_state
from tests.helpers import calibrated


def rows_taken(model, x):
    prepared = prepared_state(calibrated(model, x))
    return sum(
        len(call.args[0]) for call in rows_to_check(prepared, prepared.observed.recent.calls)
    )


def test_a_larger_model_takes_fewer_rows():
    x = torch.randn(16, 1, 64, 64)
    assert rows_taken(nn.Conv2d(1, 4, 1), x) == 16
    assert rows_taken(nn.Conv2d(1, 128, 1), x) == 3
    assert rows_taken(nn.Conv2d(1, 600, 1), x[:2]) == 1


def test_rows_with_nan_are_left_out(tmp_path):
    model, x = qat.prepare(nn.Linear(8, 4)), torch.randn(32, 8)
    model(x)
    model(torch.full_like(x, torch.nan))
    report = qat.export(model, tmp_path / "m.tflite")
    assert report.mismatches == 0
    assert report.snr_db > 35
