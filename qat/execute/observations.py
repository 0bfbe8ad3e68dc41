"""What one call has seen of each range."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from qat.core.op import InnerValues
from qat.graph.plan import Plan, PlanNode
from qat.quantizers.observer import Observer, Summary, union
from qat.tflite.builder import Bounds


class Observations:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._entries: list[tuple[str, tuple[Any, ...], Tensor]] = []
        # The key of the match that is running. None while nothing is to be observed.
        self.match: tuple[Any, ...] | None = ()
        self.reads_values = False  # whether int8 ranges come from the observer's own estimate
        self.summaries: list[tuple[str, Summary]] | None = None  # a list, to estimate later

    def add(self, node: PlanNode, min_max: Tensor) -> None:
        if node.observes is not None and self.match is not None:
            self._entries.append((node.observes, self.match, min_max))

    def add_values(self, node: PlanNode, min_max: Tensor, x: Tensor, bounds: Bounds) -> None:
        """The same for a tensor whose outliers the observer may give up."""
        if node.observes is None or self.match is None:
            return
        if node.state == "given" and node.qscheme.is_cell:  # its layer says what must be covered
            return
        if self.reads_values and node.may_clip and x.numel():
            summary = Summary(self._observer.summarize(x, bounds), x.numel())
            if self.summaries is None:
                min_max = self._observer.estimate([summary]).where(min_max.isfinite(), min_max)
            else:
                self.summaries.append((node.observes, summary))
        self.add(node, min_max)

    def add_inner(self, plan: Plan, node: PlanNode, values: InnerValues) -> None:
        for name, index in node.inner:
            self.add(plan.nodes[index], min_max_of(values[name]))

    def by_range(self, rejected: Collection[tuple[Any, ...]] = ()) -> dict[str, Tensor]:
        """Each range's (min, max), without what the `rejected` matches saw."""
        merged: dict[str, Tensor] = {}
        for name, match, min_max in self._entries:
            if match not in rejected:
                merged[name] = union(merged[name], min_max) if name in merged else min_max
        return merged


def min_max_of(tensors: Sequence[Tensor]) -> Tensor:
    """The [1, 2] extremes in float32. They are NaN if there are no values."""
    ends = [end for x in tensors if x.numel() for end in (x.detach().amin(), x.detach().amax())]
    if not ends:
        return tensors[0].new_full((1, 2), torch.nan, dtype=torch.float32)
    return torch.stack(torch.stack(ends).aminmax())[None].float()
