"""The observed ranges of a model, in one table on its device."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from qat.errors import QatError
from qat.numerics.estimators import learned_factor
from qat.numerics.scales import Format
from qat.plan.learning import Learned
from qat.plan.sites import Plan

# As batch norm's, so that ranges keep up with its statistics.
MOMENTUM = 0.1


class Ranges:
    """A row of (low, high, batches seen) for each name.

    The table is no buffer of the model, so `model.half()` cannot round it.
    """

    def __init__(self) -> None:
        self.rows: dict[str, int] = {}
        self.table = torch.zeros(0, 3, dtype=torch.float32, device="cpu")
        self.touched = False  # whether any row may be known, without asking the device
        self.learned: Learned | None = None

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            self.rows.setdefault(name, len(self.rows))
        if missing := len(self.rows) - len(self.table):
            with torch.inference_mode(False):
                self.table = torch.cat([self.table, self.table.new_zeros(missing, 3)])

    def move_to(self, device: torch.device) -> None:
        if self.table.device != device:
            with torch.inference_mode(False):
                self.table = self.table.to(device)

    def as_dict(self) -> dict[str, Tensor]:
        """Views of the rows, as a `state_dict` holds views of the parameters."""
        return {name: self.table[self.rows[name]] for name in sorted(self.rows)}

    def load(self, rows: Mapping[str, Tensor]) -> None:
        copies = {name: row.detach().clone() for name, row in rows.items()}  # they may be our views
        self.add(copies)
        self.table.zero_()
        for name, row in copies.items():
            self.table[self.rows[name]] = row
        self.touched = any(row[2] > 0 for row in copies.values())

    def unknown(self, plan: Plan) -> list[str]:
        """The plan's ranges that have seen no data. It waits for the device."""
        counts = self.table[:, 2].tolist()
        return [name for name in plan.range_names if not counts[self.rows[name]] > 0]

    def require_known(self, plan: Plan) -> None:
        if unknown := self.unknown(plan):
            raise QatError(
                f"the range {unknown[0]!r} has seen no data. Train or calibrate the model with "
                "arguments that take the same path through forward."
            )

    def grids(self, plan: Plan) -> list[Tensor | None]:
        """Each step's grid."""
        position: dict[tuple[str, ...], int] = {(name,): row for name, row in self.rows.items()}
        table = [self.table]
        for step in plan.steps:
            if step.ranges and step.ranges not in position:
                position[step.ranges] = len(position)
                members = torch.stack([self.table[self.rows[name]] for name in step.ranges])
                table.append(torch.cat([members[:, :1].amin(0), members[:, 1:].amax(0)])[None])
        whole, formats = torch.cat(table), {step.format.name: None for step in plan.steps}
        learned = None
        if self.learned is not None:  # a group takes the step of its first member
            values, zero = self.learned.as_dict(), whole.new_zeros(())
            learned = torch.stack([values.get(names[0], zero).to(zero) for names in position])
        observed = {
            name: torch.ops.qat.range_grids(whole, name, learned).unbind() for name in formats
        }
        grids: list[Tensor | None] = []
        for step in plan.steps:
            if step.fixed is not None:  # filled on the device, since a copy would wait for it
                grids.append(torch.stack([self.table.new_full((), x) for x in step.fixed.grid]))
            else:
                rows = observed[step.format.name]
                grids.append(rows[position[step.ranges]] if step.ranges else None)
        return grids

    def update(self, seen: Mapping[str, Tensor], frozen: bool = False, widen: bool = False) -> None:
        """Move each range towards a batch's, or `widen` it. A frozen one only takes its first."""
        batch = self._by_row(seen)
        old, count = self.table[:, :2], self.table[:, 2:]
        usable = batch.isfinite().all(dim=1, keepdim=True)
        if frozen:
            usable = usable & (count == 0)
        # A plain mean at first, so that the first batch does not linger.
        weight = (count + 1).reciprocal().clamp(min=MOMENTUM)
        if widen:
            new = union(old, batch).where(count > 0, batch)
        else:
            new = old * (1 - weight) + batch * weight
        self.table.copy_(torch.cat([new, count + 1], dim=1).where(usable, self.table))
        self.touched = True

    def _by_row(self, seen: Mapping[str, Tensor]) -> Tensor:
        absent = self.table.new_full((1, 2), torch.nan)
        rows = [seen[name].to(absent.device) if name in seen else absent for name in self.rows]
        return torch.cat([absent[:0], *rows])


def union(first: Tensor, second: Tensor) -> Tensor:
    """The rows of (low, high) that cover both."""
    return torch.cat([first[:, :1].minimum(second[:, :1]), first[:, 1:].maximum(second[:, 1:])], 1)


def _range_grids(table: Tensor, format: str, learned: Tensor | None) -> Tensor:
    low, high, count = table.unbind(1)
    if learned is not None:
        factor = learned_factor(learned)
        low, high = low * factor, high * factor
    return Format[format].grid(low, high).where(count[:, None] > 0, 0)


# An op of its own, because `torch.compile` could otherwise change the last bit of a scale.
_library = torch.library.Library("qat", "FRAGMENT")
_library.define("range_grids(Tensor table, str format, Tensor? learned) -> Tensor")
_library.impl("range_grids", _range_grids, "CompositeExplicitAutograd")
torch.library.register_fake("qat::range_grids", lambda table, *_: table.new_empty(table.shape))
