"""The `qat` command."""

import argparse
import functools
import importlib.metadata
import io
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from tabulate import tabulate

from qat.deploy.benching import Options, bench
from qat.deploy.inspecting import describe_file
from qat.errors import QatError, with_pointer
from qat.runner.recipe import built_in_recipes, find_recipe, load_recipe
from qat.tflite.reader import read


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    # argparse gives a list of positionals only those that come before the first option.
    options, rest = parser.parse_known_args(argv)
    if options.command is _run and not any(item.startswith("-") for item in rest):
        options.overrides += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may not fit its encoding
    try:
        options.command(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `qat inspect FILE | head`; Python flushes again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except QatError as error:
        print(f"qat: error: {' '.join(with_pointer(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="qat", description="Quantization-aware training with bit-exact TFLite export."
    )
    parser.add_argument("--version", action="version", version=f"exact-qat {_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="train, fine-tune, export and verify a recipe")
    run.add_argument("recipe", metavar="RECIPE", help="a built-in name, or a YAML file")
    run.add_argument("--data", type=Path, metavar="DIR", help="the data set's folder")
    run.add_argument("--out", type=Path, metavar="DIR", help="default: runs/RECIPE")
    run.add_argument("overrides", nargs="*", metavar="key=value", help="such as qat.epochs=5")
    run.set_defaults(command=_run)

    commands.add_parser("recipes", help="list the built-in recipes").set_defaults(command=_recipes)

    inspect = commands.add_parser(
        "inspect", help="list a TFLite file's ops, types, scales and bytes"
    )
    inspect.add_argument("file", metavar="FILE.tflite")
    inspect.set_defaults(command=lambda options: print(describe_file(read(options.file))))

    timed = commands.add_parser(
        "bench", help="measure a TFLite file's time, parts, slowest layers, arena and NPU cycles"
    )
    timed.add_argument("file", metavar="FILE.tflite")
    for name, kind, most, text in (
        ("threads", int, 1024, "of LiteRT's interpreter"),
        ("seconds", float, 3600, "of calls to take the median of"),
        ("timeout", float, 86400, "in seconds, after which a runtime that hangs is stopped"),
    ):
        timed.add_argument(
            f"--{name}",
            type=_positive(kind, most),
            default=getattr(Options(), name),
            metavar="N",
            help=f"{text}; default: %(default)g",
        )
    timed.set_defaults(command=_bench)
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version("exact-qat")
    except importlib.metadata.PackageNotFoundError:
        return "(a checkout that is not installed)"


def _positive(kind: Callable[[str], float], most: int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be over 0 and at most {most:,}, not {text}")
        return value

    number.__name__ = kind.__name__  # argparse says "invalid int value"
    return number


def _bench(options: argparse.Namespace) -> None:
    settings = Options(options.threads, options.seconds, options.timeout)
    bench(options.file, settings, functools.partial(print, flush=True))


def _run(options: argparse.Namespace) -> None:
    path = find_recipe(options.recipe)
    recipe = load_recipe(path, options.overrides)
    from qat.runner.running import run_recipe  # here, because TensorBoard is slow to import

    out = (options.out or Path("runs", path.stem)).expanduser()
    outcome = run_recipe(recipe, path.parent, options.data and options.data.expanduser(), out)
    if outcome is None:
        return
    report, results = outcome
    rows = [(key, f"{x:.4f}" if isinstance(x, float) else str(x)) for key, x in results.items()]
    print(f"{report}\nPlots of each layer are in {out / 'report.html'}\n")
    print(tabulate(rows, colalign=("left", "right"), disable_numparse=True))
    if results["mismatches"]:
        raise QatError(
            f"{report.path} differs from eval() in {results['mismatches']:,} elements of the test "
            "split. qat.verify names the first layer that differs."
        )


def _recipes(_: argparse.Namespace) -> None:
    rows = [(name, load_recipe(path).description) for name, path in built_in_recipes().items()]
    print(tabulate(rows, tablefmt="plain"))
