"""Names for tensors in the file and for ranges in checkpoints. Neither depends on spelling.

Checkpoints hold the range names, so a change here needs a new state version and a migration.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from qat.kernels.fake_quant import UNBOUNDED
from qat.ops.base import Layer, Movement
from qat.ops.recurrent.cell import Cell
from qat.ops.recurrent.layer import Recurrent
from qat.plan.recording import Event


class Names(NamedTuple):
    tensor: str
    range: str


def name_events(events: list[Event], modules: Mapping[str, nn.Module]) -> dict[Event, Names]:
    """A range is named `<op> after <the latest layer with weights, or input, before it>`.

    Events that this does not tell apart are numbered, unless they are turns of one loop: the same
    call stack and settings, and the same code upstream. So a loop has as many ranges at any length.
    """
    names: dict[Event, Names] = {}
    code_bits: dict[Any, int] = {}
    upstream: dict[Event, int] = {}  # a bit for each piece of code that leads to the event
    latest: dict[Event, tuple[int, str]] = {}
    variants: dict[str, dict[tuple[int, int], int]] = defaultdict(dict)

    for position, event in enumerate(events):
        name = _tensor_name(event, modules)
        settings = () if isinstance(event.op, Movement) else event.settings  # not the t of x[t]
        own = code_bits.setdefault((name, event.path, event.stack, settings), 1 << len(code_bits))
        # A recurrent layer has the same names whether or not it is given its states.
        sources = event.sources[:1] if isinstance(event.op, Recurrent) else event.sources
        before = 0
        for source in sources:
            before |= upstream[source]
        upstream[event] = before | own

        previous = max((latest[source] for source in sources), default=(position, name))
        latest[event] = (position, name) if event.op and event.op.has_weights else previous
        stem = f"input {name}" if event.is_input else f"{name} after {previous[1]}"
        number = variants[stem].setdefault((own, before), len(variants[stem]))
        names[event] = Names(name, f"{stem} #{number + 1}" if number else stem)
    return names


def with_fusions(range_name: str, layer: Layer | None) -> str:
    """The same op has another range once a batch norm or a clamp is part of it."""
    if layer is not None and layer.norm_eps is not None:
        range_name += " normalized"
    if layer is not None and layer.bounds != UNBOUNDED:
        range_name += f" within {layer.bounds[0]:g} to {layer.bounds[1]:g}"
    return range_name


def _tensor_name(event: Event, modules: Mapping[str, nn.Module]) -> str:
    if event.op is None:
        return event.name
    if isinstance(event.op, Recurrent):
        return ".".join(filter(None, (event.path, Cell(*event.settings).label))) or event.op.name
    if event.op.has_weights:
        owner, attribute = event.parameters[0] or ("", "")
        return (owner if attribute else event.path) or event.op.name
    # `nn.ReLU` and its kind are spellings, so their ops belong to the module that holds them.
    module = modules[event.path]
    is_spelling = type(module).__module__.startswith(("torch.nn.", "qat.nn"))
    path = event.path.rpartition(".")[0] if is_spelling else event.path
    return f"{path}/{event.op.name}" if path else event.op.name
