from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import sctopics as st
from sctopics import _store
from tests.helpers.plotting import close_figures, create_fitted_adata, get_strings  # noqa: F401

SLOW_PROGRESS = {
    "loglik_multinomial": [-100, -40, -30],
    "loglik_poisson": [-300, -60, -50],
    "deviance": [600, 120, 100],
    "kkt_residual": [9, 3, 1],
}
FAST_PROGRESS = {
    name: [values[0], values[2], values[2] * 0.9] for name, values in SLOW_PROGRESS.items()
}


@pytest.fixture
def adata():
    adata = create_fitted_adata()
    fit = _store.read_fit(adata, "topics")
    others = {"lda": {"bound": [-9, -5, -4]}, "robust": SLOW_PROGRESS | {"objective": [1, 6, 8]}}
    for key, columns in {"slow": SLOW_PROGRESS, "_fast": FAST_PROGRESS, **others}.items():
        table = pd.DataFrame({"iteration": [1, 2, 3], "seconds": [0.1, 0.5, 0.7], **columns})
        _store.write_fit(adata, key, replace(fit, progress=table))
    return adata


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        ("loglik", [[73.5, 13.5, 3.5], [73.5, 3.5, 0.5]]),
        ("deviance", [[510.5, 30.5, 10.5], [510.5, 10.5, 0.5]]),
        ("kkt_residual", [[9, 3, 1], [9, 1, 0.9]]),
    ],
)
def test_curves_are_distances_from_the_best_of_all_fits(adata, y, expected):
    ax = st.pl.progress(adata, ["slow", "_fast"], y=y, offset=0.5, show=False)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], expected)
    np.testing.assert_allclose(ax.lines[0].get_xdata(), [0.1, 0.5, 0.7])
    assert ax.get_yscale() == "log"
    assert get_strings(ax.get_legend().get_texts()) == ["slow", "_fast"]


def test_plotted_objective_depends_on_model(adata):
    st.tl.to_poisson(adata, key="slow", key_added="nmf")
    for key, expected in {"nmf": [250, 10, 0], "lda": [5, 1, 0], "robust": [7, 2, 0]}.items():
        (line,) = st.pl.progress(adata, key, x="iteration", show=False).lines
        np.testing.assert_allclose(line.get_xydata().T, [[1, 2, 3], np.add(expected, 0.01)])


def test_style_lists_cycle_over_fits(adata):
    options = {"c": ["red"], "linestyle": ["-", ":"], "linewidth": 3, "marker_every": None}
    lines = st.pl.progress(adata, ["slow", "_fast"], show=False, **options).lines
    styles = [(line.get_color(), line.get_ls(), line.get_lw(), line.get_marker()) for line in lines]
    assert styles == [("red", "-", 3, "None"), ("red", ":", 3, "None")]


@pytest.mark.parametrize(
    ("key", "options", "message"),
    [
        ("topics", {}, r"no record of iterations.*tl\.fit_topics"),
        (["slow", "lda"], {}, "LDA fits separately"),
        (["slow", "robust"], {}, "robust fits separately"),
        ("lda", {"y": "deviance"}, "only its bound"),
        ("slow", {"x": "timing"}, "'seconds', 'iteration'"),
    ],
)
def test_errors_name_the_remedy(adata, key, options, message):
    with pytest.raises(ValueError, match=message):
        st.pl.progress(adata, key, **options)
