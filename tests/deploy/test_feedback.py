import pytest
import torch
from torch import nn

import qat
from tests.helpers import Net, calibrated


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(8, 8)

    def forward(self, x, state):
        state = 0.9 * state + 0.1 * self.dense(x)
        return x - state, state


@pytest.mark.parametrize("io", ["int", "float"])
def test_verify_feeds_a_state_back(io, tmp_path):
    batch = torch.randn(16, 8), torch.zeros(16, 8)
    model, states = calibrated(RunningMean(), *batch), []
    path = qat.export(model, tmp_path / "m.tflite", io=io).path
    model.register_forward_pre_hook(lambda _, args: states.append(args[1].clone()))
    report = qat.verify(model, path, [batch])
    assert (report.elements, report.mismatches) == (2 * 16 * 8, 0)
    assert states[-1].equal(model(*batch)[1])


def test_a_fault_that_only_a_state_shows_is_found(tmp_path):
    def forward(m, x, state):
        return x + m.dense(state), x * 2

    batch = torch.randn(16, 8), torch.zeros(16, 8)
    model = calibrated(Net(forward, dense=nn.Linear(8, 8)), batch[0], 2 * batch[0])
    path = qat.export(model, tmp_path / "m.tflite").path
    assert qat.verify(model, path, [batch]).mismatches == 0
    model.dense.weight.data.neg_()  # which changes no scale, and nothing for a state of zeros
    assert qat.verify(model, path, [batch]).mismatches > 100


def test_a_doubtful_pair_with_two_scales_gets_a_note(tmp_path):
    batch = torch.randn(64, 8), torch.randn(64, 8)
    model = calibrated(Net(lambda m, x, y: (x + y, 100 * (x - y))), *batch)
    report = qat.export(model, tmp_path / "m.tflite")
    assert "the output '1' has another scale than the input 'input_1'" in report.notes[0]
    assert qat.verify(model, report.path, [batch]).mismatches == 0


def test_states_with_a_multiple_of_the_batch(tmp_path):
    def clips_and_bands(m, x, g, h):
        z, g = m.clip(x.mean(1), g)
        y, h = m.band(x.flatten(0, 1), h)
        return y.reshape(*x.shape[:3], 8) + z[:, None], g, h

    def batch(size):
        return torch.randn(size, 5, 1, 4), torch.rand(1, size, 8), torch.rand(1, 5 * size, 8)

    layers = {name: nn.GRU(4, 8, batch_first=True) for name in ("clip", "band")}
    model = calibrated(Net(clips_and_bands, **layers), *batch(4))
    path = qat.export(model, tmp_path / "m.tflite", batch(1)).path
    report = qat.verify(model, path, [batch(1), batch(3)])
    assert (report.elements, report.mismatches) == (4 * (40 + 8 + 40), 0)
