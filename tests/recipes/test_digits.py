import torch

from qat_recipes.digits import load


def test_the_splits_are_disjoint_and_ignore_the_seed():
    splits = load(None)
    assert {name: len(split) for name, split in splits.items()} == {
        "train": 1257,
        "validation": 180,
        "test": 360,
    }
    assert len(torch.cat([split.tensors[0] for split in splits.values()]).unique(dim=0)) == 1797
    torch.manual_seed(1)
    assert load(None)["test"].tensors[0].equal(splits["test"].tensors[0])
