import pytest
import torch
from torch import nn

import qat
from tests.helpers import Net, assert_exact, calibrated, op_counts

pytestmark = pytest.mark.usefixtures("without_arena")


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_every_row_is_that_of_the_table_on_every_runtime(activations, tmp_path):
    tokens, config = torch.randperm(300).view(4, 75), qat.Config(activations, target="ethos_u")
    model = calibrated(nn.Embedding(300, 7), tokens, config=config)
    report = qat.export(model, tmp_path / "m.tflite", tokens)
    (end,) = report.inputs
    assert (end.dtype, end.scale, end.zero_point) == ("int16", 1, 0)
    assert "GATHER" not in report.ops
    found = qat.verify(model, report.path, [tokens])
    assert {found.mismatches, *(each.mismatches for each in found.others.values())} == {0}


@pytest.mark.parametrize(
    ("rows", "function"),
    [(2000, lambda m, x: m.table(x)), (9, lambda m, x: (m.table(x), m.table(x + 1)))],
    ids=["long table", "computed with"],
)
def test_other_tokens_stay_int32(rows, function):
    model, tokens = Net(function, table=nn.Embedding(rows, 3)), torch.randint(8, (2, 5))
    calibrated(model, tokens, config=qat.Config(target="ethos_u"))
    assert op_counts(assert_exact(model, tokens))["GATHER"]
