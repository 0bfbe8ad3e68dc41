"""Masks that follow one another. The integer ops apply them all at the last."""

from typing import Any

from qat.core.op import Call
from qat.graph.plan import PlanNode


class MaskChains:
    def __init__(self) -> None:
        self._pending: dict[int | None, Any] = {}  # by node

    def continued(self, node: PlanNode, call: Call) -> Call:
        """The call of a masking op, with the masks that earlier nodes have left to it."""
        assert node.spec is not None
        earlier = self._pending.get(node.inputs[0])
        call, self._pending[node.index] = call.op.chained(call, node.spec.settings, earlier)
        return call
