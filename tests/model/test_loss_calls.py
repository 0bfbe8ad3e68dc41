import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import assert_exact, assert_within, exported, output_scales, ranges


class Detector(nn.Module):
    def __init__(self, predict, loss):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
        self.predict, self.loss = predict, loss

    def forward(self, x, *args, **kwargs):
        if isinstance(x, dict):
            return self.loss(self.predict(self, x["img"]), x)
        return self.body(x)


def assigned(y, batch):
    count = max(batch["cls"].sum().item(), 1)
    loss = F.cross_entropy(y, batch["cls"].long(), reduction="none")[:3] / count
    return loss, loss.detach()


def squared(y, batch):
    return (y - batch["box"]).square().mean()


def new_batch(name="a.jpg"):
    cls = torch.randint(3, (16,)).float()
    return {"file": [name], "cls": cls, "box": torch.randn(16, 3), "img": torch.randn(16, 6)}


def first(result):
    return result[0] if isinstance(result, tuple) else result


PREDICTIONS = {"forward": lambda m, x: m.forward(x), "layers": lambda m, x: m.body(x)}


@pytest.mark.parametrize("loss", [assigned, squared])
@pytest.mark.parametrize("predict", PREDICTIONS)
def test_training_on_the_loss_gives_the_ranges_of_the_prediction(predict, loss):
    real = Detector(PREDICTIONS[predict], loss)
    model, twin = qat.prepare(copy.deepcopy(real)), qat.prepare(copy.deepcopy(real))
    for step in range(3):
        batch = new_batch(f"{step}.jpg")
        got, expected = first(model(batch)), first(loss(twin(batch["img"]), batch))
        assert got.equal(expected)
        got.sum().backward()
        expected.sum().backward()
    assert model.body[0].weight.grad.equal(twin.body[0].weight.grad)
    torch.testing.assert_close(ranges(model), ranges(twin), rtol=0, atol=0)
    x = batch["img"]
    assert exported(model) == exported(twin)
    assert exported(model, batch) == assert_exact(model, x)
    assert first(model.eval()(batch)).equal(first(loss(model(x), batch)))
    assert_within(3, model(x / 2), real(x / 2), output_scales(model, x))


@pytest.mark.parametrize("predict", PREDICTIONS)
def test_a_batch_serves_as_the_example_and_for_calibration(predict):
    batch = new_batch()
    model = qat.prepare(Detector(PREDICTIONS[predict], assigned), batch)
    qat.calibrate(model, [batch])
    assert_exact(model, batch["img"])


def test_a_tensor_that_the_loss_call_changes_first_is_not_taken_for_the_input():
    model = qat.prepare(Detector(lambda m, x: m.body(x / 255), squared))
    model(batch := new_batch())
    with pytest.warns(qat.QatWarning, match="seen no data"):
        model.eval()(batch["img"])
