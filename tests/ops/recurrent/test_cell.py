"""How `auto` chooses between the unrolled form and a loop."""

import pytest
import torch
from torch import nn

import qat
from tests.helpers import Net, assert_exact, calibrated, op_counts


def outputs_of(layer, x, **options):
    return calibrated(Net(lambda m, x: m.rnn(x)[0], rnn=layer), x, config=qat.Config(**options))


@pytest.mark.parametrize(
    ("kind", "width", "steps", "batch", "cheaper"),
    [
        (nn.GRU, 10, 8, 1, "loop"),
        (nn.RNN, 10, 3, 1, "unrolled"),  # too few ops to pay for the loop's own
        (nn.RNN, 512, 8, 4, "unrolled"),  # the loop would copy a wide input
    ],
)
def test_auto_takes_the_form_that_measures_less(kind, width, steps, batch, cheaper, tmp_path):
    pytest.importorskip("tflite_micro", reason="there is no wheel for this platform")
    x, reports = torch.randn(steps, batch, width), {}
    other = "loop" if cheaper == "unrolled" else "unrolled"
    for form in "auto", other:
        options = {"activations": "int16", "target": "micro", "recurrent_lowering": form}
        model = outputs_of(kind(width, 16), x, **options)
        reports[form] = qat.export(model, tmp_path / form, x, check=False)
    chosen, rejected = (each.bytes + each.arena_bytes for each in reports.values())
    assert chosen < rejected
    assert ("WHILE" in reports["auto"].ops) == (cheaper == "loop")
    assert f"is lowered as {cheaper!r}" in reports["auto"].notes[0]
    assert f"recurrent_lowering={other!r} gives the same integers" in reports["auto"].notes[0]


def test_the_file_has_no_step_in_size_at_32_steps():
    model = outputs_of(nn.GRU(5, 8), torch.randn(9, 2, 5))
    short, long = (assert_exact(model, torch.randn(steps, 1, 5)) for steps in (32, 49))
    assert op_counts(short) == op_counts(long)


def test_where_time_matters_more_short_sequences_stay_unrolled():
    x = torch.randn(8, 1, 5)
    assert "WHILE" not in op_counts(assert_exact(outputs_of(nn.GRU(5, 8), x, target="xnnpack"), x))


def test_a_file_whose_batch_can_be_resized_stays_unrolled(tmp_path):
    inputs = torch.randn(8, 3, 5), torch.randn(1, 3, 8)
    model = calibrated(nn.GRU(5, 8), *inputs)
    report = qat.export(model, tmp_path / "m.tflite", inputs, dynamic_batch=True)
    assert "WHILE" not in report.ops
    assert "is lowered as 'unrolled'" in report.notes[0]
