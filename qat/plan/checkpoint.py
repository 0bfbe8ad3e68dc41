"""The quantizer state as it is stored in a `state_dict`.

Version 1, all under the model's own prefix:

    _qat.version        int64 []
    _qat.frozen         bool [2]: ranges, batch norm
    _qat.ranges.<name>  float32 [3]: low, high, batches seen
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qat.errors import QatError

PREFIX = "_qat."
VERSION = 1
_RANGES = "ranges."


class Stored(NamedTuple):
    ranges: dict[str, Tensor]
    ranges_frozen: bool = False
    norm_frozen: bool = False


def encode(stored: Stored) -> dict[str, Tensor]:
    return {
        "version": torch.tensor(VERSION, device="cpu"),
        "frozen": torch.tensor([stored.ranges_frozen, stored.norm_frozen], device="cpu"),
        **{_RANGES + name: row for name, row in stored.ranges.items()},
    }


def decode(entries: Mapping[str, Tensor]) -> Stored:
    for key in "version", "frozen":
        if key not in entries:
            raise QatError(f"the checkpoint has quantizer state, but no {PREFIX}{key}")
    # Rounded, because averaging checkpoints turns every entry into a float.
    if (version := round(float(entries["version"]))) != VERSION:
        raise QatError(
            f"the checkpoint's quantizer state has version {version}, and this release reads "
            f"version {VERSION}. Upgrade exact-qat."
        )
    ranges = {}
    for key, value in entries.items():
        if key.startswith(_RANGES) and value.shape == (3,) and value.isfinite().all():
            ranges[key.removeprefix(_RANGES)] = value
        elif key != "version" and not (key == "frozen" and value.shape == (2,)):
            raise QatError(f"the checkpoint's entry {PREFIX + key!r} is damaged")
    return Stored(ranges, *entries["frozen"].bool().tolist())
