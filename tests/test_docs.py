"""The manual's examples run, and its links lead somewhere."""

import re
import textwrap
from pathlib import Path

import pytest

from opgen_runtime._ops import catalogue

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
OPTIONAL_PACKAGES = {"cupy", "dask", "distributed", "jax", "sklearn", "torch", "transformers"}

PYTHON_BLOCK = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
PRINTED_BLOCK = re.compile(r"^```\n\n```text\n(.*?)^```", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
LOCAL_LINK = re.compile(r"\]\((?![a-z]+:|#)([^)#\s]+)")


def page_name(page):
    return str(page.relative_to(ROOT))


def python_blocks(page):
    """Each block is padded to its place, so that a traceback names the page's own line."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, it.start(1)) + textwrap.dedent(it[1]) for it in PYTHON_BLOCK.finditer(text)]


@pytest.mark.slow_cases(
    "/(transform|verifying|torch-compile|pytorch|gradients|top-k|attention|convolution|layer-norm|min-max).md"
)
@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=page_name)
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(catalogue, "OPERATORS", dict(catalogue.OPERATORS))  # One page adds an operator.
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        try:
            exec(compile(block, str(page), "exec", dont_inherit=True), namespace)
        except ModuleNotFoundError as error:
            if str(error.name).partition(".")[0] not in OPTIONAL_PACKAGES:
                raise
            pytest.skip(f"the rest of {page_name(page)} needs {error.name}")
    printed = capsys.readouterr().out
    for shown in PRINTED_BLOCK.findall(page.read_text(encoding="utf-8")):
        assert shown in printed


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_to_files(page):
    links = LOCAL_LINK.findall(CODE.sub("", page.read_text(encoding="utf-8")))
    assert [link for link in links if not (page.parent / link).exists()] == []
