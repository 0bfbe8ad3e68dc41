"""A part of a model, which is a submodule or a method, as it runs inside a call of the whole."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from qat.core.plain import PLAIN_SITE
from qat.core.powers import ROOTS
from qat.errors import QatError, unknown_name
from qat.execute.interpreter import Interpreter
from qat.execute.modes.export import ExportMode, Passed
from qat.intercept.forward import Arguments
from qat.intercept.pytrees import leaves, only_tensors
from qat.model.prepared import Prepared

Listener = Callable[[dict[str, Tensor]], None]


def find_part(prepared: Prepared, path: str) -> tuple[nn.Module, str | None]:
    """The module, and the name of the method if the part is one."""
    modules = dict(prepared.model.named_modules(remove_duplicate=False))
    owner, _, name = path.rpartition(".")
    if path in modules:
        return modules[path], None
    if owner in modules and name == "forward":
        return modules[owner], None
    if owner in modules and inspect.ismethod(getattr(modules[owner], name, None)):
        return modules[owner], name
    known = [name for name in modules if name][:200]
    raise QatError(f"signatures matches nothing: {unknown_name('module or method', path, known)}")


@contextmanager
def watching(prepared: Prepared, path: str, enter: Listener, leave: Listener) -> Iterator[None]:
    """Tells of the tensors that each call of the part takes and returns, by name."""
    module, name = find_part(prepared, path)
    if name is None:
        forward = next(each for each in prepared.forwards.values() if each.module is module)

        def before(_: nn.Module, args: Any, kwargs: Any) -> None:
            enter(only_tensors(forward.leaves(Arguments(args, kwargs))))

        with (
            module.register_forward_pre_hook(before, with_kwargs=True),
            module.register_forward_hook(
                lambda _, __, y: leave(only_tensors(leaves(y))), prepend=True
            ),
        ):
            yield
        return
    method, shadowed = getattr(module, name), vars(module).get(name)

    def watched(*args: Any, **kwargs: Any) -> Any:
        enter(only_tensors(leaves(dict(inspect.signature(method).bind(*args, **kwargs).arguments))))
        result = method(*args, **kwargs)
        leave(only_tensors(leaves(result)))
        return result

    vars(module)[name] = watched
    try:
        yield
    finally:
        vars(module).pop(name, None)
        vars(module).update({name: shadowed} if shadowed else {})


@contextmanager
def cut_to(prepared: Prepared, path: str, run: Interpreter, mode: ExportMode) -> Iterator[None]:
    """Around the call that `mode` lowers, so that only the part is left of it.

    Its ends have the very qparams that they have in the whole, wherever lowering has moved those.
    """
    calls = 0

    def passed(tensors: dict[str, Tensor]) -> dict[str, Passed]:
        found = {}
        for name, x in tensors.items():
            if (tag := run.matcher.tags.get(x)) is None or tag.site in (None, PLAIN_SITE):
                continue  # a constant or a mask
            site = run.plan.sites[tag.site or 0]
            if site.node.is_deferred or site.node.is_merged or not site.last:
                raise QatError(
                    f"{path!r} cannot be a signature: it starts or ends at {site.node.name}, "
                    "inside what the file runs as one layer. Keep a layer with the normalization "
                    "before it, and with the batch norm and activation after it."
                )
            if x.is_complex() or (site.node.spec and site.node.spec.form == ROOTS):
                raise QatError(
                    f"{path!r} cannot be a signature: it starts or ends at {site.node.name}, "
                    "a complex tensor or a power. Keep it with its magnitude, root or logarithm."
                )
            found[name] = Passed(site.node, tuple(x.shape))
        return found

    def enter(tensors: dict[str, Tensor]) -> None:
        nonlocal calls
        if (calls := calls + 1) == 1:
            mode.start_part(passed(tensors))

    def leave(tensors: dict[str, Tensor]) -> None:
        if any(
            tag and tag.site == PLAIN_SITE for tag in map(run.matcher.tags.get, tensors.values())
        ):
            raise QatError(f"{path!r} cannot be a signature: it returns a mask or a computed index")
        mode.end_part(passed(tensors))

    with watching(prepared, path, enter, leave):
        yield
    if calls != 1:
        raise QatError(f"a signature must run once in forward, and {path!r} runs {calls} times")
    if not mode.part_results:
        raise QatError(f"{path!r} cannot be a signature: nothing that it returns reaches an output")
