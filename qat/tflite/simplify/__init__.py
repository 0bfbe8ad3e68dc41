"""Passes over a finished graph. None changes an integer, so `eval()` knows nothing of them."""

from collections.abc import Callable, Collection

from qat.tflite.graph import Graph, Tensor
from qat.tflite.simplify.constants import share_constant_nodes, share_constants
from qat.tflite.simplify.constraints import Constraints
from qat.tflite.simplify.dense import absorb_transposes
from qat.tflite.simplify.gains import fold_gains
from qat.tflite.simplify.moves import shorten_moves
from qat.tflite.simplify.operands import order_operands
from qat.tflite.simplify.ordering import order_for_memory
from qat.tflite.simplify.padding import fold_padding
from qat.tflite.simplify.reductions import reduce_after_transposes
from qat.tflite.simplify.reshapes import merge_reshapes
from qat.tflite.simplify.scalars import merge_scalar_ops
from qat.tflite.simplify.sinking import sink_moves
from qat.tflite.simplify.subexpressions import share_subexpressions

__all__ = ["Constraints", "optimize", "simplify"]

Pass = Callable[[Graph, Constraints], None]
# These decide alike at every batch size.
AT_ANY_BATCH: tuple[Pass, ...] = (fold_gains, merge_scalar_ops, fold_padding, order_operands)
AT_ONE_BATCH: tuple[Pass, ...] = (
    share_subexpressions,
    shorten_moves,
    sink_moves,
    shorten_moves,
    reduce_after_transposes,
    share_subexpressions,
)


def simplify(graph: Graph) -> None:
    """What keeps the turns of a loop alike, and so may come before they are rolled."""
    graph.drop_unused_nodes()
    absorb_transposes(graph)
    merge_reshapes(graph)
    graph.drop_unused_nodes()
    share_constants(graph)
    share_constant_nodes(graph)


def optimize(
    graph: Graph,
    constraints: Constraints,
    has_fixed_batch: bool = True,
    variables: Collection[Tensor] = (),
) -> None:
    """For a simplified graph. It gains no op, and no byte at its peak.

    `variables` are the inputs and outputs that the file will keep in resource variables.
    """
    for each in graph, *(inner for node in graph.walk() for inner in node.subgraphs):
        for run_pass in *AT_ANY_BATCH, *(AT_ONE_BATCH if has_fixed_batch else ()):
            run_pass(each, constraints)
            share_constants(each)
    if has_fixed_batch:
        order_for_memory(graph, variables)
