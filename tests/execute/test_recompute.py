import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import qat
from tests.helpers import Net, exported, ranges

PLACES = {
    "module": lambda m, x, run: m.c(run(m.b, m.a(x))),
    "lambda": lambda m, x, run: m.c(run(lambda y: (m.b(y) + y).relu(), m.a(x))),
    "twice": lambda m, x, run: m.c(run(m.b, run(m.b, m.a(x)))),
    "nested": lambda m, x, run: m.c(run(lambda y: run(m.b, m.a(y)).tanh(), x)),
    "between a layer and its clamp": lambda m, x, run: m.c(run(m.a, x).relu()),
    "around the model": lambda m, x, run: m.c(m.b(m.a(x))),
}


def train(place, run):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Dropout(0.3))
    layers = {"a": nn.Linear(6, 6), "b": block, "c": nn.Linear(6, 2)}
    model = qat.prepare(Net(lambda m, x: PLACES[place](m, x, run), **layers))
    for step in range(3):  # on growing inputs, so that the scales move between the two runs
        x = (torch.randn(8, 6) * (step + 1)).requires_grad_()
        (run(model, x) if place == "around the model" else model(x)).square().sum().backward()
    return model


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_checkpointing_changes_no_gradient_and_counts_no_range_twice(place, reentrant):
    plain = train(place, lambda function, x: function(x))
    saving = train(place, lambda function, x: checkpoint(function, x, use_reentrant=reentrant))
    gradients = [{n: p.grad for n, p in m.named_parameters()} for m in (plain, saving)]
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(ranges(plain), ranges(saving), rtol=0, atol=0)
    assert exported(plain) == exported(saving)
