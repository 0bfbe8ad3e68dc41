import pytest
import torch
from torch import nn

import qat
from qat.tflite.reader import parse
from tests.helpers import assert_exact, check_model, images, snr_db, trained


def convolutions():
    return nn.Sequential(
        *(nn.BatchNorm2d(3), nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, groups=8), nn.ConvTranspose2d(8, 4, 2, 2)),
    )


def scale_counts(content):
    operators = parse(content).subgraphs[0].operators
    return [len(each.inputs[1].q.scales) for each in operators if "CONV" in each.code]


@pytest.mark.parametrize("activations", ["int8", "int16"])
@pytest.mark.parametrize("target", ["reference", "xnnpack", "micro"])
def test_each_convolution_has_one_weight_scale(target, activations):
    config = qat.Config(activations, target=target, per_channel_conv=False)
    steps = 4 if activations == "int8" else 600  # the weights have 8 bits
    content = check_model(convolutions(), images(), config=config, steps=steps)
    assert scale_counts(content) == [1, 1, 1, 1]


def test_a_rule_chooses_and_training_rounds_as_the_file_does():
    config = qat.Config(weights="int4", rules=[qat.Rule("1", per_channel_conv=False)])
    model, x = convolutions()[:5], images()
    model[1].weight.data[0] *= 3
    trained(qat.prepare(model, x, config), x)
    qat.freeze(model)
    assert scale_counts(assert_exact(model, x)) == [3, 1, 8]
    with torch.no_grad():
        assert snr_db(model.train()(x), model.eval()(x)) > 30
