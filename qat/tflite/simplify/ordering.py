"""Orders the nodes for the least peak of memory, by a beam search over the sets that have run.

The search is exact while the beam holds all such sets, as it does for a few parallel branches.
"""

import heapq
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from qat.tflite.graph import Graph, Node, Tensor
from qat.tflite.simplify.memory import Memory, arena_bytes, inner_bytes

_MOST_STEPS = 2**13  # nodes times the beam's width
_WIDEST_BEAM = 64
_MOST_CHOICES = 12  # of the nodes that are ready


class _Partial(NamedTuple):
    """The start of an order. Nodes are numbers, and a set of them is the bits of an int."""

    peak: int
    alive: int  # bytes
    done: int
    ready: tuple[int, ...]
    trail: tuple[Any, ...]  # the latest node and the trail before it


def order_for_memory(graph: Graph, variables: Collection[Tensor] = ()) -> None:
    """The order stays unless another is better."""
    peak = Memory(graph, variables).peak
    needs = (sum(map(arena_bytes, {*node.inputs, *node.outputs})) for node in graph.nodes)
    if peak > max(needs, default=0) and (order := _Search(graph, variables).below(peak)):
        graph.nodes = [graph.nodes[number] for number in order]


class _Search:
    def __init__(self, graph: Graph, variables: Collection[Tensor]) -> None:
        resident = [t for t in graph.inputs.values() if t not in variables]
        kept = {t for t in graph.outputs.values() if t not in variables}
        users: dict[Tensor, int] = {}
        for number, node in enumerate(graph.nodes):
            for tensor in *node.inputs, *node.outputs:
                users[tensor] = users.get(tensor, 0) | 1 << number
        self.start = sum(arena_bytes(tensor) for tensor in resident if tensor in users)
        # For each node's tensors: bytes, users, and whether it is there at the start and the end.
        self.tensors = [
            [
                (size, users[t], t in resident, t in kept)
                for t in dict.fromkeys([*node.inputs, *node.outputs])
                if (size := arena_bytes(t))
            ]
            for node in graph.nodes
        ]
        self.inner = list(map(inner_bytes, graph.nodes))
        earlier = _dependencies(graph.nodes)
        self.needs = [sum(1 << number for number in each) for each in earlier]
        self.later: list[list[int]] = [[] for _ in earlier]
        for number, each in enumerate(earlier):
            for other in each:
                self.later[other].append(number)

    def below(self, limit: int) -> list[int]:
        """An order whose peak is under `limit`, or none."""
        width = max(2, min(_WIDEST_BEAM, _MOST_STEPS // len(self.needs)))
        ready = tuple(number for number, needs in enumerate(self.needs) if not needs)
        beam = [_Partial(0, self.start, 0, ready, ())]
        for _ in self.needs:
            best: dict[int, _Partial] = {}
            for each in (new for partial in beam for new in self._continued(partial, limit)):
                if each.done not in best or each.peak < best[each.done].peak:
                    best[each.done] = each
            # Half follow the given order, since what saves memory now may lead nowhere.
            by_order = heapq.nsmallest(width // 2, best.values(), key=lambda each: each.done)
            rest = (each for each in best.values() if each.done > by_order[-1].done)
            beam = by_order + heapq.nsmallest(width // 2, rest, key=lambda each: each[:3])
        return _unwound(beam[0].trail) if beam else []

    def _continued(self, partial: _Partial, limit: int) -> Iterator[_Partial]:
        half = _MOST_CHOICES // 2
        for number in dict.fromkeys(partial.ready[:half] + partial.ready[-half:]):
            done, added, freed = partial.done | 1 << number, 0, 0
            for size, users, is_resident, is_kept in self.tensors[number]:
                added += 0 if is_resident or users & partial.done else size
                freed += 0 if is_kept or users & done != users else size
            if (now := partial.alive + added + self.inner[number]) < limit:
                ready = [other for other in partial.ready if other != number]
                ready += [n for n in self.later[number] if self.needs[n] & done == self.needs[n]]
                alive, trail = partial.alive + added - freed, (number, partial.trail)
                yield _Partial(max(partial.peak, now), alive, done, tuple(ready), trail)


def _dependencies(nodes: list[Node]) -> list[list[int]]:
    """Nothing says which nodes write a variable tensor, so all that use one keep their order."""
    latest: dict[Tensor, int] = {}
    found = []
    for number, node in enumerate(nodes):
        found.append(sorted({latest[t] for t in (*node.inputs, *node.outputs) if t in latest}))
        written = *node.outputs, *(tensor for tensor in node.inputs if tensor.is_variable)
        latest.update(dict.fromkeys(written, number))
    return found


def _unwound(trail: tuple[Any, ...]) -> list[int]:
    order = []
    while trail:
        number, trail = trail
        order.append(number)
    return order[::-1]
