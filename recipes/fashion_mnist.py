"""Fashion-MNIST (Zalando Research, MIT licence). The last twelfth of `train` is for validation."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from qat import QatError

_SOURCE = "https://github.com/zalandoresearch/fashion-mnist"


def load(folder: Path | None, limit: int = 0) -> dict[str, TensorDataset]:
    """`folder` holds the four `idx.gz` files. A `limit` keeps only that many training images."""
    if folder is None:
        raise QatError(f"this recipe needs --data, the folder with the idx.gz files from {_SOURCE}")
    images, labels = _split(folder, "train")
    cut = len(images) - len(images) // 12
    return {
        "train": TensorDataset(images[:cut][: limit or None], labels[:cut][: limit or None]),
        "validation": TensorDataset(images[cut:], labels[cut:]),
        "test": TensorDataset(*_split(folder, "t10k")),
    }


def _split(folder: Path, name: str) -> tuple[Tensor, Tensor]:
    images, labels = _read(folder, f"{name}-images", 3), _read(folder, f"{name}-labels", 1)
    if len(images) != len(labels):
        raise QatError(f"{folder} has {len(images)} {name} images, and {len(labels)} labels")
    return images[:, None] / 255, labels.long()


def _read(folder: Path, stem: str, rank: int) -> Tensor:
    path = folder / f"{stem}-idx{rank}-ubyte.gz"
    try:
        content = gzip.decompress(path.read_bytes())
    except (OSError, EOFError, zlib.error) as error:
        raise QatError(f"cannot read {path} ({error}). Get it from {_SOURCE}") from error
    header = struct.Struct(f">{1 + rank}I")
    kind, *shape = header.unpack(content[: header.size].ljust(header.size))
    if kind != 0x800 + rank or not 0 < math.prod(shape) == len(content) - header.size:
        raise QatError(f"{path} is not a whole IDX file of bytes with {rank} axes")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header.size).view(shape)
