import pytest
import torch
from torch import nn

import qat
from qat.model.install import prepared_state
from qat.tuning.sample import Sample
from qat.tuning.sensitivity import take_survey


@pytest.mark.parametrize("count", [1, 3])
def test_a_survey_counts_each_row_once(count):
    model, batches = qat.prepare(nn.Sequential(nn.Linear(4, 2))), list(torch.randn(count, 5, 4))
    qat.calibrate(model, batches)
    sample = Sample(prepared_state(model))
    assert len(list(sample.passing(batches, lambda: None))) == count
    (layer,) = take_survey(sample, lambda: None).layers.values()
    assert layer.inputs.count == layer.outputs.count == 5 * count
    assert layer.inputs.max_abs.equal(torch.cat(batches).abs().amax(0))
