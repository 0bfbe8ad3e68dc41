"""The state of a prepared model: its modules, plans and ranges."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from qat.config import Config, assign_rules, assign_sides
from qat.core.op import RAW_TYPES
from qat.errors import ForwardError, QatError
from qat.execute.mode import PlanHistory
from qat.fastpaths.program_cache import ProgramCache
from qat.graph.axes import sequence_batch
from qat.graph.carried import carried_state
from qat.graph.plan import Plan, Tuned
from qat.graph.planner import make_plan
from qat.graph.trace import Trace, ancestors
from qat.graph.tracer import trace
from qat.intercept.borders import Zones, replay_of
from qat.intercept.forward import (
    KEPT,
    Arguments,
    Interceptor,
    PatchedForward,
    describe,
    evaluating,
    without_kept,
)
from qat.intercept.snapshot import on_copies, taken_back
from qat.kernels.fast_paths import is_capturing
from qat.model.averaging import Follower, Observed
from qat.model.kept_states import KeptStates
from qat.model.loaded_ranges import LoadedRanges
from qat.model.own_configs import HAS_CONFIG, warn_of_overridden
from qat.model.sharing import own_stateless_modules
from qat.quantizers.calibration import Calibration
from qat.quantizers.observer import OBSERVERS, Observer
from qat.targets import TARGETS
from qat.tflite.target import Target
from qat.torch_compat.dynamo import graph_break
from qat.torch_compat.fsdp import with_stand_ins
from qat.torch_compat.modules import forward_pre_hooks

PLAIN_TYPES = (type(None), bool, int, str)
_MOST_REMEMBERED_SHAPES = 4096
_COMPUTES_WEIGHTS = BasePruningMethod, SpectralNorm, WeightNorm

# By `id`, which is all that compiled code can hand to an op.
LIVE_STATES: weakref.WeakValueDictionary[int, ModelState] = weakref.WeakValueDictionary()


class ModelState:
    def __init__(self, model: nn.Module, config: Config, by_hand: bool = False) -> None:
        LIVE_STATES[id(self)] = self
        self.model = model
        self.config = config
        # A `qat.nn` module prepares itself. It cannot know what reads its output.
        self.by_hand = self.rounds_every_output = by_hand
        self.observed = Observed(OBSERVERS[config.range_estimator]())
        self.tuned: Tuned = {}
        self.loaded = LoadedRanges()
        self.programs = ProgramCache()
        self.norm_frozen = False
        self.follower: Follower | None = None  # of a deep copy, until it trains by itself
        self.calibration: Calibration | None = None  # while `calibrate` runs
        self.is_delayed = False  # whether training only observes, and does not quantize yet
        self.ignores_lengths = False  # whether sequences are packed at full length, as in a file
        self.modules: dict[str, nn.Module] = {}
        self.forwards: dict[str, PatchedForward] = {}
        self.borrowed: dict[nn.Module, PatchedForward] = {}
        self.kept = KeptStates(self)
        self.zones: Zones | None = None  # if some part is outside the file
        self.loss_calls: dict[Any, Any] = {}  # by the kind of batch; see `loss_calls.py`
        self._by_shapes: dict[Any, PlanHistory] = {}
        self._batch_axes: dict[Any, dict[str, int]] = {}
        self.latest: dict[Any, PlanHistory] = {}  # by the flags among the arguments
        # The plans whose calls change the model, the arguments or a random generator.
        self.changing_state: set[PlanHistory] = set()
        self.derived_ranges: dict[str, list[float]] = {}  # rows that `export` has filled in
        self._eager_flags: dict[Any, bool] = {}  # of the calls that cannot be compiled

    def call(self, forward: PatchedForward, arguments: Arguments) -> Any:
        raise NotImplementedError

    @property
    def observer(self) -> Observer:
        return self.observed.observer

    @property
    def target(self) -> Target:
        return TARGETS[self.config.target]

    @property
    def training_inputs(self) -> tuple[str, ...]:
        return tuple(self.config.training_inputs)

    @property
    def root(self) -> PatchedForward:
        self.attach()
        return self.forwards[""]

    @property
    def last_arguments(self) -> Arguments | None:
        return self.observed.arguments

    def device(self) -> torch.device:
        first = next(self.model.parameters(), None)
        return self.observer.table.device if first is None else first.device

    def catch_up(self) -> None:
        """Bring the ranges up to date, after averaging or a step in eval mode, to be read."""
        if self.observed.eval_training.catch_up(self.model, self.observer):
            self.follower = None
        if self.follower is not None:
            self.follower.catch_up(self.model, self.observed)

    def attach(self) -> None:
        """Patch every module's `forward`. If the modules have changed, forget the plans."""
        modules = dict(self.model.named_modules())
        if modules == self.modules:
            return
        refuse_torchscript(self.model)
        for path, module in modules.items():
            if self._is_taken(module) and not (path and vars(module)["_qat"].path):
                what = f"module {path!r}" if path else "the model"
                raise QatError(
                    f"{what} is already prepared. Call qat.prepare once, on the whole model."
                )
        if own_configs := self._own_configs(modules):
            warn_of_overridden(own_configs, self.config, modules)
        own_stateless_modules(self.model, self._is_taken)
        modules, self.borrowed = dict(self.model.named_modules()), {}
        self.modules, self.forwards, self._by_shapes, self.latest = modules, {}, {}, {}
        for path, module in modules.items():
            forward = patched_forward(module)
            if not forward or forward.owner is not self:
                inner = vars(module).get("forward")
                inner = inner.inner if isinstance(inner, PatchedForward) else inner
                forward = PatchedForward(self, module, path, inner)
                if self._is_taken(module):
                    self.borrowed[module] = forward
                else:
                    vars(module).update(forward=forward, _qat=forward)
            forward.path, self.forwards[path] = path, forward
        self._set_sides(assign_sides(self.config, modules))
        self.kept = KeptStates(self)

    def _own_configs(self, modules: dict[str, nn.Module]) -> dict[str, Config]:
        """Of the `qat.nn` modules that were given one, and still quantize themselves."""
        forwards = {p: patched_forward(m) for p, m in modules.items() if HAS_CONFIG in vars(m)}
        owners = {path: forward and forward.owner for path, forward in forwards.items()}
        return {
            path: owner.config
            for path, owner in owners.items()
            if isinstance(owner, ModelState) and owner.by_hand and owner is not self
        }

    def _set_sides(self, sides: dict[str, bool]) -> None:
        self.zones = Zones(sides, self.modules) if any(sides.values()) else None

    def _is_taken(self, module: nn.Module) -> bool:
        """Whether another prepared model has patched it."""
        forward = patched_forward(module)
        return forward is not None and forward.owner is not self and not forward.owner.by_hand

    def reconfigure(self, config: Config) -> None:
        """Start again with other settings, and with no ranges."""
        self.config, self._by_shapes, self.latest = config, {}, {}
        self.follower, self.tuned = None, {}
        self._set_sides(assign_sides(config, self.modules))
        self.observed.observer, self.loaded = OBSERVERS[config.range_estimator](), LoadedRanges()

    def retune(self, tuned: Tuned) -> None:
        """Plan anew under other choices. The ranges stay."""
        if tuned != self.tuned:
            self.tuned, self._by_shapes, self.latest = dict(tuned), {}, {}

    # Plans

    def trace(self, arguments: Arguments) -> Trace:
        root = self.root
        args, kwargs = root.without(self.training_inputs, arguments)
        # In the signature's order, or the names of ranges would depend on the caller's.
        kwargs = {**{name: kwargs[name] for name in root.names if name in kwargs}, **kwargs}
        with self._unsharded(Arguments(args, kwargs)) as given:
            return trace(root, given, self.training_inputs)

    @contextmanager
    def _unsharded(self, arguments: Arguments) -> Iterator[Arguments]:
        """For a call that one rank may make alone, and whose values do not matter."""
        with with_stand_ins(self.model) as dtype:
            if dtype is not None:
                arguments = self.root.map(
                    lambda _, x: x.to(dtype) if x.is_floating_point() else x, arguments
                )
            yield arguments

    def make_plan(self, arguments: Arguments) -> Plan:
        """A fresh plan, with the shapes of these arguments."""
        traced = self._traced(given := self.kept.added(self.root, arguments))
        if self._finds_states(traced, given):
            return self.make_plan(without_kept(arguments))
        return self._planned(traced, given)[1]

    def _traced(self, arguments: Arguments) -> Trace:
        with self._unsharded(arguments) as given:
            return self.trace(given)

    def find_states(self, arguments: Arguments) -> None:
        self._finds_states(self._traced(arguments), arguments)

    def _finds_states(self, traced: Trace, arguments: Arguments) -> bool:
        """Take on any further states that the model keeps, unless no plan can hold them."""
        root, kept = self.root, self.kept
        new = traced.holders.difference(kept.places)
        own = without_kept(root.without(self.training_inputs, arguments))
        key = new, tuple((name, _flag(x)) for name, x in root.leaves(own))
        if not new or key in kept.examined or replay_of(arguments):
            return False
        kept.examined.add(key)
        before = dict(kept.places)
        try:
            with self.as_in_a_file(), self._unsharded(own) as given:
                carried = carried_state(root, given, self.training_inputs)
            steady = {p: each for p, each in carried.items() if each.is_steady and p in new}
            if steady:
                kept.adopt(steady, root)
                make_plan(self._traced(kept.added(root, own)), self.modules, self.config)
        except Exception:  # they train as constants then, and `export` refuses them by name
            kept.places = before
        return kept.places.keys() != before.keys()

    def _planned(self, traced: Trace, arguments: Arguments) -> tuple[Trace, Plan]:
        with self._unsharded(arguments) as given:
            try:
                plan = make_plan(traced, self.modules, self.config, self.tuned)
            except QatError:
                if (found := self._with_float_ends_outside(traced, given)) is None:
                    raise
                traced, plan = found
        self.observer.add(plan.observed_ranges)
        self.loaded.adopt(plan, self.modules, self.observer)
        if self.observer.learned:
            self.observer.learned.warn_if_not_learned(plan.learned_names)
        return traced, plan

    def _with_float_ends_outside(
        self, traced: Trace, arguments: Arguments
    ) -> tuple[Trace, Plan] | None:
        """A module that is to stay in float, and that no file can hold, may be at either end."""
        rules, before = assign_rules(self.config, self.modules), self.zones
        sides = dict(before.stated) if before else {}
        for node in ancestors(traced.nodes, [x for x in traced.outputs.values() if x]):
            path, rule = node.path, rules.get(node.path)
            if node.problem and rule and not (rule.quantize or node.is_loss):
                while path and rules.get(path.rpartition(".")[0]) is rule:
                    path = path.rpartition(".")[0]
                sides.setdefault(path, True)
        if replay_of(arguments) or sides == (before.stated if before else {}):
            return None
        self._set_sides(sides)
        try:
            plan = make_plan(traced := self.trace(arguments), self.modules, self.config, self.tuned)
        except QatError:
            self.zones = before
            return None
        self._by_shapes, self.latest = {}, {}
        return traced, plan

    def plan_for(self, arguments: Arguments, refresh: bool = False) -> PlanHistory:
        """The remembered plan. It has the shapes of the first call that took its path."""
        compiling = torch.compiler.is_compiling()
        root = self.forwards[""] if compiling else self.root
        is_callers = not (replay_of(arguments) or KEPT in arguments.kwargs)  # and not made by us
        given, arguments = arguments, self.kept.added(root, arguments)
        named = root.leaves(root.without(self.training_inputs, arguments))
        flags = tuple([(n, _flag(x)) for n, x in named if x is not root.defaults.get(n, root)])
        if compiling:
            if flags not in self.latest:
                graph_break("call the prepared model once, or give qat.prepare an example")
            if flags in self._eager_flags:
                graph_break("forward writes to a part of a tensor")
            return self.latest[flags]

        # The first axis is the batch, and no reason to trace again, unless Python loops over it.
        start = 0 if flags in self.latest and self.latest[flags].plan.may_loop else 1
        if flags in self.latest and (latest := self.latest[flags].plan).border is not None:
            # Nor is the size of what only code outside the file reads, such as each image's.
            named = [(name, x) for name, x in named if name in latest.modules[""].arguments]
        key = flags, tuple(x.shape[start:] for _, x in named if isinstance(x, Tensor))
        if refresh or key not in self._by_shapes:
            if self._finds_states(traced := self._traced(arguments), arguments):
                return self.plan_for(without_kept(given))
            traced, plan = self._planned(traced, arguments)
            if len(self._by_shapes) >= _MOST_REMEMBERED_SHAPES:
                self._by_shapes, self.latest, self.changing_state = {}, {}, set()
            known = (history for history in self.histories() if history.plan == plan)
            history = self._by_shapes[key] = next(known, None) or PlanHistory(plan)
            self.changing_state.update([history] if traced.changes_state else [])
            if traced.writes_through_views or traced.writes_parts:
                self._eager_flags[flags] = True
        if self.latest.get(flags) is not self._by_shapes[key]:
            self.latest[flags] = self._by_shapes[key]
        if is_callers:
            self.observed.arguments = root.map(
                lambda _, x: torch.empty_like(x, device="meta"), given
            )
        return self._by_shapes[key]

    def before_changes(
        self, history: PlanHistory, forward: PatchedForward, arguments: Arguments
    ) -> Arguments:
        """The arguments in containers that the coming call will not change, to be traced later."""
        if torch.compiler.is_compiling() or history not in self.changing_state:
            return arguments
        return forward.map(lambda _, x: x, arguments)

    def replan(self) -> None:
        """If the plans were lost, as they are in a pickle, make that of the latest call again."""
        if not self.latest and self.last_arguments:
            device = self.device()
            zeros = self.root.map(
                lambda _, x: torch.zeros_like(x, device=device), self.last_arguments
            )
            self.plan_for(zeros)

    def histories(self) -> list[PlanHistory]:
        return list(dict.fromkeys(self._by_shapes.values()))

    def plans(self) -> list[Plan]:
        return [history.plan for history in self.histories()]

    def batch_axes(self, arguments: Arguments) -> dict[str, int]:
        """The batch axis of each tensor that has one: the first, unless an op says otherwise."""
        root = self.root
        given = root.plain_tensors(arguments)
        size, axes = next((len(x) for x in given.values() if x.dim() > 1), None), dict[str, int]()
        with self.attributing_errors(arguments):
            plan = self.plan_for(arguments).plan
        if any(node.op and node.op.has_own_batch_axis for node in plan.nodes):
            own_size, axes = sequence_batch(self.trace(arguments))
            named = root.leaves(arguments)
            packed = [n for n, x in named if n in given and x.dim() < given[n].dim()]
            axes.update(dict.fromkeys(packed, 1))
            size = own_size if axes or own_size == 1 else size
        return {**{name: 0 for name, x in given.items() if x.shape[:1] == (size,)}, **axes}

    def keep_rows(self, arguments: Arguments, is_training: bool) -> None:
        if is_capturing(self.observer.table):  # the copies would hold nothing before a replay
            return
        root = self.forwards[""]
        given = root.without(self.training_inputs, arguments)
        self.observed.recent = self.observed.recent.after_call(
            root, given, lambda: self._remembered_batch_axes(given), is_training
        )

    def _remembered_batch_axes(self, arguments: Arguments) -> dict[str, int]:
        if self.zones is not None:  # code outside the file may make the batch from anything
            return {}
        named = self.forwards[""].leaves(arguments)
        key = tuple((name, _flag(x)) for name, x in named)
        if key not in self._batch_axes:
            self._batch_axes[key] = self.batch_axes(arguments)
        return self._batch_axes[key]

    # Other ways to call the model

    def run_in_float(self, forward: PatchedForward, arguments: Arguments) -> Any:
        interceptor = Interceptor(self)
        if not self.ignores_lengths:
            return interceptor.intercept(interceptor.enter, forward, arguments)
        with on_copies(forward, arguments) as copies:
            return interceptor.intercept(interceptor.enter, forward, copies)

    @contextmanager
    def as_in_a_file(self) -> Iterator[None]:
        """Evaluation mode, with no gradients and no autocast, and every sequence at full length.

        The calls in it leave their arguments alone, and afterwards the model's state is as before.
        """
        before, self.ignores_lengths = self.ignores_lengths, True
        try:
            with (
                torch.no_grad(),
                evaluating(self.model),
                taken_back(self.model),
                torch.autocast(self.device().type, enabled=False),
            ):
                # The model's own hooks run outside `forward`, so their weights may be a step old.
                for hook in forward_pre_hooks(self.model):
                    if isinstance(hook, _COMPUTES_WEIGHTS):
                        hook(self.model, ())
                yield
        finally:
            self.ignores_lengths = before

    @contextmanager
    def attributing_errors(self, arguments: Arguments) -> Iterator[None]:
        """An error becomes a `ForwardError` only if the float model fails on `arguments` too."""
        try:
            yield
        except (QatError, Warning):
            raise
        except Exception:
            if (error := self._float_error(arguments)) is None:
                raise
            raise ForwardError(str(error)) from error

    def _float_error(self, arguments: Arguments) -> Exception | None:
        try:
            with self._unsharded(arguments) as given:
                self.try_in_float(given)
        except Exception as error:
            return error
        return None

    def try_in_float(self, arguments: Arguments) -> Any:
        """The float model's result in evaluation mode, from a call that is taken back."""
        with self.as_in_a_file(), warnings.catch_warnings(action="ignore"):
            return self.run_in_float(self.root, self.root.without(self.training_inputs, arguments))


def refuse_torchscript(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise QatError(
                f"{describe(path) if path else 'the model'} is TorchScript, whose ops cannot be "
                "seen. Use the nn.Module that it was made from, and load this one's state_dict."
            )


def patched_forward(module: nn.Module) -> PatchedForward | None:
    return vars(module).get("_qat")


def _flag(leaf: Any) -> Any:
    """What about an argument may change the path that `forward` takes, its shape apart."""
    if isinstance(leaf, Tensor):
        return leaf.dim(), leaf.dtype if leaf.dtype in RAW_TYPES else leaf.is_floating_point()
    return leaf if isinstance(leaf, PLAIN_TYPES) else type(leaf).__name__
