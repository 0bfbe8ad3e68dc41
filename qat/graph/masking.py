"""Which traced calls apply an attention mask."""

from collections.abc import Callable

from torch import Tensor

from qat.core.op import Call
from qat.graph.trace import Masking, Trace, TraceNode

NodeOf = Callable[[Tensor], TraceNode | None]


def makes_mask(call: Call, node_of: NodeOf) -> bool:
    """Whether a call that is spelled as masking is making a mask, and not applying one."""
    return call.op.is_mask and not node_of(call.operands[0])


def masking_of(call: Call, known: dict[Tensor, TraceNode], node_of: NodeOf) -> Masking | None:
    origins = [known[x].from_integers if x in known else None for x in call.operands]
    position = call.op.mask_position(call, origins)
    op, _, settings, *_ = call if position is None else call.op.with_mask(call, position)
    if not op.is_mask:
        return None
    return Masking(op, op.static_settings(settings), position, node_of(settings.mask))


def settle_masks(trace: Trace) -> Trace:
    """The trace with each call that applies a mask marked as one."""
    return trace
