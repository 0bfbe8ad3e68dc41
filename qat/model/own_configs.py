"""A prepared model has one `Config`, which takes over from those of its `qat.nn` modules."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from qat.config import Config, Rule, assign_rules, config_fields, with_rule
from qat.errors import QatWarning

# A module's attribute. One that was given no Config asks for nothing, and not for the defaults.
HAS_CONFIG = "_qat_has_config"
# A module that leaves these at their defaults does not contradict a model that sets them.
_OPTIONAL = "input_ranges", "training_inputs", "output_range", "headroom", "outside"


def warn_of_overridden(
    own_configs: Mapping[str, Config], config: Config, modules: Mapping[str, nn.Module]
) -> None:
    """`own_configs` has those of the modules that a model with `config` takes over, by path."""
    rules, defaults = assign_rules(config, modules), _settings(Config(), None)
    for path, own in own_configs.items():
        wanted = _settings(own, assign_rules(own, {"": modules[path]}).get(""))
        given = _settings(config, rules.get(path))
        if path:  # the model's name its own arguments, and not this module's
            given.pop("input_ranges", None)
        changes = [
            f"{key}={value!r}, not {given.get(key)!r}"
            for key, value in wanted.items()
            if value != given.get(key) and not (key in _OPTIONAL and value == defaults.get(key))
        ]
        if changes:
            warnings.warn(
                f"{f'module {path!r}' if path else 'the model'} was made with another Config: "
                f"{'; '.join(changes)}. It now follows the one that qat.prepare was given. Put its "
                "settings there, with a Rule for those of one layer, or leave out its config=.",
                QatWarning,
                stacklevel=2,
            )


def _settings(config: Config, rule: Rule | None) -> dict[str, Any]:
    """What is in force in a module that `rule` matches."""
    settings = config_fields(with_rule(config, rule))
    del settings["rules"]
    of_rule = {key: getattr(rule, key, None) for key in ("output_range", "headroom", "outside")}
    return {**settings, **of_rule, "quantize": rule is None or rule.quantize}
