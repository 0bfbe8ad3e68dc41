"""The parts into which LiteRT's default interpreter splits a file, as it reports them itself."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from qat.targets import DEFAULT_INTERPRETER
from qat.tflite.isolated import RuntimeFailure, RuntimeTimeout, isolated
from qat.tflite.pieces import with_first_subgraph
from qat.tflite.reader import StoredModel, StoredOperator

_Wiring = tuple[list[int], list[int]]  # the tensors that a node reads, and those that it writes


class Part(NamedTuple):
    """Operators that run one after another, either in XNNPACK or on LiteRT's own kernels."""

    subgraph: int
    is_delegated: bool
    positions: tuple[int, ...]  # among the subgraph's operators

    def operators(self, model: StoredModel) -> list[StoredOperator]:
        return [model.subgraphs[self.subgraph].operators[i] for i in self.positions]


def find_parts(model: StoredModel, timeout: float | None = None) -> list[Part]:
    """Those of `repeated_subgraphs`, each in the order in which they run. The file is only loaded.

    A subgraph that loads only with the shapes which its caller gives it has none.
    """
    entries = {0, *(signature.subgraph for signature in model.signatures.values())}
    parts, foreign = [], model.metadata.get("target") != DEFAULT_INTERPRETER.name
    for number in repeated_subgraphs(model):
        if count := len(model.subgraphs[number].operators):
            content = with_first_subgraph(model, number)
            try:
                with isolated(
                    DEFAULT_INTERPRETER, content, foreign=foreign, timeout=timeout
                ) as child:
                    nodes = child.ask("nodes", count)
            except RuntimeFailure as error:
                if number in entries or isinstance(error, RuntimeTimeout):
                    raise
                continue
            parts += _in_order(number, nodes[:count], _owners(nodes[:count], nodes[count:]))
    return parts


def repeated_subgraphs(model: StoredModel) -> list[int]:
    """All but those that only give variables their first values."""
    operators = (op for subgraph in model.subgraphs for op in subgraph.operators)
    once = {getattr(op.options, "initSubgraphIndex", None) for op in operators}
    return [number for number in range(len(model.subgraphs)) if not (number and number in once)]


def _owners(nodes: Sequence[_Wiring], delegates: Sequence[_Wiring]) -> dict[int, int]:
    """For each node that a delegate's node has replaced, the number of that one.

    The interpreter tells only what crosses a part's border. Inside are the nodes that lie between
    those tensors, and any that reads a tensor which never leaves the part.
    """
    writers = {tensor: i for i, (_, written) in enumerate(nodes) for tensor in written}
    readers = defaultdict(list)
    for i, (read, _) in enumerate(nodes):
        for tensor in read:
            readers[tensor].append(i)
    owners: dict[int, int] = {}
    for number, (taken, given) in enumerate(delegates):
        inputs, outputs = set(taken), set(given)
        found = [writers[tensor] for tensor in outputs if tensor in writers]
        while found:
            if (i := found.pop()) not in owners:
                owners[i], (read, written) = number, nodes[i]
                found += [writers[t] for t in read if t in writers and t not in inputs]
                found += [reader for t in written if t not in outputs for reader in readers[t]]
    return owners


def _in_order(subgraph: int, nodes: Sequence[_Wiring], owners: dict[int, int]) -> list[Part]:
    """Delegated parts get the odd turns. Any other node runs in the first turn that can have it."""
    turns, ready = defaultdict(list), dict[int, int]()
    for i, (read, written) in enumerate(nodes):
        earliest = max([2 if 0 in owners else 0, *(ready.get(tensor, 0) for tensor in read)])
        turn = 2 * owners[i] + 1 if i in owners else earliest + earliest % 2
        turns[turn].append(i)
        ready.update(dict.fromkeys(written, turn))
    return [Part(subgraph, turn % 2 == 1, tuple(turns[turn])) for turn in sorted(turns)]
