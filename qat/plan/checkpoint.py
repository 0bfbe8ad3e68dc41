"""The quantizer state as it is stored in a `state_dict`.

Version 1, all under the model's own prefix:

    _qat.version        int64 []
    _qat.frozen         bool [2]: ranges, batch norm
    _qat.ranges.<name>  float32 [3]: low, high, batches seen
    _qat.learned.<name> float []: a learned step, as in `learning.py`
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qat.errors import QatError

PREFIX = "_qat."
VERSION = 1
_RANGES, _LEARNED = "ranges.", "learned."


class Stored(NamedTuple):
    ranges: dict[str, Tensor]
    ranges_frozen: bool = False
    norm_frozen: bool = False
    learned: Mapping[str, Tensor] = {}


def encode(stored: Stored) -> dict[str, Tensor]:
    return {
        "version": torch.tensor(VERSION, device="cpu"),
        "frozen": torch.tensor([stored.ranges_frozen, stored.norm_frozen], device="cpu"),
        **{_RANGES + name: row for name, row in stored.ranges.items()},
        **{_LEARNED + name: value for name, value in stored.learned.items()},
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
    ranges, learned = {}, {}
    for key, value in entries.items():
        if key.startswith(_RANGES) and value.shape == (3,) and value.isfinite().all():
            ranges[key.removeprefix(_RANGES)] = value
        elif key.startswith(_LEARNED) and value.shape == () and value.isfinite():
            learned[key.removeprefix(_LEARNED)] = value
        elif key != "version" and not (key == "frozen" and value.shape == (2,)):
            raise QatError(f"the checkpoint's entry {PREFIX + key!r} is damaged")
    ranges_frozen, norm_frozen = entries["frozen"].bool().tolist()
    return Stored(ranges, ranges_frozen, norm_frozen, learned)
