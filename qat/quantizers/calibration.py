"""What `calibrate` gathers over its batches."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from torch import Tensor

from qat.errors import QatError
from qat.quantizers.observer import Observer, Summary
from qat.quantizers.observers.min_max import MinMaxObserver


class Calibration:
    """Ranges over all batches together. `observer` does not change until `apply`."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._extremes = MinMaxObserver()
        self._summaries: dict[str, list[Summary]] = defaultdict(list)

    def add(
        self,
        names: Iterable[str],
        extremes: Mapping[str, Tensor],
        summaries: Iterable[tuple[str, Summary]],
    ) -> None:
        self._extremes.add(names)
        self._extremes.update(extremes)
        for name, (values, numel) in summaries:
            if values.isfinite().all():
                self._summaries[name].append(Summary(values.cpu(), numel))

    def apply(self) -> None:
        rows = self._extremes.as_dict()
        if unknown := self._extremes.unknown(rows):
            raise QatError(f"every batch was empty or held NaN or infinity at {unknown[0]!r}")
        for name, summaries in self._summaries.items():
            rows[name][:2] = self._observer.estimate(summaries)[0]
        self._observer.load({**self._observer.as_dict(), **rows})
