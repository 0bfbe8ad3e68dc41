"""Which traced calls apply an attention mask or bias.

Values cannot tell, since the traced batch may have no padding. A sum applies one if it leads to a
softmax, and one of its terms comes from the arguments through no layer.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from qat.core.masks import Intent
from qat.core.op import Call, Movement
from qat.graph.mask_functions import can_follow
from qat.graph.trace import Masking, Trace, TraceNode
from qat.graph.trace import ancestors as data_ancestors

NodeOf = Callable[[Tensor], TraceNode | None]


class _Wide(Masking):
    """It holds only if the call leads to a softmax."""


class _Following(_Wide):
    """It holds only if the call's operand is masked, too."""


_KINDS = {Intent.PLAIN: Masking, Intent.WIDE: _Wide, Intent.FOLLOWING: _Following}


def makes_mask(call: Call, node_of: NodeOf) -> bool:
    """Whether a call that is spelled as masking is making a mask, or anything else."""
    if call.op.only_masks:
        return call.op.mask_operand(call, _origins(call, node_of)) is None
    return call.op.is_mask and not node_of(call.operands[0])


def has_computed_weights(call: Call, node_of: NodeOf) -> bool:
    """Whether a call has data as its weights, or a layer's result as its mask."""
    if any(node_of(parameter) for parameter in call.parameters if parameter is not None):
        return True
    mask = call.settings.mask if call.op.is_mask else None
    if not (isinstance(mask, Tensor) and mask.is_floating_point()):
        return False
    return any(node.op and node.op.has_weights for node in ancestors([node_of(mask)]))


def masking_of(call: Call, known: dict[Tensor, TraceNode], node_of: NodeOf) -> Masking | None:
    """As far as the call itself tells. `settle_masks` has the last word."""
    if call.op.is_mask:
        return _masking(Masking, call, None, node_of(call.settings.mask))
    if (found := call.op.mask_operand(call, _origins(call, known.get))) is None:
        return None
    position, intent = found
    is_term = position in call.op.mask_terms
    call = call.op.with_mask(call, position)
    mask = call.settings.mask
    source = node_of(mask) if isinstance(mask, Tensor) else None
    if source and source.is_plain and not source.is_huge and is_term:
        return None  # it is data, unless the sum leads to a softmax
    return _masking(_KINDS[intent], call, position, source)


def _origins(call: Call, node_of: NodeOf) -> list[bool | None]:
    return [node.from_integers if node else None for node in map(node_of, call.operands)]


def _masking(
    kind: type[Masking], call: Call, position: int | None, source: TraceNode | None
) -> Masking:
    return kind(call.op, call.op.static_settings(call.settings), position, source)


def ancestors(
    nodes: Iterable[TraceNode | None], ends: Container[TraceNode] = ()
) -> list[TraceNode]:
    """The nodes and all that they are computed from, masks included, in the trace's order.

    The search goes no further than any of `ends`.
    """
    found, pending = set(), [node for node in nodes if node]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [] if node in ends else _all_sources(node)
    return sorted(found, key=lambda node: node.position)


def is_decision(node: TraceNode) -> bool:
    """Whether it gives indices or truth values that an operator of the file finds."""
    return node.is_integer and node.op is not None and not isinstance(node.op, Movement)


def with_decisions(live: list[TraceNode]) -> list[TraceNode]:
    """Also what decides a mask by data, which the file must compute as `eval()` does."""
    while True:
        known = set(live)
        masks = [node.masking.source for node in live if node.masking]
        decided = {node for node in known if is_decision(node)}
        found = [
            node
            for node in ancestors(masks, decided)
            if is_decision(node) and node not in known and _reads_data(node, known)
        ]
        if not found:
            return live
        live = data_ancestors(ancestors([*live, *found]), [*live, *found])


def _reads_data(decision: TraceNode, live: set[TraceNode]) -> bool:
    assert decision.op is not None
    return decision.op.has_indices or any(
        not can_follow(node.name) or (node in live and not node.is_integer)
        for node in ancestors([decision])
        if not node.is_input
    )


def _all_sources(node: TraceNode) -> list[TraceNode]:
    return node.sources + ([node.masking.source] if node.masking and node.masking.source else [])


def settle_masks(trace: Trace) -> Trace:
    """The trace with each call that applies a mask marked as one, and no other."""
    live = [node for node in ancestors(trace.outputs.values()) if not node.is_loss]
    ends = {node for node in trace.outputs.values() if node and not node.is_loss}
    ends = ends or set(live).difference(*map(_all_sources, live))  # there are only losses
    terms = _mask_terms(live)
    leading = _leading_to_softmax(live, ends, terms)
    terms = {node: position for node, position in terms.items() if node in leading}
    terms = _without_data(live, ends, terms)
    leading = _leading_to_softmax(live, ends, terms)

    new: dict[TraceNode, TraceNode] = {}
    for node in trace.nodes:
        masking, operands = node.masking, list(node.operands)
        if node in terms and node in leading:
            masking, operands[terms[node]] = _masking_by(node, terms[node]), "constant"
        elif isinstance(masking, _Wide):
            follows = any(_blocks_scores(new[source]) for source in node.sources)
            if node not in leading or (isinstance(masking, _Following) and not follows):
                masking = None
        if masking and masking.source:
            masking = masking._replace(source=new[masking.source])
        renewed = tuple(new[x] if isinstance(x, TraceNode) else x for x in operands)
        new[node] = replace(node, operands=renewed, masking=masking and Masking(*masking))
    return replace(
        trace,
        nodes=list(new.values()),
        outputs={name: node and new[node] for name, node in trace.outputs.items()},
        visits={
            path: replace(visit, arguments={n: new[node] for n, node in visit.arguments.items()})
            for path, visit in trace.visits.items()
        },
        escapes=[({new[node] for node in nodes}, error) for nodes, error in trace.escapes],
    )


def _mask_terms(live: list[TraceNode]) -> dict[TraceNode, int]:
    """The sums with a term that a file could compute as a mask, and that term's position."""
    followable, terms = set[TraceNode](), {}
    for node in live:
        is_followed = can_follow(node.name) and followable.issuperset(_all_sources(node))
        if node.is_input or is_followed or is_decision(node):
            followable.add(node)
        if node.op is None or node.masking or len(node.sources) != 2:
            continue
        found = [i for i in node.op.mask_terms if node.sources[i] in followable]
        if node in followable:  # then the scores are an argument too
            found = [i for i in found if _is_plainly_mask(node.sources[i])]
        if len(found) == 1:
            terms[node] = found[0]
    return terms


def _is_plainly_mask(term: TraceNode) -> bool:
    """Whether it is made with a huge number, or with an op that data cannot take."""
    for node in ancestors([term]):
        if node.is_integer or node.fallbacks or (node.op is None and not node.is_input):
            return True
        if type(node.masking) is Masking or (node.op and node.op.is_huge(node.settings)):
            return True
    return False


def _blocks_scores(node: TraceNode) -> bool:
    return node.masking is not None and node.masking.op.blocks_scores


def _data_sources(node: TraceNode, terms: dict[TraceNode, int]) -> list[TraceNode]:
    return [node.sources[1 - terms[node]]] if node in terms else node.sources


def _leading_to_softmax(
    live: list[TraceNode], ends: set[TraceNode], terms: dict[TraceNode, int]
) -> set[TraceNode]:
    """The nodes that only a softmax reads, perhaps after further masks."""
    verdicts, leading = defaultdict[TraceNode, list[bool]](list), set()
    for node in reversed(live):
        if verdicts[node] and all(verdicts[node]) and node not in ends:
            leading.add(node)
        if _blocks_scores(node) or node in terms:
            takes = node in leading
        else:
            takes = node.op is not None and node.op.takes_masked_scores
        for source in _all_sources(node):
            verdicts[source].append(takes and source in _data_sources(node, terms))
    return leading


def _without_data(
    live: list[TraceNode], ends: set[TraceNode], terms: dict[TraceNode, int]
) -> dict[TraceNode, int]:
    """A term is data if the layers read its argument too, as they do a skip connection's."""
    data = set(ends)
    for node in reversed(live):
        data.update(_data_sources(node, terms) if node in data else ())

    def is_mask(term: TraceNode) -> bool:
        shared = any(node in data and not node.is_integer for node in ancestors([term]))
        return not shared or _is_plainly_mask(term)

    return {node: i for node, i in terms.items() if is_mask(node.sources[i])}


def _masking_by(node: TraceNode, position: int) -> Masking:
    assert node.op is not None
    likes = tuple(torch.empty(shape, device="meta") for shape in node.operand_shapes)
    call = node.op.with_mask(Call(node.op, likes, node.settings), position)
    return _masking(Masking, call, position, node.sources[position])
