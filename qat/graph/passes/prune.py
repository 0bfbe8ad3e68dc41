"""The first pass: a named node for each traced call that reaches an output."""

from dataclasses import replace

from qat.errors import QatError
from qat.graph.masking import with_decisions
from qat.graph.naming import name_nodes
from qat.graph.plan import Context, Plan, PlanNode
from qat.graph.trace import Trace, TraceNode, ancestors
from qat.intercept.forward import next_name


def prune(plan: Plan, context: Context) -> Plan:
    trace = context.trace
    # On some paths, a state that the model keeps is left as it is.
    unchanged = {(next_name(name), trace.visits[""].arguments[name]) for name in trace.kept}
    results = {name: node for name, node in trace.outputs.items() if (name, node) not in unchanged}
    outputs = {name: node for name, node in results.items() if node and not node.is_loss}
    ends = list(outputs.values()) or _feeding_losses(trace)
    live = with_decisions(ancestors(trace.nodes, ends))
    live.sort(key=lambda node: not node.is_input)  # one from outside the file may come late
    takes_lengths = any(node.op and node.op.takes_lengths for node in live)
    for origins, error in trace.escapes:
        # Integers may leave as lengths for packing, as long as the file does not read them too.
        if origins & set(live) or not takes_lengths:
            raise error
    if not ends:
        raise QatError(
            "no result of forward can be traced to a tensor among its arguments, so there is "
            "nothing to quantize. Values that pass through NumPy or TorchScript cannot be followed."
        )

    # Ranges are named after the latest input, and that is never a state that the model keeps.
    in_order = sorted(live, key=lambda node: not (node.is_input and node.name in trace.kept))
    names, index = name_nodes(in_order, context.modules), {node: i for i, node in enumerate(live)}
    nodes = [
        PlanNode(
            index[traced],
            names[traced].layer,
            traced=(traced,),
            shape=traced.shape,
            range_names=(names[traced].range,),
            problem=traced.problem,
            inputs=tuple(
                index[x] if isinstance(x, TraceNode) else None
                for x in (traced.sources if traced.masking else traced.operands)
            ),
            is_integer=traced.is_integer,
            fixed=traced.raw_qparams,
        )
        for traced in live
    ]
    return replace(
        plan,
        nodes=tuple(nodes),
        outputs={name: index[node] for name, node in outputs.items()},
        ends=tuple(index[node] for node in ends),
        left_out=tuple(name for name in results if name not in outputs),
        kept=trace.kept,
        border=trace.border,
    )


def _feeding_losses(trace: Trace) -> list[TraceNode]:
    """For a `forward` that returns only losses: the last covered ops before them."""
    pending = [node for node in trace.outputs.values() if node]
    is_end: dict[TraceNode, bool] = {}
    while pending:
        node = pending.pop()
        if node not in is_end:
            is_end[node] = not node.is_loss and node.op is not None and not node.fallbacks
            pending += [] if is_end[node] else node.sources
    return [node for node in is_end if is_end[node]]
