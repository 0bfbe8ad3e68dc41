import copy
import pickle

import pytest
import torch
from torch import nn

import qat
from tests.helpers import Net, assert_exact, calibrated, ranges, trained


class Block(nn.Module):
    shared = nn.SiLU()

    def __init__(self, last=nn.ReLU()):  # noqa: B008
        super().__init__()
        self.linear, self.act, self.last = nn.Linear(4, 4), Block.shared, last

    def forward(self, x):
        return self.last(self.act(self.linear(x)))


def pair(kind):
    if kind == "class attribute":
        return nn.Sequential(Block(), Block()), nn.Sequential(Block(), Block())
    shared = nn.SiLU() if kind == "activation" else nn.Sequential(nn.Linear(4, 4), nn.SiLU())
    return [nn.Sequential(nn.Linear(4, 4), shared, nn.Linear(4, 4)) for _ in range(2)]


@pytest.mark.parametrize("kind", ["class attribute", "activation", "weights"])
def test_a_shared_module_leaves_the_other_model_alone(kind):
    (student, teacher), x = pair(kind), torch.randn(8, 4)
    expected = teacher(10 * x)
    before = ranges(calibrated(student, x))
    for mode in True, False:
        assert teacher.train(mode)(10 * x).equal(expected)
    assert teacher.forward(10 * x).equal(expected)
    content = assert_exact(student, x)
    assert_exact(calibrated(teacher, 10 * x), x)
    assert_exact(copy.deepcopy(teacher), x)
    torch.testing.assert_close(ranges(student), before, rtol=0, atol=0)
    assert assert_exact(student, x) == content


def test_a_class_attribute_brings_nothing_into_a_pickle_of_another_model():
    trained(qat.prepare(Block()), torch.randn(8, 4))
    assert b"qat" not in pickle.dumps(Block())


def test_a_slice_and_a_wrapper_call_parts_of_the_prepared_model():
    x = torch.randn(8, 4)
    model = calibrated(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), x)
    assert model[2:](model[:2](x)).equal(model(x))
    assert Net(lambda m, x: m.inner[2](m.inner[:2](x)), inner=model)(x).equal(model(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("wrap", [lambda m: m, nn.Sequential])
def test_torchscript_is_refused(wrap):
    with pytest.raises(qat.QatError, match="is TorchScript"):
        qat.prepare(wrap(torch.jit.script(nn.Linear(4, 4))), torch.zeros(1, 4))
