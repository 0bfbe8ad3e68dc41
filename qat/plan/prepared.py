"""The state of a prepared model: its modules, plans and ranges."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from qat.config import Config
from qat.errors import QatError
from qat.plan import calls, checkpoint
from qat.plan.averaging import Follower, Seen
from qat.plan.calibration import Calibration
from qat.plan.compiling import eager_unless_inlined, run_eagerly
from qat.plan.learning import Learned
from qat.plan.planner import make_plan
from qat.plan.programs import Programs
from qat.plan.ranges import Ranges
from qat.plan.recording import record
from qat.plan.scope import Arguments, Scope, describe, evaluating
from qat.plan.sites import Plan

_MOST_REMEMBERED_SHAPES = 4096
_PLAIN = (type(None), bool, int, str)
_COMPUTES_WEIGHTS = BasePruningMethod, SpectralNorm, WeightNorm


class Prepared:
    """Pickled models name this class, and hold what `__getstate__` returns."""

    def __init__(self, model: nn.Module, config: Config, by_hand: bool = False) -> None:
        self.model = model
        self.config = config
        # A `qat.nn` module prepares itself. It cannot know what reads its output.
        self.by_hand = self.rounds_every_output = by_hand
        self.ranges = Ranges()
        self.programs = Programs()
        self.ranges_frozen = self.norm_frozen = False
        self.seen = Seen(self.ranges)
        self.follower: Follower | None = None  # of a deep copy, until it trains by itself
        self.calibration: Calibration | None = None  # while `calibrate` runs
        self.is_delayed = False  # whether training only observes, and does not round yet
        self.ignores_lengths = False  # whether sequences are packed at full length, as in a file
        self.modules: dict[str, nn.Module] = {}
        self.scopes: dict[str, Scope] = {}
        self._by_shapes: dict[Any, Plan] = {}
        self.latest_plans: dict[Any, Plan] = {}  # by the flags among the arguments

    @property
    def root(self) -> Scope:
        self.attach()
        return self.scopes[""]

    @property
    def last_arguments(self) -> Arguments | None:
        return self.seen.arguments

    def catch_up(self) -> None:
        """Bring the ranges of an averaged copy up to date. Call it before reading them."""
        if self.follower is not None:
            self.follower.catch_up(self.model, self.seen)

    def attach(self) -> None:
        """Shadow every module's `forward`. If the modules have changed, forget the plans."""
        modules = dict(self.model.named_modules())
        if modules == self.modules:
            return
        for path, module in modules.items():
            if isinstance(module, torch.jit.ScriptModule):
                raise QatError(f"{describe(path)} is TorchScript, whose ops cannot be seen")
            scope = scope_of(module)
            if scope and scope.owner is not self and not owner_of(scope).by_hand:
                what = f"module {path!r}" if path else "the model"
                raise QatError(
                    f"{what} is already prepared. Call qat.prepare once, on the whole model."
                )
        self.modules, self.scopes, self._by_shapes, self.latest_plans = modules, {}, {}, {}
        for path, module in modules.items():
            scope = scope_of(module)
            if not scope or scope.owner is not self:
                inner = vars(module).get("forward")
                scope = Scope(
                    self, module, path, inner.inner if isinstance(inner, Scope) else inner
                )
                vars(module).update(forward=scope, _qat=scope)
            scope.path, self.scopes[path] = path, scope

    # Plans

    def record(self, arguments: Arguments) -> Plan:
        """A fresh plan for these arguments."""
        root, training_inputs = self.root, tuple(self.config.training_inputs)
        args, kwargs = root.without(training_inputs, arguments)
        # In the signature's order, or the names of ranges would depend on the caller's.
        kwargs = {**{name: kwargs[name] for name in root.names if name in kwargs}, **kwargs}
        recording = record(root, Arguments(args, kwargs), training_inputs)
        plan = make_plan(recording, self.modules, self.config)
        self.ranges.add(plan.range_names)
        if self.ranges.learned:
            self.ranges.learned.warn_of_strangers(plan.learnable_names)
        return plan

    def reconfigure(self, config: Config) -> None:
        self.config, self._by_shapes, self.latest_plans = config, {}, {}

    def plan_for(self, arguments: Arguments, refresh: bool = False) -> Plan:
        compiling = torch.compiler.is_compiling()
        root = self.scopes[""] if compiling else self.root
        named = root.leaves(root.without(tuple(self.config.training_inputs), arguments))
        flags = tuple([(n, _flag(x)) for n, x in named if x is not root.defaults.get(n, root)])
        if compiling:
            if flags not in self.latest_plans:
                run_eagerly("call the prepared model once, or give qat.prepare an example")
            return self.latest_plans[flags]

        # The first axis is the batch, and no reason to record again, unless Python loops over it.
        start = 0 if flags in self.latest_plans and self.latest_plans[flags].may_loop else 1
        key = flags, tuple(x.shape[start:] for _, x in named if isinstance(x, Tensor))
        if refresh or key not in self._by_shapes:
            plan = self.record(arguments)
            if len(self._by_shapes) >= _MOST_REMEMBERED_SHAPES:
                self._by_shapes, self.latest_plans = {}, {}
            self._by_shapes[key] = next((known for known in self.plans() if known == plan), plan)
        if self.latest_plans.get(flags) is not self._by_shapes[key]:
            self.latest_plans[flags] = self._by_shapes[key]
        self.seen.arguments = root.map(lambda _, x: torch.empty_like(x, device="meta"), arguments)
        return self._by_shapes[key]

    def plans(self) -> list[Plan]:
        return list({id(plan): plan for plan in self._by_shapes.values()}.values())

    @contextmanager
    def as_in_a_file(self) -> Iterator[None]:
        """Evaluation mode, with no gradients and no autocast, and every sequence at full length."""
        before, self.ignores_lengths = self.ignores_lengths, True
        try:
            with (
                torch.no_grad(),
                evaluating(self.model),
                torch.autocast(self.device().type, enabled=False),
            ):
                # The model's own hooks run outside `forward`, so their weights may be a step old.
                for hook in self.model._forward_pre_hooks.values():
                    if isinstance(hook, _COMPUTES_WEIGHTS):
                        hook(self.model, ())
                yield
        finally:
            self.ignores_lengths = before

    def device(self) -> torch.device:
        first = next(self.model.parameters(), None)
        return self.ranges.table.device if first is None else first.device

    @eager_unless_inlined
    def call(self, scope: Scope, arguments: Arguments) -> Any:
        return calls.dispatch(self, scope, arguments)

    # Storage

    def stored(self) -> dict[str, Tensor]:
        self.catch_up()
        learned = self.ranges.learned.as_dict() if self.ranges.learned else {}
        return checkpoint.encode(
            checkpoint.Stored(self.ranges.as_dict(), self.ranges_frozen, self.norm_frozen, learned)
        )

    def restore(self, state: checkpoint.Stored) -> None:
        self.ranges.load(state.ranges)
        self.ranges_frozen, self.norm_frozen = state.ranges_frozen, state.norm_frozen
        if learned := self.ranges.learned:
            learned.held = learned.as_tensor(state.learned) if state.ranges_frozen else None
        for plan in self.plans():
            plan.trained = False

    def __getstate__(self) -> dict[str, Any]:
        # Plans are left out, since they are recorded again, and so can change between releases.
        state = {key: value.clone() for key, value in self.stored().items()}
        last = self.last_arguments
        leaves = self.scopes[""].leaves(last) if last and self.scopes else []
        is_plain = all(isinstance(x, (Tensor, float, *_PLAIN)) for _, x in leaves)
        return {
            "model": self.model,
            "config": self.config,
            "by_hand": self.by_hand,
            "state": state,
            "parameters": self.model._parameters,
            "last_arguments": tuple(last) if last and is_plain else None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Prepared.__init__(self, state["model"], state["config"], state["by_hand"])
        stored = checkpoint.decode(state["state"])
        if stored.learned:
            self.ranges.learned = Learned(stored.learned, state["parameters"])
        self.restore(stored)
        self.seen.arguments = state["last_arguments"] and Arguments(*state["last_arguments"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Prepared:
        self.catch_up()
        twin = memo[id(self)] = object.__new__(Prepared)
        with torch.inference_mode(False), torch.no_grad():
            seen = memo[id(self.seen)] = Seen(copy.deepcopy(self.ranges, memo), self.last_arguments)
            vars(twin).update(copy.deepcopy({**vars(self), "follower": None}, memo), seen=seen)
            # When a model and its average are copied together, the new pair belong together.
            source = self.follower and memo.get(id(self.follower.source))
            twin.follower = Follower(source or self.seen, self.model)
        return twin


def scope_of(module: nn.Module) -> Scope | None:
    return vars(module).get("_qat")


def owner_of(scope: Scope) -> Prepared:
    assert isinstance(scope.owner, Prepared)
    return scope.owner


def _flag(leaf: Any) -> Any:
    """What about an argument may change the path that `forward` takes, its shape apart."""
    if isinstance(leaf, Tensor):
        return leaf.dim(), leaf.is_floating_point()
    return leaf if isinstance(leaf, _PLAIN) else type(leaf).__name__
