"""How training moves a range: it covers what calibration on the latest batches would find.

Batches are counted off in windows. A range grows with any batch, and shrinks only when a window
closes, to all that the window has seen. An average of the batches' extremes would lie far inside
the extremes of the data, the more so the smaller the batches.
"""

import torch
from torch import Tensor

# In batches. Each window is as long as all before it, since a new model's activations move fast.
FIRST_WINDOW, LONGEST_WINDOW = 8, 128
# For each batch after the first window, so that one wild batch costs a range a single bit.
MOST_GROWTH = 2.0
# An end stays if the window came this near to it, since the data's own extremes are rare.
SLACK = 0.2
CONSTANTS = FIRST_WINDOW, LONGEST_WINDOW, MOST_GROWTH, SLACK  # for the GPU's kernel


def advance(table: Tensor, windows: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
    """The ranges and their windows after one more batch.

    A row of `windows` is (min, max, the count at which it closes), or zeros if none is open. A
    range that has data and no window was calibrated or loaded, and lasts for the longest window.
    """
    (old, count), (seen, due) = table.split([2, 1], dim=1), windows.split([2, 1], dim=1)
    is_known, is_open = count > 0, due > 0
    due = due.where(is_open, (count + LONGEST_WINDOW).where(is_known, FIRST_WINDOW))
    reach = MOST_GROWTH * old.abs().amax(1, keepdim=True)
    batch = batch.clamp(-reach, reach).where((due > FIRST_WINDOW) & (reach > 0), batch)
    grown, seen = union(old, batch).where(is_known, batch), union(seen, batch).where(is_open, batch)
    count = count + 1
    closes = count >= due
    new = seen.where(closes & ((seen - grown).abs() > SLACK * grown.abs()), grown)
    following = torch.cat([batch, count + count.clamp(max=LONGEST_WINDOW)], dim=1)
    return torch.cat([new, count], dim=1), following.where(closes, torch.cat([seen, due], dim=1))


def union(first: Tensor, second: Tensor) -> Tensor:
    """The rows of (min, max) that cover both."""
    return torch.cat([first[:, :1].minimum(second[:, :1]), first[:, 1:].maximum(second[:, 1:])], 1)
