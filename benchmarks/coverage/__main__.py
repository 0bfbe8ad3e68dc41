import argparse
import dataclasses
import fnmatch
import importlib.util
import json
import multiprocessing
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

import qat
from benchmarks.coverage import trial
from benchmarks.coverage.architectures import ARCHITECTURES, Case, import_library

Result = dict[str, Any]
Trial = Callable[[Case], Result]


def _attempt(name: str, activations: str, run: Trial, pipe: Connection) -> None:
    torch.manual_seed(0)
    try:
        case = ARCHITECTURES[name]()
        config = dataclasses.replace(case.config, activations=activations)
        result = {"outcome": "passed", **run(case._replace(config=config))}
    except qat.QatError as error:
        result = {"outcome": "refused", "reason": str(error)}
    except AssertionError as error:
        result = {"outcome": "failed", "reason": str(error), "trace": traceback.format_exc()}
    except Exception as error:
        result = {"outcome": "crashed", "reason": repr(error), "trace": traceback.format_exc()}
    pipe.send({**result, "cpu_seconds": round(time.process_time(), 1)})


def in_a_child(name: str, activations: str, run: Trial) -> Result:
    """Forked, so that the libraries are imported once and an abort ends only this model."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_attempt, args=(name, activations, run, sender))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        child.join()
        return {"outcome": "crashed", "reason": f"exit code {child.exitcode}"}
    finally:
        child.join()


def _row(result: Result) -> tuple[str, ...]:
    snr = "" if result.get("snr_db") is None else f"{result['snr_db']:.0f}"
    return result["name"], result["outcome"], snr, result.get("reason", "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage")
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'timm/*' or '*swin*'")
    parser.add_argument("--results", type=Path, metavar="FILE.jsonl", help="to add to and resume")
    parser.add_argument("--activations", choices=["int8", "int16"], default="int8")
    parser.add_argument("--prepare-only", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a pool of threads does not survive a fork

    names = [n for n in ARCHITECTURES if any(fnmatch.fnmatch(n, p) for p in options.patterns)]
    if not names:
        parser.error(f"no architecture matches {' or '.join(options.patterns)}")
    is_resumed = options.results and options.results.exists()
    lines = options.results.read_text().splitlines() if is_resumed else []
    results = {result["name"]: result for result in map(json.loads, lines)}
    run = trial.prepare if options.prepare_only else trial.train_export_and_verify
    trial.warm_up()
    for name in names:
        if results.get(name, {}).get("outcome") == "passed":
            continue
        if importlib.util.find_spec(library := name.partition("/")[0]) is None:
            results[name] = {"name": name, "outcome": "not installed"}
            continue
        import_library(library)
        results[name] = {"name": name, **in_a_child(name, options.activations, run)}
        print(*_row(results[name]), flush=True)
        if options.results:
            with options.results.open("a") as file:
                print(json.dumps(results[name]), file=file)

    print(tabulate([_row(results[n]) for n in names], ["Model", "", "SNR, dB", "Why"], "github"))
    passed = sum(results[name]["outcome"] == "passed" for name in names)
    print(f"\n{passed} of {len(names)} passed.")


main()
