"""A copy of the model, tried with one choice of types after another."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from qat.batches import each_batch, float_type, for_the_file, last_seen
from qat.checks.distance import OutputNoise, float_results
from qat.config import Config, Rule, assign_rules, with_rule
from qat.core.op import UnsupportedOp
from qat.core.support import make_spec
from qat.deploy.comparing import evaluated
from qat.deploy.exporting import build_file
from qat.deploy.lowering import Timeline
from qat.deploy.streaming import find_timeline
from qat.errors import QatWarning
from qat.graph.trace import TraceNode
from qat.model.install import install, prepared_state
from qat.model.state import patched_forward
from qat.searching.noise import noise_by_module
from qat.searching.rules import with_types
from qat.searching.sizes import bytes_by_module
from qat.training import calibrate


class Choice(NamedTuple):
    """The modules with int4 weights, and those with int16 activations."""

    narrow: frozenset[str] = frozenset()
    wide: frozenset[str] = frozenset()


class File(NamedTuple):
    size: int
    shares: dict[str, float]  # by module


class Trials:
    """Each figure is measured once. `narrow` and `wide` are the modules that can be chosen."""

    def __init__(
        self, model: nn.Module, batches: Iterable[Any], config: Config | None, streaming: bool
    ) -> None:
        model = copy.deepcopy(model).requires_grad_(False)
        if patched_forward(model) is None:
            with warnings.catch_warnings(action="ignore", category=QatWarning):
                install(model, Config())  # only the Config that is returned can override a module's
        self.prepared = prepared = prepared_state(model)
        self.base = replace(config or prepared.config, weights="int8")
        prepared.reconfigure(self.base)
        self.batches = [
            prepared.root.map(lambda _, x: x.to(float_type(prepared, x)), batch)
            for batch in each_batch(prepared, batches)
        ]
        for batch in reversed(self.batches):  # so that the first is the one last seen
            with prepared.attributing_errors(batch):
                prepared.plan_for(batch)
        self.example = last_seen(prepared)
        self.streaming = streaming
        self._timeline: Timeline | None = None  # which takes ranges to find
        self._calibrated: Choice | None = None
        self._expected: list[dict[str, Tensor]] = []
        self._files: dict[Choice, File] = {}
        self._ratios: dict[Choice, float | None] = {}
        self._noises: dict[Choice, dict[str, float]] = {}

        self._rules = assign_rules(self.base, prepared.modules)
        self._calls = defaultdict[str, list[TraceNode]](list)
        for plan in prepared.plans():
            for node in plan.nodes:
                for traced in node.traced if node.is_quantized and not node.is_plain else ():
                    self._calls[traced.path] += [traced] if traced.op else []
        self.leaders = self._find_leaders()
        self.narrow = {self.leaders[path] for path in self.leaders} - {
            leader for path, leader in self.leaders.items() if not self._has(path, weights="int4")
        }
        self.wide = [
            path
            for path in self._calls
            if self.base.activations == "int8" and not self._rules.get(path, Rule("")).activations
            if self._has(path, activations="int16")
        ]

    def _find_leaders(self) -> dict[str, str]:
        """For each module whose weights may be chosen, the first that shares them."""
        leaders, first_owner = {}, dict[Tensor | str, str]()
        for path, calls in self._calls.items():
            has_weights = any(call.op and call.op.has_weight_matrix for call in calls)
            if has_weights and not self._rules.get(path, Rule("")).weights:
                matrices = (p for p in self.prepared.modules[path].parameters(False) if p.dim() > 1)
                leaders[path] = first_owner.setdefault(next(matrices, path), path)
        return leaders

    def _has(self, path: str, **types: Any) -> bool:
        """Whether the target has a kernel at these types for each op of the module."""
        config = replace(with_rule(self.base, self._rules.get(path)), **types)
        try:
            for call in self._calls[path]:
                op, settings = call.masking[:2] if call.masking else (call.op, call.settings)
                assert op is not None
                make_spec(op, settings, config, True)
        except UnsupportedOp:
            return False
        return True

    def config(self, choice: Choice) -> Config:
        narrow = {path for path, leader in self.leaders.items() if leader in choice.narrow}
        both = narrow & choice.wide
        lacking = {
            path for path in both if not self._has(path, weights="int4", activations="int16")
        }
        return with_types(self.base, self.prepared.modules, narrow, choice.wide - lacking)

    def file(self, choice: Choice) -> File:
        if choice not in self._files:
            self._calibrate(choice)
            if self.streaming and self._timeline is None:
                self._timeline = find_timeline(self.prepared, self.example)
            lowered, content = build_file(self.prepared, self.example, self._timeline)
            self._files[choice] = File(len(content), bytes_by_module(lowered, len(content)))
        return self._files[choice]

    def snr_db(self, choice: Choice) -> float | None:
        """Of `eval()` against the float model, at the worst output."""
        if choice not in self._ratios:
            self._calibrate(choice)
            prepared, noise = self.prepared, OutputNoise()
            batches = [for_the_file(prepared, batch) for batch in self.batches]
            self._expected = self._expected or [float_results(prepared, b) for b in batches]
            for batch, real in zip(batches, self._expected, strict=True):
                names, found = prepared.plan_for(batch).plan.outputs, evaluated(prepared, batch)
                noise.add(real, {name: y for name, y in found.items() if name in names})
            self._ratios[choice] = noise.snr_db
        return self._ratios[choice]

    def noise(self, choice: Choice) -> dict[str, float]:
        if choice not in self._noises:
            self._calibrate(choice)
            batches = [for_the_file(self.prepared, batch) for batch in self.batches]
            self._noises[choice] = noise_by_module(self.prepared, batches)
        return self._noises[choice]

    def _calibrate(self, choice: Choice) -> None:
        if choice != self._calibrated:
            self._calibrated = None
            self.prepared.reconfigure(self.config(choice))
            calibrate(self.prepared.model, self.batches, check=False)
            self._calibrated = choice
