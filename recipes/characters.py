"""A text as characters to predict. The last tenth is held out, half for validation."""

from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from qat import QatError

_SOURCE = "https://github.com/karpathy/char-rnn (data/tinyshakespeare/input.txt)"
_NAMES = "tinyshakespeare.txt", "input.txt"


def load(folder: Path | None, length: int = 64) -> dict[str, TensorDataset]:
    """Tokens are ASCII codes, so the file needs no vocabulary beside it."""
    if folder is None:
        raise QatError(f"this recipe needs --data, the folder with the text from {_SOURCE}")
    path = next((folder / name for name in _NAMES if (folder / name).is_file()), None)
    if path is None:
        raise QatError(f"{folder} holds neither {' nor '.join(_NAMES)}. Get it from {_SOURCE}")
    try:
        codes = torch.tensor(list(path.read_text(encoding="utf-8-sig").encode("ascii")))
    except UnicodeError as error:
        raise QatError(f"{path} must hold ASCII text: {error}") from error
    held_out = len(codes) // 20
    if not 0 < length < held_out:
        raise QatError(f"{path} is too short for pieces of {length} characters")
    parts = codes.split([len(codes) - 2 * held_out, held_out, held_out])
    pieces = [part.unfold(0, length + 1, length) for part in parts]
    return {
        split: TensorDataset(each[:, :-1], each[:, 1:])
        for split, each in zip(("train", "validation", "test"), pieces, strict=True)
    }
