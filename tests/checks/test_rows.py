import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import qat
from qat.checks.rows import rows_to_check
from qat.model.install import prepared_state
from tests.helpers import Net, calibrated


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


def test_rows_with_infinity_are_left_out(tmp_path):
    model, x = qat.prepare(nn.Linear(8, 4)), torch.randn(32, 8)
    model(x)
    model(x.index_fill(1, torch.tensor(0), torch.inf))
    assert qat.export(model, tmp_path / "m.tflite", io="float").mismatches == 0


class Repeated(nn.Linear):
    def forward(self, x, turns=2, gain=1.5):
        for _ in range(turns):
            x = x + super().forward(x).relu()
        return (x * gain).abs().sum(1)


@pytest.mark.parametrize(
    ("length", "flags"),
    [(5, {"turns": 9}), (5, {"gain": 15.0}), (50, {})],
    ids=["integer", "float", "length"],
)
def test_the_rows_are_checked_as_the_file_takes_them(length, flags, tmp_path):
    model = calibrated(Repeated(8, 8), torch.randn(16, 5, 8))
    example = {"x": torch.zeros(1, length, 8), **flags}
    with pytest.warns(qat.QatWarning, match="^(linear|add|mul|sum).* loses the signal"):
        assert qat.export(model, tmp_path / "m.tflite", example).snr_db < 10


def test_a_path_that_the_file_lacks_is_not_judged(tmp_path):
    model = qat.prepare(
        Net(lambda m, x, log: (x.abs() * x.abs() + 1e-6).log() if log else x.tanh())
    )
    x = torch.randn(64, 8)
    with pytest.warns(qat.QatWarning, match="log loses the signal"):
        qat.calibrate(model, [(x, False), (x, True)])
    with warnings.catch_warnings(action="error"):
        assert qat.export(model, tmp_path / "m.tflite", (x, False)).snr_db > 30


def test_rows_that_a_shorter_example_cannot_hold(tmp_path):
    def forward(m, x, positions):
        return x + F.embedding(positions, m.table[: x.shape[1]])

    model = Net(forward, table=nn.Parameter(torch.randn(12, 8)))
    calibrated(model, torch.randn(4, 12, 8), torch.arange(12).flip(0).expand(4, 12))
    example = torch.randn(1, 5, 8), torch.arange(5)[None]
    assert qat.export(model, tmp_path / "m.tflite", example).mismatches == 0


def test_rows_are_kept_beside_values_that_hold_no_data(tmp_path):
    model = Net(lambda m, x, gain, part, function, _: function(x[:, part] * gain))
    calibrated(model, torch.randn(64, 8), np.float32(2), slice(4), torch.tanh, Path("a.wav"))
    assert qat.export(model, tmp_path / "m.tflite").snr_db > 30


def test_the_float_model_too_takes_packed_rows_at_full_length(tmp_path):
    def forward(m, x, lengths):
        return m.gru(pack_padded_sequence(x, lengths, batch_first=True))[1]

    batch = torch.randn(4, 5, 4), torch.tensor([5, 3, 2, 1])
    model = qat.prepare(Net(forward, gru=nn.GRU(4, 8)))
    qat.calibrate(model, [(batch[0], torch.full((4,), 5)), batch])
    report = qat.export(model, tmp_path / "m.tflite", batch)
    assert min(report.snr_db, qat.verify(model, report.path, [batch]).snr_db) > 30
