"""Inputs of pixels and samples, and the mean and standard deviation that fold into a layer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import (
    Net,
    assert_exact,
    calibrated,
    exported,
    interpreter,
    op_counts,
    randomize_norms,
    snr_db,
    trained,
)

MEAN, STD = torch.tensor([0.485, 0.3, 0.706]), torch.tensor([0.229, 0.15, 0.325])
ARITHMETIC = {"ADD", "SUB", "MUL"}


def pixels(*shape):
    return torch.randint(0, 256, shape or (4, 3, 7, 8), dtype=torch.uint8)


def normalized(x):
    return (x - MEAN.view(1, 3, 1, 1)) / STD.view(1, 3, 1, 1)


def after(function, *layers):
    return randomize_norms(Net(lambda m, x: m.body(function(x)), body=nn.Sequential(*layers)))


def check(model, x, config=None, least_db=38):
    """Exact, near float, and with training as near to `eval()`. Returns the file's ops."""
    with torch.no_grad():
        expected = copy.deepcopy(model).eval()(x)
        actual = calibrated(model, x, config=config)(x)
    assert snr_db(actual, expected) > least_db
    assert model(x).equal(actual)  # with gradients, and so with no fast path
    content = assert_exact(model, x)
    qat.freeze(model)
    assert snr_db(model.train()(x), actual) > least_db
    return op_counts(content)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.float() / 255,
        lambda x: x / 255,
        lambda x: x.to(torch.float32).mul_(1 / 255),
        lambda x: x.type(torch.float32).div(127.5) - 1,
        lambda x: 1 - x / 255,
        lambda x: x.float().add(200) / 100,
        lambda x: normalized(x.float() / 255),
        lambda x: normalized(x.flip(1)[..., 1:] / 255),
        lambda x: (x - 255 * MEAN[:, None, None]) * (1 / (255 * STD[:, None, None])),
        lambda x: x.float().div_(255).sub_(MEAN[:, None, None]).div_(STD[:, None, None]),
        lambda x: ((x.permute(0, 2, 3, 1) / 255 - MEAN) / STD).permute(0, 3, 1, 2),
        lambda x: x / 255 * torch.tensor([1.0, 0, 2]).view(3, 1, 1),
        lambda x: x.float() / 255 if x.dtype == torch.uint8 else x,
    ],
)
def test_each_spelling_folds_into_the_first_layer(function):
    counts = check(after(function, nn.Conv2d(3, 4, 3, padding=1)), pixels())
    assert not ARITHMETIC & set(counts)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("reference", {"kernel_size": 3}),
        ("xnnpack", {"kernel_size": 5, "stride": 2, "padding": (2, 1)}),
        ("micro", {"kernel_size": (2, 3), "padding": "same", "dilation": (1, 2)}),
        ("portable", {"kernel_size": 3, "padding": (0, 1), "groups": 3}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_zero_padding_becomes_padding_with_the_mean(target, options, batch):
    model = after(normalized, nn.Conv2d(3, 6, **options), nn.BatchNorm2d(6), nn.ReLU())
    config = qat.Config(target=target, input_ranges={"input_0": (0, 1)})
    counts = check(model, pixels(batch, 3, 7, 8) / 255, config, least_db=35)
    assert not ARITHMETIC & set(counts)


def test_a_dense_layer_folds_them_after_a_reshape_or_by_feature():
    flat = after(lambda x: ((x / 255 - 0.13) / 0.31).flatten(1), nn.Linear(168, 8))
    by_feature = after(lambda x: (x / 255 - MEAN) / STD, nn.Linear(3, 8))
    for model, x in (flat, pixels()), (by_feature, pixels(4, 9, 3)):
        assert not ARITHMETIC & set(check(model, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.conv(y := normalized(x / 255)) + y,
        lambda m, x: m.conv(x / 255) * 100 + x.float(),
        lambda m, x: m.conv(x / 255 - torch.linspace(0, 1, 8)),
        lambda m, x: m.conv(F.pad(normalized(x / 255), (1, 1))),
        lambda m, x: m.conv(normalized(x / 255).flip(1)),
        lambda m, x: m.conv((x / 128).clamp(max=1)),
        lambda m, x: normalized(x / 255),
    ],
)
def test_what_cannot_fold_is_computed(function):
    counts = check(Net(function, conv=nn.Conv2d(3, 3, 3, padding=1)), pixels(), least_db=33)
    assert ARITHMETIC & set(counts)


@pytest.mark.parametrize("activations", ["int8", "int16"])
@pytest.mark.parametrize("dtype", [torch.int16, torch.int8, torch.uint8])
def test_the_file_takes_the_type_that_forward_takes(dtype, activations, tmp_path):
    limits, path = torch.iinfo(dtype), tmp_path / "model.tflite"
    x = torch.randint(limits.min, limits.max + 1, (4, 40), dtype=dtype)
    model = after(lambda x: x.unsqueeze(1).float() / (limits.max + 1), nn.Conv1d(1, 4, 5))
    assert "MUL" not in check(model, x, qat.Config(activations), least_db=36)
    report = qat.export(model, path, io="float")
    (taken,) = report.inputs
    assert (f"torch.{taken.dtype}", taken.scale, taken.zero_point) == (str(dtype), 1, 0)
    assert report.mismatches == qat.verify(model, path, [x]).mismatches == 0


def test_it_trains_and_follows_a_mean_that_is_loaded_later():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.conv = nn.Parameter(torch.zeros(3, 1, 1)), nn.Conv2d(3, 4, 3, padding=1)

        def forward(self, x):
            x = x.roll(1, 3) if self.training else x
            return self.conv((x / 255 - self.mean) / 0.25)

    x, real = pixels(), Model()
    real.mean.data = MEAN.view(3, 1, 1).clone()
    model = qat.prepare(Model(), x)
    model.load_state_dict(real.state_dict())
    trained(model, x)
    assert not model.mean.flatten().equal(MEAN)
    real.load_state_dict(model.state_dict(), strict=False)
    qat.calibrate(model, [x])
    assert snr_db(model.eval()(x), real.eval()(x)) > 38
    assert_exact(model, x)
    assert min(layer.snr_db for layer in qat.summary(model, [x]).layers) > 38


def test_a_direct_call_of_the_layer_stays_near_the_whole():
    x, model = pixels(), after(lambda x: normalized(x / 255), nn.Conv2d(3, 4, 3), nn.ReLU())
    calibrated(model, x)
    assert snr_db(model.body(normalized(x / 255)), model(x)) > 38


def test_the_batch_can_be_resized():
    x, model = pixels(), after(lambda x: normalized(x / 255), nn.Conv2d(3, 4, 3, padding=1))
    runner = interpreter(exported(calibrated(model, x), dynamic_batch=True, io="float"))
    (y,) = runner.get_signature_runner()(input_0=x.numpy()).values()
    assert torch.from_numpy(y).equal(model(x))


def test_arithmetic_that_would_wrap_is_refused():
    with pytest.raises(qat.QatError, match=r"sub that gives torch.uint8.*\.float\(\) first"):
        qat.prepare(after(lambda x: (x - 128).float(), nn.Conv2d(3, 4, 3)), pixels())
