import pytest
import torch
from torch import nn

import qat
from tests.helpers import Net, assert_exact, calibrated

REFUSALS = {
    r"linalg_inv is not covered yet, in module '0' \(.*test_tracer.py:\d+\)": (
        lambda m, x: x @ torch.linalg.inv(m.a(x).mT @ x + torch.eye(4))
    ),
    r"histc is not covered.*; cumprod has no integer": lambda m, x: m.a(x + x.histc(4)).cumprod(0),
    r"reads a tensor's value with __bool__ \(.*test_tracer.py:\d+\)": (
        lambda m, x: m.a(x) if x.mean() > 0 else x
    ),
    "reads a tensor's value with numpy": lambda m, x: m.a(torch.from_numpy(x.numpy())),
    "random even in eval mode": lambda m, x: m.a(x + torch.randn_like(x)),
    "constant that holds NaN or infinity": lambda m, x: m.a(x) + torch.tensor(torch.inf),
    "only before a softmax": lambda m, x: m.a(x) + torch.tensor(-torch.inf),
    "as torch.int64": lambda m, x: m.a(x).long() + 1,
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_its_cause_and_leaves_the_model_as_it_was(message):
    model, x = nn.Sequential(Net(REFUSALS[message], a=nn.Linear(4, 4))), torch.ones(2, 4)
    keys = list(model.state_dict())
    with pytest.raises(qat.QatError, match=message):
        qat.prepare(model, x)
    assert model(x).shape == (2, 4)
    assert list(model.state_dict()) == keys
    qat.prepare(model)
    with pytest.raises(qat.QatError, match=message):
        model(x)


def test_an_op_that_reaches_no_output_need_not_be_covered():
    def logging(m, x):
        m.statistic = x.erf().histc()
        return m.a(x)

    x = torch.randn(2, 4)
    assert_exact(calibrated(Net(logging, a=nn.Linear(4, 4)), x), x)


def test_another_shape_may_take_another_path():
    model = Net(lambda m, x: x.relu() if x.shape[1] > 4 else x.tanh())
    wide, narrow = torch.randn(2, 5), torch.randn(2, 3)
    qat.calibrate(qat.prepare(model), [wide, narrow])
    assert b"relu" not in assert_exact(model, narrow)
    assert model(wide).min() == 0 > model(narrow).min()


def test_like_refusals_are_counted_and_get_only_the_advice_that_applies():
    model = nn.Sequential(*(Net(lambda m, x: x.cumprod(1)) for _ in range(25)))
    with pytest.raises(qat.QatError, match=r"in module '0' \(.*\) and 24 more places") as caught:
        qat.prepare(model, torch.ones(2, 4))
    assert str(caught.value).count("cumprod") == 1
    assert "training_inputs" not in str(caught.value)


def test_a_loss_on_unlisted_labels_is_refused_with_their_name():
    model = Net(lambda m, x, y: nn.functional.cross_entropy(m.a(x), y), a=nn.Linear(4, 4))
    with pytest.raises(qat.QatError, match=r"'input_1' holds its labels.*training_inputs"):
        qat.prepare(model, (torch.ones(2, 4), torch.tensor([0, 1])))
