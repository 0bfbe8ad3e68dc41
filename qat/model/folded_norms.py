"""A batch norm that is folded into its layer after training leaves its range to that layer."""

import re
from collections.abc import Mapping

from torch import nn

from qat.graph.plan import Plan
from qat.quantizers.observer import Observer
from qat.torch_compat.modules import is_batch_norm

# The part of a range's name, with the path of the module that held the batch norm.
_NORM = re.compile(r" \| (?:([^|]*)/)?batch_norm(?= \||: |$)")


def inherit_ranges(plan: Plan, modules: Mapping[str, nn.Module], observer: Observer) -> None:
    def unless_still_there(norm: re.Match[str]) -> str:
        holder = modules.get(norm[1] or "")
        is_gone = holder is not None and not any(map(is_batch_norm, holder.children()))
        return "" if is_gone else norm[0]

    wanted = set(plan.observed_ranges)
    old_names = {_NORM.sub(unless_still_there, old): old for old in observer.rows.keys() - wanted}
    if not (heirs := wanted & old_names.keys()) or observer.table.is_meta:
        return
    renamed = {old_names[new]: new for new in observer.unknown(sorted(heirs))}
    rows = observer.as_dict()
    observer.load({**rows, **{new: rows[old] for old, new in renamed.items()}})
    observer.remove(renamed)
    if observer.learned:
        observer.learned.rename(renamed)
