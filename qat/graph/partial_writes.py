"""Whether a trace has to be made again with its writes to parts of tensors made functional.

That costs time at every op, so only a model whose result depends on such a write pays for it.
"""

from qat.graph import masking
from qat.graph.trace import Problem, Trace, TraceNode, ancestors
from qat.intercept.views import ASSIGNMENTS

_OUT_OF_PLACE = "Build a new tensor instead of writing to a part of one, as torch.cat does."


def through_a_view(write: TraceNode) -> Problem:
    return Problem(f"{write.name} writes in place through a view", _OUT_OF_PLACE)


def depends_on_partial_writes(trace: Trace) -> bool:
    """An assignment to a mask does not count, since export follows that as it is."""
    ends = [node for node in trace.outputs.values() if node]
    assigns = any(node.name in ASSIGNMENTS and not node.op for node in ancestors(trace.nodes, ends))
    return assigns or any(node.problem == through_a_view(node) for node in masking.ancestors(ends))
