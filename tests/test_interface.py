"""docs/interface.md is a promise. Add to it, but never change what stands there."""

import dataclasses
import inspect
import operator
import re
from pathlib import Path

import pytest

import qat
from qat.deploy.export_report import ExportReport, Signature, TensorInfo
from qat.deploy.verifying import Distance, VerifyReport
from qat.diagnosis.table import LayerSummary, Summary
from qat.tuning.tuning import TuneReport

PAGE = (Path(__file__).parents[1] / "docs/interface.md").read_text(encoding="utf-8")
CALLS = dict(re.findall(r"^\| `([\w.]+)(\(.*?\))` \|", PAGE, re.MULTILINE))


def bare_signature(function):
    function = function.__init__ if inspect.isclass(function) else function
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(inspect.Signature(bare[function.__name__ == "__init__" :]))


def test_the_public_names_are_those_on_the_page_and_have_docstrings():
    assert set(qat.__all__) == {name for name in CALLS if "." not in name} | {
        "nn",
        "QatError",
        "QatWarning",
    }
    modules = PAGE.partition("`qat.nn` has")[2].partition(".")[0]
    assert set(qat.nn.__all__) == set(re.findall(r"`(\w+)`", modules))
    for module in qat, qat.nn:
        assert all(getattr(module, name).__doc__ for name in module.__all__)


@pytest.mark.parametrize("name", CALLS)
def test_signature(name):
    assert bare_signature(operator.attrgetter(name)(qat)) == CALLS[name]


def test_the_options_of_the_recurrent_modules():
    lstm = "peepholes=False, cifg=False, layer_norm=False, cell_clip=None, proj_clip=None"
    gru = "reset_after=True, recurrent_activation='sigmoid'"
    for name, options in ("LSTM", lstm), ("LSTMCell", lstm), ("GRU", gru), ("GRUCell", gru):
        assert bare_signature(getattr(qat.nn, name)) == f"(*args, {options}, **kwargs)"


def test_the_attributes_of_results():
    rows = PAGE.partition("| Of | Attributes |")[2].split("\n\n")[0].splitlines()[2:]
    kinds = ExportReport, Signature, TensorInfo, VerifyReport, Distance, TuneReport
    kinds += Summary, LayerSummary
    for kind, row in zip(kinds, rows, strict=True):
        names = {*vars(kind), *(field.name for field in dataclasses.fields(kind))}
        assert {n for n in names if n[0] != "_"} == set(re.findall(r"`(\w+)`", row.split("|")[2]))
