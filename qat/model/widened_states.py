"""Ranges for tensors that are wider now than when a checkpoint was made."""

from collections.abc import Mapping

import torch
from torch import Tensor

from qat.core.inserted import REQUANTIZE
from qat.graph.plan import Plan
from qat.numerics.scales import FUSED_CELL_LIMIT


def ranges_after_states(plan: Plan, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The rows of (min, max, batches seen) that `rows` lacks, where an int8 output is now int16.

    Its readers now need a change of type. That has seen no data, and takes the range that they had.
    """

    def is_known(name: str) -> bool:
        return name in rows and bool(rows[name][2] > 0)

    outputs, found = {n.observes for n in plan.nodes if n.is_stateful or n.is_widened}, {}
    for node in plan.nodes if outputs else ():
        if node.op is REQUANTIZE and node.observes and (index := node.inputs[0]) is not None:
            names = plan.nodes[index].ranges
            is_new = outputs.intersection(names) and not is_known(node.observes)
            if is_new and all(map(is_known, names)):
                low, high, count = torch.stack([rows[name] for name in names]).unbind(1)
                found[node.observes] = torch.stack([low.min(), high.max(), count.min()])
    return found


def older_cell_ranges(plan: Plan, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rows that hold a cell's two extremes, from when no cell could pass the fused op's limit.

    They do not tell whether it needs more, so they stay within that. Newer ones start at zero.
    """
    cells = (node.observes for node in plan.nodes if node.qscheme.is_cell)
    return {
        name: torch.cat([row[:2].clamp(-FUSED_CELL_LIMIT, FUSED_CELL_LIMIT), row[2:]])
        for name in filter(None, cells)
        if (row := rows.get(name)) is not None
        and row[0] < 0
        and row[:2].abs().max() > FUSED_CELL_LIMIT
    }
