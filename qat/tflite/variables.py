"""States inside the file, as resource variables.

Only the writer and the reader see these operators. To all else, a state is an input and an output.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from qat.errors import QatError
from qat.tflite.graph import Graph, Node, Operator, Tensor


@dataclass(frozen=True)
class _VariableOperator(Operator):
    def version(self, node: Node) -> int:
        return 1


@dataclass(frozen=True)
class VarHandle(_VariableOperator):
    code = "VAR_HANDLE"
    options_table = "VarHandleOptions"

    container: str = ""
    shared_name: str = ""


@dataclass(frozen=True)
class ReadVariable(_VariableOperator):
    code = "READ_VARIABLE"


@dataclass(frozen=True)
class AssignVariable(_VariableOperator):
    code = "ASSIGN_VARIABLE"


@dataclass(frozen=True)
class CallOnce(_VariableOperator):
    """Its subgraph runs at the first call."""

    code = "CALL_ONCE"
    options_table = "CallOnceOptions"

    init_subgraph_index: int = 0  # filled in by the writer


CODES = VarHandle.code, ReadVariable.code, AssignVariable.code, CallOnce.code


def with_variables(graph: Graph, states: Mapping[str, str]) -> Graph:
    """The graph without the inputs and outputs that `states` pairs. Each starts as zeros.

    A state is read just before its first use and assigned once it is known, for a small arena.
    """
    target, first = graph.nodes[0].target, Graph(name="initialize")
    nodes = [Node(CallOnce(), [], [], target, subgraphs=[first])]
    reads: dict[Tensor, Node] = {}
    writes: dict[Tensor, tuple[Tensor, Node]] = {}
    for name, output in states.items():
        old, new = graph.inputs[name], graph.outputs[output]
        handle, own = (Tensor(f"{name}/{end}", (), "resource") for end in ("variable", "to_start"))
        zero_point = old.q.zero_point if old.quantization else 0
        zeros = torch.full(old.shape, zero_point, dtype=getattr(torch, old.dtype), device="cpu")
        first.nodes += [
            Node(VarHandle(shared_name=name), [], [own], target),
            Node(
                AssignVariable(), [own, replace(old, name=f"{name}/start", data=zeros)], [], target
            ),
        ]
        nodes.append(Node(VarHandle(shared_name=name), [], [handle], target))
        reads[old] = Node(ReadVariable(), [handle], [old], target)
        writes[new] = old, Node(AssignVariable(), [handle, new], [], target)
    for node in graph.nodes:
        nodes += [reads.pop(tensor) for tensor in dict.fromkeys(node.inputs) if tensor in reads]
        nodes.append(node)
        for old, write in (writes.pop(tensor) for tensor in node.outputs if tensor in writes):
            nodes += [reads.pop(old), write] if old in reads else [write]
    inputs = {name: tensor for name, tensor in graph.inputs.items() if name not in states}
    outputs = {name: x for name, x in graph.outputs.items() if name not in states.values()}
    return Graph(nodes, inputs, outputs, graph.name)


class _Stored(Protocol):
    code: str
    inputs: list[Tensor]
    outputs: list[Tensor]


def states_of(operators: Sequence[_Stored]) -> list[tuple[Tensor, Tensor]]:
    """For each of a stored subgraph's variables, the tensor read from it and the one assigned."""
    pairs = []
    for handle in (each.outputs[0] for each in operators if each.code == VarHandle.code):
        uses = [each for each in operators if each.inputs[:1] == [handle]]
        if [each.code for each in uses] != [ReadVariable.code, AssignVariable.code]:
            raise QatError(
                f"the variable {handle.name!r} must be read once, and then assigned once"
            )
        pairs.append((uses[0].outputs[0], uses[1].inputs[1]))
    return pairs
