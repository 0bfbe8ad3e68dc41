"""What some matrices multiply once earlier ones are rounded, and how far off that leaves them."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qat.checks.isolation import isolated
from qat.checks.rows import copied
from qat.core.op import Call, Product
from qat.execute.mode import Mode, Model
from qat.graph.plan import CallSite, Plan, PlanNode
from qat.kernels.fake_quant import UNBOUNDED
from qat.tuning.matrices import Matrix
from qat.tuning.sample import Sample
from qat.tuning.saved import Saved, place_of

_ENOUGH_INPUTS, _ENOUGH_FOR_A_COLUMN = 2**14, 8
_FAINT_GAIN = 0.3  # of the median channel's


@dataclass
class Moments:
    """Sums over a matrix's inputs, and over what its outputs lack of the float model's."""

    count: int = 0
    inputs: Any = 0  # [groups, 1, columns]
    products: Any = 0  # [groups, columns, columns]
    errors: Any = 0  # [groups, rows, 1]
    error_products: Any = 0  # [groups, rows, columns]

    @property
    def is_usable(self) -> bool:
        sums = self.products, self.error_products
        return self.count > 0 and all(torch.as_tensor(x).isfinite().all() for x in sums)

    def add(self, inputs: Tensor, errors: Tensor | None) -> None:
        self.count += inputs.shape[1]
        self.inputs += inputs.sum(1, keepdim=True)
        self.products += inputs.mT @ inputs
        if errors is not None:
            self.errors += errors.mT.sum(2, keepdim=True)
            self.error_products += errors.mT @ inputs


@dataclass
class _Record:
    """One call of a layer."""

    call: Call
    result: Any
    final: Any = None  # after what is fused into it
    skipped: Tensor | None = None  # what that is added to


class _Enough(BaseException):
    """Ends `forward` early. It is no `Exception`, which the user's code might catch."""


class _Recording(Mode):
    """Runs in float as far as the given nodes, and with `saved`, on the parameters kept there."""

    def __init__(self, model: Model, plan: Plan, names: set[str], saved: Saved | None) -> None:
        super().__init__(model, plan)
        self.saved, self.records = saved, dict[int, _Record]()
        self.layers = {n.index for n in plan.nodes if n.traced and n.range_names[0] in names}
        self.sums = _residual_sums(plan, self.layers)
        self.pending = self.layers | self.sums.keys()

    def run_input(self, node: PlanNode, x: Tensor) -> Tensor:
        return x.clone()

    def run_site(self, site: CallSite, call: Call) -> Any:
        index = site.node.index
        if self.saved:
            call = call._replace(parameters=tuple(map(self.saved.earlier, call.parameters)))
        result = call.op.compute_safely(call)
        kept = result.clone() if index in self.layers and isinstance(result, Tensor) else result
        if index in self.layers and site.first:
            operands = tuple(x.clone() for x in call.operands)
            self.records[index] = _Record(call._replace(operands=operands), kept)
        if index in self.layers and site.last:
            self.records[index].final = kept
        if index in self.sums and site.first:
            layer, position = self.sums[index]
            record, (own, other) = self.records[layer], call.operands[:: 1 - 2 * position]
            if own.shape == other.shape == record.result.shape and own.equal(record.final):
                record.skipped = other.clone()
        self.pending -= {index} if site.last else set()
        if not self.pending:
            raise _Enough
        return result


def _residual_sums(plan: Plan, layers: set[int]) -> dict[int, tuple[int, int]]:
    """For each sum that alone reads one of the layers: that layer, and its place in the sum."""

    def source(index: int | None) -> int | None:
        is_conversion = index is not None and not plan.nodes[index].traced
        return next(iter(plan.nodes[index].inputs), None) if index and is_conversion else index

    readers, found = plan.readers(), {}
    for node in plan.nodes:
        terms = [source(index) for index in node.inputs]
        own = [index for index in terms if index in layers]
        if node.op and node.op.is_sum and len(terms) == 2 and len(own) == 1 and own[0] is not None:
            spec = plan.nodes[own[0]].spec
            is_linear = spec and spec.activation_range == UNBOUNDED and not spec.result_order
            if is_linear and len(readers[own[0]]) == 1 and not plan.nodes[own[0]].is_stateful:
                found[node.index] = own[0], terms.index(own[0])
    return found


def gather_moments(sample: Sample, matrices: list[Matrix], saved: Saved) -> list[Moments]:
    prepared, generator = sample.prepared, torch.Generator().manual_seed(0)
    found = {place_of(matrix.weight): (matrix, Moments()) for matrix in matrices}
    names = {name for matrix in matrices for name in matrix.users}
    corrects = any(matrix.corrects for matrix in matrices)
    for batch in sample.batches():
        runs = []
        for parameters in (None, saved)[: 1 + corrects]:
            with isolated(prepared), prepared.as_in_a_file(), contextlib.suppress(_Enough):
                mode = _Recording(prepared, sample.plan(batch), names, parameters)
                runs.append(mode.records)
                sample.run(mode, copied(prepared, batch))
        for index, record in runs[0].items():
            for product in record.call.op.products(record.call, record.result):
                if (place := place_of(product.weight)) in found:
                    matrix, moments = found[place]
                    errors = _errors(product, record, runs[1][index]) if matrix.corrects else None
                    _add(moments, product, errors, _share(product, record, len(sample)), generator)
    return [moments for _, moments in found.values()]


def _errors(product: Product, record: _Record, real: _Record) -> Tensor:
    """As [count, channels]. The layer before a sum also makes up for the other term's errors."""

    def rows(x: Tensor) -> Tensor:
        assert product.channel_axis is not None
        return x.float().movedim(product.channel_axis, -1).reshape(-1, len(product.weight))

    errors = rows(real.result - record.result)
    if record.skipped is None or real.skipped is None:
        return errors
    skipped = rows(real.skipped - record.skipped)
    if record.final is record.result:
        return errors + skipped
    before, after = (x - x.mean(0) for x in (rows(record.result), rows(record.final)))
    gains = ((before * after).sum(0) / before.square().sum(0)).nan_to_num(0, 0, 0)
    floor = _FAINT_GAIN * gains.abs().median()  # or a channel that is all but off would explode
    return errors + skipped * (gains / (gains.square() + floor.square())).nan_to_num(0, 0, 0)


def _share(product: Product, record: _Record, batches: int) -> float:
    """Of the inputs, those that are worth their time."""
    if product.channel_axis is None:
        return 1
    enough = max(_ENOUGH_INPUTS, _ENOUGH_FOR_A_COLUMN * product.weight[0].numel())
    return float(enough * len(product.weight) / max(1, record.result.numel() * batches))


def _add(
    moments: Moments,
    product: Product,
    errors: Tensor | None,
    share: float,
    generator: torch.Generator,
) -> None:
    start = 0
    for inputs in product.inputs:
        groups, count, _ = inputs.shape
        order = torch.randperm(count, generator=generator, device="cpu")
        chosen = order[: 1 + int(share * count)].to(inputs.device)
        own = None if errors is None else errors[start + chosen].unflatten(1, (groups, -1))
        moments.add(inputs[:, chosen].float(), None if own is None else own.transpose(0, 1))
        start += count
