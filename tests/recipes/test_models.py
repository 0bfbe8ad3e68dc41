import torch

import qat
from qat_recipes.models import CausalSpotter, ds_cnn
from tests.helpers import assert_exact, calibrated, exported, op_counts, randomize_norms


def test_ds_cnn_is_exact_and_no_larger_than_mlperfs_file():
    x = torch.randn(4, 1, 49, 10)
    model = calibrated(randomize_norms(ds_cnn()), x)
    assert_exact(model, x)
    content = exported(model)
    counts = op_counts(content)
    assert (counts["CONV_2D"] + counts["DEPTHWISE_CONV_2D"], counts["TRANSPOSE"]) == (11, 0)
    assert len(content) <= 53_936


def test_the_causal_spotter_streams_from_samples_to_scores(tmp_path):
    x = (3000 * torch.randn(1, 320)).short()
    model = calibrated(CausalSpotter(width=4), x, config=qat.Config(target="portable"))
    report = qat.export(model, tmp_path / "model.tflite", streaming=True, check=False)
    assert (report.frames_per_call, report.inputs[0].dtype) == (160, "int16")
