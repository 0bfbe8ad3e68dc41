import pytest
import torch
from torch import nn

from qat.execute.modes import export
from tests.helpers import Net, assert_exact, calibrated, op_counts


def model_with_a_later_reader():
    def forward(m, x):
        total = m.first(x) + m.second(x)
        return m.head(total.view(4, 2, 4) * m.gains), m.head(total)

    layers = {name: nn.Linear(8, 8) for name in ("first", "second")}
    head = Net(lambda m, x: m.dense(x.view(-1, 4)), dense=nn.Linear(4, 3))
    x = torch.randn(4, 8)
    return calibrated(
        Net(forward, head=head, gains=nn.Parameter(torch.randn(2, 1)), **layers), x
    ), x


def test_litert_does_not_write_over_a_tensor_with_a_later_reader(monkeypatch):
    monkeypatch.setattr(export, "optimize", lambda *_: None)  # another order could hide it
    model, x = model_with_a_later_reader()
    assert op_counts(assert_exact(model, x))["SLICE"] == 1
    monkeypatch.setattr(export, "avoid_overwrites", lambda _: None)
    with pytest.raises(AssertionError, match="not equal"):
        assert_exact(model, x)


def test_there_is_no_copy_once_the_other_readers_are_done():
    def forward(m, x):
        total = m.first(x) + m.second(x)
        return m.head(total.view(4, 2, 4) * m.gate(total)[..., None])

    layers = {name: nn.Linear(8, 8) for name in ("first", "second")}
    model, x = Net(forward, gate=nn.Linear(8, 2), head=nn.Linear(4, 3), **layers), torch.randn(4, 8)
    assert "SLICE" not in op_counts(assert_exact(calibrated(model, x), x))
