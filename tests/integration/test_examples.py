"""The examples in the docstrings and the manual run, and the API page is complete."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import sctopics as st
from tests.helpers.plotting import close_figures  # noqa: F401

ROOT = Path(__file__).parents[2]
PUBLIC_FUNCTIONS = {
    f"{module}.{name}": function
    for module in ("pp", "tl", "get", "pl", "datasets")
    for name, function in inspect.getmembers(getattr(st, module))
    if getattr(function, "__module__", "").startswith(f"sctopics.{module}.")
}


def extract_python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


# A page that starts with its imports is self-contained. The others need the reader's data.
RUNNABLE_PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "".join(extract_python_blocks(page)).startswith("import ")
]


@pytest.fixture(autouse=True)
def isolate_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("matplotlib.pyplot.show", lambda: None)


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_docstring_example_exists_and_runs(name):
    example = doctest.DocTestParser().get_doctest(
        PUBLIC_FUNCTIONS[name].__doc__ or "", {}, name, None, None
    )
    assert example.examples
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    assert runner.run(example).failed == 0


@pytest.mark.parametrize("page", RUNNABLE_PAGES, ids=lambda page: page.name)
def test_documentation_examples_run(page):
    exec(compile("\n".join(extract_python_blocks(page)), page, "exec"), {})


def test_api_page_lists_every_public_function():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert sorted(re.findall(r"^   (\w+\.\w+)$", page, re.MULTILINE)) == sorted(PUBLIC_FUNCTIONS)
