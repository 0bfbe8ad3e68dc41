"""Calls that change their arguments or the model, where `dispatch` converts or repeats them."""

import torch
from torch import nn

import qat
from qat.intercept.pytrees import leaves
from tests.helpers import Net, ranges
from tests.intercept.test_stand_ins import WRITES, pair, zeros


def test_writes_reach_the_caller_under_autocast_in_eval():
    x = torch.randn(4, 8)
    for kind in "dict", "chain":
        model, reference = pair(WRITES[kind][0])
        qat.calibrate(qat.prepare(model), [(x, {"h": x} if kind == "dict" else x.clone())])
        h, wanted = zeros().bfloat16(), zeros()
        states = [{"h": each} if kind == "dict" else each for each in (h, wanted)]
        with torch.no_grad():
            reference(x, states[1])
            with torch.autocast("cpu"):
                model.eval()(x, states[0])
        found, expected = (leaves(state)[0][1].float() for state in states)
        torch.testing.assert_close(found, expected, rtol=0, atol=0.1)


def test_a_list_that_is_filled_at_each_call_does_not_stop_the_ranges():
    def forward(m, x, features):
        features.append(m.a(x * 1.1 if m.training else x))
        return m.b(features[-1])

    model, x = qat.prepare(pair(forward)[0]), torch.randn(4, 8)
    model(x, features := [])
    assert len(features) == 1
    assert ranges(model)
    assert all(count > 0 for *_, count in ranges(model).values())


def test_a_call_that_is_made_again_on_a_new_path_advances_the_state_once():
    def forward(m, x):
        m.count += 1
        return m.a(x).tanh() if m.is_bounded else m.a(x)

    model, x = qat.prepare(Net(forward, a=nn.Linear(4, 4), count=0)), torch.randn(2, 4)
    for model.is_bounded in True, False, True, False:
        qat.calibrate(model, [x])
    model.count, model.is_bounded = 0, True
    model.eval()(x)
    assert model.count == 1
