"""Whose fault an error is: the library's, the model's, or nobody's."""

import pytest
import torch
from torch import nn

import qat
from qat.core.registry import SPELLINGS, Spelling, register_op
from qat.graph import planner
from qat.ops.weighted import Linear
from tests.helpers import Net, calibrated, exported


def test_a_function_cannot_be_registered_twice():
    with pytest.raises(ValueError, match="already registered"):
        register_op(torch.relu)(lambda input: None)


def test_an_overload_that_the_parser_lacks_is_not_covered():
    with pytest.raises(qat.QatError, match="where with these arguments is not covered"):
        qat.prepare(Net(lambda _, x: torch.where(x)[0]), torch.ones(2, 2))


def test_a_fault_inside_a_parser_keeps_its_traceback(monkeypatch):
    monkeypatch.setitem(SPELLINGS, torch.tanh, Spelling(lambda input: input + None, False))
    with pytest.raises(TypeError, match="unsupported operand") as caught:
        qat.prepare(Net(lambda _, x: torch.tanh(x)), torch.ones(2, 2))
    assert caught.traceback[-1].name == "<lambda>"
    assert "fault in exact-qat" in caught.value.__notes__[0]


USES = {
    "export": lambda model, x: exported(model, x),
    "export with no example": lambda model, x: exported(model),
    "summary": lambda model, x: qat.summary(model, [x]),
    "search": lambda model, x: qat.search(model, [x], max_bytes=10**6),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("place", ["a pass", "a lowering"])
@pytest.mark.parametrize("kind", [RuntimeError, IndexError])
def test_a_fault_of_the_library_is_not_blamed_on_forward(use, place, kind, monkeypatch):
    def broken(*_):
        raise kind("planted")

    model = calibrated(nn.Linear(4, 2), x := torch.randn(3, 4))
    if place == "a pass":
        monkeypatch.setattr(planner, "PASSES", [broken])
    else:
        monkeypatch.setattr(Linear, "lower", broken)
    with pytest.raises(kind, match="planted") as caught:
        USES[use](model, x)
    assert caught.traceback[-1].name == "broken"


@pytest.mark.parametrize("use", ["export", "summary", "search"])
def test_an_error_of_the_float_model_is_reported_as_that(use):
    model = calibrated(nn.Linear(4, 2), torch.randn(3, 4))
    with pytest.raises(qat.QatError, match=r"forward fails.*shapes cannot be multiplied"):
        USES[use](model, torch.randn(3, 5))
