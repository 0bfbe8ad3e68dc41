"""Recipe files: what `qat run` trains, on which data, and for how long."""

import contextlib
import dataclasses
import importlib
import importlib.resources
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qat.config import Config, config_from_mapping
from qat.errors import QatError, unknown_name
from qat.files import parse_yaml, read_yaml

VERSION = 1
_TASKS = "classification", "language_model"


@dataclass(frozen=True)
class FloatPhase:
    epochs: int = 10
    lr: float = 3e-3
    weight_decay: float = 1e-2
    clip_norm: float = 0  # of the gradient; zero for no clipping


@dataclass(frozen=True)
class QatPhase(FloatPhase):
    epochs: int = 3
    lr: float = 3e-4
    freeze_epochs: int = 1  # the last ones, with ranges and batch norm frozen
    delay_epochs: int = 0  # the first ones, which observe ranges and do not round
    distillation: float = 0  # the share of the loss that compares with the float model
    temperature: float = 2
    # `progress.pt` holds a digest of the recipe, in which these count only if it tunes.
    tune: bool = field(default=False, repr=False)  # start from `tune`, and not from `calibrate`
    tune_snr_db: float = field(default=0, repr=False)  # zero keeps every type


@dataclass(frozen=True)
class Recipe:
    model: str = ""
    data: str = ""
    model_args: dict[str, Any] = field(default_factory=dict)
    data_args: dict[str, Any] = field(default_factory=dict)
    task: str = "classification"
    streaming: bool = False
    internal_states: bool = field(default=False, repr=False)  # no part of a run's digest
    description: str = ""
    version: int = VERSION
    seed: int = 0
    batch_size: int = 64
    device: str = "auto"
    float: FloatPhase = FloatPhase()
    qat: QatPhase = QatPhase()
    quantization: Config = field(default_factory=Config)


def _built_in_folder() -> Path:
    return Path(str(importlib.resources.files("qat_recipes")))


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_built_in_folder().glob("*.yaml"))}


def find_recipe(name: str) -> Path:
    """A built-in recipe's file, or the user's own."""
    built_in = built_in_recipes()
    if name in built_in:
        return built_in[name]
    if not Path(name).suffix and not Path(name).exists():
        raise unknown_name("recipe", name, built_in)
    return Path(name)


def load_recipe(path: Path, overrides: Iterable[str] = ()) -> Recipe:
    """Read a recipe, and apply overrides such as `qat.epochs=5`."""
    fields = read_yaml(path)
    for override in overrides:
        _apply(fields, override)
    if (version := _convert(int, fields.get("version", VERSION), "version")) != VERSION:
        raise QatError(f"{path} has version {version!r}, and this release reads {VERSION}")
    recipe = _build(Recipe, fields, "")
    recipe = dataclasses.replace(recipe, task=recipe.task.lower())
    for key in "model", "data":
        if not getattr(recipe, key):
            raise QatError(f"{path} names no {key}. Add a line such as '{key}: my_module:name'.")
    if recipe.task not in _TASKS:
        raise unknown_name("task", recipe.task, _TASKS)
    if recipe.batch_size < 1:
        raise QatError("batch_size must be at least 1")
    if recipe.qat.delay_epochs and recipe.qat.delay_epochs >= recipe.qat.epochs:
        raise QatError("qat.delay_epochs must be less than qat.epochs, or no epoch would round")
    if recipe.qat.distillation > 1 or not recipe.qat.temperature:
        raise QatError("qat.distillation must be from 0 to 1, and qat.temperature above 0")
    if recipe.qat.tune_snr_db and not recipe.qat.tune:
        raise QatError("qat.tune_snr_db needs qat.tune: true")
    if recipe.seed >= 2**64:
        raise QatError("seed must be less than 2**64")
    return recipe


def _apply(fields: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise QatError(f"{override!r} is not of the form key=value")
    *parents, last = key.split(".")
    for parent in parents:
        if not isinstance(fields.get(parent), (dict, type(None))):
            raise QatError(f"cannot set {key}: {parent} has no keys of its own")
        fields[parent] = dict(fields.get(parent) or {})  # a copy, since YAML aliases share it
        fields = fields[parent]
    fields[last] = parse_yaml(text, f"the value of {key}")


def _build(kind: Any, fields: dict[str, Any], prefix: str) -> Any:
    types = {field.name: field.type for field in dataclasses.fields(kind)}
    for key in fields:
        if key not in types:
            raise unknown_name("recipe key", f"{prefix}{key}", _every_key(Recipe))
    return kind(**{key: _convert(types[key], value, prefix + key) for key, value in fields.items()})


def _every_key(kind: Any, prefix: str = "") -> list[str]:
    keys = []
    for member in dataclasses.fields(kind):
        keys.append(prefix + member.name)
        if dataclasses.is_dataclass(member.type):
            keys += _every_key(member.type, f"{prefix}{member.name}.")
    return keys


def _convert(kind: Any, value: Any, key: str) -> Any:
    if kind is str:
        if not isinstance(value, (str, type(None))):
            raise QatError(f"{key} must be text, not {value!r}")
        return value or ""
    if kind is bool:
        if not isinstance(value, bool):
            raise QatError(f"{key} must be true or false, not {value!r}")
        return value
    if kind in (int, float):
        if isinstance(value, str):  # a number in quotes
            with contextlib.suppress(ValueError):
                value = kind(value)
        if type(value) not in (int, kind) or not 0 <= value < math.inf:
            expected = "a whole number" if kind is int else "a number"
            raise QatError(f"{key} must be {expected}, zero or more, not {value!r}")
        return value
    if not isinstance(value, (dict, type(None))):
        raise QatError(f"{key} must hold keys and values, not {value!r}")
    if kind is Config:
        return config_from_mapping(value or {})
    return _build(kind, value or {}, f"{key}.") if dataclasses.is_dataclass(kind) else value or {}


def import_callable(path: str, folder: Path) -> Callable[..., Any]:
    """The object at `package.module:name`, looking beside the recipe first, as for a script.

    The working directory comes last. The built-in recipes' modules are found by package only.
    """
    module_name, _, name = path.rpartition(":" if ":" in path else ".")
    if not module_name or module_name.startswith(".") or {"/", "\\"} & set(module_name):
        raise QatError(f"{path!r} is not an import path. Write it as my_module:name.")
    if folder != _built_in_folder() and str(folder.resolve()) not in sys.path:
        sys.path.insert(0, str(folder.resolve()))
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise QatError(f"cannot import {path!r}: {error}") from error
    if not callable(getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if callable(value)]
        raise unknown_name(f"name in {module_name}:", name, known)
    return getattr(module, name)
