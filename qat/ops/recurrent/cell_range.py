"""How far the range of an LSTM's cell must reach.

Far from zero its tanh is flat, so saturation costs nothing until the cell comes back. A wider range
does cost: it coarsens the step of every unit, and small increments then vanish. So a large value
counts only if the cell is seen to count down from it, and not if it drifts, leaks or is reset.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.kernels.fake_quant import is_eager
from qat.kernels.fast_paths import on_cpu
from qat.numerics.scales import FUSED_CELL_LIMIT

_LEAST_KEPT = 0.99  # by the forget gate, in a step that counts
_LEAST_DECREMENT = 0.25
_STEEP_RISE, _SHORTEST_COUNT = 0.5, 8  # that together foretell a longer count
CONSTANTS = _LEAST_KEPT, _LEAST_DECREMENT, _STEEP_RISE, _SHORTEST_COUNT, FUSED_CELL_LIMIT  # a GPU's


def cell_reach(initial: Tensor, cells: Tensor, forgets: Tensor, limit: Tensor) -> list[Tensor]:
    """Zero and the reach. `cells` are those of each step, before they saturate at `limit`."""
    sizes = torch.cat([initial.detach()[None], cells.detach()]).abs_()
    if not cells.numel():
        return [sizes]
    if on_cpu(sizes) and is_eager(sizes):  # where it costs nothing to look first
        peaks = sizes.amax(0)
        may_count = ~(peaks < min(_SHORTEST_COUNT, float(peaks.amax())))
        sizes, forgets = sizes[:, may_count], forgets[:, may_count]
    before, after, held = sizes[:-1], sizes[1:], sizes[:-1].minimum(limit)
    counts_down = (forgets * held - after >= _LEAST_DECREMENT) & (forgets >= _LEAST_KEPT)
    rise = after - held
    # Under steady gates, a cell that rises by r from c ends at c / (1 - r) or beyond.
    heading = before / (1 - rise).clamp_(min=2**-6)
    heading = heading.where((rise >= _STEEP_RISE) & (before >= _SHORTEST_COUNT), 0)
    reach = heading.amax().maximum(sizes.amax()).clamp(max=FUSED_CELL_LIMIT)
    return [F.pad(reach.maximum(before.where(counts_down, 0).amax())[None], (1, 0))]
