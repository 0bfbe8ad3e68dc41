import argparse
import importlib
import warnings
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks.plot import plot

NAMES = ("fake_quant", "models", "recurrent", "start_up", "scaling")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="on the CPU")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="of the models' steps")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", message=r"torch\.ao|Please use quant_min")

    print(f"torch {torch.__version__} on {options.device}. Ratios of times: median (quartiles).")
    for name in options.only:
        benchmark = importlib.import_module(f"benchmarks.{name}")
        rows = []
        is_threaded = options.device.type == "cpu" and name != "scaling"
        for threads in options.threads[: None if is_threaded else 1]:
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            rows += [{"threads": threads, **row} for row in benchmark.run(options.device)]
        print(
            f"\n{benchmark.__doc__}\n\n{tabulate(rows, 'keys', 'github', disable_numparse=True)}",
            flush=True,
        )
        if options.plot and name == "models":
            plot(rows, options.plot)


main()
