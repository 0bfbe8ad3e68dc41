"""The qparams of a node that may be int16 in this call; see `core/widening.py`."""

from torch import Tensor

from qat.core.op import Call
from qat.core.widening import widened_row
from qat.graph.plan import PlanNode


def widen(qparams: list[Tensor | None], node: PlanNode, call: Call) -> None:
    """Update the node's entry among a call's qparams. Doing it again changes nothing."""
    if not (node.spec and node.spec.may_widen) or (own := qparams[node.index]) is None:
        return
    operands = [None if index is None else qparams[index] for index in node.inputs]
    is_copy = node.moves_input or node.spec.op.is_mask
    qparams[node.index] = operands[0] if is_copy else widened_row(node.spec, call, operands, own)
