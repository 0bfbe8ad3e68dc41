"""The library's own calls of a model advance none of its state."""

import copy
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import qat
from qat.intercept.snapshot import taken_back
from tests.helpers import Net, exported, interpreter


class Busy(nn.Module):
    """Keeps every kind of state, none of which reaches its result."""

    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)
        self.register_buffer("replaced", torch.zeros(2))
        self.register_buffer("written", torch.zeros(2))
        self.register_buffer("grown", torch.zeros(0))
        self.frozen = nn.Parameter(torch.zeros(2), requires_grad=False)
        self.plain, self.array, self.count = torch.zeros(2), np.zeros(2), 0
        self.items, self.table, self.seen, self.queue = [], {"n": [0]}, set(), deque(maxlen=9)
        self.meter = SimpleNamespace(total=0)
        self.generators = torch.Generator(), random.Random(0), np.random.default_rng(0)

    def forward(self, x, log):
        self.replaced = self.replaced + 1
        self.grown = torch.cat([self.grown, torch.ones(1)])
        for each in self.written, self.frozen, self.plain, self.array:
            each += 1
        self.count += 1
        self.meter.total += 1
        self.table["n"][0] += 1
        self.seen.add(self.count)
        setattr(self, f"call_{self.count}", True)
        ours, pythons, numpys = self.generators
        draws = pythons.random(), numpys.random()
        self.noise = torch.rand(1, generator=ours) + torch.rand(1)
        self.queue.append(draws)
        self.items.append((random.random(), np.random.rand()))
        log.append(self.count)
        return self.a(x)

    def state(self):
        arrays = self.replaced, self.written, self.grown, self.frozen, self.plain, self.array
        arrays += (self.noise,)
        calls = [name for name in vars(self) if name.startswith("call_")]
        others = self.count, self.items, self.table, self.seen, self.queue, self.meter
        return [x.tolist() for x in arrays], calls, others


def run_script(model, extras):
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    x, log = torch.randn(2, 4), []
    model(x, log)
    extras(x, log)
    log.clear()
    model.eval()(x[:1], log)
    return model.state(), log, float(torch.rand(1))


def test_tracing_export_verify_and_summary_advance_nothing(tmp_path):
    model, path = Busy(), tmp_path / "model.tflite"
    reference = copy.deepcopy(model)

    def extras(x, log):
        qat.export(model, path, (x, log))
        assert qat.verify(model, path, [(x, log)]).mismatches == 0
        qat.summary(model, [(x, log)])
        assert log == [1]

    qat.prepare(model, (torch.zeros(2, 4), []))
    assert run_script(model, extras) == run_script(reference, lambda *_: None)


def test_calibrate_export_and_verify_leave_a_written_argument_alone(tmp_path):
    model = Net(lambda m, x, h: m.a(h.mul_(0.5).add_(x)), a=nn.Linear(4, 4))
    x, h, path = torch.randn(2, 4), torch.randn(2, 4), tmp_path / "model.tflite"
    before = h.clone()
    qat.calibrate(qat.prepare(model), [(x, h)])
    report = qat.export(model, path, (x, h))
    assert qat.verify(model, path, [(x, h)]).mismatches == 0
    assert h.equal(before)
    assert any("overwrites the argument 'input_1'" in note for note in report.notes)


def test_a_module_that_builds_itself_at_its_first_call_stays_built():
    def forward(m, x):
        if m.head is None:
            m.head = nn.Linear(4, 2)
        return m.head(m.a(x))

    model = qat.prepare(Net(forward, a=nn.LazyLinear(4), head=None), torch.randn(2, 3))
    assert model.a.in_features == 3
    assert isinstance(model.head, nn.Linear)


def keeping(read, write):
    def forward(m, x):
        y = m.a(x)
        result = y if read(m) is None else y + read(m)
        write(m, y.detach())
        return result

    return forward


KEPT = {
    "replaced": (lambda m: m.h, lambda m, y: setattr(m, "h", y), lambda: torch.zeros(2, 4)),
    "written": (lambda m: m.h, lambda m, y: m.h.copy_(y), lambda: torch.zeros(2, 4)),
    "from None": (lambda m: m.h, lambda m, y: setattr(m, "h", y), lambda: None),
    "dict": (lambda m: m.h.get("y"), lambda m, y: m.h.update(y=y), dict),
    "delay": (
        lambda m: m.h[0],
        lambda m, y: m.h.append(y),
        lambda: deque(torch.zeros(5, 2, 4), maxlen=5),
    ),
}


@pytest.mark.parametrize("kind", KEPT)
def test_a_state_kept_in_the_model_trains_as_in_float_and_is_exported(kind):
    read, write, new_state = KEPT[kind]
    model, x = Net(keeping(read, write), a=nn.Linear(4, 4), h=new_state()), torch.randn(2, 4)
    reference = copy.deepcopy(model)
    qat.prepare(model)
    with torch.no_grad():
        torch.testing.assert_close(model(x), reference(x), rtol=0, atol=0.05)
    model.h = new_state()
    assert len(interpreter(exported(model, x)).get_input_details()) == (6 if kind == "delay" else 2)


def test_a_counter_that_reaches_the_result_is_refused():
    def forward(m, x):
        m.position += 1
        return m.a(x) + m.table[m.position]

    model = qat.prepare(Net(forward, a=nn.Linear(4, 4), table=torch.randn(9, 4), position=0))
    model(x := torch.randn(2, 4))
    with pytest.raises(qat.QatError, match="constants changed from one call to the next"):
        exported(model, x)
    assert model.position == 1


def test_hooks_that_a_first_call_installs_are_installed_once():
    """As Transformers does to collect hidden states."""

    def forward(m, x):
        m.found = []
        if not hasattr(m, "is_hooked"):
            m.is_hooked = True
            m.a.register_forward_hook(lambda _, __, y: m.found.append(y))
        m.a(x)
        return torch.cat(m.found)

    x = torch.randn(3, 4)
    model = qat.prepare(Net(forward, a=nn.Linear(4, 2)), x)
    assert [len(model.train(mode)(x)) for mode in (True, False, True)] == [3, 3, 3]


@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu"])
def test_an_accelerators_generator_is_taken_back(kind, monkeypatch):
    """A generator on the CPU stands in for the device's."""
    own, generator = torch.device(kind, 0), torch.Generator()
    generators, backend = {own: generator}, getattr(torch, kind)
    monkeypatch.setattr(backend, "get_rng_state", lambda device: generators[device].get_state())
    monkeypatch.setattr(backend, "set_rng_state", lambda x, device: generators[device].set_state(x))
    model = nn.Identity()
    model.parameters = lambda: [SimpleNamespace(device=own), torch.empty(1, device="meta")]
    with taken_back(model):
        drawn = torch.rand(4, generator=generator)
    assert torch.rand(4, generator=generator).equal(drawn)
