"""The matrices of int4 weights that can be edited, in the stages in which they are rounded."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from qat.checks.isolation import isolated
from qat.checks.judging import has_narrow_weights
from qat.core.op import Call, Product
from qat.execute.mode import Mode, Model
from qat.graph.plan import CallSite, Plan, PlanNode
from qat.intercept.forward import Arguments
from qat.tuning.sample import Sample
from qat.tuning.saved import is_parameter, owner, place_of

_MOST_STAGES = 24  # each takes two partial passes over the sample


@dataclass(eq=False)
class Matrix:
    """A parameter, or a view of one."""

    weight: Tensor
    node: PlanNode
    batch: Arguments  # one that reaches it
    offset: tuple[Tensor, int] | None  # what can shift the layer's output, and with which sign
    factors: Tensor | None  # see `Product`
    corrects: bool  # whether it is to make up for the errors of earlier layers
    users: set[str] = field(default_factory=set)  # the first range of each node that has it


class _Finding(Mode):
    def __init__(self, model: Model, plan: Plan, batch: Arguments, found: "_Found") -> None:
        super().__init__(model, plan)
        self.batch, self.found = batch, found

    def run_input(self, node: PlanNode, x: Tensor) -> Tensor:
        return x.clone()

    def run_site(self, site: CallSite, call: Call) -> Any:
        node, result = site.node, call.op.compute_safely(call)
        if not (site.first and has_narrow_weights(node)):
            others = (x for x in (*call.parameters, *call.operands) if is_parameter(x))
            self.found.in_other_use.update(id(owner(x)) for x in others)
            return result
        for product in call.op.products(call, result):
            weight, _, _, axis, factors = product
            if is_parameter(weight):
                offset = self._offset(node, call, product)
                new = Matrix(weight, node, self.batch, offset, factors, axis is not None)
                matrix = self.found.matrices.setdefault(place_of(weight), new)
                matrix.users.add(node.range_names[0])
                matrix.corrects &= len(matrix.users) == 1  # or its own errors would come back
        return result

    def _offset(self, node: PlanNode, call: Call, product: Product) -> tuple[Tensor, int] | None:
        if product.bias is not None:
            return (product.bias, 1) if is_parameter(product.bias) else None
        has_norm = node.spec and node.spec.norm_eps is not None and node.fused_parameters
        mean = self.parameters(node, call)[len(call.parameters)] if has_norm else None
        return None if mean is None else (mean, -1)


@dataclass
class _Found:
    matrices: dict[Any, Matrix]
    in_other_use: set[int]  # such as a table that is tied to the last layer


def find_matrices(sample: Sample) -> list[Matrix]:
    prepared, found, plans = sample.prepared, _Found({}, set()), list[Plan]()
    for batch in sample.batches():
        with isolated(prepared), prepared.as_in_a_file():
            if (plan := sample.plan(batch)) not in plans and any(
                map(has_narrow_weights, plan.nodes)
            ):
                plans.append(plan)
                sample.run(_Finding(prepared, plan, batch, found), batch)
    return [m for m in found.matrices.values() if id(owner(m.weight)) not in found.in_other_use]


def in_stages(matrices: list[Matrix]) -> list[list[Matrix]]:
    """Layers that read one tensor go together, and in a deep model so do some that follow them.

    Those that follow correct nothing, or an error would be made up for twice.
    """
    levels = [list(each) for _, each in itertools.groupby(matrices, lambda m: m.node.inputs[0])]
    stages: dict[int, list[Matrix]] = {}
    for index, level in enumerate(levels):
        stage = stages.setdefault(index * _MOST_STAGES // len(levels), [])
        for matrix in level:
            matrix.corrects &= not stage
        stage += level
    return list(stages.values())
