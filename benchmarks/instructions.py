"""The instructions in one call of a file on an emulated Arm processor. They are not its time."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

_CALLS = """
import os, sys
from ai_edge_litert.interpreter import Interpreter
for path in sys.argv[1:]:
    interpreter = Interpreter(path, num_threads=1)
    interpreter.allocate_tensors()
    for detail in interpreter.get_input_details():
        interpreter.tensor(detail["index"])().fill(1)
    interpreter.invoke()
    os.getppid()
    interpreter.invoke()
    os.getppid()
"""


def count_instructions(python: Path, qemu: Path, files: Sequence[Path]) -> list[int]:
    """`python` is from `tools/aarch64_python.sh`, whose own static qemu can load no plugin."""
    with tempfile.TemporaryDirectory() as folder:
        plugin, source = Path(folder, "count.so"), Path(__file__).with_name("count_instructions.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-O2", "-o", plugin, source], check=True)
        printed = subprocess.check_output(
            [python, "-c", _CALLS, *files],
            env={**os.environ, "QEMU_AARCH64": str(qemu), "QEMU_PLUGIN": str(plugin)},
            stderr=subprocess.DEVNULL,
        )
    return list(map(int, printed.split()[1::2]))
