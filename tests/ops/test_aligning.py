import pytest
import torch
from torch import nn

import qat
from qat.targets import TARGETS
from qat.tflite.reader import parse
from tests.helpers import calibrated, exported, output_scales, snr_db, steps_apart, trained


def stored_weights(model):
    graph = parse(exported(model)).graph(TARGETS["reference"])
    return next(node.inputs[1] for node in graph.nodes if len(node.inputs) == 3)


@pytest.mark.parametrize("fan_in", [3, 64, 4096, 100_000])
def test_aligned_weights_are_as_near_to_float_as_the_plain_ones(fan_in):
    x, found = torch.randn(16, fan_in), {}
    for target in "reference", "micro":
        torch.manual_seed(0)
        model = nn.Linear(fan_in, 16)
        expected = model(x)
        found[target] = snr_db(calibrated(model, x, config=qat.Config(target=target))(x), expected)
    assert found["reference"] > found["micro"] - 1


def test_training_stays_within_a_step_of_the_aligned_file():
    model, x = nn.Linear(40, 30), torch.randn(64, 40)
    qat.freeze(calibrated(model, x))
    assert steps_apart(model.train()(x), model.eval()(x), *output_scales(model, x)) < 1.01


def test_int4_training_uses_the_scales_of_the_portable_file():
    config, moves = qat.Config(weights="int4", target="portable", per_channel_dense=False), []
    for x in torch.randn(4, 256, 60):
        model = trained(qat.prepare(nn.Linear(60, 8), config=config), x)
        qat.freeze(model)
        moves.append(abs(stored_weights(model).q.scale * 7 / model.weight.abs().max() - 1))
        assert snr_db(model.train()(x), model.eval()(x)) > 40
    assert max(moves) > 0.005  # or the usual scale would have passed too


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("activation", [nn.Identity, nn.ReLU, nn.Hardtanh])
def test_an_int4_convolution_is_exact_on_every_runtime(groups, activation, tmp_path):
    model = nn.Sequential(nn.Conv2d(16, 16, 3, groups=groups), activation())
    x, config = torch.randn(2, 16, 12, 12), qat.Config(weights="int4", target="portable")
    report = qat.export(calibrated(model, x, config=config), tmp_path / "m.tflite")
    found = qat.verify(model, report.path, [x])
    assert {found.mismatches, *(each.mismatches for each in found.others.values())} == {0}
    assert found.snr_db > 20
    assert ("ADD" in report.ops) == (activation is not nn.ReLU and groups == 1)
