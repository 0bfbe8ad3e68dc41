"""Fitting a checkpoint's ranges to the model's plans, which may not exist yet when it is loaded."""

import warnings
from collections.abc import Collection, Mapping, Sequence

from torch import nn

from qat.errors import QatWarning
from qat.graph.plan import Plan
from qat.model import version_1
from qat.model.checkpoint import Stored
from qat.model.folded_norms import inherit_ranges
from qat.model.widened_states import older_cell_ranges, ranges_after_states
from qat.quantizers.observer import Observer


class LoadedRanges:
    def __init__(
        self, is_single_path: bool = False, is_checked: bool = True, is_stored: bool = False
    ) -> None:
        self.is_stored = is_stored  # whether there was a checkpoint or a pickle at all
        self.is_single_path = is_single_path  # as the checkpoint has said
        self.is_checked = is_checked
        # The new names of version 1's ranges. Another path may have a third name for the same one.
        self.migrated: dict[str, str] = {}

    def fit(
        self, stored: Stored, plans: Sequence[Plan], modules: Mapping[str, nn.Module]
    ) -> Stored:
        """`stored` under today's names, as far as `plans` can tell them."""
        ranges, learned = dict(stored.ranges), dict(stored.learned)
        for plan in plans if any(map(version_1.is_marked, (*ranges, *learned))) else ():
            names = version_1.old_names(plan, modules)
            for new, old in version_1.renamed_ranges(plan, names, stored.ranges).items():
                ranges[new], self.migrated[old] = stored.ranges[old], new
                ranges.pop(old, None)
            for new, old in version_1.renamed_scales(plan, names, stored.learned).items():
                learned.setdefault(new, stored.learned[old])
            # A state and its next value may have had a scale each, where they now share one.
            for old in (old for candidates in names.values() for old in candidates):
                learned.pop(old, None)
        for plan in plans:
            ranges |= ranges_after_states(plan, ranges) | older_cell_ranges(plan, ranges)
        # A tensor that is now inside a fused layer has no scale left to learn.
        wanted = {name for plan in plans for name in plan.learned_names}
        fused = {name for plan in plans for name in plan.fused_ranges(learned)}
        fused |= {n.range_names[0] for plan in plans for n in plan.nodes if n.is_deferred}
        fused -= wanted
        learned = {name: value for name, value in learned.items() if name not in fused}
        if plans:
            self._check([name for name, row in ranges.items() if row[2] > 0], plans)
        return stored._replace(ranges=ranges, learned=learned)

    def adopt(self, plan: Plan, modules: Mapping[str, nn.Module], observer: Observer) -> None:
        """The same for a plan that is made after the checkpoint was loaded."""
        if self.migrated or any(map(version_1.is_marked, observer.rows)):
            self._migrate(plan, version_1.old_names(plan, modules), observer)
        if self.is_stored and not observer.table.is_meta:
            rows = observer.as_dict()
            if inherited := ranges_after_states(plan, rows) | older_cell_ranges(plan, rows):
                observer.load({**rows, **inherited})
        if self.is_checked:
            inherit_ranges(plan, modules, observer)
        elif not observer.table.is_meta:
            self._check(observer.rows.keys() - observer.unknown(observer.rows), [plan])

    def _migrate(self, plan: Plan, names: Mapping[str, list[str]], observer: Observer) -> None:
        rows = observer.as_dict()
        old_rows = {**{old: rows[new] for old, new in self.migrated.items()}, **rows}
        renamed = version_1.renamed_ranges(plan, names, old_rows)
        for new in observer.unknown(renamed):
            rows[new] = old_rows[renamed[new]]
        observer.load(rows)
        self.migrated = {**{old: new for new, old in renamed.items()}, **self.migrated}
        observer.remove(renamed.values())
        if learned := observer.learned:
            scales = version_1.renamed_scales(plan, names, learned.positions)
            # Of two scales that are now one, the second keeps its place and its old name.
            taken = learned.positions
            learned.rename({old: new for new, old in scales.items() if new not in taken})

    def _check(self, names: Collection[str], plans: Sequence[Plan]) -> None:
        """Ranges that are left over are in order if the saved model also took other paths."""
        self.is_checked, foreign = True, sorted(names)
        for plan in plans:
            foreign = plan.foreign_ranges(n for n in foreign if not version_1.is_of_a_mask(n, plan))
        missing = min((sorted(set(plan.required_ranges) - set(names)) for plan in plans), key=len)
        if not foreign or not (missing or self.is_single_path):
            return
        lack = (
            f", and it lacks {len(missing)} of the model's, such as {missing[0]!r}"
            if missing
            else ""
        )
        warnings.warn(
            f"{len(foreign)} of the checkpoint's ranges, such as {foreign[0]!r}, match nothing in "
            f"this model{lack}. Unless they belong to another path through forward, the checkpoint "
            "is of another model: check its activations, or call qat.calibrate.",
            QatWarning,
            stacklevel=2,
        )
