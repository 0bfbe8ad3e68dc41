"""A TFLite subgraph as plain data."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch

from qat.errors import QatError
from qat.kernels.expressions import Expression
from qat.numerics.scales import QuantParams
from qat.tflite.target import Kernel, Target

Item = TypeVar("Item")


@dataclass(eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    quantization: QuantParams | None = None
    data: torch.Tensor | None = None
    is_variable: bool = False  # it keeps its value between calls
    free_axes: tuple[int, ...] = ()  # those that the runtime may resize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def content(self) -> bytes:
        """The constant as a file holds it. int4 has two values a byte, the low half first."""
        if self.data is None:
            return b""
        data = self.data.cpu().flatten()
        if self.dtype == "int4":
            pairs = torch.cat([data, data.new_zeros(len(data) % 2)]).view(-1, 2)
            data = (pairs[:, 0] & 15) | (pairs[:, 1] << 4)
        return data.numpy().tobytes()

    @property
    def q(self) -> QuantParams:
        """The quantization of a tensor that must have one."""
        if self.quantization is None:
            raise QatError(f"tensor {self.name!r} is {self.dtype}, and only integer ops can be run")
        return self.quantization


@dataclass(frozen=True)
class Operator:
    """A builtin operator. Its fields are its flatbuffer options, in snake case."""

    code: ClassVar[str]
    options_table: ClassVar[str | None] = None
    int8_version: ClassVar[int] = 2
    int16_version: ClassVar[int] = 3
    slot_count: ClassVar[int] = 0  # how many inputs to list, if some may be absent
    # Whether each output element depends only on the same element of each input.
    elementwise: ClassVar[bool] = False
    only_moves: ClassVar[bool] = False  # and so runs on any type
    uses_multiplier_type: ClassVar[bool] = False  # of its target
    # The inputs that `run` reads as Python numbers, and which so stay off the device.
    host_inputs: ClassVar[tuple[int, ...]] = ()

    def version(self, node: Node) -> int:
        """The oldest version of the kernel that can run `node`."""
        types = node.inputs[0].dtype, node.output.dtype
        return (
            self.int16_version if "int16" in types else self.int8_version if "int8" in types else 1
        )

    def results(self, node: Node) -> list[Tensor]:
        """The tensors that the node writes."""
        return node.outputs

    def operations(self, node: Node) -> int:
        """The arithmetic in one call, with a multiply-accumulate counted as one."""
        return node.output.size

    def features(self, node: Node) -> tuple[str, ...]:
        """What `node` uses that a runtime's kernel may lack."""
        return ()

    def check(self, node: Node) -> None:
        """Refuse what any runtime would compute wrongly, or abort on."""

    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        """The one output, as the reference kernel computes it."""
        raise NotImplementedError

    def run_all(self, node: Node, *values: torch.Tensor) -> list[torch.Tensor]:
        """The values of `results`."""
        return [self.run(node, *values)]

    def expression(self, node: Node, *operands: Expression) -> Expression | None:
        """What `run` gives, for `fusion.py`, or None if it cannot be written so.

        The operands leave out `host_inputs`. Those of arithmetic come broadcast.
        """
        return None


@dataclass(eq=False)
class Node:
    operator: Operator
    inputs: list[Tensor]
    outputs: list[Tensor]
    target: Target
    slots: Sequence[int] = ()  # each input's position, if some are absent
    intermediates: Sequence[Tensor] = ()
    subgraphs: Sequence[Graph] = ()
    memo: Any = None  # what the operator works out from the constants at its first run

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def computed_inputs(self) -> list[Tensor]:
        """Those that are no constants, each once."""
        return [tensor for tensor in dict.fromkeys(self.inputs) if tensor.data is None]

    @property
    def kernel(self) -> Kernel:
        return Kernel(self.operator.code, self.output.dtype, self.operator.features(self))

    def run(self, *values: torch.Tensor) -> list[torch.Tensor]:
        """The values of the operator's `results`, as the node's target computes them."""
        kernel = self.target.kernels.get(self.operator.code)
        results = kernel(self, *values) if kernel else None
        if results is None:
            return self.operator.run_all(self, *values)
        return results if isinstance(results, list) else [results]

    def by_slot(self, items: Sequence[Item]) -> dict[int, Item]:
        """One item for each input, by the input's position."""
        return dict(zip(self.slots or range(len(items)), items, strict=True))

    def walk(self) -> Iterator[Node]:
        """This node and those of its subgraphs."""
        yield self
        for subgraph in self.subgraphs:
            yield from subgraph.walk()

    def require(self, condition: bool, rule: str) -> None:
        if not condition:
            raise QatError(f"{self.output.name}: the runtime's {self.operator.code} needs {rule}")


@dataclass
class Graph:
    """Nodes in execution order. The keys of `inputs` and `outputs` are the signature's names."""

    nodes: list[Node] = field(default_factory=list)
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    name: str = "main"
    # What the executor runs in its place. So a graph must not be edited once it has been executed.
    fused: Graph | None = field(default=None, init=False, repr=False, compare=False)

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield from node.walk()

    def tensors(self) -> list[Tensor]:
        used = [t for n in self.nodes for t in (*n.inputs, *n.outputs, *n.intermediates)]
        return list(dict.fromkeys([*self.inputs.values(), *used]))

    def readers(self) -> dict[Tensor, list[Node | None]]:
        """The nodes that read each tensor, with None for each graph output that it is."""
        readers: dict[Tensor, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for tensor in node.inputs:
                readers[tensor].append(node)
        for tensor in self.outputs.values():
            readers[tensor].append(None)
        return readers

    def drop_unused_nodes(self) -> None:
        needed, kept = set(self.outputs.values()), []
        for node in reversed(self.nodes):
            if needed.intersection(node.operator.results(node)):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]
