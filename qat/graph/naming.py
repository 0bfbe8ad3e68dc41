"""Names for the tensors of a trace, in the file and in checkpoints.

They come from the trace alone, so neither spelling, fusion nor lowering changes them. Checkpoints
hold the range names, so a change here needs a new version and a migration.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from qat.core.op import Movement
from qat.graph.trace import COMPUTED, TraceNode

_PART = ": "


class Names(NamedTuple):
    layer: str
    range: str


def name_nodes(
    nodes: Sequence[TraceNode], modules: Mapping[str, nn.Module], version: int = 2
) -> dict[TraceNode, Names]:
    """A range is named `<op> after <the latest layer with weights, or input, before it>`.

    An op with a `range_suffix` is named after its operand instead, as `<operand's name> | <op>`.
    Nodes that this does not tell apart are numbered, unless they are turns of one loop: the same
    call stack, settings and weights, and the same code upstream. So a loop over time has as many
    ranges at any length. Version 1 had no suffixes, and took no notice of the weights.
    """
    names: dict[TraceNode, Names] = {}
    code_bits: dict[Any, int] = {}
    upstream: dict[TraceNode, int] = {}  # a bit for each piece of code that leads to the node
    latest: dict[TraceNode, tuple[int, str]] = {}
    variants: dict[str, dict[tuple[int, int], int]] = defaultdict(dict)
    over_time = _made_from_steps(nodes)

    for position, node in enumerate(nodes):
        name, op = _layer_name(node, modules), node.op
        settings = None if isinstance(op, Movement) else node.settings  # not the t of x[t]
        constants = node.constants[:1] if node in over_time else node.constants
        code = name, node.path, node.stack, settings, constants if version > 1 else ()
        own = code_bits.setdefault(code, 1 << len(code_bits))
        # A layer has the same names whether or not it is given its states.
        sources = node.sources[:1] if op and op.is_stateful else node.sources
        before = 0
        for source in sources:
            before |= upstream[source]
        upstream[node] = before | own

        previous = max((latest[source] for source in sources), default=(position, name))
        latest[node] = (position, name) if op and op.has_weights else previous
        if op and version > 1 and (suffix := op.range_suffix(node.settings)) is not None:
            stem = f"{names[sources[0]].range} | {name}{suffix}"
        else:
            stem = f"input {name}" if node.is_input else f"{name} after {previous[1]}"
        number = variants[stem].setdefault((own, before), len(variants[stem]))
        names[node] = Names(name, f"{stem} #{number + 1}" if number else stem)
    return names


def _made_from_steps(nodes: Sequence[TraceNode]) -> set[TraceNode]:
    """What follows from code that takes one slice of the data after another, such as `x[t]`."""
    slices: dict[Any, set[Any]] = defaultdict(set)
    for node in nodes:
        if isinstance(node.op, Movement):
            slices[node.stack].add(node.settings)
    found: set[TraceNode] = set()
    for node in nodes:
        if len(slices.get(node.stack, ())) > 1 or not found.isdisjoint(node.sources):
            found.add(node)
    return found


def part_name(owner: str, part: str) -> str:
    """The range of a tensor that the trace does not show, such as an LSTM's cell."""
    return f"{owner}{_PART}{part}"


def split_part_name(name: str) -> tuple[str, str]:
    owner, _, part = name.rpartition(_PART)
    return owner, part


def _layer_name(node: TraceNode, modules: Mapping[str, nn.Module]) -> str:
    if node.op is None:
        return node.name
    if (label := node.op.label(node.settings)) is not None:
        return ".".join(filter(None, (node.path, label))) or node.op.name
    if node.op.has_weights:
        owner, attribute = node.parameters[0] or COMPUTED
        return (owner if attribute else node.path) or node.op.name
    # `nn.ReLU` and its kind are spellings, so their ops belong to the module that holds them.
    module = modules[node.path]
    is_spelling = type(module).__module__.startswith(("torch.nn.", "qat.nn"))
    path = node.path.rpartition(".")[0] if is_spelling else node.path
    return f"{path}/{node.op.name}" if path else node.op.name
