"""The state of a prepared model, and what a call of it does."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from qat.config import Config
from qat.errors import QatError, QatWarning
from qat.plan import checkpoint
from qat.plan.averaging import Follower, Seen
from qat.plan.calibration import Calibration
from qat.plan.compiling import eager_unless_inlined, run_eagerly
from qat.plan.distributed import share_after_this_call
from qat.plan.evaluation import ExactPass
from qat.plan.inference import InferencePass
from qat.plan.learning import Learned
from qat.plan.planner import make_plan
from qat.plan.programs import Programs
from qat.plan.ranges import Ranges
from qat.plan.recording import record
from qat.plan.scope import Arguments, Interceptor, Scope, describe, evaluating
from qat.plan.sites import Plan
from qat.plan.structure import tensors_in
from qat.plan.training import FakeQuantPass, FloatPass
from qat.plan.undoing import snapshot

_MOST_REMEMBERED_SHAPES = 4096
_UNSEEN = "the compiler hides some ops of the prepared model, such as `x.T` or `for row in x`"
_PLAIN = (type(None), bool, int, str)
_COMPUTES_WEIGHTS = BasePruningMethod, SpectralNorm, WeightNorm
_TRAINS_DIFFERENTLY = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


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
        self._by_flags: dict[Any, Plan] = {}  # the plan last used, most recent last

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
        self.modules, self.scopes, self._by_shapes, self._by_flags = modules, {}, {}, {}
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
        self.config, self._by_shapes, self._by_flags = config, {}, {}

    def plan_for(self, arguments: Arguments, refresh: bool = False) -> Plan:
        compiling = torch.compiler.is_compiling()
        root = self.scopes[""] if compiling else self.root
        named = root.leaves(root.without(tuple(self.config.training_inputs), arguments))
        flags = tuple([(n, _flag(x)) for n, x in named if x is not root.defaults.get(n, root)])
        if compiling:
            if flags not in self._by_flags:
                run_eagerly("call the prepared model once, or give qat.prepare an example")
            return self._by_flags[flags]

        # The first axis is the batch, and no reason to record again, unless Python loops over it.
        start = 0 if flags in self._by_flags and self._by_flags[flags].may_loop else 1
        key = flags, tuple(x.shape[start:] for _, x in named if isinstance(x, Tensor))
        if refresh or key not in self._by_shapes:
            plan = self.record(arguments)
            if len(self._by_shapes) >= _MOST_REMEMBERED_SHAPES:
                self._by_shapes, self._by_flags = {}, {}
            self._by_shapes[key] = next((known for known in self.plans() if known == plan), plan)
        if self._by_flags.get(flags) is not self._by_shapes[key]:
            self._by_flags[flags] = self._by_shapes[key]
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

    # Calls

    @eager_unless_inlined
    def call(self, scope: Scope, arguments: Arguments) -> Any:
        if self.scopes.get(scope.path) is not scope:
            self.attach()
        if not (scope.module.training and torch.compiler.is_compiling()):
            self.catch_up()
        if self.ranges.learned is not None and not torch.compiler.is_compiling():
            self.ranges.learned.check_optimizer(self.model)
        if scope.module.training:
            self.follower = None
            share_after_this_call()
        plan = self._plan_for_part(scope) if scope.path else self.plan_for(arguments)
        if plan is None:
            return self._run_in_float(scope, arguments)
        inputs = [x for x in tensors_in(arguments) if x.is_floating_point()]
        self.ranges.move_to(inputs[0].device if inputs else self.device())
        if scope.module.training:
            return self._train(plan, scope, arguments)
        device_type = self.ranges.table.device.type
        if device_type == "meta" or not torch.is_autocast_enabled(device_type):
            return self._evaluate(plan, scope, arguments)
        dtype = next(self.model.parameters(), self.ranges.table).dtype
        with torch.autocast(device_type, enabled=False):
            widened = scope.map(lambda _, x: x.to(dtype) if x.is_floating_point() else x, arguments)
            return self._evaluate(plan, scope, widened)

    def _plan_for_part(self, scope: Scope) -> Plan | None:
        """The plan for a direct call of a submodule, or None if it runs in float."""
        if not self._by_flags and self.last_arguments and not torch.compiler.is_compiling():
            device = self.device()
            self.plan_for(
                self.root.map(lambda _, x: torch.zeros_like(x, device=device), self.last_arguments)
            )
        if not self._by_flags:
            _warn(
                f"{describe(scope.path)} was called before the model as a whole, so it runs in "
                "float. Call the model once, or give qat.prepare an example."
            )
        for plan in self._by_flags.values():
            entry = plan.entries.get(scope.path)
            if entry is not None and entry.sites:
                if entry.calls > 1:
                    _warn(
                        f"the model calls {describe(scope.path)} {entry.calls} times. A "
                        "direct call uses the ranges of the first."
                    )
                return plan
        return None

    def _run_in_float(self, scope: Scope, arguments: Arguments) -> Any:
        interceptor = Interceptor(self)
        return interceptor.intercept(interceptor.enter, scope, arguments)

    def _train(self, plan: Plan, scope: Scope, arguments: Arguments) -> Any:
        if not torch.compiler.is_compiling():
            self.programs.clear()
        may_repeat = not plan.trained and not torch.compiler.is_compiling()
        undo = snapshot(self.model, self.ranges.table.device) if may_repeat else None
        kind = FloatPass if self.is_delayed else FakeQuantPass
        run = kind(self, plan, scope, strict=False)
        result = run.run(arguments)
        if not scope.path and self._path_changed(run, arguments):
            return result
        losers = run.matcher.losers()
        new_losers = [key for key in losers if key not in plan.declined]
        if new_losers:
            plan.declined.update(new_losers)
            # A training-only use of a module was quantized before it could be known as one.
            if undo is not None and not run.checkpointed:
                undo()
                run = kind(self, plan, scope, strict=False)
                result = run.run(arguments)
                losers = run.matcher.losers()
        widen = self.config.range_estimator == "minmax"
        self.ranges.update(run.observations(losers), self.ranges_frozen, widen)
        if not scope.path and not (plan.trained and plan.unmet == run.unseeded):
            plan.trained, plan.unmet = True, run.unseeded
        return result

    def _path_changed(self, run: FakeQuantPass, arguments: Arguments) -> bool:
        """Record again at each new departure from the plan, since an attribute may have changed.

        If the plan stays the same, the departure is one that training alone makes.
        """
        plan, new = run.plan, run.matcher.departures() - run.plan.departures
        if not new:
            return False
        if torch.compiler.is_compiling():
            if any(isinstance(departure, int) for departure in new):
                run_eagerly(_UNSEEN)
            return False
        if self.plan_for(arguments, refresh=True) is not plan:
            return True
        plan.departures |= new
        met = {plan.sites[index].step.index for index in run.matcher.claims}
        for site in plan.sites:
            if site.index in new and site.last and site.step.index in met and site.step.rounds:
                _warn(
                    f"train() skips a {site.key[1]} that eval() fuses into {site.step.name}, so "
                    "that layer's output is not quantized in training. Apply it in both modes."
                )
        return False

    def _evaluate(self, plan: Plan, scope: Scope, arguments: Arguments, retry: bool = True) -> Any:
        compiling = torch.compiler.is_compiling()
        run: FakeQuantPass
        if self.calibration is not None:
            run = FloatPass(self, plan, scope)
        elif not self.ranges.touched if compiling else self.ranges.unknown(plan):
            _warn(
                "eval() runs in float, because the model has seen no data on this path. "
                "Train it, or call qat.calibrate."
            )
            return self._run_in_float(scope, arguments)
        elif any(m.training and isinstance(m, _TRAINS_DIFFERENTLY) for m in scope.module.modules()):
            run = FakeQuantPass(self, plan, scope, strict=True)
        elif compiling or torch.is_grad_enabled() or not self._is_float32(arguments):
            run = ExactPass(self, plan, scope)
        else:
            run = InferencePass(self, plan, scope)

        result = run.run(arguments)
        if run.matcher.kept_to(plan.entries[scope.path].sites, None if scope.path else result):
            if self.calibration is not None:
                self.calibration.add(plan.range_names, run.observations([]), run.tails)
            return result
        if scope.path:
            _warn(
                f"a direct call of {describe(scope.path)} took a new path, and ran partly in float"
            )
            return result
        if compiling:
            run_eagerly(_UNSEEN)
        if not retry:
            raise QatError("forward does not take the path that was recorded for these arguments")
        # Something other than its arguments, such as an attribute or a hook, changed the path.
        return self._evaluate(self.plan_for(arguments, refresh=True), scope, arguments, retry=False)

    def _is_float32(self, arguments: Arguments) -> bool:
        tensors = next(self.model.parameters(), self.ranges.table), *tensors_in(arguments)
        return all(x.dtype == torch.float32 or not x.is_floating_point() for x in tensors)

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


def _warn(message: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(message, QatWarning, stacklevel=2)
