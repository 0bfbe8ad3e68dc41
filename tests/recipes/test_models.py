import torch

from qat_recipes.models import ds_cnn
from tests.helpers import assert_exact, calibrated, exported, op_counts, randomize_norms


def test_ds_cnn_is_exact_and_no_larger_than_mlperfs_file():
    x = torch.randn(4, 1, 49, 10)
    model = calibrated(randomize_norms(ds_cnn()), x)
    assert_exact(model, x)
    content = exported(model)
    counts = op_counts(content)
    assert (counts["CONV_2D"] + counts["DEPTHWISE_CONV_2D"], counts["TRANSPOSE"]) == (11, 0)
    assert len(content) <= 53_936
