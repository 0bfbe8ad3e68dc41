"""A state that training leaves at its default, and that the exported call passes in."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import ranges


def causal_network(default):
    class Causal(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv1d(4, 6, 4), nn.Conv1d(6, 3, 1)

        def forward(self, x, cache=default):
            has_cache = isinstance(cache, torch.Tensor) and cache.numel()
            x = torch.cat([cache, x], 2) if has_cache else F.pad(x, (3, 0))
            return self.head(self.conv(x).relu()), x[:, :, -3:]

    return Causal()


FRAME = torch.zeros(1, 4, 1), torch.zeros(1, 4, 3)


def streamed(model, clips):
    cache, frames = torch.zeros(len(clips), 4, 3), []
    for frame in clips.split(1, 2):
        y, cache = model(frame, cache)
        frames.append(y)
    return torch.cat(frames, 2)


@pytest.mark.filterwarnings("error::qat.QatWarning")
@pytest.mark.parametrize("has_rows", [True, False])
@pytest.mark.parametrize("default", [None, torch.zeros(0, 0, 0), torch.empty(0), ()], ids=str)
def test_a_model_trained_on_whole_clips_is_exported_with_its_cache(default, has_rows, tmp_path):
    model, clips, path = causal_network(default), torch.randn(16, 4, 12), tmp_path / "model.tflite"
    fresh, expected = copy.deepcopy(model), model(clips)[0]
    qat.prepare(model)(clips)
    if not has_rows:
        qat.prepare(fresh).load_state_dict(model.state_dict())
        model = fresh
    report = qat.export(model, path, FRAME)
    assert [each.name for each in report.inputs] == ["x", "cache"]
    assert "training never passed 'cache'" in str(report)
    with torch.no_grad():
        error = streamed(model.eval(), clips) - expected
    assert 0 < error.norm() < 0.03 * expected.norm()
    if default is None:
        batch = clips[:, :, 3:4], clips[:, :, :3]
        assert qat.verify(model, path, [batch]).mismatches == 0


def test_the_ranges_follow_further_training(tmp_path):
    model = qat.prepare(causal_network(None), config=qat.Config(range_estimator="minmax"))
    tops = []
    for gain in 1, 10:
        model(gain * torch.randn(16, 4, 12))
        qat.export(model, tmp_path / "model.tflite", FRAME)
        tops.append(ranges(model)["conv after cache | clamp within 0 to inf"][1])
    assert tops[1] > 5 * tops[0]


@pytest.mark.parametrize("default", [None, torch.empty(0), 0], ids=str)
def test_calibrate_takes_a_state_and_leaves_labels_out(default):
    model, x = qat.prepare(causal_network(default)), torch.randn(8, 4, 5)
    model(x)
    qat.calibrate(model, [(x, torch.arange(8)), (x, torch.randn(8, 3, 5))])
    assert "input cache" not in ranges(model)
    qat.calibrate(model, [(x, torch.randn(8, 4, 3), torch.arange(8))])
    assert ranges(model)["input cache"][2] > 0


def test_the_report_names_a_tensor_that_was_taken_for_labels(tmp_path):
    class Shifted(nn.Linear):
        def forward(self, x, shift=0.0):
            return super().forward(x) + shift

    model, x = qat.prepare(Shifted(4, 4)), torch.randn(2, 4)
    model(x)
    report = qat.export(model, tmp_path / "model.tflite", (x, x))
    assert "item for 'shift' was taken for labels" in str(report)


def test_a_layer_added_after_training_gets_no_range_from_the_others(tmp_path):
    model = qat.prepare(causal_network(None))
    model(torch.randn(16, 4, 12))
    model.head = nn.Sequential(nn.Conv1d(6, 6, 1), model.head)
    with pytest.raises(qat.QatError, match="has seen no data"):
        qat.export(model, tmp_path / "model.tflite", FRAME)
