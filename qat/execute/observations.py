"""What one call has seen of each range."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from qat.core.op import InnerValues
from qat.graph.plan import Plan, PlanNode
from qat.quantizers.observer import Observer, Summary
from qat.tflite.builder import Bounds


class Observations:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._entries: list[tuple[str, tuple[Any, ...], Tensor]] = []
        # The key of the match that is running. None while nothing is to be observed.
        self.match: tuple[Any, ...] | None = ()
        self.reads_values = False  # whether int8 ranges come from the observer's own estimate
        self.summaries: list[tuple[str, Summary]] | None = None  # a list, to estimate later
        self.blanks: Tensor | None = None  # as `Opening` has them, for a GPU's kernels to widen
        self._own_rows: dict[str, tuple[tuple[Any, ...], Tensor]] = {}  # with their first match
        self._row_count, self._spare_rows = len(observer.rows), 0

    def row_for(self, node: PlanNode | None, like: Tensor) -> Tensor | None:
        """Where a kernel may put the extremes of `like`: if it can, in the range's own row."""
        if (blanks := self.blanks) is None or blanks.device != like.device:
            return None
        rows, name = self._observer.rows, node and node.observes
        if name and self.match is not None and not self.reads_values and not _is_given_cell(node):
            if name not in self._own_rows:
                self._own_rows[name] = self.match, blanks[rows[name] : rows[name] + 1]
            match, row = self._own_rows[name]
            if match == self.match:  # another one may yet be rejected, or this one
                return row
        self._spare_rows += 1
        index = len(blanks) - self._spare_rows
        return blanks[index : index + 1] if index >= self._row_count else None

    def add(self, node: PlanNode, min_max: Tensor) -> None:
        if node.observes is not None and self.match is not None:
            self._entries.append((node.observes, self.match, min_max))

    def add_values(self, node: PlanNode, min_max: Tensor, x: Tensor, bounds: Bounds) -> None:
        """The same for a tensor whose outliers the observer may give up."""
        if node.observes is None or self.match is None:
            return
        if _is_given_cell(node):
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
        found: dict[str, dict[int, Tensor]] = {}
        for position, (name, match, min_max) in enumerate(self._entries):
            if match not in rejected:
                key = position if self.blanks is None else min_max.data_ptr()
                found.setdefault(name, {})[key] = min_max
        return {name: _union_of(list(rows.values())) for name, rows in found.items()}

    def in_table(self, ranges: dict[str, Tensor]) -> dict[str, Tensor] | Tensor:
        """The ranges as the observer's rows, if kernels have put them there and nothing else."""
        own, count = self._own_rows, self._row_count
        if self.blanks is None or own.keys() != ranges.keys() or count != len(self._observer.rows):
            return ranges
        if any(row.data_ptr() != ranges[name].data_ptr() for name, (_, row) in own.items()):
            return ranges
        return self.blanks[:count]


def _is_given_cell(node: PlanNode | None) -> bool:
    """Its layer says what must be covered."""
    return node is not None and node.state == "given" and node.qscheme.is_cell


def _union_of(rows: list[Tensor]) -> Tensor:
    if len(rows) == 1:
        return rows[0]
    low, high = torch.cat(rows).unbind(1)
    return torch.stack([low.amin(), high.amax()])[None]


def min_max_of(tensors: Sequence[Tensor]) -> Tensor:
    """The [1, 2] extremes in float32. They are NaN if there are no values."""
    ends = [end for x in tensors if x.numel() for end in (x.detach().amin(), x.detach().amax())]
    if not ends:
        return tensors[0].new_full((1, 2), torch.nan, dtype=torch.float32)
    return torch.stack(torch.stack(ends).aminmax())[None].float()
