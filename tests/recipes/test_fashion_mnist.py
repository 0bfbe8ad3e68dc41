import gzip
import json
import struct

import pytest
import torch

from qat import QatError
from qat.cli import main
from qat_recipes.fashion_mnist import load
from qat_recipes.models import resnet8


def idx(values):
    header = struct.pack(f">{1 + values.dim()}I", 0x800 + values.dim(), *values.shape)
    return gzip.compress(header + values.byte().numpy().tobytes())


@pytest.fixture
def folder(tmp_path):
    for name, count in ("train", 24), ("t10k", 5):
        labels = torch.arange(count) % 10
        images = labels[:, None, None] * 20 + torch.arange(28).expand(28, 28)
        (tmp_path / f"{name}-images-idx3-ubyte.gz").write_bytes(idx(images))
        (tmp_path / f"{name}-labels-idx1-ubyte.gz").write_bytes(idx(labels))
    return tmp_path


def test_splits_and_values(folder):
    splits = load(folder, limit=20)
    assert [len(splits[name]) for name in ("train", "validation", "test")] == [20, 2, 5]
    image, label = splits["validation"][1]
    assert (image.shape, label, image[0, 0, 5]) == ((1, 28, 28), 3, torch.tensor(65 / 255))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text", "cannot read"),
        (idx(torch.ones(5))[:-9], "cannot read"),
        (gzip.compress(b""), "not a whole IDX"),
        (idx(torch.ones(5, 2)), "not a whole IDX"),
        (idx(torch.ones(4)), "5 t10k images, and 4 labels"),
    ],
    ids=range(5),
)
def test_a_wrong_file_is_refused_by_name(folder, content, message):
    (folder / "t10k-labels-idx1-ubyte.gz").write_bytes(content)
    with pytest.raises(QatError, match=message):
        load(folder)


def test_the_recipe_runs(folder):
    assert 77_000 < sum(p.numel() for p in resnet8().parameters()) < 78_000
    assert main(["run", "fashion_resnet", "--data", str(folder), "--out", str(folder)]) == 0
    assert json.loads((folder / "results.json").read_text())["mismatches"] == 0
