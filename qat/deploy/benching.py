"""`qat bench`: any TFLite file's time, parts, slowest layers, arena and estimated cycles."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tabulate import tabulate

from qat.deploy.delegation import Part, find_parts, repeated_subgraphs
from qat.deploy.inspecting import describe_type, printable, shortened
from qat.deploy.left_ops import count_codes, headline
from qat.deploy.timing import require_plausible_sizes, time_file, time_operators
from qat.errors import QatError
from qat.targets import DEFAULT_INTERPRETER, RUNTIMES
from qat.tflite import vela
from qat.tflite.arena import measure_arena
from qat.tflite.reader import StoredModel, read
from qat.tflite.writer import MOST_BYTES

_MOST_PARTS, _MOST_LAYERS = 12, 10
_MICRO = next(runtime for runtime in RUNTIMES if runtime.is_embedded)


class Options(NamedTuple):
    threads: int = 1
    seconds: float = 1.0  # of calls to each signature
    timeout: float = 120.0  # for a runtime to load the file, or to finish a call


def bench(path: str, options: Options, show: Callable[[str], None]) -> None:
    """Shows each section as it is ready. Raises at the end if no runtime has taken the file."""
    model = _read(path)
    made_for = model.metadata.get("target")
    target = f", made for target {shortened(str(made_for))!r}" if made_for else ""
    show(printable(f"{path}: {len(model.content):,} bytes{target}"))
    succeeded = False
    for title, section in ("LiteRT", _litert), ("Arena", _arena), ("Vela", _vela):
        show("")
        try:
            for line in section(model, options):
                show(line)
            succeeded = True
        except QatError as error:
            show(f"{title}: not measured. {_one_line(error)}")
    if not succeeded:
        raise QatError(f"no runtime could take {path}")


def _read(path: str) -> StoredModel:
    if os.path.isfile(path) and (size := os.path.getsize(path)) > MOST_BYTES:
        raise QatError(f"{path} has {size:,} bytes, and bench takes files under 2 GiB")
    model = read(path)
    require_plausible_sizes(model)
    return model


def _litert(model: StoredModel, options: Options) -> Iterator[str]:
    parts = find_parts(model, options.timeout)
    threads = f"{options.threads} thread{'s' if options.threads > 1 else ''}"
    yield f"{DEFAULT_INTERPRETER.title}, {threads}"
    yield headline(parts)
    entries = {key: each.subgraph for key, each in model.signatures.items()} or {"": 0}
    for key, number in entries.items():
        inputs = ", ".join(map(describe_type, model.subgraphs[number].inputs))
        label = f"Signature {shortened(key)}" if len(entries) > 1 else "Time"
        times: dict[int, float] = {}
        yield ""
        try:
            settings = options.threads, options.seconds, number, options.timeout
            timing = time_file(model, *settings)
            yield (
                f"{label}: {_duration(timing.median)} a call on {shortened(inputs) or 'no input'} "
                f"(median of {timing.calls:,}; fastest {_duration(timing.fastest)})"
            )
            times = time_operators(model, *settings)
        except QatError as error:
            yield f"{label}: not measured. {_one_line(error)}"
        own = [part for part in parts if part.subgraph == number]
        yield from _parts_table(model, own, times)
        yield from _layers_table(model, own, times) if times else ()
    for number in repeated_subgraphs(model):
        if number not in entries.values() and (called := model.subgraphs[number]).operators:
            own = [part for part in parts if part.subgraph == number]
            unknown = "" if own else ": it does not load alone, and its ops are not counted"
            yield ""
            yield f"Subgraph {shortened(called.name) or number}, which an op calls{unknown}"
            yield from _parts_table(model, own, {})


def _parts_table(
    model: StoredModel, parts: Sequence[Part], times: Mapping[int, float]
) -> Iterator[str]:
    """In the order in which they run. Of many, only the slowest, or else the longest."""
    spent = [sum(times.get(i, 0) for i in part.positions) for part in parts]
    ranked = sorted(range(len(parts)), key=lambda n: (-spent[n], -len(parts[n].positions)))
    rows = [
        [
            n + 1,
            _kernels([parts[n].is_delegated]),
            *(_time_and_share(spent[n], times) if times else ()),
            count_codes(parts[n].operators(model)),
        ]
        for n in sorted(ranked[:_MOST_PARTS])
    ]
    yield from _table(rows, ["part", "kernels", *(["time", "share"] if times else []), "ops"])
    if rest := ranked[_MOST_PARTS:]:
        share = f" take {_time_and_share(sum(spent[n] for n in rest), times)[1]}" if times else ""
        yield f"  {len(rest)} more of {len(parts)} parts{share}"


def _layers_table(
    model: StoredModel, parts: Sequence[Part], times: Mapping[int, float]
) -> Iterator[str]:
    operators = model.subgraphs[parts[0].subgraph].operators
    is_delegated = {i: part.is_delegated for part in parts for i in part.positions}
    layers = defaultdict(list)
    for position in times:
        name = operators[position].outputs[0].name
        layers[_layer_name(name, "target" in model.metadata) or f"op {position}"].append(position)
    spent = {name: sum(times[i] for i in positions) for name, positions in layers.items()}
    rows = [
        [
            shortened(name),
            _kernels([is_delegated[i] for i in layers[name]]),
            *_time_and_share(spent[name], times),
            count_codes(operators[i] for i in layers[name]),
        ]
        for name in sorted(layers, key=lambda name: -spent[name])[:_MOST_LAYERS]
    ]
    yield from _table(rows, ["slowest layers", "kernels", "time", "share", "ops"])
    left = sum(seconds for i, seconds in times.items() if not is_delegated[i])
    yield (
        f"  One at a time, the ops take {_duration(sum(times.values()))}, "
        f"{_time_and_share(left, times)[1]} of it on LiteRT's own kernels."
    )
    if untimed := [operator for i, operator in enumerate(operators) if i not in times]:
        yield f"  Not timed by themselves: {count_codes(untimed)}"


def _layer_name(tensor: str, is_ours: bool) -> str:
    """Our names start with the module's, and converters join the names of fused ops."""
    return tensor.partition("/" if is_ours else ";")[0]


def _arena(model: StoredModel, options: Options) -> Iterator[str]:
    size = measure_arena(_MICRO, model.content, foreign=True, timeout=options.timeout)
    first = ", for the first signature" if len(model.signatures) > 1 else ""
    yield f"Arena: {size:,} bytes on {_MICRO.title}'s portable kernels{first}"


def _vela(model: StoredModel, options: Options) -> Iterator[str]:
    found = vela.estimate(model.content, timeout=options.timeout)
    if not found.npu_parts:
        yield f"Vela: {vela.ACCELERATOR} takes none of its ops"
        return
    yield (
        f"Vela: an estimated {found.cycles:,} cycles on {vela.ACCELERATOR} "
        f"({_duration(found.cycles / found.clock_hz)} at {found.clock_hz / 1e6:g} MHz), "
        f"{found.sram_bytes:,} bytes of SRAM"
    )
    left = ", ".join(f"{count} {shortened(code)}" for code, count in found.cpu_ops.items())
    yield f"  On the CPU, and not in those cycles: {left}" if left else "  No op is left on the CPU"


def _table(rows: Sequence[Sequence[object]], headers: Sequence[str]) -> list[str]:
    if not rows:
        return []
    sides = ["right" if header in ("time", "share") else "left" for header in headers]
    text = tabulate(rows, headers, "plain", colalign=sides, disable_numparse=True)
    return ["", *(f"  {line}" for line in text.splitlines())]


def _kernels(are_delegated: Sequence[bool]) -> str:
    return "XNNPACK" if all(are_delegated) else "both" if any(are_delegated) else "LiteRT"


def _time_and_share(seconds: float, times: Mapping[int, float]) -> tuple[str, str]:
    return _duration(seconds), f"{seconds / (sum(times.values()) or 1):.0%}"


def _duration(seconds: float) -> str:
    if seconds < 999.5e-6:
        return f"{seconds * 1e6:.{1 if seconds < 99.95e-6 else 0}f} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"


def _one_line(error: QatError) -> str:
    text = printable(" ".join(str(error).split()))
    return text[0].upper() + (text[1:] if len(text) <= 400 else f"{text[1:397]}...")
