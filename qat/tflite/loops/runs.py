"""Finds runs of nodes that repeat with the same operators, constants and qparams."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from enum import Enum
from typing import NamedTuple

from qat.tflite import ops
from qat.tflite.graph import Node, Tensor

# The input that may advance from turn to turn.
_STARTS: dict[type, int] = {ops.Slice: 1, ops.UpdateSlice: 2}
_MOST_LAG = 4  # turns for which a value is carried
_MOST_TWINS = 4  # of a node, that are tried as its repeat in the next turn


class Link(Enum):
    """How an input differs from that of the same node one turn before."""

    SAME = "the very same tensor"
    SHIFTED = "written one turn later"


Links = tuple[Link | tuple[int, ...], ...]  # for each input. Numbers are a change in the starts.


class Run(NamedTuple):
    start: int
    period: int
    turns: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.turns


class Repeats:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.places = {t: (i, j) for i, n in enumerate(nodes) for j, t in enumerate(n.outputs)}
        numbers: dict[Hashable, int] = {}
        self._kinds = [numbers.setdefault(_kind(node), len(numbers)) for node in nodes]

    def shifted(self, tensor: Tensor, distance: int) -> Tensor:
        """The tensor that is written so many nodes later."""
        position, output = self.places[tensor]
        return self.nodes[position + distance].outputs[output]

    def links(self, position: int, period: int) -> Links | None:
        """None unless the node a period later repeats this one."""
        later = position + period
        if later >= len(self.nodes) or self._kinds[position] != self._kinds[later]:
            return None
        links: list[Link | tuple[int, ...]] = []
        for own, other in zip(self.nodes[position].inputs, self.nodes[later].inputs, strict=True):
            if own is other:
                links.append(Link.SAME)
            elif own.data is not None and other.data is not None:
                links.append(tuple((other.data - own.data).tolist()))
            elif (place := self.places.get(own)) is None or position - place[
                0
            ] > _MOST_LAG * period:
                return None
            elif self.places.get(other) == (place[0] + period, place[1]):
                links.append(Link.SHIFTED)
            else:
                return None
        return tuple(links)

    def runs(self, least_turns: int) -> Iterator[Run]:
        positions, reached = defaultdict(list), defaultdict[int, int](int)
        for position, kind in reversed(list(enumerate(self._kinds))):
            positions[kind].append(position)
        for position, kind in enumerate(self._kinds):
            (twins := positions[kind]).pop()
            for twin in twins[-_MOST_TWINS:] if len(twins) >= least_turns - 1 else ():
                if position >= reached[period := twin - position]:
                    reached[period] = self._end_of_links(position, period)
                    run = self._trimmed(position, period, reached[period] + period)
                    if run.turns >= least_turns:
                        yield run

    def _end_of_links(self, start: int, period: int) -> int:
        found: list[Links] = []
        while (links := self.links(start + len(found), period)) is not None:
            if len(found) >= period and links != found[-period]:
                break
            found.append(links)
        return start + len(found)

    def _trimmed(self, start: int, period: int, stop: int) -> Run:
        while stop - start >= 2 * period and not self._can_start(start, period):
            start += 1
        return Run(start, period, (stop - start) // period)

    def _can_start(self, start: int, period: int) -> bool:
        """What every turn reads must come before the first, and no variable can be carried."""
        for position in range(start, start + period):
            links = self.links(position, period) or ()
            for tensor, link in zip(self.nodes[position].inputs, links, strict=True):
                is_inside = self.places.get(tensor, (-1,))[0] >= start
                if is_inside if link is Link.SAME else (tensor.is_variable and not is_inside):
                    return False
        return True


def _kind(node: Node) -> Hashable:
    """Equal constants are one tensor, once the graph is simplified."""
    if node.subgraphs:
        return node
    starts = _STARTS.get(type(node.operator))
    tensors = [
        tensor
        if tensor.data is not None and position != starts
        else (tensor.shape, tensor.dtype, tensor.quantization, tensor.is_variable)
        for position, tensor in enumerate([*node.inputs, *node.outputs, *node.intermediates])
    ]
    return node.operator, tuple(node.slots), *tensors
