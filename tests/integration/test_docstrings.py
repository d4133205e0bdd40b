"""Public docstrings are complete after their placeholders are expanded."""

import inspect
import re

import pytest

import sctopics as st
from sctopics._docstrings import fill_docstring

PUBLIC_FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (st.pp, st.tl, st.get, st.pl, st.datasets)
    for name in module.__all__
}


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_every_parameter_is_documented_once_and_no_placeholder_is_left(name):
    function = PUBLIC_FUNCTIONS[name]
    section = function.__doc__.partition("Parameters\n----------\n")[2].partition("\n\n")[0]
    headings = re.findall(r"^(\S.*)\n    \S", section, re.MULTILINE)
    documented = re.findall(r"\w+", " ".join(headings))
    assert sorted(documented) == sorted(inspect.signature(function).parameters)
    assert not re.search(r"\$[a-z]", function.__doc__)


def test_only_placeholder_lines_are_expanded():
    def plot():
        """Cost: $key.

        $ncols, $ax.panels
            Or None.

        $examples.import
        >>> {"key": 1}
        {'key': 1}"""

    assert fill_docstring(plot) is plot
    assert plot.__doc__ == (
        "Cost: $key.\n\nncols\n    Panels per row.\nax\n    Where to draw: one Axes per panel.\n"
        "    Or None.\n\nExamples\n--------\n>>> import sctopics as st\n"
        """>>> {"key": 1}\n{'key': 1}"""
    )


def test_function_without_docstring_is_unchanged():
    assert fill_docstring(lambda: None).__doc__ is None
