"""A slice of `python -m benchmarks.coverage`."""

import pytest

from benchmarks.coverage.architectures import ARCHITECTURES
from benchmarks.coverage.trial import train_export_and_verify
from tests.sweeps import in_the_sweep


@pytest.mark.parametrize(
    "name", ["timm/lcnet_035", in_the_sweep("transformers/gpt2"), "transformers/wav2vec2-conformer"]
)
@pytest.mark.usefixtures("without_arena")
def test_an_unedited_model_trains_and_equals_its_file(name):
    pytest.importorskip(name.partition("/")[0])
    assert train_export_and_verify(ARCHITECTURES[name]())["snr_db"] > 18
