"""An op joins the node before it, if it is that node's only reader and says that it can."""

from dataclasses import replace

from qat.graph.passes.rescaling import with_rescaling
from qat.graph.plan import Context, Plan, PlanNode
from qat.graph.trace import COMPUTED


def fuse(plan: Plan, context: Context) -> Plan:
    readers, nodes = plan.readers(), list[PlanNode]()
    new_index: dict[int, int] = {}
    for node in plan.nodes:
        if node.index in new_index:  # a layer has taken it in
            continue
        source = node.inputs[0] if len(node.inputs) == 1 else None
        is_only_reader = (
            source is not None and len(readers[source]) == 1 and source not in plan.ends
        )
        if (
            source is not None
            and is_only_reader
            and (both := _fused(nodes[new_index[source]], node))
        ):
            nodes[both.index], new_index[node.index] = both, both.index
            continue
        whole, taken = with_rescaling(node, plan, readers, context)
        new_index.update({each.index: len(nodes) for each in (node, *taken)})
        inputs = tuple(None if index is None else new_index[index] for index in node.inputs)
        nodes.append(replace(whole, index=len(nodes), inputs=inputs))
    return replace(
        plan,
        nodes=tuple(nodes),
        outputs={name: new_index[index] for name, index in plan.outputs.items()},
        ends=tuple(new_index[index] for index in plan.ends),
    )


def _fused(producer: PlanNode, node: PlanNode) -> PlanNode | None:
    (traced,) = node.traced
    if producer.spec is None or node.spec is None or COMPUTED in traced.parameters:
        return None
    if producer.spec.quantized and not node.spec.quantized:
        return None
    shapes = producer.shape, traced.operand_shapes[0]
    if (spec := node.spec.op.fuse_into(producer.spec, node.spec.settings, *shapes)) is None:
        return None
    return replace(
        producer,
        spec=spec,
        traced=(*producer.traced, traced),
        range_names=producer.range_names + node.range_names,
        fused_parameters=producer.fused_parameters + traced.parameters,
    )
