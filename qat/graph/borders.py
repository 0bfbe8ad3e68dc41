"""Where the file starts and ends, in a trace of a model that has parts outside it.

What comes in from outside is an input, and what goes out is an output. Ops with no weights that lie
directly in a `forward` around an outside part, before its start or after its end, go with it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from qat.errors import QatError, some_of
from qat.graph.trace import TraceNode, ancestors
from qat.intercept.borders import Border, Zones
from qat.intercept.forward import describe, next_name
from qat.intercept.pytrees import tensors_in
from qat.intercept.tags import READS_METADATA, TensorTags, values_read
from qat.tflite.layout import Shape
from qat.torch_compat.tensors import write_count

_LABELS = "\0"  # in place of a part's path, for what is made from the labels


class Nodes(Protocol):
    """What is needed of the tracer."""

    nodes: list[TraceNode]

    def node_of(self, tensor: Tensor) -> TraceNode | None: ...
    def start(self, name: str, tensor: Tensor, is_loss: bool = False) -> TraceNode: ...
    def tag(self, tensor: Tensor, node: TraceNode) -> None: ...
    def is_weight(self, tensor: Tensor) -> bool: ...


class _Offer(NamedTuple):
    """A tensor that has gone outside."""

    name: str
    node: TraceNode
    writes: int


class BorderTracer:
    def __init__(self, tracer: Nodes, zones: Zones, escapes: Callable[[Any], bool]) -> None:
        self._tracer, self._zones, self._escapes = tracer, zones, escapes
        self._offered: TensorTags[_Offer] = TensorTags()
        self._candidates: dict[TraceNode, str] = {}  # for outputs, with their first crossings
        self.shapes: dict[str, Shape] = {}  # by crossing
        self._read: set[TraceNode] = set()
        self._inputs: dict[str, TraceNode] = {}  # by crossing
        self._started: TensorTags[TraceNode] = TensorTags()
        # The outside part that has made a value from the file's own.
        self._made_by: TensorTags[str] = TensorTags()
        self._late_inputs: dict[TraceNode, str] = {}
        # The outside calls under way, and whether all that each makes may come from the file.
        self._calls: list[tuple[str, bool]] = []
        self._depth: list[str] = []  # the crossings that have yet to return
        self._in_file: set[TraceNode] = set()
        self._checked = 0

    def note_input(self, tensor: Tensor, node: TraceNode) -> None:
        self._started.set(tensor, node)

    def outwards(self, path: str, tensors: Mapping[str, Tensor]) -> None:
        is_late = False
        for name, x in tensors.items():
            if (node := self._tracer.node_of(x)) is None:
                continue
            self._offered.set(x, _Offer(name, node, _writes(x)))
            if node.is_loss:
                self._made_by.set(x, self._late_parts().get(node, _LABELS))
                is_late |= self._made_by.get(x) != _LABELS
            elif self._is_in_file(node):
                if x.is_complex():
                    raise QatError(
                        f"{name} leaves the file as a complex tensor. Pass view_as_real."
                    )
                self._candidates.setdefault(node, name)
                self.shapes[name] = tuple(x.shape)
                is_late = True
        if not self._returns(path):
            self._calls.append((path, is_late))

    def inwards(self, path: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        returns = self._returns(path)
        part, is_late = self._calls.pop() if returns else self._calls[-1]
        new = {}
        for name, x in tensors.items():
            offer, made_by = self._offered.get(x), self._made_by.get(x)
            is_input = offer is not None and self._started.get(x) is offer.node
            # It may come back as it went out. An input that does so after the end stays outside.
            if offer and offer.writes == _writes(x) and not (is_input and is_late and returns):
                if is_input:
                    self._inputs[name] = offer.node
                    new[name] = self._copy_for(offer.node, x) if offer.name in self._inputs else x
            elif not self._tracer.is_weight(x):
                made_by = part if is_late and made_by is None else made_by
                new[name] = x.clone()
                node = self._tracer.start(name, new[name], is_loss=made_by is not None)
                if made_by is None:
                    self._inputs[name] = node
                    self._offered.set(x, _Offer(name, node, _writes(x)))
                    self._started.set(x, node)
                    self._started.set(new[name], node)
                elif made_by != _LABELS:
                    self._late_inputs[node] = made_by
        return new

    def _copy_for(self, node: TraceNode, x: Tensor) -> Tensor:
        self._tracer.tag(copy := x.clone(), node)
        self._started.set(copy, node)
        return copy

    def _returns(self, path: str) -> bool:
        if self._depth[-1:] == [path]:
            self._depth.pop()
            return True
        self._depth.append(path)
        return False

    def follow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an op outside the file, and note whose values it reads."""
        result = function(*args, **kwargs)
        results = [args[0]] if function is Tensor.__setitem__ else tensors_in(result)
        if function in READS_METADATA or not (self._calls and (results or self._escapes(function))):
            return result
        part, makers = self._calls[-1][0], set[str]()
        for x in values_read(function, args, kwargs):
            if (offer := self._offered.get(x)) and offer.node in self._candidates:
                self._read.add(offer.node)
                makers.add(part)
            if (made_by := self._made_by.get(x)) is not None:
                makers.add(made_by)
        if makers - {_LABELS} and not results:  # from here on, anything may depend on it
            self._calls[-1] = part, True
        for x in results if makers else ():
            self._made_by.set(x, max(makers, key=lambda maker: maker != _LABELS))
        return result

    def finish(
        self, results: Mapping[str, Tensor], kept: Sequence[str]
    ) -> tuple[dict[str, TraceNode | None], Border]:
        """The file's outputs, given the tensors that `forward` has returned."""
        own: dict[str, TraceNode | None] = {}
        late, inputs = self._late_parts(), set(self._inputs.values())
        for name, x in results.items():
            if name in map(next_name, kept):
                own[name] = self._tracer.node_of(x)
            elif self._zones.stated.get(""):
                self._read.update(offer.node for offer in [self._offered.get(x)] if offer)
            elif (node := self._tracer.node_of(x)) in self._candidates:
                self._read.add(node)
            elif node and not (node.is_loss or node in inputs):
                own.update({name: node} if self._is_in_file(node) or not node.is_integer else {})
        # A read that cannot be seen, as by TorchScript, is all that would explain an unused value.
        ends = [*self._candidates, *filter(None, own.values())]
        used = {source for node in ancestors(self._tracer.nodes, ends) for source in node.sources}
        crossed = {
            name: node
            for node, name in self._candidates.items()
            if node in self._read or node not in used
        }
        self._refuse_middle(late, set(crossed.values()))
        outputs: dict[str, TraceNode | None] = {**crossed, **own}
        if not outputs and not self._zones.stated.get(""):  # `forward` may return only losses
            nodes = {name: self._tracer.node_of(x) for name, x in results.items()}
            outputs = {name: x for name, x in nodes.items() if x and x.is_loss and x not in late}
        if not outputs:
            raise QatError(
                "no layer is left inside the file. Take modules back in with "
                "Rule(..., outside=False), or leave less outside."
            )
        live = set(ancestors(self._tracer.nodes, list(filter(None, outputs.values()))))
        starts = [name for name, node in self._inputs.items() if node in live and node.name == name]
        names = {name: node.name for name, node in self._inputs.items()}
        return outputs, Border(names, tuple(crossed), tuple(own), (*self._notes(starts, crossed),))

    def _notes(self, starts: list[str], ends: Mapping[str, TraceNode]) -> Iterator[str]:
        outside = [self._title(path) for path, side in self._zones.stated.items() if side]
        yield f"outside the file, and for its caller to compute: {some_of(outside, 'part', 6)}"
        if starts:
            yield f"the file starts at {some_of(map(repr, starts), 'input')}"
        if ends:
            yield f"the file ends at {some_of(map(repr, ends), 'output')}"

    def _title(self, path: str) -> str:
        return describe(path) if path in self._zones.modules else f"method {path!r}"

    def _is_glue(self, node: TraceNode) -> bool:
        if node.op and node.op.has_weights:
            return False
        start = f"{node.path}." if node.path else ""
        return any(side and path.startswith(start) for path, side in self._zones.stated.items())

    def _is_in_file(self, node: TraceNode) -> bool:
        """Whether it comes from a layer, and not from glue alone."""
        nodes = self._tracer.nodes
        for each in nodes[self._checked :]:
            is_layer = not (each.is_input or self._is_glue(each))
            if is_layer or not self._in_file.isdisjoint(each.sources):
                self._in_file.add(each)
        self._checked = len(nodes)
        return node in self._in_file

    def _late_parts(self) -> dict[TraceNode, str]:
        """The nodes after the file's end that are no loss, each with the part that it follows."""
        late = dict(self._late_inputs)
        for node in self._tracer.nodes if late else ():
            before = [late.get(source) for source in node.sources if source.is_loss]
            if before and None not in before:
                late[node] = before[0] or ""
        return late

    def _refuse_middle(self, late: Mapping[TraceNode, str], outputs: set[TraceNode]) -> None:
        for node, part in late.items():
            if node.is_input:
                continue
            inside = [x for x in node.sources if not x.is_loss and self._is_in_file(x)]
            if not (self._is_glue(node) and outputs.issuperset(inside)):
                raise QatError(
                    f"{self._title(part)} cannot be outside the file, since it is in the middle: "
                    f"it reads what a layer has computed, and {node.name} in "
                    f"{describe(node.path)}{node.source_line} reads its result. Leave all that "
                    "comes before it or after it outside too, or keep it in the file."
                )


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else write_count(tensor)
