"""A mean and a standard deviation on an input with fixed qparams fold into the layers after them.

The gains and offsets stay call sites, but pass the input's integers on. Only shapes decide this,
since a plan outlasts changes to the constants' values.
"""

from dataclasses import replace

from qat.core.inserted import DEFERRED
from qat.core.op import FusedOpSpec
from qat.graph.plan import Context, Plan, PlanNode


def fold_normalization(plan: Plan, _: Context) -> Plan:
    nodes = list(plan.nodes)
    for node in plan.nodes:
        if node.spec is None and (node.is_raw or node.given_range):
            for changed in _Folder(plan, node).after(node, node.index, None):
                nodes[changed.index] = changed
    return plan.with_nodes(nodes)


class _Unfoldable(Exception):
    pass


class _Folder:
    """`latest` is the last gain or offset so far, and `axis` the one along which they vary."""

    def __init__(self, plan: Plan, start: PlanNode) -> None:
        self.plan, self.start, self.readers = plan, start, plan.readers()

    def after(self, node: PlanNode, latest: int, axis: int | None) -> list[PlanNode]:
        """The changed nodes. Once a gain or offset is deferred, all that read it must fold."""
        is_pending, changed = latest != self.start.index, []
        if is_pending and node.index in self.plan.ends:
            raise _Unfoldable
        for index in self.readers[node.index]:
            try:
                changed += self._at(self.plan.nodes[index], node, latest, axis)
            except _Unfoldable:
                if is_pending:
                    raise
        return changed

    def _at(
        self, node: PlanNode, source: PlanNode, latest: int, axis: int | None
    ) -> list[PlanNode]:
        spec, traced = node.spec, node.traced[0]
        is_alone = [index for index in node.inputs if index is not None] == [source.index]
        if not (spec and spec.quantized and is_alone and not traced.masking):
            raise _Unfoldable
        position, is_pending = node.inputs.index(source.index), latest != self.start.index
        shape = traced.operand_shapes[position]
        if axis is not None and shape != source.shape:  # a reshape has come between
            raise _Unfoldable
        if absorbing := spec.op.absorbing_affine(spec, len(shape)):
            if not is_pending or axis not in (None, absorbing[1]):
                raise _Unfoldable
            return [replace(node, spec=absorbing[0], affine_from=latest)]
        if node.moves_input:
            if axis is not None and (axis := spec.op.axis_after(spec.settings, axis)) is None:
                raise _Unfoldable
            return [replace(node, is_deferred=is_pending), *self.after(node, latest, axis)]

        role = spec.op.affine_role(spec.settings, position)
        if role is None or len(node.traced) > 1 or node.given_range or node.shape != shape:
            raise _Unfoldable
        constants = [each for i, each in enumerate(traced.operand_shapes) if i != position]
        own = {len(shape) - len(c) + a for c in constants for a, size in enumerate(c) if size > 1}
        if len(axes := own | {axis} - {None}) > 1:
            raise _Unfoldable
        later = self.after(node, node.index, next(iter(axes), None))
        bits = max(each.spec.bits for each in later if each.spec and not each.is_deferred)
        if own and role == "gain" and bits > 8:  # int8 weights could not hold unlike gains as well
            raise _Unfoldable
        deferred = replace(
            node,
            spec=FusedOpSpec(DEFERRED, position, spec.target, bits=bits),
            inputs=(source.index,),
            is_deferred=True,
            affine_from=latest,
        )
        return [deferred, *later]
