"""What `calibrate` gathers over its batches."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from qat.errors import QatError
from qat.numerics.estimators import range_from_tails
from qat.plan.ranges import Ranges


class Calibration:
    def __init__(self, estimator: str) -> None:
        self.estimator = estimator
        self._extremes = Ranges()
        self._tails: dict[str, list[tuple[Tensor, int]]] = defaultdict(list)

    def add(
        self,
        names: Iterable[str],
        seen: Mapping[str, Tensor],
        tails: Iterable[tuple[str, Tensor, int]],
    ) -> None:
        self._extremes.add(names)
        self._extremes.update(seen, widen=True)
        for name, reach, count in tails:
            if reach.isfinite().all():
                self._tails[name].append((reach.cpu(), count))

    def rows(self) -> dict[str, Tensor]:
        rows = self._extremes.as_dict()
        if unknown := [name for name, row in rows.items() if row[2] == 0]:
            raise QatError(f"every batch was empty or held NaN or infinity at {unknown[0]!r}")
        for name, found in self._tails.items():
            parts, counts = zip(*found, strict=True)
            reach = torch.cat(parts, 1).sort(descending=True).values
            rows[name][:2] = range_from_tails(self.estimator, reach, sum(counts))[0]
        return rows
