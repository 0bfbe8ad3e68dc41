"""What to quantize, and how."""

import dataclasses
import fnmatch
import inspect
import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from torch import nn

from qat.errors import QatError, unknown_name
from qat.files import read_yaml, write_yaml
from qat.quantizers.observers import OBSERVERS
from qat.targets import TARGETS

VERSION = 1  # of the YAML form
# Beyond this, `auto` takes a loop whatever that costs in arena, so that the file stops growing.
MOST_UNROLLED_STEPS = 32

_CHOICES: dict[str, Collection[Any]] = {
    "activations": ("int8", "int16"),
    "weights": ("int8", "int4"),
    "target": TARGETS,
    "range_estimator": OBSERVERS,
    "recurrent_lowering": ("auto", "fused", "unrolled", "loop"),
    "fixed_output_ranges": (True, False),
    "allow_float": (True, False),
    "per_channel_dense": (True, False),
    "per_channel_conv": (True, False),
    "quantize": (True, False),
    "outside": (True, False),
}
_LATER = "per_channel_conv", "input_ranges", "output_range", "headroom", "outside"
Range = tuple[float, float]
_WIDEST_RANGE = 3e38  # in float32


class _Checked:
    """Refuses unknown keys, naming the nearest, and values that are not supported."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        known = [each.name for each in dataclasses.fields(cls)]  # type: ignore[arg-type]
        for key in kwargs:
            if key not in known:
                raise unknown_name(f"{cls.__name__} key", key, known)
        return super().__new__(cls)

    def __repr__(self) -> str:
        """`progress.pt` holds a digest of it, so later settings show only where they are used."""
        shown = [
            f"{each.name}={getattr(self, each.name)!r}"
            for each in dataclasses.fields(self)  # type: ignore[arg-type]
            if each.name not in _LATER or getattr(self, each.name) != each.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    def _check_choices(self, optional: bool) -> None:
        for key, value in list(vars(self).items()):
            if key not in _CHOICES or (optional and value is None):
                continue
            choice = value.lower() if isinstance(value, str) else value
            if choice not in tuple(_CHOICES[key]):
                supported = " or ".join(map(repr, _CHOICES[key]))
                raise QatError(f"{key}={value!r} is not supported. Use {supported}.")
            object.__setattr__(self, key, choice)


@dataclass(frozen=True, repr=False)
class Rule(_Checked):
    """Overrides for some modules, and for everything inside them.

    The first rule that matches a module wins. A setting left at None is taken from the `Config`.

    Args:
        match: A glob over module paths, such as "features.*", or a module class.
        quantize: False keeps the modules in float. Exactness ends there.
        activations: As in `Config`.
        weights: As in `Config`.
        per_channel_dense: As in `Config`.
        per_channel_conv: As in `Config`.
        output_range: A fixed `(low, high)` for what the modules return, after any batch norm and
            clamp that are fused with it.
        headroom: A factor of 1 or more, by which each observed range inside them is widened.
        outside: True leaves modules at either end of the model out of the file, and they run as
            written. `match` may then name a method too, or be "" for the model's own `forward`.
            False takes a part of those back in, whatever the order of the rules. See
            docs/programs.md#parts-outside-the-file.

    Raises:
        QatError: A key is unknown, or a value is not supported. `prepare` refuses a rule that
            matches nothing.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> rules = [qat.Rule("2", activations="int16"), qat.Rule(nn.Linear, headroom=1.5)]
        >>> model = qat.prepare(model, config=qat.Config(rules=rules))
    """

    match: str | type[nn.Module]
    _: KW_ONLY
    quantize: bool = True
    activations: str | None = None
    weights: str | None = None
    per_channel_dense: bool | None = None
    per_channel_conv: bool | None = None
    output_range: Range | None = None
    headroom: float | None = None
    outside: bool | None = None

    def __post_init__(self) -> None:
        is_class = isinstance(self.match, type) and issubclass(self.match, nn.Module)
        if not (is_class or isinstance(self.match, str)):
            raise QatError(f"a rule matches a name glob or a module class, not {self.match!r}")
        if self.quantize is None:
            raise QatError("quantize=None is not supported. Use True or False.")
        self._check_choices(optional=True)
        if self.output_range is not None:
            object.__setattr__(self, "output_range", _range("output_range", self.output_range))
        if self.headroom is not None:
            if not 1 <= (factor := _number(self.headroom)) < math.inf:
                raise QatError(f"headroom must be a factor of 1 or more, not {self.headroom!r}")
            object.__setattr__(self, "headroom", factor)


@dataclass(frozen=True, repr=False)
class Config(_Checked):
    """The settings of `prepare`. It is frozen, so use `dataclasses.replace` to vary one.

    Args:
        activations: "int8" or "int16". See docs/accuracy.md#precisions.
        weights: "int8" or "int4".
        target: The runtimes on which the file must equal `eval()`. "reference" is LiteRT's
            reference kernels, "xnnpack" its default interpreter, "micro" TensorFlow Lite Micro, and
            "portable" all of them. "ethos_u" is "portable" in the forms that Arm's Vela compiler
            maps to an NPU. See docs/deployment.md#targets.
        rules: A list of `Rule`, with overrides for some modules.
        per_channel_dense: False gives each Linear one weight scale.
        fixed_output_ranges: False requantizes sigmoid, softmax and their kind to an observed range.
        range_estimator: "ema", "minmax", "percentile", "mse" or "learned". See
            docs/accuracy.md#range-estimators.
        recurrent_lowering: "auto", "fused", "unrolled" or "loop": the form of recurrent layers and
            Python loops in the file. A layer's form is also the arithmetic that is trained. See
            docs/recurrent.md.
        allow_float: True runs ops that have no integer kernel in float. On "xnnpack", it also lets
            some integer layers compute on float tensors, which is faster and still exact.
        training_inputs: The names of the arguments that hold labels. Whatever depends on one stays
            float, and is not exported.
        per_channel_conv: False gives each convolution and batch norm one weight scale, as some NPUs
            need. It costs accuracy, most of all in depthwise layers, so train with it.
        input_ranges: A fixed `(low, high)` for arguments of `forward`, by name. See
            docs/inputs.md#fixed-ranges.

    Raises:
        QatError: A key is unknown, or a value is not supported.

    Example:
        >>> config = qat.Config(weights="int4", input_ranges={"input": (0.0, 1.0)})
        >>> model = qat.prepare(nn.Linear(8, 2), config=config)
    """

    activations: str = "int8"
    weights: str = "int8"
    target: str = "reference"
    rules: Sequence[Rule] = ()
    _: KW_ONLY
    per_channel_dense: bool = True
    fixed_output_ranges: bool = True
    range_estimator: str = "ema"
    recurrent_lowering: str = "auto"
    allow_float: bool = False
    training_inputs: Sequence[str] = ("labels", "target", "targets")
    per_channel_conv: bool = True
    input_ranges: Mapping[str, Range] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        self._check_choices(optional=False)
        for key, kind in ("rules", Rule), ("training_inputs", str):
            value = getattr(self, key)
            items = tuple(value) if isinstance(value, (list, tuple)) else (value,)
            if not all(isinstance(item, kind) for item in items):
                raise QatError(f"{key} must be a list of {kind.__name__}, not {value!r}")
            object.__setattr__(self, key, items)
        given = {} if self.input_ranges is None else self.input_ranges
        if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
            raise QatError(f"input_ranges must map names of arguments to ranges, not {given!r}")
        ranges = {name: _range(f"the range of {name!r}", given[name]) for name in given}
        object.__setattr__(self, "input_ranges", ranges or None)

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> "Config":
        """Read a `Config` from a file with the same fields. Each rule is a mapping with a `match`.

        Args:
            path: The YAML file.

        Returns:
            The `Config`.

        Raises:
            QatError: The file cannot be read, or holds something other than valid settings.

        Example:
            >>> from pathlib import Path
            >>> _ = Path("qat.yaml").write_text("rules: [{match: head, weights: int4}]")
            >>> qat.Config.from_yaml("qat.yaml").rules[0].weights
            'int4'
        """
        return config_from_mapping(read_yaml(path))

    def to_yaml(self, path: str | os.PathLike[str]) -> None:
        """Write the file that `from_yaml` reads back.

        Args:
            path: Where to write.

        Raises:
            QatError: A rule matches by class and not by name, or the path cannot be written.

        Example:
            >>> qat.Config(weights="int4").to_yaml("qat.yaml")
            >>> qat.Config.from_yaml("qat.yaml") == qat.Config(weights="int4")
            True
        """
        if classes := [rule.match for rule in self.rules if not isinstance(rule.match, str)]:
            raise QatError(f"the rule for {classes[0].__name__} cannot be saved. Match by name.")
        write_yaml(path, {"version": VERSION, **config_fields(self)})


def _number(value: Any) -> float:
    """NaN for what is no number. Text counts, since YAML reads 1e-3 as that."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan


def _range(what: str, value: Any) -> Range:
    is_pair = isinstance(value, (list, tuple)) and len(value) == 2
    low, high = map(_number, value) if is_pair else (math.nan, math.nan)
    if not 0 < high - low < _WIDEST_RANGE:
        raise QatError(f"{what} must be two finite numbers, the lower first, not {value!r}")
    if not low <= 0 <= high:
        raise QatError(
            f"{what} must include zero, as every quantized tensor's does. "
            f"Use ({min(low, 0):g}, {max(high, 0):g})."
        )
    return low, high


def config_fields(config: Config) -> dict[str, Any]:
    """The config as dicts and lists. One from an old pickle has the defaults of later settings."""
    return _plain(config)


def _plain(value: Any) -> Any:
    if isinstance(value, (Config, Rule)):
        pairs = ((each.name, getattr(value, each.name)) for each in dataclasses.fields(value))
        return {key: _plain(item) for key, item in pairs if item is not None}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, tuple) else value


def with_rule(config: Config, rule: Rule | None) -> Config:
    """The settings in force inside a module that `rule` matches."""
    keys = "activations", "weights", "per_channel_dense", "per_channel_conv"
    overrides = {key: value for key in keys if (value := getattr(rule, key, None)) is not None}
    return dataclasses.replace(config, **overrides) if overrides else config


def config_from_mapping(fields: Mapping[Any, Any]) -> Config:
    fields = dict(fields)
    if (version := fields.pop("version", VERSION)) not in (VERSION, str(VERSION)):
        raise QatError(f"the config has version {version!r}, and this release reads {VERSION}")
    rules = fields.get("rules") or []
    if not isinstance(rules, list) or not all(isinstance(r, dict) and "match" in r for r in rules):
        raise QatError("rules must be a list of mappings, each with a 'match' key")
    # A child of nn.Sequential is named by a number, which YAML does not read as text.
    rules = [{**r, "match": str(r["match"])} if type(r["match"]) is int else r for r in rules]
    for rule in rules:
        if not isinstance(rule["match"], str):
            raise QatError(f"match was read as {rule['match']!r}, not as text. Put it in quotes.")
    settings = {**_text_keys(fields), "rules": [Rule(**_text_keys(rule)) for rule in rules]}
    return Config(**settings)


def _text_keys(fields: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key): value for key, value in fields.items()}


def assign_rules(config: Config, modules: Mapping[str, nn.Module]) -> dict[str, Rule]:
    """The rule in force in each module, by path. Parents must come before their children."""
    matched: dict[str, set[int]] = {}
    for path, module in modules.items():
        inherited = matched.get(path.rpartition(".")[0], set())
        own = {i for i, rule in enumerate(config.rules) if selects(rule, path, module)}
        matched[path] = inherited | own
    used = set().union(*matched.values())
    for index, rule in enumerate(config.rules):
        if rule.outside is not None and rule == Rule(rule.match, outside=rule.outside):
            matched = {path: found - {index} for path, found in matched.items()}  # it hides none
        if index in used or _methods(rule, modules):
            continue
        if isinstance(rule.match, str):
            hint = unknown_name("module", rule.match, [path for path in modules if path][:200])
            raise QatError(f"the rule for {rule.match!r} matches nothing: {hint}")
        raise QatError(f"the rule for {rule.match.__name__} matches nothing: no module is one")
    return {path: config.rules[min(found)] for path, found in matched.items() if found}


def assign_sides(config: Config, modules: Mapping[str, nn.Module]) -> dict[str, bool]:
    """The modules and methods that rules put outside the file (True) or inside, by path."""
    sides: dict[str, bool] = {}
    for rule in config.rules:
        if rule.outside is not None:
            paths = [path for path, module in modules.items() if selects(rule, path, module)]
            for path in paths or _methods(rule, modules):
                sides.setdefault(path, rule.outside)
    return sides


def _methods(rule: Rule, modules: Mapping[str, nn.Module]) -> list[str]:
    """The paths of those that the rule names. That of a `forward` is its module's."""
    if rule.outside is None or not isinstance(rule.match, str):
        return []
    owners, _, name = rule.match.rpartition(".")
    return [
        path if name == "forward" else f"{path}.{name}".lstrip(".")
        for path, module in modules.items()
        if fnmatch.fnmatchcase(path, owners)
        and inspect.isroutine(getattr(type(module), name, None))
    ]


def selects(rule: Rule, path: str, module: nn.Module) -> bool:
    """Whether the rule names this very module, and not only one around it."""
    if isinstance(rule.match, str):
        return fnmatch.fnmatchcase(path, rule.match)
    return isinstance(module, rule.match)
