import pytest
import torch
from torch import nn

import qat
from tests.helpers import exported, images, ranges, small_cnn, trained


@pytest.fixture
def model():
    return trained(qat.prepare(small_cnn()), images())


def test_a_checkpoint_loads_strictly_before_any_call(model, tmp_path):
    torch.save(model.state_dict(), tmp_path / "model.pt")
    fresh, x = qat.prepare(small_cnn()), images()
    fresh.load_state_dict(torch.load(tmp_path / "model.pt", weights_only=True))
    assert exported(fresh, x) == exported(model, x)
    assert exported(trained(fresh, x)) == exported(trained(model, x))


def test_it_loads_through_a_parent_module(model):
    parent = nn.ModuleDict({"net": qat.prepare(small_cnn())})
    parent.load_state_dict(nn.ModuleDict({"net": model}).state_dict())
    assert exported(parent["net"], images(1)) == exported(model)


def test_a_float_checkpoint_loads_and_the_ranges_start_again(model):
    source = small_cnn()
    model.load_state_dict(source.state_dict())
    assert model[0].weight.equal(source[0].weight)
    assert not any(row.any() for row in ranges(model).values())


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("version", 99, "version 99"), ("ranges.x", [1.0, 2], "damaged"), ("other", 1, "damaged")],
)
def test_state_that_cannot_be_read_is_refused(model, key, value, message):
    with pytest.raises(qat.QatError, match=message):
        model.load_state_dict({**model.state_dict(), f"_qat.{key}": torch.tensor(value)})
