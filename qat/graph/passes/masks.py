"""A mask must be one that the file can compute, and must lead to an op that takes masked scores."""

from dataclasses import replace

from qat.graph.mask_functions import can_follow
from qat.graph.plan import Context, Plan, PlanNode
from qat.graph.trace import Problem, TraceNode

_MISPLACED = "a mask, or a constant near minus infinity, is covered only before a softmax"


def check_masks(plan: Plan, _: Context) -> Plan:
    readers, live = plan.readers(), {node.traced[0] for node in plan.nodes}

    def checked(node: PlanNode) -> PlanNode:
        if (masking := node.traced[0].masking) is None:
            return node
        text = _unfollowable(masking.source, live)
        is_taken = all(_takes_masked_scores(plan.nodes[i].traced[0]) for i in readers[node.index])
        if not is_taken or (node.index in plan.ends and not (text or node.problem)):
            text = _MISPLACED
        return replace(node, problem=Problem(text)) if text else node

    return plan.with_nodes(map(checked, plan.nodes))


def _takes_masked_scores(reader: TraceNode) -> bool:
    op = reader.masking.op if reader.masking else reader.op
    return op is not None and op.takes_masked_scores


def _unfollowable(mask: TraceNode | None, live: set[TraceNode]) -> str | None:
    ancestors, pending = set(), [mask] if mask else []
    while pending:
        ancestors.add(node := pending.pop())
        pending += [source for source in node.sources if source not in ancestors]
    inputs = [node for node in ancestors if node.is_input]
    if lost := sorted(n.name for n in ancestors if not (n.is_input or can_follow(n.name))):
        return f"a mask that is made with {lost[0]} is not covered yet"
    if len(inputs) > 1 or any(node in live and not node.is_integer for node in inputs):
        return "a mask must come from one argument, which holds no float data"
    return None


def keep_masks_unrounded(plan: Plan, _: Context) -> Plan:
    return plan


def match_any_mask(plan: Plan, _: Context) -> Plan:
    return plan
