"""Autocast that `forward` turns on by itself, which the integer ops must not see."""

from collections.abc import Callable
from typing import Any

import torch


def is_autocast_on(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def without_autocast(device_type: str, function: Callable[..., Any], *args: Any) -> Any:
    with torch.autocast(device_type, enabled=False):
        return function(*args)
