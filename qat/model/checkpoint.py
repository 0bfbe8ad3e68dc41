"""The quantizer state as it is stored in a `state_dict`.

Version 2, or 3 if it has `tuned` entries. All are under the model's own prefix:

    _qat.version         int64 []
    _qat.frozen          bool [2]: ranges, batch norm
    _qat.single_path     bool []: whether all the ranges belong to one path through `forward`
    _qat.config          float32 [n]: the bytes of the config in JSON
    _qat.ranges.<name>   float32 [3]: min, max, batches seen
    _qat.learned.<name>  float []: a learned scale
    _qat.tuned.<name>    float32 [n]: whole numbers that `tune` has chosen
    _qat.windows.<name>  float32 [3]: min, max, last batch of training's open window, or zeros

A name is written as the hexadecimal digits of its UTF-8. It holds module paths, and libraries
rewrite those wherever they find them in a key. The config is in float32 so that it survives
averaging checkpoints and casting them to 16 bits. Windows come last, since a copy with no data has
none, and averaging loops pair the entries of two models by position.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.config import Config, config_fields
from qat.core.op import GAIN_LEVELS
from qat.errors import QatError
from qat.model import version_1

PREFIX = "_qat."
VERSION, _TUNED_VERSION = 2, 3
_SHAPES: dict[str, tuple[int, ...] | None] = {
    "ranges": (3,),
    "learned": (),
    "tuned": None,
    "windows": (3,),
}
_HEXADECIMAL = re.compile(r"([0-9A-F]{2})+")


class Stored(NamedTuple):
    ranges: Mapping[str, Tensor]
    learned: Mapping[str, Tensor]
    ranges_frozen: bool
    norm_frozen: bool
    is_single_path: bool = True
    config: Mapping[str, Any] | None = None  # as `describe_config` gives it; version 1 has none
    tuned: Mapping[str, tuple[int, ...]] | None = None
    windows: Mapping[str, Tensor] | None = None


def describe_config(config: Config) -> dict[str, Any]:
    """Plain data, with a rule's module class as its name."""
    return json.loads(json.dumps(config_fields(config), default=lambda kind: f"<{kind.__name__}>"))


def config_changes(stored: Mapping[str, Any], config: Config) -> list[str]:
    """A setting that the checkpoint lacks was added later, and counts as its default."""
    old, new = {**describe_config(Config()), **stored}, describe_config(config)
    changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return [f"{key}={old.get(key)!r}, not {new.get(key)!r}" for key in changed]


def encode(stored: Stored, device: torch.device) -> dict[str, Tensor]:
    """Each entry has memory of its own, or safetensors would drop it as a duplicate."""
    text = json.dumps(stored.config).encode()
    entries = {
        "version": torch.tensor(_TUNED_VERSION if stored.tuned else VERSION, device=device),
        "frozen": torch.tensor([stored.ranges_frozen, stored.norm_frozen], device=device),
        "single_path": torch.tensor(stored.is_single_path, device=device),
        "config": torch.tensor(list(text), dtype=torch.float32, device=device),
    }
    tuned = {n: torch.tensor(x, dtype=torch.float32) for n, x in (stored.tuned or {}).items()}
    parts = stored.ranges, stored.learned, tuned, stored.windows or {}
    for kind, values in zip(_SHAPES, parts, strict=True):
        for name, value in values.items():
            entries[f"{kind}.{name.encode().hex().upper()}"] = value.to(device, copy=True)
    return entries


def decode(entries: Mapping[str, Tensor]) -> Stored:
    """Any version. Numbers are rounded, because averaging checkpoints makes floats of them."""
    version = round(float(_entry(entries, "version", ())))
    if version not in (1, VERSION, _TUNED_VERSION):
        raise QatError(
            f"the checkpoint's quantizer state has version {version}, and this release reads "
            f"versions up to {_TUNED_VERSION}. Upgrade exact-qat."
        )
    headers = {"version", "frozen", *(("single_path", "config") if version > 1 else ())}
    found: dict[str, dict[str, Tensor]] = {kind: {} for kind in _SHAPES}
    for key in entries:
        kind, _, name = key.partition(".")
        if kind in found:
            name = version_1.marked(name) if version == 1 else _decode_name(key, name)
            found[kind][name] = _entry(entries, key, _SHAPES[kind])
        elif key not in headers:
            raise _damaged(key)
    frozen = _entry(entries, "frozen", (2,)).bool().tolist()
    stored = Stored(found["ranges"], found["learned"], *frozen)
    if version == 1:
        return stored
    is_single_path = float(_entry(entries, "single_path", ())) > 0.5
    tuned = {n: tuple(x.flatten().round().int().tolist()) for n, x in found["tuned"].items()}
    if any(not 0 < level <= GAIN_LEVELS for levels in tuned.values() for level in levels):
        raise _damaged("tuned")
    if version == _TUNED_VERSION and not tuned:
        raise QatError(
            "the checkpoint is of a tuned model, but tune's choices are not among its entries. "
            "torch.distributed.checkpoint loads only those that the model already names, so load "
            "the tuned model's whole state_dict first."
        )
    return stored._replace(
        is_single_path=is_single_path,
        config=_decode_config(entries),
        tuned=tuned,
        windows=found["windows"],
    )


def _entry(entries: Mapping[str, Tensor], key: str, shape: tuple[int, ...] | None) -> Tensor:
    if key not in entries:
        raise QatError(f"the checkpoint has quantizer state, but no {PREFIX}{key}")
    value = entries[key]
    if not (isinstance(value, Tensor) and shape in (None, value.shape) and value.isfinite().all()):
        raise _damaged(key)
    return value


def _decode_name(key: str, digits: str) -> str:
    if not _HEXADECIMAL.fullmatch(digits):
        raise _damaged(key)
    return bytes.fromhex(digits).decode(errors="replace")


def _decode_config(entries: Mapping[str, Tensor]) -> dict[str, Any]:
    try:
        config = json.loads(bytes(_entry(entries, "config", None).float().round().int().tolist()))
    except (RecursionError, TypeError, ValueError):
        config = None
    if not isinstance(config, dict):
        raise _damaged("config")
    return config


def _damaged(key: str) -> QatError:
    return QatError(
        f"the checkpoint's entry {PREFIX + key!r} is damaged, or is a mixture of checkpoints of "
        "differently prepared models"
    )
