"""Writes docs/api.md from the public docstrings: `python -m qat.api_page > docs/api.md`.

A docstring is prose and then sections in Google's style. Its example is a doctest.
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from qat import nn
from qat.config import Config, Rule
from qat.deploy.export_report import ExportReport, Signature, TensorInfo
from qat.deploy.exporting import export
from qat.deploy.verifying import Distance, VerifyReport, verify
from qat.diagnosis.logging import log
from qat.diagnosis.reporting import report
from qat.diagnosis.summarizing import summary
from qat.diagnosis.table import LayerSummary, Summary
from qat.errors import QatError, QatWarning
from qat.searching.searching import search
from qat.training import calibrate, freeze, prepare
from qat.tuning.tuning import TuneReport, tune

_INTRODUCTION = """\
# API reference

<!-- Made from the docstrings by `python -m qat.api_page > docs/api.md`. Edit those. -->

The examples assume `import qat`, `import torch` and `from torch import nn`. An *example input* or a
*batch* is a tensor, a tuple of arguments or a dict of keyword arguments. Labels that `forward` does
not take are [left out of a batch](programs.md#optional-states), so a `DataLoader` serves as
`batches`. [Interface](interface.md) says what later releases keep.
"""
_WIDTH = 100
_TABLES = {"Args": "Argument", "Attributes": "Attribute"}

FUNCTIONS = prepare, calibrate, tune, freeze, export, verify, summary, log, report, search
SETTINGS = Config, Config.from_yaml, Config.to_yaml, Rule
MODULES = tuple(getattr(nn, name) for name in sorted(nn.__all__))
RESULTS = (
    *(ExportReport, Signature, TensorInfo, VerifyReport, Distance, TuneReport),
    *(Summary, LayerSummary),
)
ERRORS = QatError, QatWarning
_GROUPS: dict[str, tuple[Any, ...]] = {
    "Functions": FUNCTIONS,
    "Settings": SETTINGS,
    "Modules": MODULES,
    "Results": RESULTS,
    "Errors": ERRORS,
}


def sections(documented: Any) -> dict[str, str]:
    """Each section's text by its title. The prose before them has the title ""."""
    parts = re.split(r"^(\w+):\n", inspect.cleandoc(documented.__doc__), flags=re.MULTILINE)
    texts = (textwrap.dedent(text).strip() for text in parts[::2])
    return dict(zip(("", *parts[1::2]), texts, strict=True))


def items(section: str) -> dict[str, str]:
    """The `name: text` entries of a section, whose further lines are indented."""
    lines = re.sub(r"\n +", " ", section).splitlines()
    return {name: text for name, _, text in (line.partition(": ") for line in lines)}


def bare_signature(documented: Any) -> inspect.Signature:
    """With no annotations and no `self`."""
    function = documented.__init__ if inspect.isclass(documented) else documented
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    )


def _call(documented: Any) -> str:
    name = f"qat.{'nn.' if documented in MODULES else ''}{documented.__qualname__}"
    text = f"{name}{bare_signature(documented)}"
    return textwrap.fill(text, _WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def _entry(documented: Any) -> Iterator[str]:
    yield f"### {documented.__name__}"
    if documented not in (*RESULTS, *ERRORS):
        yield f"```text\n{_call(documented)}\n```"
    for title, text in sections(documented).items():
        if title in _TABLES:
            rows = (f"| `{name}` | {meaning} |" for name, meaning in items(text).items())
            yield "\n".join([f"| {_TABLES[title]} | Meaning |", "|---|---|", *rows])
        elif title in ("Raises", "Warns"):
            yield from (f"**{title}** `{kind}`: {cause}" for kind, cause in items(text).items())
        elif title == "Example":
            yield f"```pycon\n{text}\n```"
        else:
            yield f"**{title}:** {text}" if title else text


def _linked(text: str) -> str:
    return re.sub(r"docs/(\w+\.md(#[\w-]+)?)", r"[\1](\1)", text)


def api_page() -> str:
    contents, blocks = ["| Kind | Names |", "|---|---|"], []
    anchors: set[str] = set()
    for title, group in _GROUPS.items():
        links = []
        for name in (each.__name__ for each in group):
            repeat = "-1" if name.lower() in anchors else ""  # as GitHub tells two headings apart
            anchors.add(name.lower())
            links.append(f"[`{name}`](#{name.lower()}{repeat})")
        contents.append(f"| {title} | {', '.join(links)} |")
        blocks += [f"## {title}", *([sections(nn)[""]] if group is MODULES else [])]
        blocks += [block for each in group for block in _entry(each)]
    return "\n".join([_INTRODUCTION, *contents, "", _linked("\n\n".join(blocks)), ""])


if __name__ == "__main__":
    print(api_page(), end="")
