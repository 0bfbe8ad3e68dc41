"""A bounded random sample of the batches, and the model's distance to float on some of them."""

import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from qat.batches import each_batch
from qat.checks.distance import OutputNoise, float_results
from qat.checks.isolation import isolated
from qat.checks.rows import copied
from qat.execute.interpreter import Interpreter
from qat.execute.mode import Mode
from qat.graph.plan import Plan, Tuned
from qat.intercept.forward import Arguments
from qat.intercept.pytrees import plain_tensors, tensors_in
from qat.model.prepared import Prepared

_MOST_ELEMENTS, _MOST_BATCHES = 2**25, 256  # 200 photographs, or thousands of sentences
_JUDGED_SHARE, _MOST_JUDGED = 4, 16
_FEW_ELEMENTS, _MOST_GAIN = 16, 30


class Sample:
    def __init__(self, prepared: Prepared) -> None:
        self.prepared = prepared
        self._kept: list[Arguments] = []
        self._expected: list[dict[str, Tensor]] = []

    def passing(self, batches: Iterable[Any], tick: Callable[[], Any]) -> Iterator[Arguments]:
        """Every batch, each with the same chance of being kept."""
        root, generator, capacity = self.prepared.root, random.Random(0), 0
        for count, batch in enumerate(each_batch(self.prepared, batches), 1):
            given = root.without(self.prepared.training_inputs, batch)
            size = sum(x.numel() for x in tensors_in(given))
            capacity = capacity or max(1, min(_MOST_BATCHES, _MOST_ELEMENTS // size))
            if (place := count - 1 if count <= capacity else generator.randrange(count)) < capacity:
                self._kept[place : place + 1] = [
                    root.map(lambda _, x: x.to("cpu", copy=True), given)
                ]
            yield batch
            tick()
        self._put_judged_first()

    def _put_judged_first(self) -> None:
        """Some from all over, in case the batches are sorted. Silence says little of the others."""
        self._kept.sort(key=_is_silent)
        count = sum(not _is_silent(batch) for batch in self._kept)
        places = set(
            torch.linspace(count - 1, 0, self._judged_count, device="cpu").round().tolist()
        )
        order = sorted(range(len(self._kept)), key=lambda place: place not in places)
        self._kept = [self._kept[place] for place in order]

    @property
    def _judged_count(self) -> int:
        return min(_MOST_JUDGED, -(-len(self._kept) // _JUDGED_SHARE))

    def batches(self, count: int | None = None) -> Iterator[Arguments]:
        return (copied(self.prepared, batch) for batch in self._kept[:count])

    def judged(self) -> Iterator[Arguments]:
        return self.batches(self._judged_count)

    def __len__(self) -> int:
        return len(self._kept)

    def plan(self, batch: Arguments) -> Plan:
        return self.prepared.plan_for(batch).plan

    def retune(self, tuned: Tuned) -> None:
        """Plans made in an isolated call do not last, so each such call would trace anew."""
        self.prepared.retune(tuned)
        with self.prepared.as_in_a_file():
            for batch in self.batches():
                self.plan(batch)

    def run(self, mode: Mode, batch: Arguments) -> dict[str, Tensor]:
        """The results that the file has."""
        results = plain_tensors(Interpreter(mode, self.prepared.root).run(batch))
        return {name: results[name] for name in mode.plan.outputs}

    def snr_db(self) -> float | None:
        """Of `eval()` against the float model as it was when this was first asked.

        Each batch counts the same, and so does each example, however quiet it is.
        """
        prepared, found = self.prepared, []
        self._expected = self._expected or [float_results(prepared, b) for b in self.judged()]
        for batch, real in zip(self.judged(), self._expected, strict=True):
            with isolated(prepared), prepared.as_in_a_file():
                names, noise = self.plan(batch).outputs, OutputNoise()
                results = plain_tensors(prepared.root(*batch.args, **batch.kwargs))
                for name in names:
                    if name in real and real[name].is_floating_point():
                        gains = even_loudness(real[name])
                        noise.add({name: real[name] * gains}, {name: results[name] * gains})
            found += [] if noise.snr_db is None else [noise.snr_db]
        return sum(found) / len(found) if found else None


def even_loudness(result: Tensor) -> Tensor | float:
    """A gain for each example. One of a few numbers may be near zero by chance, so it gets none."""
    if result.dim() < 2 or not result.numel() or result[0].numel() < _FEW_ELEMENTS:
        return 1.0
    sizes = result.detach().float().nan_to_num(0, 0, 0).flatten(1).norm(dim=1)
    gains = (sizes.max() / sizes).nan_to_num(1, 1).clamp(max=_MOST_GAIN)
    return gains.view(-1, *[1] * (result.dim() - 1))


def _is_silent(batch: Arguments) -> bool:
    return not any(x.any() for x in tensors_in(batch))
