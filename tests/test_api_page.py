import doctest
from pathlib import Path

import pytest
import torch

import qat
from qat.api_page import (
    ERRORS,
    FUNCTIONS,
    MODULES,
    RESULTS,
    SETTINGS,
    api_page,
    bare_signature,
    items,
    sections,
)
from tests.test_interface import public_names

CALLED = *FUNCTIONS, *SETTINGS, *MODULES


def each_of(*documented):
    return pytest.mark.parametrize("documented", documented, ids=lambda each: each.__name__)


def test_the_page_is_current():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
    assert page == api_page(), "run: python -m qat.api_page > docs/api.md"


def test_the_page_has_every_public_name():
    public = {getattr(package, name) for package in (qat, qat.nn) for name in package.__all__}
    assert public - {*CALLED, *ERRORS} == {qat.nn}


@each_of(*CALLED)
def test_a_docstring_has_each_argument_the_result_and_the_errors(documented):
    found = sections(documented)
    named = [name.strip("* ") for names in items(found["Args"]) for name in names.split(",")]
    assert sorted(named) == sorted(bare_signature(documented).parameters)
    assert "QatError" in items(found["Raises"])
    if not isinstance(documented, type):
        assert ("Returns" in found) == (documented.__annotations__["return"] not in (None, "None"))


@each_of(*RESULTS)
def test_a_result_explains_each_attribute(documented):
    assert items(sections(documented)["Attributes"]).keys() == public_names(documented)


@each_of(*CALLED, *ERRORS)
@pytest.mark.filterwarnings("error::qat.QatWarning")
def test_the_example_gives_what_it_shows(documented, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, source = {"qat": qat, "torch": torch, "nn": torch.nn}, sections(documented)["Example"]
    example = doctest.DocTestParser().get_doctest(source, names, documented.__name__, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert (failed, attempted > 0) == (0, True)
