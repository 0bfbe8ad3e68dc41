"""Times rivals in turns within one process, so that a busy machine slows them all alike."""

import copy
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Work = Callable[[], object]
ROUNDS = 9
_SECONDS_A_TURN = 0.05


@dataclass
class Timings:
    seconds: dict[str, list[float]]  # by rival, then by round

    def ratio(self, first: str, second: str) -> str:
        """The median and quartiles of one's time over the other's, round by round."""
        if not {first, second} <= self.seconds.keys():
            return ""
        pairs = zip(self.seconds[first], self.seconds[second], strict=True)
        low, median, high = statistics.quantiles([a / b for a, b in pairs])
        return f"{median:.2f} ({low:.2f}-{high:.2f})"

    def milliseconds(self, name: str) -> str:
        return f"{1000 * statistics.median(self.seconds[name]):.3g}"


def race(rivals: Mapping[str, Work], device: torch.device, rounds: int = ROUNDS) -> Timings:
    repeats = {}
    for name, work in rivals.items():
        _time(work, 3, device)  # compiles kernels and records plans
        repeats[name] = max(1, round(_SECONDS_A_TURN / _time(work, 1, device)))
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, work in rivals.items():
            if repeats[name] > 1:
                work()  # the rival before it has left the caches cold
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


def as_cuda_graph(step: Work) -> Work:
    """The same launches, replayed with no Python between them."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda owner=step: graph.replay()  # the graph does not keep the model's memory alive


def graphed_steps(
    models: Mapping[str, torch.nn.Module], loss: Callable[[torch.nn.Module], torch.Tensor]
) -> dict[str, Work]:
    """On a GPU, the steps of copies of the float model and ours as CUDA graphs."""
    if not next(models["float"].parameters()).is_cuda:
        return {}
    steps = {name: training_step(_copy(models[name]), loss) for name in ("float", "ours")}
    return {f"{name} graph": as_cuda_graph(step) for name, step in steps.items()}


def gpu_columns(times: Timings) -> dict[str, str]:
    if "ours graph" not in times.seconds:
        return {}
    return {
        "as CUDA graphs": times.ratio("ours graph", "float graph"),
        **{
            f"{name}, ms": times.milliseconds(name)
            for name in ("float", "float graph", "float eval")
        },
    }


def inference(model: torch.nn.Module, x: torch.Tensor) -> Work:
    own = _copy(model).eval()
    return torch.no_grad()(lambda: own(x))


def _copy(model: torch.nn.Module) -> torch.nn.Module:
    own = copy.deepcopy(model)
    if isinstance(own, torch.nn.RNNBase):
        own.flatten_parameters()  # or cuDNN would gather them at every call
    return own


def peak_bytes(work: Work, model: torch.nn.Module) -> int:
    """The parameters, and the most that PyTorch has allocated at once during `work`."""
    model.zero_grad()
    held = sum(parameter.nbytes for parameter in model.parameters())
    if next(model.parameters()).is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return held + torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return held + max(itertools.accumulate(changes))
