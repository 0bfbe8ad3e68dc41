"""What trainers do to a model once it is trained: fold its batch norms, or unwrap its forward."""

import pickle
from types import MethodType

import pytest
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

import qat
from tests.helpers import Net, assert_exact, calibrated, images, ranges, small_cnn

pytestmark = pytest.mark.filterwarnings("error::qat.QatWarning")


@pytest.mark.parametrize("is_pickled", [False, True])
@pytest.mark.parametrize("rules", [[], [qat.Rule("0.0", activations="int16")]])
def test_a_folded_batch_norm_leaves_its_range_to_its_layer(rules, is_pickled):
    model, x = nn.Sequential(small_cnn(), nn.Tanh()), images()
    with torch.no_grad():
        model(3 * x)
        expected = calibrated(model, x, config=qat.Config(rules=rules)).eval()(x)
    before = sorted(row.tolist() for row in ranges(model).values())
    model = pickle.loads(pickle.dumps(model)) if is_pickled else model
    conv, norm = model[0][:2]
    folded = fuse_conv_bn_eval(conv, norm)
    conv.weight, conv.bias, model[0][1] = folded.weight, folded.bias, nn.Identity()
    assert_exact(model, x)
    torch.testing.assert_close(model(x), expected, rtol=0, atol=1 / 128)
    assert sorted(row.tolist() for row in ranges(model).values()) == before


def test_a_batch_norm_that_is_only_skipped_keeps_its_range():
    layers = {"conv": nn.Conv2d(3, 2, 1), "norm": nn.BatchNorm2d(2)}
    model = Net(lambda m, x: m.norm(m.conv(x)) if x.shape[2] == 8 else m.conv(x), **layers)
    calibrated(model, images())
    with pytest.warns(qat.QatWarning, match="has seen no data on this path"):
        model.eval()(images()[:, :, :4])


def test_a_stripped_forward_is_patched_again():
    model, x = Net(lambda m, x: 3 * m.a(x).tanh(), a=nn.Conv2d(3, 2, 1)), images()
    expected = calibrated(model, x).eval()(x)
    model.forward = MethodType(type(model).forward, model)
    with pytest.warns(qat.QatWarning, match="forward was replaced"):
        assert not model(x).equal(expected)
    assert model(x).equal(expected)
    del model.forward
    assert_exact(model, x)
