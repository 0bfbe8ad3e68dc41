"""Times rivals in turns within one process, so that a busy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Work = Callable[[], object]
ROUNDS = 15
_SECONDS_A_TURN = 0.05


@dataclass
class Timings:
    seconds: dict[str, list[float]]  # by rival, then by round

    def milliseconds(self, name: str) -> str:
        return f"{1000 * statistics.median(self.seconds[name]):.3g}"

    def ratio(self, first: str, second: str) -> str:
        """The median and quartiles of one's time over the other's, round by round."""
        pairs = zip(self.seconds[first], self.seconds[second], strict=True)
        low, median, high = statistics.quantiles([a / b for a, b in pairs])
        return f"{median:.2f} ({low:.2f}-{high:.2f})"


def race(rivals: Mapping[str, Work], device: torch.device, rounds: int = ROUNDS) -> Timings:
    repeats = {}
    for name, work in rivals.items():
        _time(work, 3, device)  # compiles kernels and records plans
        repeats[name] = max(1, round(_SECONDS_A_TURN / _time(work, 1, device)))
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, work in rivals.items():
            seconds[name].append(_time(work, repeats[name], device))
    return Timings(seconds)


def _time(work: Work, repeats: int, device: torch.device) -> float:
    backend = getattr(torch, device.type)
    backend.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    backend.synchronize()
    return (time.perf_counter() - start) / repeats


def training_step(model: torch.nn.Module, loss: Callable[[torch.nn.Module], torch.Tensor]) -> Work:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()

    return step
