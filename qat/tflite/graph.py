"""A TFLite subgraph as plain data."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from qat.errors import QatError
from qat.numerics.scales import Quantization


@dataclass(eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    quantization: Quantization | None = None
    data: torch.Tensor | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def q(self) -> Quantization:
        """The quantization of a tensor that must have one."""
        if self.quantization is None:
            raise QatError(f"tensor {self.name!r} is {self.dtype}, and only integer ops can be run")
        return self.quantization


@dataclass(frozen=True)
class Operator(ABC):
    """A builtin operator. Its fields are its flatbuffer options, in snake case."""

    code: ClassVar[str]
    options_table: ClassVar[str | None] = None
    int8_version: ClassVar[int] = 2
    # Whether each output element depends only on the same element of each input.
    elementwise: ClassVar[bool] = False

    def version(self, node: Node) -> int:
        """The oldest version of the kernel that can run `node`."""
        return self.int8_version if node.inputs[0].dtype == "int8" else 1

    def operations(self, node: Node) -> int:
        """The arithmetic in one call, with a multiply-accumulate counted as one."""
        return node.output.size

    def check(self, node: Node) -> None:  # noqa: B027
        """Refuse what the runtime would compute wrongly, or abort on."""

    @abstractmethod
    def run(self, node: Node, *values: torch.Tensor) -> torch.Tensor:
        """The output, as LiteRT's reference kernel computes it."""


@dataclass(eq=False)
class Node:
    operator: Operator
    inputs: list[Tensor]
    output: Tensor

    def require(self, condition: bool, rule: str) -> None:
        if not condition:
            raise QatError(f"{self.output.name}: the runtime's {self.operator.code} needs {rule}")


@dataclass
class Graph:
    """Nodes in execution order. The keys of `inputs` and `outputs` are the signature's names."""

    nodes: list[Node] = field(default_factory=list)
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)

    def tensors(self) -> list[Tensor]:
        used = [tensor for node in self.nodes for tensor in (*node.inputs, node.output)]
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
        needed = set(self.outputs.values())
        for node in reversed(self.nodes):
            if node.output in needed:
                needed.update(node.inputs)
        self.nodes = [node for node in self.nodes if node.output in needed]
