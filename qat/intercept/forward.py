"""How the library gets between a model and its own `forward`.

Each module's `forward` is shadowed by a `PatchedForward`. The outermost one called starts an
`Interceptor`, which then sees every op, and the inner ones tell it which module is running.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qat.core.registry import decomposition_of, torch_keywords
from qat.intercept.own_eval import after_own_eval
from qat.intercept.pytrees import Mapper, leaves
from qat.intercept.views import ViewWrites
from qat.pickling import pickled_as


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


# The keyword that lists the others which hold the model's states; see `model/kept_states.py`.
KEPT = "_qat_kept"


def kept_names(arguments: Arguments) -> list[str]:
    return arguments.kwargs.get(KEPT, "").split()


def without_kept(arguments: Arguments) -> Arguments:
    ours = KEPT, *kept_names(arguments)
    return Arguments(arguments.args, {k: x for k, x in arguments.kwargs.items() if k not in ours})


def next_name(state: str) -> str:
    return f"next_{state}"


class Owner(Protocol):
    by_hand: bool
    # For the modules that an earlier prepared model has patched, this one's own stand-ins.
    borrowed: dict[nn.Module, PatchedForward]
    kept: Any  # `KeptStates`
    zones: Any  # `borders.Zones`, or None if no part is outside the file

    def call(self, forward: PatchedForward, arguments: Arguments) -> Any: ...


class _Thread(threading.local):
    interceptor: Interceptor | None = None


_thread = _Thread()


def current_interceptor() -> Interceptor | None:
    return _thread.interceptor


class _AnyEntry:
    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


@pickled_as("Scope")
class PatchedForward:
    """Stands in for one module's `forward`. Its state is a stored format."""

    labels: list[Tensor] | None = None  # those that `call_original` adds, to compute a loss
    # `torch.distributed.checkpoint` looks up each key, such as `_qat.version`, as attributes.
    version = frozen = single_path = config = ranges = learned = tuned = windows = _AnyEntry()

    def __init__(self, owner: Owner, module: nn.Module, path: str, inner: Any = None) -> None:
        self.owner = owner
        self.module = module
        self.path = path
        self.inner = inner  # a `forward` that was already set on the instance
        self._read_signature()

    def _read_signature(self) -> None:
        parameters = inspect.signature(self.__wrapped__).parameters.values()
        self.names = [p.name for p in parameters]
        self.positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.takes_any_count = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        self.takes_any_keyword = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

    def __getstate__(self) -> tuple[Any, ...]:
        return self.owner, self.module, self.path, self.inner

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.owner, self.module, self.path, self.inner = state
        self._read_signature()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The user's `forward`. Under this name, `inspect.signature` finds it."""
        return self.inner or type(self.module).forward.__get__(self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        interceptor = _thread.interceptor
        if interceptor is not None and interceptor.handles(self):
            return interceptor.call(self, Arguments(args, kwargs))
        caller = None if interceptor is None else interceptor.owner
        if interceptor is not None and caller is not None and self.module in caller.borrowed:
            return interceptor.call(caller.borrowed[self.module], Arguments(args, kwargs))
        return self.owner.call(self, Arguments(args, kwargs))

    def call_original(self, arguments: Arguments) -> Any:
        if KEPT in arguments.kwargs:
            return self.owner.kept.call(self, arguments)
        run = None if self.path else _thread.interceptor
        if run is not None and run.passage is not None and not run.passage.active:
            return run.passage.call_model(run, self, arguments)
        if self.inner is not None:
            return self.inner(*arguments.args, **arguments.kwargs)
        return type(self.module).forward(self.module, *arguments.args, **arguments.kwargs)

    def _positional_name(self, index: int) -> str:
        return self.positional[index] if index < len(self.positional) else f"input_{index}"

    def leaves(self, arguments: Arguments) -> list[tuple[str, Any]]:
        """Every value in the arguments with its name, in the order of the signature."""
        named = {self._positional_name(i): value for i, value in enumerate(arguments.args)}
        named.update({key: arguments.kwargs[key] for key in self.names if key in arguments.kwargs})
        named.update(arguments.kwargs)
        return leaves(named)

    def plain_tensors(self, arguments: Arguments) -> dict[str, Tensor]:
        """The tensors by name, with a packed sequence as [time, batch, ...]."""
        found: dict[str, Tensor] = {}
        self.map(found.setdefault, arguments, unpack=True)
        return found

    def map(
        self, function: Callable[[str, Tensor], Tensor], arguments: Arguments, unpack: bool = False
    ) -> Arguments:
        """Arguments of their own: what `forward` adds to their containers, the caller's lack."""
        return self.map_with(Mapper(function, unpack, copies_empty=True), arguments)

    def map_with(self, mapper: Mapper, arguments: Arguments) -> Arguments:
        args = [mapper.map(x, self._positional_name(i)) for i, x in enumerate(arguments.args)]
        kwargs = {name: mapper.map(x, name) for name, x in arguments.kwargs.items()}
        return Arguments(tuple(args), kwargs)

    def bound(self, arguments: Arguments) -> Arguments:
        """An example's dict is keywords, unless `forward` takes the dict itself."""
        args, kwargs = arguments
        needs_one = bool(self.positional) and self.positional[0] not in self.defaults
        is_unknown = bool(kwargs) and not args and not set(kwargs) & set(self.names)
        if is_unknown and (needs_one or not self.takes_any_keyword):
            return Arguments((kwargs,), {})
        return arguments

    def without(self, names: tuple[str, ...], arguments: Arguments) -> Arguments:
        """The arguments with those of `names` that are optional left at their defaults."""
        optional = [name for name in names if name in self.defaults]
        args = [
            self.defaults[self._positional_name(i)] if self._positional_name(i) in optional else arg
            for i, arg in enumerate(arguments.args)
        ]
        kwargs = {key: value for key, value in arguments.kwargs.items() if key not in optional}
        return Arguments(tuple(args), kwargs)


class Interceptor(TorchFunctionMode):
    """Sees the ops of one call. This base class leaves them as they are, in float."""

    def __init__(self, owner: Owner | None) -> None:
        super().__init__()
        self.owner = owner
        self.path = ""
        self.views: ViewWrites | None = None  # for a model that writes to parts of tensors
        self.passage: Any = None  # `borders.Passage`, if some part is outside the file
        if owner is not None and owner.zones is not None:
            self.passage = owner.zones.start()

    @property
    def is_outside(self) -> bool:
        """Whether the code that is running now is outside the file."""
        return self.passage is not None and self.passage.is_outside

    def before_crossing(self) -> None:
        """A module or method on the other side of the file's border is about to be called."""

    def cross_inwards(self, path: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What the file's side gets in place of some of the tensors that come from outside."""
        return {}

    def cross_outwards(self, path: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {}

    def call(self, forward: PatchedForward, arguments: Arguments) -> Any:
        """A call that the running code makes."""
        if self.passage is None or not (forward.path or self.passage.active):
            return self.enter(forward, arguments)
        return self.passage.call(self, forward, arguments, self.enter)

    def handles(self, forward: PatchedForward) -> bool:
        return forward.owner is self.owner

    def enter(self, forward: PatchedForward, arguments: Arguments) -> Any:
        if self.views is not None:
            self.views.settle(arguments)
        outer, self.path = self.path, forward.path
        try:
            result = forward.call_original(arguments)
            return result if self.views is None else self.settled(result)
        finally:
            self.path = outer

    def settled(self, values: Any) -> Any:
        if self.views is not None:
            self.views.settle(values)
        return values

    def intercept(self, function: Callable[..., Any], *args: Any) -> Any:
        outer, _thread.interceptor = _thread.interceptor, self
        try:
            methods = nullcontext() if self.passage is None else self.passage.patching_methods()
            with methods, self, self.views or nullcontext():
                return function(*args)
        finally:
            _thread.interceptor = outer

    def decompose(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a function's decomposition, and see the ops that it is made of."""
        found = decomposition_of(function, args)
        assert found is not None
        with self:
            return found.body(*args, **torch_keywords(kwargs))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **(kwargs or {}))


def describe(path: str) -> str:
    return f"module {path!r}" if path else "the model's own forward"


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for a while. Each module then gets back the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    try:
        with after_own_eval(model):
            for module in modes:
                module.training = False
            yield
    finally:
        for module, training in modes.items():
            module.training = training
