"""Moves int4 weights onto the levels that disturb each layer's output least, and mends its bias."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qat.checks.isolation import isolated
from qat.checks.judging import has_narrow_weights
from qat.core.op import Call, Product
from qat.execute.mode import Mode, Model
from qat.execute.modes.fake_quant import FakeQuantMode
from qat.graph.plan import CallSite, Plan, PlanNode
from qat.intercept.forward import Arguments
from qat.numerics.scales import weight_limit
from qat.torch_compat.tensors import base_of
from qat.tuning.compensation import least_error_bounds, rounded_with_compensation
from qat.tuning.sample import Sample


@dataclass
class Matrix:
    """A parameter, or a view of one, with the sums of what it has multiplied."""

    weight: Tensor
    node: PlanNode
    batch: Arguments  # one that reaches it
    offset: tuple[Tensor, int] | None  # what can shift the layer's output, and with which sign
    count: int = 0
    sums: Any = 0  # [groups, 1, inputs]
    products: Any = 0  # [groups, inputs, inputs]

    @property
    def rows(self) -> Tensor:
        return self.weight.detach().float().reshape(len(self.sums), -1, self.sums.shape[2])

    def write(self, rows: Tensor) -> None:
        self.weight.detach().copy_(rows.reshape(self.weight.shape))

    def moments(self) -> Tensor:
        """About the mean, if the error at the mean can go into an offset."""
        mean = self.sums / self.count
        raw = self.products / self.count
        # A share of the mean stays, so that float32's cancellation cannot make a variance negative.
        return raw - 0.99 * mean.mT @ mean if self.offset else raw


class _Gathering(Mode):
    def __init__(self, model: Model, plan: Plan, batch: Arguments, found: "_Found") -> None:
        super().__init__(model, plan)
        self.batch, self.found = batch, found

    def run_input(self, node: PlanNode, x: Tensor) -> Tensor:
        return x.clone()

    def run_site(self, site: CallSite, call: Call) -> Any:
        result = call.op.compute_safely(call)
        if not (site.first and has_narrow_weights(site.node)):
            self.found.in_other_use.update(id(_owner(p)) for p in call.parameters if p is not None)
            return result
        for product in call.op.products(call, result):
            weight = product.weight
            if isinstance(_owner(weight), nn.Parameter):  # and not computed, as by weight norm
                key = weight.data_ptr(), weight.shape, weight.stride()
                new = Matrix(weight, site.node, self.batch, self._offset(site.node, call, product))
                matrix = self.found.matrices.setdefault(key, new)
                for rows in product.inputs:
                    rows = rows.float()
                    matrix.count += rows.shape[1]
                    matrix.sums += rows.sum(1, keepdim=True)
                    matrix.products += rows.mT @ rows
        return result

    def _offset(self, node: PlanNode, call: Call, product: Product) -> tuple[Tensor, int] | None:
        if product.bias is not None:
            return (product.bias, 1) if isinstance(_owner(product.bias), nn.Parameter) else None
        has_norm = node.spec and node.spec.norm_eps is not None and node.fused_parameters
        mean = self.parameters(node, call)[len(call.parameters)] if has_norm else None
        return None if mean is None else (mean, -1)


@dataclass
class _Found:
    matrices: dict[Any, Matrix]
    in_other_use: set[int]  # such as a table that is tied to the last layer


def gather_matrices(sample: Sample, tick: Callable[[], Any]) -> list[Matrix]:
    prepared, found = sample.prepared, _Found({}, set())
    for batch in sample.batches():
        with isolated(prepared), prepared.as_in_a_file():
            plan = sample.plan(batch)
            if any(map(has_narrow_weights, plan.nodes)):
                sample.run(_Gathering(prepared, plan, batch, found), batch)
        tick()
    return [
        matrix
        for matrix in found.matrices.values()
        if id(_owner(matrix.weight)) not in found.in_other_use and matrix.products.isfinite().all()
    ]


def edited_tensors(matrices: list[Matrix]) -> Iterator[Tensor]:
    for matrix in matrices:
        yield from (matrix.weight, *(matrix.offset or ())[:1])


@torch.no_grad()
def round_weights(sample: Sample, matrices: list[Matrix], tick: Callable[[], Any]) -> None:
    limit, originals = weight_limit(4), [matrix.rows.clone() for matrix in matrices]
    for matrix, rows in zip(matrices, originals, strict=True):
        if matrix.node.spec and matrix.node.spec.per_channel:
            bounds = least_error_bounds(rows, matrix.moments().diagonal(dim1=1, dim2=2), limit)
            matrix.write(rows.clamp(-bounds, bounds))
    for matrix, rows, scales in zip(matrices, originals, _scales(sample, matrices), strict=True):
        if scales is None:
            scales = matrix.rows.abs().amax(2) / limit
        scales = scales.to(rows).reshape(*rows.shape[:2], 1).clamp(min=1e-30)
        rounded = rounded_with_compensation(rows, matrix.moments(), scales, limit, matrix.count)
        matrix.write(rounded)
        if matrix.offset:
            tensor, sign = matrix.offset
            error = (rows - rounded) @ matrix.sums.mT / matrix.count
            tensor.detach().add_(error.flatten().to(tensor), alpha=sign)
        tick()


def _scales(sample: Sample, matrices: list[Matrix]) -> list[Tensor | None]:
    """Those that training gives each matrix now, if its op has one matrix."""
    prepared, modes = sample.prepared, dict[int, FakeQuantMode]()
    for matrix in matrices:
        if id(matrix.batch) not in modes:
            with isolated(prepared), prepared.as_in_a_file():
                modes[id(matrix.batch)] = FakeQuantMode(prepared, sample.plan(matrix.batch))
                sample.run(modes[id(matrix.batch)], matrix.batch)
    return [modes[id(m.batch)].weight_quantizer(m.node).training_scales for m in matrices]


def _owner(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or `x` itself."""
    return x if (base := base_of(x)) is None else base
