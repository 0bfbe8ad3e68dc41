"""One call of a prepared model under a plan."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qat.core.fallbacks import find_fallback
from qat.core.inserted import DEFERRED
from qat.core.op import RAW_TYPES, Call, UnsupportedOp
from qat.core.registry import SPELLINGS, decomposes, parse
from qat.core.signatures import tensors_of
from qat.execute.autocast import is_autocast_on, without_autocast
from qat.execute.lazy import LazyTensors
from qat.execute.matching import Match, Matcher, Tag
from qat.execute.mode import FastPath, Mode, PlanHistory
from qat.execute.normalization import Normalizations
from qat.graph.plan import CallSite, PlanNode
from qat.graph.trace import is_training_input
from qat.intercept.forward import Arguments, Interceptor, PatchedForward
from qat.intercept.pytrees import tensors_in
from qat.intercept.snapshot import on_copies
from qat.intercept.stand_ins import StandIns
from qat.intercept.tags import READS_METADATA
from qat.intercept.views import ViewWrites
from qat.torch_compat.checkpointing import open_regions
from qat.torch_compat.dynamo import as_registered
from qat.torch_compat.functions import is_mask_shortcut
from qat.torch_compat.modules import is_batch_norm


class Interpreter(Interceptor):
    """Runs the user's `forward`, finds each op's site in the plan, and hands it to a mode.

    run(arguments)
        Mode.run_input, for each argument
        the user's forward
            __torch_function__, for each op
                at a site: FastPath.run, or else Mode.run_site
                elsewhere: Mode.run_other
    """

    def __init__(
        self,
        mode: Mode,
        forward: PatchedForward,
        history: PlanHistory | None = None,
        fast_paths: Sequence[FastPath] = (),
    ) -> None:
        super().__init__(mode.model)
        self.mode, self.model, self.plan, self.forward = mode, mode.model, mode.plan, forward
        self.history = PlanHistory(mode.plan) if history is None else history
        self.fast_paths = fast_paths
        # A call with no history is an extra one of ours, and leaves its arguments as they were.
        self._is_extra = history is None
        self._stand_ins: StandIns | None = None
        self.matcher = Matcher(mode.plan, mode.is_strict)
        self.watch: Callable[[PlanNode, Tensor], None] | None = None  # gets each node's output
        self.views = ViewWrites() if mode.plan.writes_parts else None
        self._lazy = LazyTensors(self.history.materialized)
        self._normalizations = Normalizations(mode.plan)
        self._merged: dict[int, Call] = {}  # the first of each two calls that are one node
        weight = next(forward.module.parameters(), mode.model.observer.table)
        self._device_type = weight.device.type
        # The site of every covered op so far, or which of a function's tensors were data, and
        # where among them a repeated run has got to.
        self._log: list[Any] = []
        self._cursor: int | None = None
        # Of a model with parts outside the file: each input's site, stand-in and own value.
        self._admitted: list[tuple[int, Tensor, Tensor]] = []

    def run(self, arguments: Arguments) -> Any:
        if not self._is_extra:
            return self.run_in_place(arguments)
        with on_copies(self.forward, arguments) as copies:
            return self.run_in_place(copies)

    def run_in_place(self, arguments: Arguments) -> Any:
        """`forward` gets these very tensors, unless they are quantized, and may write to them."""
        if not torch.compiler.is_compiling():
            for region in open_regions():
                self.mode.is_checkpointed = True
                region.interpreters.append(self)
                region.rerun = region.rerun or functools.partial(_repeat_calls, region.interpreters)
        self.mode.observations.match = () if self._cursor is None else None
        for label in self.forward.labels or ():
            self.matcher.mark(label, None)
        stand_ins = self._stand_ins = StandIns(self.forward, self._admit, arguments)
        try:
            result = self.intercept(self._call, stand_ins.arguments)
        finally:
            self._stand_ins = None
            self._admitted = self._admitted if self.mode.is_checkpointed else []
            self._lazy.materialize_all()
            for fast_path in self.fast_paths:
                fast_path.close()
            stand_ins.write_back()
        return stand_ins.in_callers_containers(result)

    def followed_plan(self, result: Any) -> bool:
        """Whether the call met all its sites and, if it is the model's, returned nothing else."""
        if self.forward.labels is not None:  # a loss may need only a part of the prediction
            return True
        sites = self.plan.modules[self.forward.path].sites
        is_whole = not self.forward.path and self.plan.border is None
        return self.matcher.kept_to(sites, result if is_whole else None)

    def _call(self, arguments: Arguments) -> Any:
        result = self.enter(self.forward, arguments)
        result = result if self.views is None else self.views.replaced(result)
        for fast_path in self.fast_paths:
            result = fast_path.finish(result)
        return result

    def before_crossing(self) -> None:
        self._note_regions()

    def cross_inwards(self, path: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        inputs = self.plan.border.inputs if self.plan.border else {}
        known = self.plan.modules[""].arguments
        return {
            name: self._admit(inputs[name], x, "")
            for name, x in tensors.items()
            if inputs.get(name) in known
        }

    def cross_outwards(self, path: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The caller of the file has each input as it was before rounding, and so has this code."""
        self._lazy.materialize(None, list(tensors.values()))
        for fast_path in self.fast_paths:
            fast_path.before_other(None, tuple(tensors.values()), {})
        return {
            name: original
            for name, x in tensors.items()
            for index, stand_in, original in self._admitted
            if x is stand_in and (tag := self.matcher.tags.get(x)) and tag.site == index
        }

    def _admit(self, name: str, x: Tensor, path: str | None = None) -> Tensor:
        arguments = self.plan.modules[self.forward.path if path is None else path].arguments
        index, original = arguments.get(name), x
        if index is not None:
            site = self.plan.sites[index]
            if self.model.observer.learned is not None:  # the scale's gradient needs it unwritten
                x = x.clone()
            x = self._watched(site, self.mode.run_input(site.node, x) if site.last else x)
            if self.passage is not None:
                self._admitted.append((index, x, original))
        if index is not None or is_training_input(name, tuple(self.model.config.training_inputs)):
            self.matcher.mark(x, index)
        return x

    def enter(self, forward: PatchedForward, arguments: Arguments) -> Any:
        module = forward.module
        if not (self.model.norm_frozen and module.training and is_batch_norm(module)):
            return super().enter(forward, arguments)
        module.training = False
        try:
            return super().enter(forward, arguments)
        finally:
            module.training = True

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_compiling = torch.compiler.is_compiling()
        func = as_registered(func) if is_compiling else func
        if self.passage is not None and self.passage.is_outside:
            return self._run_outside(func, args, kwargs)
        if not is_compiling and func in READS_METADATA:
            return self.mode.run_other(func, args, kwargs)
        if not is_compiling and func is Tensor.add_ and self._is_counting(args):
            self._note_no_site()
            return self.mode.run_other(func, args, kwargs)
        if self.mode.is_strict and is_autocast_on(self._device_type):  # by `forward` itself
            return without_autocast(
                self._device_type, self.__torch_function__, func, types, args, kwargs
            )
        if func is Tensor.__bool__ and is_mask_shortcut(func):
            return False
        if self._stand_ins is not None:
            self._stand_ins.before_op(func, args, kwargs)
        if decomposes(func, args, kwargs):
            return self.decompose(func, args, kwargs)
        call = _covered(func, args, kwargs)
        body = self._fallback(func, args, kwargs, call is not None) if self.plan.fallbacks else None
        if body is not None:
            with self:
                return body()
        may_be_plain = self.plan.has_plain_values and self._cursor is None
        if may_be_plain and (tag := self.matcher.plain_tag(func, args, kwargs, call)):
            return self._run_plain(tag, call, func, args, kwargs)
        if call is not None and not call.op.is_alias:
            return self._run_covered(call, func, args, kwargs)
        self._lazy.materialize(func, (args, kwargs))
        result = self._run_other(func, args, kwargs)
        if self._cursor is None and call is None:
            self.matcher.follow(func, args, kwargs, result, self.path)
        elif self._cursor is None and call is not None:
            self.matcher.inherit(result, call.operands[0])
        return result

    def _is_counting(self, args: tuple[Any, ...]) -> bool:
        """Whether `add_` steps a counter that no input has reached, as each batch norm does."""
        if len(args) != 2 or type(args[1]) is not int or self._cursor is not None:
            return False
        is_counter = args[0].dtype is torch.int64 and not args[0].dim()
        is_replaced = (self.path, Tensor.add_) in self.plan.fallbacks
        return is_counter and not is_replaced and self.matcher.tags.get(args[0]) is None

    def _note_no_site(self) -> None:
        """For a repeated run, which takes the call for a covered op."""
        self._note_regions()
        self._log.append(None)

    def _run_outside(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As written. Its results are followed, since training may lead them back to a site."""
        self._lazy.materialize(function, (args, kwargs))
        for fast_path in self.fast_paths:
            args = fast_path.before_other(function, args, kwargs)
        result = function(*args, **kwargs)
        if self._cursor is None and not self.mode.is_strict:
            self.matcher.follow(function, args, kwargs, result, self.path)
        return result

    def _fallback(
        self, function: Any, args: Any, kwargs: Any, is_covered: bool
    ) -> Callable[[], Any] | None:
        """What runs in place of a function, if the plan has that here and it is on data."""
        if (self.path, function) not in self.plan.fallbacks:
            return None
        self._note_regions()
        if self._cursor is None:
            is_data = self.matcher.which_are_data(function, tensors_of(args, kwargs))
            self._log.append(is_data)
        else:
            is_data, self._cursor = self._log[self._cursor], self._cursor + 1
        return find_fallback(function, args, kwargs, is_data, is_covered) if any(is_data) else None

    def _run_plain(
        self, tag: Tag, call: Call | None, func: Any, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        if call is not None and not call.op.is_alias:
            self._note_no_site()
        result = self._run_other(func, args, kwargs)
        for tensor in tensors_in(args[0] if result is None else result):
            self.matcher.tags.set(tensor, tag)
        return result

    def _run_covered(self, call: Call, func: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        if self.model.norm_frozen:
            call = call.op.with_frozen_statistics(call)
        if self.model.ignores_lengths:
            call = call.op.at_full_length(call)
        site, match = self._find_site(call)
        lazy = None if site is None or site.first else self._lazy.get(call.operands[0])
        if not (lazy and site and lazy.node == site.node.index):
            self._lazy.materialize(func, (args, kwargs))
        if site is not None and self._lacks_earlier_call(site):
            result = self._run_other(func, args, kwargs)
        elif site is not None:
            self.mode.observations.match = None if match is None else match.key
            result = self._run_site(site, self._as_planned(site, call))
            result = self._lazy.overwrite(call.operands[0], result) if call.inplace else result
        elif call.op.updates_statistics:  # they are frozen and guarded here too
            result = call.op.compute(call)
        else:
            result = self._run_other(func, args, kwargs)
        own = result[0] if isinstance(result, tuple) else result
        if match is not None:
            self.matcher.tags.set(own, match.tag)
        elif self._cursor is None:
            read = tensors_in((call.operands, call.parameters))
            self.matcher.diverge(read, [own], self.path, call.op.name)
        return result

    def _run_site(self, site: CallSite, call: Call) -> Any:
        for fast_path in self.fast_paths:
            call = fast_path.adapt(site, call)
            if (result := fast_path.run(site, call, self._lazy)) is not None:
                break
        else:
            result = self.mode.run_site(site, call)
        return result if self.watch is None else self._watched(site, result)

    def _run_other(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for fast_path in self.fast_paths:
            args = fast_path.before_other(function, args, kwargs)
        return self.mode.run_other(function, args, kwargs)

    def _lacks_earlier_call(self, site: CallSite) -> bool:
        node = site.node
        if node.merges is not None and node.merges not in self._merged:
            return True
        return node.affine_from is not None and self._normalizations.is_unknown_at(site)

    def _as_planned(self, site: CallSite, call: Call) -> Call:
        """The call as its node takes it, after any nodes that the plan puts before the operands."""
        if site.mask_position is not None:
            call = call.op.with_mask(call, site.mask_position)
        if site.node.is_merged:
            kept = (call.operands[0].clone(),)  # the model may overwrite it
            self._merged[site.node.traced[0].position] = call._replace(operands=kept)
            call = Call(DEFERRED, call.operands, call)
        elif site.node.merges is not None and site.node.op is not None:
            call = site.node.op.merged_call(self._merged[site.node.merges], call)
        if site.first and site.node.affine_from is not None:
            call = self._normalizations.folded(site.node, call)
        if site.first and site.node.spec:
            op, settings = site.node.spec.op, site.node.spec.settings
            call = (op.as_planned if self.mode.is_strict else op.as_trained)(call, settings)
        for position, index in enumerate(site.node.inputs if site.first else ()):
            source = None if index is None else self.plan.nodes[index]
            if source and call.operands[position].dtype in RAW_TYPES and not site.node.moves_input:
                operands = list(call.operands)
                operands[position] = operands[position].float()
                call = call._replace(operands=tuple(operands))
            if source is not None and source.spec is not None and not source.traced:
                operands = list(call.operands)
                implied = Call(source.spec.op, (operands[position],), source.spec.settings)
                operands[position] = self._run_site(
                    CallSite(-1, site.key, source, True, True), implied
                )
                call = call._replace(operands=tuple(operands))
        return call

    def _watched(self, site: CallSite, result: Any) -> Any:
        if self.watch is not None and site.last:
            self.watch(site.node, result[0] if isinstance(result, tuple) else result)
        return result

    def _find_site(self, call: Call) -> tuple[CallSite | None, Match | None]:
        """A repeated run takes the sites from the log, and has no matches."""
        self._note_regions()
        if self._cursor is not None:
            self._cursor += 1
            return self._log[self._cursor - 1], None
        match = self.matcher.match(call, self.path)
        site = None if match is None or match.key in self.history.training_only else match.site
        self._log.append(site)
        return site, match

    def _note_regions(self) -> None:
        """Each checkpointed region that is open will run again from here."""
        if not torch.compiler.is_compiling():
            position = len(self._log) if self._cursor is None else self._cursor
            for region in open_regions():
                self.mode.is_checkpointed = True
                if not region.rerun:
                    passage = self.passage and self.passage.fork()
                    region.rerun = functools.partial(self._repeat_from, position, passage)

    def repeated(self, position: int) -> Interpreter:
        """One that makes the same decisions again, with the same qparams, and observes nothing."""
        repeat = copy.copy(self)
        repeat._lazy, repeat._cursor, repeat.watch = LazyTensors(set()), position, None
        repeat.views = self.views and ViewWrites()
        return repeat

    def _repeat_from(
        self, position: int, passage: Any, function: Callable[..., Any], *args: Any
    ) -> Any:
        repeat = self.repeated(position)
        repeat.passage = passage and passage.fork()
        return repeat.intercept(function, *args)


class _Repeater(Interceptor):
    """For a checkpoint around whole calls of a model: repeats each as it was first made."""

    def __init__(self, interpreters: list[Interpreter]) -> None:
        super().__init__(None)
        self.pending = interpreters.copy()

    def handles(self, forward: PatchedForward) -> bool:
        return bool(self.pending) and self.pending[0].forward is forward

    def enter(self, forward: PatchedForward, arguments: Arguments) -> Any:
        return self.pending.pop(0).repeated(0).run(arguments)


def _repeat_calls(interpreters: list[Interpreter], function: Callable[..., Any], *args: Any) -> Any:
    return _Repeater(interpreters).intercept(function, *args)


def _covered(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    if function not in SPELLINGS:
        return None
    try:
        return parse(function, args, kwargs)
    except (UnsupportedOp, TypeError):  # if such a call reaches an output, the tracer says so
        return None
