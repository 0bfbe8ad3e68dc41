import copy

import pytest
import torch
from torch import nn

import qat
from qat.model.install import prepared_state
from qat.ops.recurrent.cell_range import cell_reach
from tests.helpers import Net, assert_exact, calibrated, op_counts, ranges, snr_db


def counter(kind=nn.LSTM):
    """Its cell adds up the signs of its inputs."""
    layer = kind(1, 1)
    parameters = {name.removesuffix("_l0"): p.data.zero_() for name, p in layer.named_parameters()}
    parameters["bias_ih"][:] = torch.tensor([8.0, 10, 0, 8])
    parameters["weight_ih"][2] = 3
    if kind is nn.LSTMCell:
        return Net(lambda m, x, h, c: m.cell(x, (h, c)), cell=layer)
    return Net(lambda m, x: m.lstm(x)[0], lstm=layer)


def up_and_down(count):
    return torch.cat([torch.ones(count, 1, 1), -torch.ones(count + 10, 1, 1)])


def turn(y):
    return int((y.flatten() < 0).nonzero()[0])


def assert_counts(model, x, expected):
    with torch.no_grad():
        for y in model(x), copy.deepcopy(model).train()(x):
            assert abs(turn(y) - turn(expected)) <= len(x) // 100


@pytest.mark.parametrize(("count", "activations"), [(55, "int8"), (100, "int16")])
def test_a_cell_that_counts(count, activations, target):
    model, x = counter(), up_and_down(count)
    expected = model(x)
    calibrated(model, x, config=qat.Config(activations, target=target))
    assert_counts(model, x, expected)
    is_fused = activations == "int8" and target in ("reference", "xnnpack")
    assert ("WHILE" in op_counts(assert_exact(model, x))) != is_fused


def test_it_streams_in_place_of_the_fused_op(tmp_path):
    model, x = counter(), up_and_down(70)
    expected = model(x)
    assert_counts(calibrated(model, x), x, expected)
    report = qat.export(model, tmp_path / "m.tflite", streaming=True, check=False)
    assert "counts past the fused op's 64" in str(report)
    assert qat.verify(model, report.path, [x]).mismatches == 0


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_a_cell_that_is_passed_from_call_to_call(activations):
    model, c = counter(nn.LSTMCell), torch.arange(-100.0, 101)[:, None]
    inputs = torch.ones_like(c), c.tanh(), c
    expected = model(*inputs)[1]
    calibrated(model, *inputs, config=qat.Config(activations))
    assert (model(*inputs)[1] - expected).abs().max() < 0.02
    assert_exact(model, *inputs)


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_a_short_clip_shows_that_it_will_count_on(activations):
    model, x = counter(), up_and_down(60)
    expected = model(x)
    assert_counts(calibrated(model, up_and_down(10), config=qat.Config(activations)), x, expected)


def test_training_alone_finds_the_range():
    model, x = counter(), up_and_down(100)
    expected = model(x)
    qat.prepare(model).train()
    for _ in range(3):
        model(x)
    assert_counts(model.eval(), x, expected)


@pytest.mark.parametrize(
    ("phases", "expected"),
    [
        ([(50, 0.5, 1), (50, 0.5, -1)], 2),
        ([(200, 1, 0.1)], 20),
        ([(900, 1, 0.2), (50, 0.995, 0)], 64),
        ([(300, 1, 1), (1, 0.1, -1)], 64),
        ([(300, 1, 1), (1, 1, -1)], 300),
    ],
    ids=["swings", "drifts", "drifts far and leaks", "is reset", "counts down"],
)
def test_what_the_range_covers(phases, expected):
    cells, forgets = [0.0], []
    for steps, forget, increment in phases:
        for _ in range(steps):
            cells.append(forget * cells[-1] - increment)
            forgets.append(forget)
    (found,) = cell_reach(*map(torch.tensor, (0.0, cells[1:], forgets, torch.inf)))
    assert found.tolist() == pytest.approx([0, expected])


def test_a_given_cell_that_has_drifted_far_does_not_coarsen_the_step():
    model = Net(lambda m, x, h, c: m.cell(x, (h, c)), cell=nn.LSTMCell(2, 4))
    inputs = torch.randn(8, 2), torch.zeros(8, 4), torch.randn(8, 4)
    inputs[2][0, 0] = 900
    assert "WHILE" not in op_counts(assert_exact(calibrated(model, *inputs), *inputs))
    assert ranges(model)["cell: cell"][1] == 64


def test_an_older_checkpoint_whose_cell_saturated_stays_fused():
    model, x = counter(), up_and_down(40)
    observer = prepared_state(calibrated(model, x)).observer
    observer.as_dict()["lstm.l0: cell"][:2] = torch.tensor([-3, 64.9])
    other = qat.prepare(counter()).eval()
    other.load_state_dict(model.state_dict())
    assert op_counts(assert_exact(other, x))["UNIDIRECTIONAL_SEQUENCE_LSTM"] == 1


@pytest.mark.parametrize("options", [{"peepholes": True, "cifg": True}, {"proj_size": 3}])
def test_the_variants_in_place_of_the_fused_op(options):
    layer = qat.nn.LSTM(3, 6, bidirectional=True, **options)
    model, x = Net(lambda m, x: m.lstm(x), lstm=layer), torch.randn(5, 4, 3)
    calibrated(model, x, config=qat.Config(recurrent_lowering="fused"))
    expected = model(x)[0]
    for name, row in prepared_state(model).observer.as_dict().items():
        row[1] = 100 if name.endswith("cell") else row[1]
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" not in op_counts(assert_exact(model, x))
    assert snr_db(model(x)[0], expected) > 25
