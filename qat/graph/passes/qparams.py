"""Applies each op's scale rule. Nodes for inner tensors and for changes of type are appended."""

from dataclasses import replace

from qat.config import Config, Range
from qat.core.inserted import REQUANTIZE
from qat.core.op import FusedOpSpec, Movement, ScaleRule
from qat.core.plain import TO_DATA
from qat.graph.naming import part_name
from qat.graph.passes.states import moves_behind, with_kind
from qat.graph.plan import Context, Plan, PlanNode
from qat.kernels.fake_quant import UNBOUNDED
from qat.numerics.scales import QScheme, QuantParams


def assign_qparams(plan: Plan, context: Context) -> Plan:
    assigner = _Assigner(plan, context.config)
    for node in plan.nodes:
        assigner.nodes[node.index] = assigner.assigned(node)
    return plan.with_nodes(assigner.nodes)


class _Assigner:
    def __init__(self, plan: Plan, config: Config) -> None:
        self.plan, self.config = plan, config
        self.nodes, self.readers = list(plan.nodes), plan.readers()
        self._requantized: dict[int, int] = {}
        self._data: dict[tuple[int, int], int] = {}  # by plain node and width

    def assigned(self, node: PlanNode) -> PlanNode:
        if node.spec is None or not node.spec.quantized:
            return self._from_float(node)
        spec, op = node.spec, node.spec.op
        data = node.inputs[: op.data_operands(spec.settings)]
        inputs = [self._operand(node, spec, position, index) for position, index in enumerate(data)]
        node = replace(node, inputs=(*inputs, *node.inputs[len(data) :]))
        if node.is_integer:
            return node
        sources = [None if index is None else self.nodes[index] for index in inputs]
        if op.rule is ScaleRule.STATE:
            return self._with_states(node, spec, sources[1:])
        if node.selected_state is not None and sources[0]:
            return self._sharing(node, spec, [self.nodes[sources[0].inner[node.selected_state][1]]])

        inner = [
            (name, self._append(node, name, kind, part_name(node.range_names[0], name)))
            for name, kind in op.inner_tensors(spec).items()
        ]
        keeps_kernels_range = self.config.fixed_output_ranges and not node.given_range
        node = replace(
            node,
            inner=tuple(inner),
            fixed=op.fixed_at(spec.bits) if keeps_kernels_range else None,
            rounds=op.rounds or spec.activation_range != UNBOUNDED,
            feeds_only_loss=op.is_probability and not self.readers[node.index],
        )
        if op.rule is ScaleRule.SAME:
            return self._sharing(node, spec, sources + [None] * op.adds_values(spec.settings))
        return node if node.fixed else _observed(node, op.output_bits(spec))

    def _from_float(self, node: PlanNode) -> PlanNode:
        """An input, or a float op's output, has the widest type that is asked of its readers."""
        specs = [self.plan.nodes[reader].spec for reader in self.readers[node.index]]
        wanted = [spec.bits for spec in specs if spec and spec.quantized]
        is_returned_input = node.spec is None and node.index in self.plan.ends
        if node.is_integer or node.has_kind or not (wanted or is_returned_input):
            return node
        return _observed(
            node, max(wanted, default=int(self.config.activations.removeprefix("int")))
        )

    def _operand(
        self, node: PlanNode, spec: FusedOpSpec, position: int, index: int | None
    ) -> int | None:
        """The node to read: the given one, or its change of type, which all readers share."""
        bits = spec.op.operand_bits(spec, position)
        if index is not None and self.nodes[index].is_integer and _takes_data(node, spec):
            return self._as_data(self.nodes[index], spec._replace(bits=bits or spec.bits))
        if index is None or bits is None:
            return index
        source = self.nodes[index]
        if source.is_integer or source.bits == bits:
            return index
        if index not in self._requantized:
            name = part_name(source.range_names[-1], f"as int{bits}")
            origin = moves_behind(self.nodes, index)[-1]
            new = self._append(source, f"int{bits}", QScheme.plain(bits), name, origin.given_range)
            own = FusedOpSpec(REQUANTIZE, None, spec.target)
            self.nodes[new] = replace(
                self.nodes[new], spec=own, inputs=(index,), shape=source.shape
            )
            self._requantized[index] = new
        return self._requantized[index]

    def _as_data(self, source: PlanNode, reader: FusedOpSpec) -> int:
        if (key := (source.index, reader.bits)) not in self._data:
            dtype, scheme = reader.dtype, QScheme.plain(reader.bits)
            name = part_name(source.range_names[-1], f"as {dtype}")
            new = self._data[key] = self._append(source, dtype, scheme, name)
            own = FusedOpSpec(TO_DATA, None, reader.target, bits=reader.bits)
            self.nodes[new] = replace(
                self.nodes[new], spec=own, inputs=(source.index,), shape=source.shape
            )
        return self._data[key]

    def _append(
        self,
        owner: PlanNode,
        name: str,
        kind: QScheme | QuantParams,
        observes: str,
        given_range: Range | None = None,
    ) -> int:
        node = PlanNode(len(self.nodes), f"{owner.name}/{name}", observes=observes)
        node = replace(node, given_range=given_range, headroom=owner.headroom)
        self.nodes.append(with_kind(node, kind))
        return node.index

    def _sharing(
        self, node: PlanNode, spec: FusedOpSpec, sources: list[PlanNode | None]
    ) -> PlanNode:
        are_alike = len({source and source.kind for source in sources}) == 1
        if sources[0] and are_alike and not node.given_range:
            node = replace(node, fixed=sources[0].fixed, qscheme=sources[0].qscheme)
        else:  # operands of another kind are requantized, to a range that covers them
            node = _observed(node, spec.bits)
        return _sharing_with(node, sources)

    def _with_states(
        self, node: PlanNode, spec: FusedOpSpec, given: list[PlanNode | None]
    ) -> PlanNode:
        """Every call of a layer has the same ranges, or a state could not be passed on.

        A range is observed even where this lowering fixes the qparams, so that another can use it.
        """
        (first, kind), *others = spec.op.inner_tensors(spec).items()
        inner = [(n, self._append(node, n, kind, part_name(node.name, n))) for n, kind in others]
        for (_, index), source in zip(inner, given[1:], strict=False):
            self.nodes[index] = _sharing_with(self.nodes[index], [source])
        node = replace(
            node, observes=part_name(node.name, first), inner=((first, node.index), *inner)
        )
        return _sharing_with(with_kind(node, kind), given[:1])


def _takes_data(node: PlanNode, spec: FusedOpSpec) -> bool:
    if node.is_integer:
        return spec.op.returns_indices
    return isinstance(spec.op, Movement) or not spec.op.takes_integers


def _observed(node: PlanNode, bits: int) -> PlanNode:
    return with_kind(replace(node, observes=node.range_names[-1]), QScheme.plain(bits))


def _sharing_with(node: PlanNode, sources: list[PlanNode | None]) -> PlanNode:
    alike = [each.index for each in sources if each and not each.fixed and each.kind == node.kind]
    return replace(node, shares_with=tuple(alike))


def observe_after_packing(plan: Plan, _: Context) -> Plan:
    """What only goes to be packed is observed then, so that its padding is not."""
    nodes, readers = list(plan.nodes), plan.readers()
    for node in plan.nodes:
        if not (node.op and node.op.takes_lengths and node.is_quantized) or node.is_integer:
            continue
        chain = moves_behind(nodes, node.index)
        origin = chain[-1]
        is_private = all(len(readers[n.index]) == 1 and n.index not in plan.ends for n in chain[1:])
        needs_own_range = origin.is_stateful or (origin.op and origin.op.takes_integers)
        if is_private and origin.observes and not (origin.fixed or needs_own_range):
            nodes[node.index] = replace(node, observes=origin.observes, rounds=True)
            nodes[origin.index] = replace(origin, observes=None, rounds=False)
    return plan.with_nodes(nodes)
