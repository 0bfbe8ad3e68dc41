import pytest
import torch
from torch import nn

import qat
from qat.kernels import fast_paths
from tests.helpers import Net, exported, images, run_python, small_cnn, trained
from tests.stored.model import Stored


def recurrent():
    return Stored(), torch.randn(4, 2, 6)


def convolutional():
    return Net(lambda m, x: m.cnn(x * x.sigmoid()), cnn=small_cnn()), images(400)


@pytest.mark.parametrize("make", [convolutional, recurrent])
def test_with_no_fast_path_eval_and_the_file_are_the_same(make, target, monkeypatch):
    model, x = make()
    trained(qat.prepare(model, config=qat.Config(target=target)), x).eval()
    found = []
    for is_enabled in True, False:
        monkeypatch.setattr(fast_paths, "ENABLED", is_enabled)
        with torch.no_grad():
            found.append((model(x).tolist(), exported(model)))
    assert found[0] == found[1]


def test_with_no_fast_path_the_gradients_are_the_same_but_for_float_rounding(monkeypatch):
    x, found = images(), []
    for is_enabled in True, False:
        monkeypatch.setattr(fast_paths, "ENABLED", is_enabled)
        torch.manual_seed(0)
        model = qat.prepare(nn.Sequential(*small_cnn()[:3]))
        model(x)
        y = model(x)
        found.append(torch.autograd.grad(y, model[0].weight, torch.randn(y.shape)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_the_variable_keeps_numba_triton_and_channels_last_out():
    script = """
import sys, torch, qat
from tests.helpers import images, small_cnn
from tests.stored.model import Stored
convolve, layouts = torch.conv2d, []
cnn, rnn = qat.prepare(small_cnn(), images()), qat.prepare(Stored())
torch.conv2d = lambda x, *rest: layouts.append(x.is_contiguous()) or convolve(x, *rest)
for model, x in (cnn, images()), (rnn, torch.randn(4, 2, 6)):
    model(x).sum().backward()
    with torch.no_grad():
        model.eval()(x)
assert layouts == [True, True], layouts
assert not {"numba", "qat_triton_kernels"} & set(sys.modules)
"""
    run_python(script, QAT_FAST_PATHS="0")
