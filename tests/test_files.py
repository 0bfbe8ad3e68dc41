import errno
import os
import signal
import subprocess
import sys

import pytest

from qat import QatError, files

DOUBLING = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# " + "x" * 2**16, "over 65,536 bytes"),
        ("a: " + "[" * 9000, "nested over 20 deep"),
        ("".join(f"{' ' * depth}a:\n" for depth in range(30)), "nested over 20 deep"),
        (DOUBLING, "aliases"),
        ("a: &a [*a]", "aliases"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("{[{}]: 1}", "not valid YAML"),
    ],
    ids=["size", "flow", "block", "doubling", "cycle", "object", "key"],
)
def test_yaml_past_a_limit_is_refused(text, message, tmp_path):
    (path := tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(QatError, match=message):
        files.read_yaml(path)


KILLED = """
import os, runpy, signal, sys, types
sys.modules["qat.errors"] = types.SimpleNamespace(QatError=OSError)  # spares the import of torch
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
runpy.run_path(sys.argv[1])["write_atomically"](sys.argv[2], b"later")
"""


def test_a_kill_or_a_full_disk_leaves_the_earlier_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (path := tmp_path / "checkpoint.pt").write_bytes(b"earlier")
    killed = subprocess.run([sys.executable, "-c", KILLED, files.__file__, path])
    assert killed.returncode == -signal.SIGKILL
    assert len(list(tmp_path.iterdir())) == 2
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(QatError, match="No space left"):
        files.write_atomically(path, b"later")
    assert path.read_bytes() == b"earlier"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("moment", ["os.fsync", "fcntl.flock"])
def test_a_write_survives_another_in_the_same_folder(moment, tmp_path, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        files.write_atomically(tmp_path / "second", b"2")

    (tmp_path / ".qat-notes.tmp").write_bytes(b"0")
    monkeypatch.setattr(moment, interrupt)
    files.write_atomically(tmp_path / "first", b"1")
    assert [path.read_bytes() for path in sorted(tmp_path.iterdir())] == [b"0", b"1", b"2"]
