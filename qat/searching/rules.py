"""From a choice of modules to a `Config` that gives just those other types."""

import glob
from collections.abc import Collection, Mapping
from dataclasses import replace

from torch import nn

from qat.config import Config, Rule, assign_rules, selects


def with_types(
    base: Config, modules: Mapping[str, nn.Module], narrow: Collection[str], wide: Collection[str]
) -> Config:
    """`base`, with int4 weights in the `narrow` modules and int16 activations in the `wide` ones.

    A rule reaches all that lies inside its module, so those inside come first. Rules by class
    become rules by name, which YAML can hold.
    """
    in_force = assign_rules(base, modules)
    given = [replace(rule, match=match) for rule in base.rules for match in _globs(rule, modules)]
    rules: dict[str, Rule] = {}
    ends: dict[str, Rule] = {}  # what the new rules so far make of each module
    for path, module in modules.items():
        own, is_chosen = in_force.get(path, Rule("")), path in narrow or path in wide
        output_range = own.output_range if selects(own, path, module) else None
        wanted = replace(own, match="", output_range=output_range)
        wanted = replace(wanted, weights="int4") if path in narrow else wanted
        wanted = replace(wanted, activations="int16") if path in wide else wanted
        inherited = ends.get(path.rpartition(".")[0])
        if is_chosen or inherited not in (None, wanted) or (inherited and output_range):
            rules[path] = replace(wanted, match=glob.escape(path))
        if is_chosen or inherited is not None:
            ends[path] = wanted
    inner_first = sorted(rules, key=lambda path: -path.count(".") - bool(path))
    return replace(base, rules=[*map(rules.__getitem__, inner_first), *given])


def _globs(rule: Rule, modules: Mapping[str, nn.Module]) -> list[str]:
    if isinstance(rule.match, str):
        return [rule.match]
    return [glob.escape(path) for path, module in modules.items() if isinstance(module, rule.match)]
