"""Every refusal and warning in the source leads to an entry of docs/troubleshooting.md."""

import ast
import builtins
import copy
import pickle
import re
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import qat
from qat.cli import main
from qat.errors import ForwardError
from qat.torch_compat.versions import check_version
from qat.troubleshooting import ENTRIES, PAGE, entry_for
from tests.helpers import source_files

ROOT = Path(__file__).parents[1]
SECTIONS = {
    heading.lower().replace(" ", "-"): body
    for heading, body in re.findall(
        r"^### ([^\n]+)\n(.*?)(?=^##|\Z)", (ROOT / PAGE).read_text(encoding="utf-8"), re.M | re.S
    )
}
FUNCTION = ast.FunctionDef

# Functions that pass on a message, with those that word it.
RELAYS = {
    "calibrate": ["grouped"],
    "tune_for": ["grouped"],
    "export": ["grouped", "ignored_normalization"],
    "_notes": ["mismatched_states"],
    "_new_timeline": ["CannotStream"],
    "verify": ["ask"],
    "require_support": ["interface_error"],
    "_warn": [],  # its callers are sites
}
# The library catches these, and the refusal that it then makes is a site. So with `_Private` ones.
SIGNALS = {"UnsupportedOp", "NotRecordable", "Obstacle", "NeedsMoreFrames"}
# What is no refusal: Python's protocols, argparse's usage, and errors of the kinds below.
PROTOCOLS = {"AttributeError", "NotImplementedError", "SystemExit", "ArgumentTypeError"}
AS_PYTORCH_FAILS = "parts of sizes", "a state of shape", "fold: "
CAUGHT_AND_QUOTED = (
    *("no model", "too many axes", "past the end", "more than the file holds", "not metadata"),
    *("it has no signatures", "the card's compute capability"),
)
BROKEN_INVARIANTS = "qparams must be", "inputs of shapes", "inputs are on", "X is already regis"


def name_of(node):
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "id", None) or getattr(node, "attr", None)


def wording(node, function=None):
    """The text, with an X for each part that is known only when it runs."""
    if isinstance(node, ast.Constant):
        return str(node.value)
    if isinstance(node, ast.JoinedStr):
        return "".join(wording(part, function) for part in node.values)
    if isinstance(node, ast.BinOp):
        return wording(node.left, function) + wording(node.right, function)
    node = node.value if isinstance(node, ast.FormattedValue) else node
    if isinstance(node, ast.Name) and function:
        for other in ast.walk(function):
            is_text = isinstance(other, ast.Assign) and isinstance(other.value, ast.JoinedStr)
            if is_text and name_of(other.targets[0]) == node.id:
                return wording(other.value)
    return "X"


class Source:
    def __init__(self):
        self.nodes = []  # each with its file, and the function around it
        for path in source_files():
            self._add(ast.parse(path.read_bytes()), path.relative_to(ROOT), None)
        classes = [node for node, *_ in self.nodes if isinstance(node, ast.ClassDef)]
        self.refusals = {"QatError"}
        while more := {
            each.name for each in classes if self.refusals & set(map(name_of, each.bases))
        }.difference(self.refusals):
            self.refusals |= more

    def _add(self, node, path, function):
        if isinstance(node, (ast.Call, ast.Raise, ast.ClassDef, FUNCTION)):
            self.nodes.append((node, path, function))
        function = node if isinstance(node, FUNCTION) else function
        for child in ast.iter_child_nodes(node):
            self._add(child, path, function)

    def worded_in(self, name):
        """The first message that a function or class of that name formats."""
        found = [node for node, *_ in self.nodes if getattr(node, "name", None) == name]
        texts = [x for node in found for x in ast.walk(node) if isinstance(x, ast.JoinedStr)]
        worded = (wording(x) for x in sorted(texts, key=lambda x: x.lineno))
        return next((text for text in worded if entry_for(text)), f"<{name} words no message>")

    def messages(self):
        """The place and the text of each."""
        for node, path, function in self.nodes:
            name = name_of(node) if isinstance(node, ast.Call) else None
            if name not in (*self.refusals, "warn", "_warn", "ImportError"):
                continue
            place = f"{path}:{node.lineno}"
            if name == "warn":
                assert name_of(node.args[1]) == "QatWarning", place
            if name == "ForwardError":  # PyTorch's words, so its class names the entry
                continue
            text = self.worded_in(name) if name == "CannotStream" else None
            text = text or wording(node.args[0], function)
            if text == "the prediction's arguments are known":  # ends a call of the library's own
                continue
            if text.strip("X "):
                yield place, text
            else:
                assert function.name in RELAYS, f"{place}: say in RELAYS who words this message"
                yield from ((place, self.worded_in(each)) for each in RELAYS[function.name])


@pytest.fixture(scope="module")
def source():
    return Source()


def test_every_refusal_and_warning_leads_to_an_entry(source):
    messages = list(source.messages())
    assert len(messages) > 250
    assert [(place, text) for place, text in messages if not entry_for(text)] == []
    assert {entry_for(text) for _, text in messages} == ENTRIES.keys()


def test_nothing_else_is_raised_to_the_user(source):
    others = []
    for node, path, *_ in source.nodes:
        name = name_of(node.exc) if isinstance(node, ast.Raise) and node.exc else None
        if name in (*source.refusals, *SIGNALS, *PROTOCOLS, None):
            continue
        if hasattr(builtins, name):
            text = wording(node.exc.args[0]) if getattr(node.exc, "args", None) else ""
            if not text.startswith((*AS_PYTORCH_FAILS, *CAUGHT_AND_QUOTED, *BROKEN_INVARIANTS)):
                others.append(f"{path}:{node.lineno}")
        elif name[0].isupper():  # any other is a variable, or a function that makes an error
            others.append(f"{path}:{node.lineno}")
    assert others == []


def test_each_entry_exists_and_is_where_its_own_examples_lead():
    quoting = {anchor for anchor, body in SECTIONS.items() if body.startswith("\n```text\n")}
    assert quoting == ENTRIES.keys()
    for anchor in ENTRIES:
        examples = SECTIONS[anchor].split("```")[1].splitlines()[1:]
        assert {line: entry_for(line) for line in examples} == dict.fromkeys(examples, anchor)


def test_a_message_that_quotes_another_leads_to_its_own_entry():
    quoting = "item 3 of the train split: the input holds NaN or infinity"
    assert entry_for(quoting) == "the-items-of-a-data-set-are-refused"


def last_line(error):
    return traceback.format_exception(error)[-1].rstrip()


def test_a_traceback_names_the_entry_and_the_message_stays():
    with pytest.raises(qat.QatError) as caught:
        qat.freeze(nn.ReLU())
    error = caught.value
    assert str(error) == "the model is not prepared. Call qat.prepare(model) before training it."
    pointer = f"See exact-qat's {PAGE}#the-model-is-not-prepared-or-is-prepared-twice"
    assert last_line(error) == pointer
    error.add_note("in epoch 3")
    for twin in pickle.loads(pickle.dumps(error)), copy.copy(error):
        assert (twin.args, twin.__notes__) == (error.args, [pointer, "in epoch 3"])


def test_errors_in_other_words():
    assert last_line(ForwardError("unknown type")).endswith(f"{PAGE}#the-forward-pass-fails")
    assert last_line(qat.QatError("a user's own")).endswith(PAGE)
    with pytest.raises(ImportError, match="needs PyTorch") as caught:
        check_version("1.13.0")
    assert last_line(caught.value).endswith("#the-pytorch-release-is-not-supported")


def test_a_warning_names_the_entry_and_filters_see_only_the_message():
    def evaluate():
        qat.nn.Tanh().eval()(torch.ones(2))

    with pytest.warns(qat.QatWarning) as caught:
        evaluate()
    (warning,) = caught
    text, pointer = str(warning.message), f"See exact-qat's {PAGE}#the-model-has-seen-no-data"
    assert text.endswith("call qat.calibrate.")
    shown = warnings.formatwarning(warning.message, warning.category, "train.py", 1)
    assert shown == f"train.py:1: QatWarning: {text} {pointer}\n"
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", re.escape(text) + "$")
        with pytest.raises(qat.QatWarning) as raised:
            evaluate()
    assert last_line(raised.value) == pointer


def test_the_command_names_the_entry(tmp_path, capsys):
    assert main(["inspect", str(tmp_path / "absent.tflite")]) == 1
    assert capsys.readouterr().err.endswith(
        f"No such file or directory. See exact-qat's {PAGE}#a-path-cannot-be-read-or-written\n"
    )
