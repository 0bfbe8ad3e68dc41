"""The 8x8 handwritten digits that ship with scikit-learn (UCI; E. Alpaydin and C. Kaynak)."""

from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from qat import QatError


def load(folder: Path | None) -> dict[str, TensorDataset]:
    if folder is not None:
        raise QatError("the digits come with scikit-learn, so leave out --data")
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target, dtype=torch.int64)
    # The split has its own seed, so that the recipe's does not move the test set.
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    parts = {"test": order[:360], "validation": order[360:540], "train": order[540:]}
    return {name: TensorDataset(images[part], labels[part]) for name, part in parts.items()}
