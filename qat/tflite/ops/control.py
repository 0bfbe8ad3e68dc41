"""WHILE."""

from dataclasses import dataclass

import torch

from qat.tflite.executor import execute
from qat.tflite.graph import Node, Operator


@dataclass(frozen=True)
class While(Operator):
    """The node's subgraphs are the condition and the body. Its first input counts turns left."""

    code = "WHILE"
    options_table = "WhileOptions"

    # Filled in by the writer.
    cond_subgraph_index: int = 0
    body_subgraph_index: int = 0

    def operations(self, node: Node) -> int:
        turns, (_, body) = node.inputs[0].data, node.subgraphs
        assert turns is not None
        return int(turns) * sum(inner.operator.operations(inner) for inner in body.nodes)

    def run_all(self, node: Node, *values: torch.Tensor) -> list[torch.Tensor]:
        carried, (condition, body) = list(values), node.subgraphs
        while execute(condition, carried)[0]:
            carried = execute(body, carried)
        return carried
