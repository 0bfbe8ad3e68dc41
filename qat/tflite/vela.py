"""Arm's Vela compiler, run in a child process for its estimates of a file on an Ethos-U."""

import csv
import importlib.util
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from qat.errors import QatError
from qat.tflite.isolated import (
    RuntimeFailure,
    RuntimeTimeout,
    describe_exit,
    describe_timeout,
    environment_with_our_packages,
)
from qat.tflite.reader import parse

ACCELERATOR = "ethos-u55-128"
_NPU_CODE = "CUSTOM:ethos-u"


class VelaEstimate(NamedTuple):
    """For Vela's default system and memory mode. The ops on the CPU are not in `cycles`."""

    cycles: int
    cpu_ops: dict[str, int]  # by code, over all subgraphs
    npu_parts: int
    sram_bytes: int
    flash_bytes: int
    clock_hz: float


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("ethosu", "ethosu.vela")))


def estimate(
    content: bytes, accelerator: str = ACCELERATOR, timeout: float | None = None
) -> VelaEstimate:
    """Raises a `RuntimeFailure` if Vela refuses the file, crashes or passes the `timeout`."""
    if not is_installed():
        raise QatError("estimating cycles needs Vela. Install it with: pip install ethos-u-vela")
    try:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "model.tflite").write_bytes(content)
            _compile(folder, accelerator, timeout)
            return _read_results(folder)
    except OSError as error:
        raise RuntimeFailure(f"cannot run Vela: {error}") from error


def _compile(folder: Path, accelerator: str, timeout: float | None) -> None:
    options = f"--accelerator-config={accelerator}", "--output-dir=."
    try:
        done = subprocess.run(
            [sys.executable, "-m", "ethosu.vela", "model.tflite", *options],
            cwd=folder,
            env=environment_with_our_packages(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        late = describe_timeout(error.timeout)
        raise RuntimeTimeout(f"Vela cannot compile the file: {late}") from None
    if done.returncode:
        last = done.stdout.decode(errors="replace").strip().splitlines()[-1:]
        cause = last[0] if last and done.returncode > 0 else describe_exit(done.returncode)
        raise RuntimeFailure(f"Vela cannot compile the file: {cause}")


def _read_results(folder: Path) -> VelaEstimate:
    compiled = parse((folder / "model_vela.tflite").read_bytes(), "Vela's output")
    codes = Counter(op.code for subgraph in compiled.subgraphs for op in subgraph.operators)
    npu_parts = codes.pop(_NPU_CODE, 0)
    try:
        (summary,) = folder.glob("model_summary_*.csv")
        (row,) = csv.DictReader(summary.read_text().splitlines())
        return VelaEstimate(
            cycles=round(float(row["cycles_total"])),
            cpu_ops=dict(codes),
            npu_parts=npu_parts,
            sram_bytes=round(1024 * float(row["sram_memory_used"])),
            flash_bytes=round(1024 * float(row["off_chip_flash_memory_used"])),
            clock_hz=float(row["core_clock"]),
        )
    except (KeyError, ValueError) as error:
        raise RuntimeFailure("this release of Vela writes its summary in another form") from error
