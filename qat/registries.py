"""Ops, targets and observers register themselves, so a new one is a new file and nothing else."""

import importlib
import pkgutil
from typing import TypeVar

Key = TypeVar("Key")
Entry = TypeVar("Entry")


def register_once(registry: dict[Key, Entry], key: Key, entry: Entry) -> Entry:
    if key in registry:
        raise ValueError(f"{key!r} is already registered")
    registry[key] = entry
    return entry


def import_submodules(package: str) -> None:
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
