"""What `forward` writes to its arguments reaches the caller, as it does in float."""

import copy
import dataclasses
from collections import OrderedDict, UserDict, deque
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.intercept.pytrees import leaves
from tests.helpers import Net


@dataclasses.dataclass
class Record:
    h: torch.Tensor


class Cache:
    def __init__(self, h=None):
        self.h, self.steps = h, 0


class Slotted:
    __slots__ = ("h",)

    def __init__(self, h):
        self.h = h


def zeros():
    return torch.zeros(4, 8)


def by_key(m, x, state):
    state["h"] = (m.a(x) + m.b(state["h"])).tanh()
    return m.b(state["h"])


def by_attribute(m, x, state):
    state.h = m.a(x) if state.h is None else (m.a(x) + m.b(state.h)).tanh()
    return m.b(state.h)


def appending(m, x, state):
    state.append(m.a(x))
    return m.b(state[-1] + state[0])


def then(write):
    def forward(m, x, h):
        y = m.a(x) + m.b(h)
        with torch.no_grad():
            write(h, m.a(x))
        return y

    return forward


WRITES = {
    "dict": (by_key, lambda: {"h": zeros()}),
    "OrderedDict": (by_key, lambda: OrderedDict(h=zeros())),
    "UserDict": (by_key, lambda: UserDict(h=zeros())),
    "nested": (lambda m, x, s: by_key(m, x, s[0][0]), lambda: ([{"h": zeros()}],)),
    "dataclass": (by_attribute, lambda: Record(zeros())),
    "namespace": (by_attribute, lambda: SimpleNamespace(h=zeros())),
    "object": (by_attribute, lambda: Cache(zeros())),
    "empty object": (by_attribute, Cache),
    "slots": (by_attribute, lambda: Slotted(zeros())),
    "list": (appending, list),
    "deque": (appending, lambda: deque([zeros()], maxlen=2)),
    "pop": (lambda m, x, s: m.a(x) + m.b(s.pop()), lambda: [torch.randn(4, 8) for _ in range(4)]),
    "chain": (lambda m, x, h: m.b(h.mul_(0.5).add_(m.a(x))), zeros),
    "copy_": (then(lambda h, y: h.copy_(y)), zeros),
    "slice": (then(lambda h, y: h.__setitem__((..., slice(3)), y[:, :3])), zeros),
    "view": (then(lambda h, y: h[1:].add_(y[1:])), zeros),
    "data": (then(lambda h, y: setattr(h, "data", y)), zeros),
    "out": (then(lambda h, y: torch.add(h, y, out=h)), zeros),
    "inplace": (then(lambda h, y: F.relu(h, inplace=True)), lambda: torch.randn(4, 8)),
    "index_copy_": (then(lambda h, y: h.index_copy_(0, torch.tensor([2]), y[:1])), zeros),
}
CONTEXTS = {
    "train": torch.no_grad,
    "eval": torch.no_grad,
    "inference": torch.inference_mode,
}


def pair(function):
    model = Net(function, a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    return model, copy.deepcopy(model)


def assert_alike(state, wanted):
    found, expected = dict(leaves(state)), dict(leaves(wanted))
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        torch.testing.assert_close(found[name], x, rtol=0, atol=0.1)


@pytest.mark.parametrize("kind", WRITES)
def test_a_write_to_an_argument_reaches_the_caller(kind):
    function, new_state = WRITES[kind]
    (model, reference), x = pair(function), torch.randn(4, 8)
    first = new_state()
    state = copy.deepcopy(first)
    with torch.no_grad():
        batches = [(x, copy.deepcopy(state)) for _ in range(3) if reference(x, state) is not None]
    qat.calibrate(qat.prepare(model), [(x, copy.deepcopy(first)), *batches])
    qat.freeze(model)
    for mode, context in CONTEXTS.items():
        model.train(mode == "train")
        with context():
            state, wanted = copy.deepcopy(first), copy.deepcopy(first)
            for _ in range(3):
                result, expected = model(x, state), reference(x, wanted)
        assert_alike((result, state), (expected, wanted))


def test_what_forward_does_not_write_stays_the_callers_own():
    def forward(m, batch):
        batch["x"][:, :2] = 0
        batch["seen"], batch["count"] = batch["y"], batch["count"] + 1
        del batch["old"]
        return m.a(batch["y"])

    x, y = torch.randn(4, 8), torch.randn(4, 8)
    before, batch = x.clone(), {"x": x, "y": y, "count": 0, "old": None}
    qat.prepare(pair(forward)[0])(batch)
    assert list(batch) == ["x", "y", "count", "seen"]
    assert batch["x"] is x
    assert batch["y"] is y is batch["seen"]
    assert batch["count"] == 1
    assert x[:, 2:].equal(before[:, 2:])
    assert not x[:, :2].any()


def test_a_state_that_is_returned_is_the_callers_own_container():
    model = qat.prepare(pair(lambda m, x, state: (by_key(m, x, state), state))[0])
    for is_training in True, False:
        state = {"h": torch.randn(4, 8)}
        assert model.train(is_training)(torch.randn(4, 8), state)[1] is state


def test_a_write_in_training_alone_leaves_the_rest_of_the_tensor_unrounded():
    def forward(m, x):
        if m.training:
            x[:, :2] = 0
        return m.a(x)

    x = torch.randn(4, 8)
    x[0, 0], before = 1e-4, x.clone()
    qat.prepare(pair(forward)[0])(x).sum().backward()
    assert x[:, 2:].equal(before[:, 2:])
    assert not x[:, :2].any()


@pytest.mark.parametrize("estimator", ["ema", "learned"])
def test_the_gradient_flows_through_a_state_written_in_place(estimator):
    (model, reference), x = pair(WRITES["chain"][0]), torch.randn(4, 8)
    qat.prepare(model, (x, zeros()), qat.Config(range_estimator=estimator))
    qat.calibrate(model, [(x, torch.empty(4, 8).uniform_(-4, 4))])
    qat.freeze(model)
    for each in model, reference:
        h = zeros()
        each(x, h), each(x, h)
        h.sum().backward()
    wanted = reference.a.weight.grad
    assert (model.a.weight.grad - wanted).norm() < 0.1 * wanted.norm()


def test_a_feature_map_reaches_the_callers_list_in_the_usual_order():
    def forward(m, x, maps):
        maps.append(m.a(x).relu())
        return m.b(maps[-1])

    model = qat.prepare(Net(forward, a=nn.Conv2d(3, 4, 3), b=nn.Conv2d(4, 4, 1)))
    for is_training in True, False:
        with torch.no_grad():
            model.train(is_training)(torch.randn(2, 3, 6, 6), maps := [])
        assert maps[0].is_contiguous()


@pytest.mark.parametrize("kind", ["dict", "object", "chain", "view"])
def test_writes_reach_the_caller_of_a_compiled_model(kind):
    function, new_state = WRITES[kind]
    (model, reference), x = pair(function), torch.randn(4, 8)
    qat.prepare(model)
    torch.compiler.reset()
    # An older compiler cannot list an object's attributes, and leaves the call eager.
    is_whole = kind != "view" and (kind != "object" or torch.__version__ >= "2.14")
    compiled = torch.compile(model, backend="eager", fullgraph=is_whole)
    with torch.no_grad():
        model(x, new_state())
        compiled(x, state := new_state())
        reference(x, wanted := new_state())
    assert_alike(state, wanted)
