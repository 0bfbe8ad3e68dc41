"""`search`: which layers can have int4 weights at the least cost."""

import copy
import glob
import numbers
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qat.batches import each_batch, float_type, for_the_file, last_seen
from qat.config import Config, Rule, assign_rules, selects
from qat.deploy.comparing import evaluated
from qat.deploy.exporting import build_file
from qat.deploy.lowering import Timeline
from qat.deploy.streaming import find_timeline
from qat.errors import ForwardError, QatError
from qat.execute.interpreter import Interpreter
from qat.execute.modes.observe import ObserveMode
from qat.intercept.pytrees import plain_tensors
from qat.model.install import install, prepared_state, unwrapped
from qat.model.sharded import with_whole_weights
from qat.model.state import patched_forward
from qat.quantizers.observers import OBSERVERS
from qat.training import calibrate


@with_whole_weights
def search(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    max_bytes: int,
    config: Config | None = None,
    streaming: bool = False,
) -> Config:
    """A `Config` of int8 and int4 weights whose file, at batch 1, has at most `max_bytes`.

    Each layer's sensitivity is the error that its int4 weights add to the outputs on `batches`,
    which are held in memory. The other settings are those of `config`, or else of the prepared
    model, and a rule's own `weights` stay. `model` does not change.
    """
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, numbers.Real) or not max_bytes > 0:
        raise QatError(f"max_bytes must be a number above zero, not {max_bytes!r}")
    if not isinstance(model, nn.Module):
        raise QatError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(config, (Config, type(None))):
        raise QatError(f"config must be a qat.Config, not {type(config).__name__}")
    try:
        trials = _Trials(unwrapped(model), batches, config, streaming)
        error, size = trials.error(()), trials.size(())
    except ForwardError as failure:
        raise QatError(f"forward fails on the batches, or at batch 1: {failure}") from failure
    if size <= max_bytes:
        return trials.config(())
    costs, savings = {}, {}
    for path in trials.paths:
        if trials.is_possible(path) and (saving := size - trials.size([path])) > 0:
            costs[path], savings[path] = max(trials.error([path]) - error, 0), saving
    if (least := trials.size(savings)) > max_bytes:
        raise QatError(
            f"the smallest file, with int4 weights in {len(savings)} of {len(trials.paths)} "
            f"layers, has {least:,} bytes. Raise max_bytes, or make the model smaller."
        )
    needed = size - max_bytes
    # Savings do not add up exactly: buffers are aligned, and equal ones are stored once.
    while needed < sum(savings.values()):
        chosen = _cheapest(costs, savings, needed)
        if (excess := trials.size(chosen) - max_bytes) <= 0:
            return trials.config(chosen)
        needed = sum(savings[path] for path in chosen) + min(excess, 1)
    return trials.config(savings)


def _cheapest(costs: dict[str, float], savings: dict[str, int], needed: float) -> tuple[str, ...]:
    """The knapsack problem, with one best choice kept for each thousandth of the saving."""
    best: dict[int, tuple[float, int, tuple[str, ...]]] = {0: (0, 0, ())}
    for path in costs:
        for cost, negated, paths in list(best.values()):
            choice = cost + costs[path], negated - savings[path], (*paths, path)
            place = min(int(-1000 * choice[1] / needed), 1000)
            best[place] = min(choice, best.get(place, choice))
    return best[1000][2] if 1000 in best else tuple(costs)


def _globs(rule: Rule, modules: Mapping[str, nn.Module]) -> list[str]:
    if isinstance(rule.match, str):
        return [rule.match]
    return [glob.escape(path) for path, module in modules.items() if isinstance(module, rule.match)]


class _Trials:
    """A copy of the model, tried with int4 weights in one set of modules after another."""

    def __init__(
        self, model: nn.Module, batches: Iterable[Any], config: Config | None, streaming: bool
    ) -> None:
        model = copy.deepcopy(model)
        if patched_forward(model) is None:
            install(model, Config())
        self.prepared = prepared = prepared_state(model)
        self.base = replace(config or prepared.config, weights="int8")
        self.rules = assign_rules(self.base, prepared.modules)
        self.leaders: dict[str, str] = {}  # modules that share weights are tried as one
        self._configured: Config | None = None
        self._configure(())
        self.batches = [
            prepared.root.map(lambda _, x: x.to(float_type(prepared, x)), batch)
            for batch in each_batch(prepared, batches)
        ]
        for batch in reversed(self.batches):  # so that the first is the one last seen
            with prepared.attributing_errors(batch):
                prepared.plan_for(batch)
        self.example = last_seen(prepared)
        self.streaming = streaming
        self.timeline: Timeline | None = None  # which takes ranges to find
        nodes = [node for batch in self.batches for node in prepared.plan_for(batch).plan.nodes]
        owners = dict.fromkeys(
            node.traced[0].path
            for node in nodes
            if node.is_quantized and node.op and node.op.has_weights
        )
        first_owner: dict[Tensor | str, str] = {}
        for path in owners:
            if not self.rules.get(path, Rule("")).weights:
                matrices = (p for p in prepared.modules[path].parameters(False) if p.dim() > 1)
                self.leaders[path] = first_owner.setdefault(next(matrices, path), path)
        self.paths = list(first_owner.values())
        self.expected = self._outputs(in_float=True)

    def config(self, narrow: Collection[str]) -> Config:
        """A rule reaches all that lies inside its module, so those inside come first.

        Rules by class become rules by name, which YAML can hold.
        """
        narrow = {path for path, leader in self.leaders.items() if leader in narrow}
        given = [
            replace(rule, match=match)
            for rule in self.base.rules
            for match in _globs(rule, self.prepared.modules)
        ]
        rules: dict[str, Rule] = {}
        ends: dict[str, Rule] = {}  # what the new rules so far make of each module
        for path, module in self.prepared.modules.items():
            own = self.rules.get(path, Rule(""))
            output_range = own.output_range if selects(own, path, module) else None
            wanted = replace(own, match="", output_range=output_range)
            wanted = replace(wanted, weights="int4") if path in narrow else wanted
            inherited = ends.get(path.rpartition(".")[0])
            if path in narrow or inherited not in (None, wanted) or (inherited and output_range):
                rules[path] = replace(wanted, match=glob.escape(path))
            if path in narrow or inherited is not None:
                ends[path] = wanted
        inner_first = sorted(rules, key=lambda path: -path.count(".") - bool(path))
        return replace(self.base, rules=[*map(rules.__getitem__, inner_first), *given])

    def is_possible(self, path: str) -> bool:
        self._configure([path])
        try:
            self.prepared.plan_for(self.batches[0])
        except QatError:  # the target has no int4 kernel for it
            return False
        return True

    def size(self, narrow: Collection[str]) -> int:
        self._calibrate(narrow)
        if self.streaming and self.timeline is None:
            self.timeline = find_timeline(self.prepared, self.example)
        return len(build_file(self.prepared, self.example, self.timeline)[1])

    def error(self, narrow: Collection[str]) -> float:
        """Each output's squared error over its energy, summed."""
        self._calibrate(narrow)
        found = self._outputs(in_float=False)
        return sum(
            float((found[name] - real).square().sum() / real.square().sum().clamp(min=1e-30))
            for name, real in self.expected.items()
        )

    def _configure(self, narrow: Collection[str]) -> None:
        config = self.config(narrow)
        if config != self._configured:
            self._configured = config
            if OBSERVERS[config.range_estimator].learns_scales:  # there is no training here
                config = replace(config, range_estimator="mse")
            self.prepared.reconfigure(config)

    def _calibrate(self, narrow: Collection[str]) -> None:
        self._configure(narrow)
        if not self.prepared.observer.has_data:
            calibrate(self.prepared.model, self.batches, check=False)

    def _outputs(self, in_float: bool) -> dict[str, Tensor]:
        prepared, parts = self.prepared, dict[str, list[Tensor]]()
        with prepared.as_in_a_file():
            for batch in (for_the_file(prepared, each) for each in self.batches):
                plan = prepared.plan_for(batch).plan
                given = prepared.root.map(lambda _, x: x.clone(), batch)
                run = (
                    Interpreter(ObserveMode(prepared, plan), prepared.root).run
                    if in_float
                    else None
                )
                result = run(given) if run else evaluated(prepared, given)
                for name, value in plain_tensors(result).items():
                    if name in plan.outputs:
                        parts.setdefault(name, []).append(value.flatten().float())
        return {name: torch.cat(values) for name, values in parts.items()}
