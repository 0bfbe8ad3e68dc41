"""Tensors inside objects are inputs like any other."""

import argparse
import dataclasses
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import qat
from qat.model.install import prepared_state


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    feat: torch.Tensor


class Plain:
    def __init__(self, feat, name="clip"):
        self.feat, self.name, self.itself = feat, name, self


class Slotted:
    __slots__ = ("feat", "unset")

    def __init__(self, feat):
        self.feat = feat


class Wrapper:
    def __init__(self, feat):
        self.parts = [SimpleNamespace(feat=feat)]

    def __getattr__(self, name):
        return getattr(self.parts[0], name)


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, extra):
        feat = getattr(extra, "itself", extra).feat
        return self.a(x) + self.b(torch.from_numpy(feat) if type(feat) is np.ndarray else feat)


HOLDERS = [SimpleNamespace, argparse.Namespace, Frozen, Plain, Slotted, Wrapper]


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_tensor_in_an_object_is_an_input_of_the_file(holder, tmp_path):
    model, path = Conditioned(), tmp_path / "model.tflite"
    batch = torch.randn(16, 8), holder(feat=torch.randn(16, 8))
    expected = model(*batch)
    qat.prepare(model)(*batch)
    names = [each.name for each in qat.export(model, path).inputs]
    assert names == ["x", "extra.parts.0.feat" if holder is Wrapper else "extra.feat"]
    torch.testing.assert_close(model.eval()(*batch), expected, rtol=0, atol=0.06)
    if holder is Plain:
        assert qat.verify(model, path, [batch]).mismatches == 0


def test_an_object_with_a_new_name_at_each_call_is_traced_once_and_the_model_pickles():
    model, calls = qat.prepare(Conditioned()), []
    hook = model.a.register_forward_hook(lambda *_: calls.append(1))

    class Local(Plain):
        pass

    for name in "abc":
        model(torch.randn(2, 8), Local(torch.randn(2, 8), name))
    assert len(calls) == 4
    hook.remove()
    assert prepared_state(pickle.loads(pickle.dumps(model))).last_arguments is None


def test_an_array_that_reaches_the_result_is_refused_by_name(tmp_path):
    model, array = qat.prepare(Conditioned()), np.ones((1, 8), np.float32)
    model(torch.randn(1, 8), SimpleNamespace(feat=array, unused=np.ones(3)))
    with pytest.raises(qat.QatError, match=r"'extra\.feat' is a NumPy array"):
        qat.export(model, tmp_path / "model.tflite")
    assert array.all()


def test_the_report_names_a_number_that_the_file_is_made_for(tmp_path):
    class Scaled(Conditioned):
        def forward(self, x, gain=1.0):
            return self.a(x) * gain

    model = qat.prepare(Scaled())
    model(torch.randn(2, 8), 0.5)
    assert "made for gain=0.5" in str(qat.export(model, tmp_path / "model.tflite"))
