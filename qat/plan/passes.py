"""One call of a prepared model under a plan: finds each op's site and hands it to a subclass."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from qat.config import Config
from qat.ops.base import SPELLINGS, Call, Uncovered, is_composite, parse
from qat.ops.masking import MASK
from qat.ops.norm import BATCH_NORM
from qat.ops.recurrent.layer import Recurrent
from qat.ops.recurrent.packing import PACK
from qat.ops.shape import REQUANTIZE, TRANSPARENT
from qat.ops.weighted import Weighted
from qat.plan import layouts
from qat.plan.deferring import Deferred
from qat.plan.masks import is_shortcut
from qat.plan.matching import Claim, Matcher
from qat.plan.programs import Programs
from qat.plan.ranges import Ranges
from qat.plan.recompute import open_regions
from qat.plan.recording import is_training_input
from qat.plan.scope import Arguments, Interceptor, Owner, Scope
from qat.plan.sites import Plan, Site, Step
from qat.plan.structure import map_tensors, tensors_in


class ModelState(Owner, Protocol):
    config: Config
    ranges: Ranges
    programs: Programs
    ranges_frozen: bool
    norm_frozen: bool
    rounds_every_output: bool
    ignores_lengths: bool

    @property
    def modules(self) -> Mapping[str, nn.Module]: ...


class Pass(Interceptor):
    def __init__(self, state: ModelState, plan: Plan, scope: Scope, strict: bool) -> None:
        super().__init__(state)
        self.state = state
        self.plan = plan
        self.scope = scope
        self.matcher = Matcher(plan, strict)
        self.claim: Claim | None = None  # of the op being run
        self.checkpointed = False
        self.deferred = Deferred(plan.looked_at)
        self.rearranged = False  # whether a tensor lies otherwise in memory than it would in float
        # Called with each step's output.
        self.watch: Callable[[Step, Tensor], None] | None = None
        # The site of every covered op so far, and where in it a repeated run has got to.
        self._log: list[Site | None] = []
        self._cursor: int | None = None

    def run_input(self, step: Step, x: Tensor) -> Tensor:
        """An argument, as the step whose output it stands for would have left it."""
        raise NotImplementedError

    def run_site(self, site: Site, call: Call) -> Any:
        """The site's result, never in place."""
        raise NotImplementedError

    def run_other(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An op that is no site."""
        if self.rearranged and not self.checkpointed:  # whose second run needs the same layouts
            layouts.restore_for(function, (args, kwargs))
        if self.rearranged and function in (Tensor.view, Tensor.view_as):
            try:
                return function(*args, **kwargs)
            except RuntimeError:
                args = args[0].contiguous(), *args[1:]
        return function(*args, **kwargs)

    @property
    def is_repeat(self) -> bool:
        return self._cursor is not None

    def parameters_of(self, step: Step, call: Call) -> list[Tensor | None]:
        """A layer's weight and bias, then those of the batch norm that it folds."""
        modules = self.state.modules
        norm = [None if at is None else getattr(modules[at[0]], at[1]) for at in step.norm]
        return [*call.parameters, *norm]

    def with_learned(self, step: Step, call: Call) -> Call:
        """The call with the learned step of its weights, if they have one."""
        learned, name = self.state.ranges.learned, step.weights_name
        if learned is None or name not in learned.places:
            return call
        value = learned.values()[learned.places[name]].clone()
        if isinstance(call.op, Recurrent):
            return call._replace(parameters=(*call.parameters[:-1], value))
        return call._replace(extra=value) if isinstance(call.op, Weighted) else call

    def run(self, arguments: Arguments) -> Any:
        if not torch.compiler.is_compiling():
            for region in open_regions():
                self.checkpointed = True
                region.passes.append(self)
                region.rerun = region.rerun or functools.partial(_repeat_calls, region.passes)
        try:
            return self.intercept(self._call, self.scope.map(self._admit, arguments))
        finally:
            self.deferred.settle_all()
            if self.rearranged and self.scope.module.training and not self.checkpointed:
                layouts.restore(layouts.kept_by(self.state.modules.values()))

    def _call(self, arguments: Arguments) -> Any:
        result = self.enter(self.scope, arguments)
        if self.rearranged and not all(x.is_contiguous() for x in tensors_in(result)):
            return map_tensors(lambda _, x: x.contiguous(), result)
        return result

    def _admit(self, name: str, x: Tensor) -> Tensor:
        index = self.plan.entries[self.scope.path].arguments.get(name)
        if index is not None:
            site = self.plan.sites[index]
            x = self._watched(site, self.run_input(site.step, x) if site.last else x)
        if index is not None or is_training_input(name, tuple(self.state.config.training_inputs)):
            self.matcher.mark(x, index)
        return x

    def enter(self, scope: Scope, arguments: Arguments) -> Any:
        module = scope.module
        is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
        if not (is_norm and module.training and self.state.norm_frozen):
            return super().enter(scope, arguments)
        module.training = False
        try:
            return super().enter(scope, arguments)
        finally:
            module.training = True

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_shortcut(func):
            return False
        if is_composite(func, args, kwargs):
            return self.expand(func, args, kwargs)
        call = _covered(func, args, kwargs)
        if call is None or call.op is TRANSPARENT:
            self.deferred.settle(func, (args, kwargs))
            result = self.run_other(func, args, kwargs)
            if self.is_repeat:
                pass
            elif call is None:
                self.matcher.follow(func, args, kwargs, result, self.path)
            else:
                self.matcher.inherit(result, call.operands[0])
            return result

        if call.op is BATCH_NORM and self.state.norm_frozen:
            call = BATCH_NORM.frozen(call)
        if call.op is PACK and self.state.ignores_lengths:
            call = PACK.at_full_length(call)
        site = self._find_site(call)
        promise = self.deferred.promise_of(call.operands[0])
        if not (promise and site and not site.first and promise.step == site.step.index):
            self.deferred.settle(func, (args, kwargs))
        if site is not None:
            own_call = self.with_learned(site.step, self._converted(site, call))
            result = self._watched(site, self.run_site(site, own_call))
            result = self.deferred.overwrite(call.operands[0], result) if call.inplace else result
        else:
            result = (
                call.op.compute(call)
                if call.op is BATCH_NORM
                else self.run_other(func, args, kwargs)
            )
        own = result[0] if isinstance(result, tuple) else result
        if self.claim is not None:
            self.matcher.tags.set(own, self.claim.tag)
        elif not self.is_repeat:
            read = tensors_in((call.operands, call.parameters))
            self.matcher.depart(read, [own], self.path, call.op.name)
        return result

    def _converted(self, site: Site, call: Call) -> Call:
        """The call as the step takes it, with its operands in the step's types."""
        if site.step.layer is not None and site.step.layer.op == MASK.name != call.op.name:
            scores, mask = call.operands[:: -1 if isinstance(site.key[3][0], str) else 1]
            call = Call(MASK, (scores,), (True,), extra=mask)
        steps = [None if index is None else self.plan.steps[index] for index in site.step.inputs]
        if not (site.first and any(step is not None and step.is_implied for step in steps)):
            return call
        operands = list(call.operands)
        for position, step in enumerate(steps):
            if step is not None and step.is_implied:
                implied = Site(-1, site.key, step, True, True)
                result = self.run_site(implied, Call(REQUANTIZE, (operands[position],)))
                operands[position] = self._watched(implied, result)
        return call._replace(operands=tuple(operands))

    def _watched(self, site: Site, result: Any) -> Any:
        if self.watch is not None and site.last:
            self.watch(site.step, result[0] if isinstance(result, tuple) else result)
        return result

    def _find_site(self, call: Call) -> Site | None:
        if not torch.compiler.is_compiling():
            position = len(self._log) if self._cursor is None else self._cursor
            for region in open_regions():
                self.checkpointed = True
                region.rerun = region.rerun or functools.partial(self._repeat_from, position)
        if self._cursor is not None:
            self._cursor += 1
            return self._log[self._cursor - 1]
        claim = self.claim = self.matcher.match(call, self.path)
        site = None if claim is None or claim.key in self.plan.declined else claim.site
        self._log.append(site)
        return site

    def repeated(self, position: int) -> Pass:
        """A pass that makes this one's decisions again, on the same grids, and observes nothing."""
        repeat = copy.copy(self)
        repeat.deferred = Deferred(set())
        repeat._cursor, repeat.claim, repeat.watch = position, None, None
        return repeat

    def _repeat_from(self, position: int, function: Callable[..., Any], *args: Any) -> Any:
        return self.repeated(position).intercept(function, *args)


class _Repeater(Interceptor):
    """For a checkpoint around whole calls of a model: repeats each as it was first made."""

    def __init__(self, passes: list[Pass]) -> None:
        super().__init__(None)
        self.pending = passes.copy()

    def handles(self, scope: Scope) -> bool:
        return bool(self.pending) and self.pending[0].scope is scope

    def enter(self, scope: Scope, arguments: Arguments) -> Any:
        return self.pending.pop(0).repeated(0).run(arguments)


def _repeat_calls(passes: list[Pass], function: Callable[..., Any], *args: Any) -> Any:
    return _Repeater(passes).intercept(function, *args)


def _covered(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    if function not in SPELLINGS:
        return None
    try:
        return parse(function, args, kwargs)
    except Uncovered:
        return None


def compute(call: Call) -> Any:
    """The call's float result, leaving its operand free to be overwritten."""
    if call.inplace and call.op.saves_operands and torch.is_grad_enabled():
        first = call.operands[0].clone()
        operands = [first if x is call.operands[0] else x for x in call.operands]
        call = Call(call.op, tuple(operands), call.settings, call.parameters)
    return call.op.compute(call)
