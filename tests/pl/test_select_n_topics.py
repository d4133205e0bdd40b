import numpy as np
import pandas as pd
import pytest

import sctopics as st
from sctopics._store import write_selection
from tests.helpers.plotting import assert_legible, close_figures, create_fitted_adata  # noqa: F401


def test_scores_errors_and_recommendation_are_sorted_by_n_topics():
    adata = create_fitted_adata()
    table = pd.DataFrame(
        {
            "n_topics": [8, 2, 4],
            "heldout_loglik": [-5.2, -5.6, -5.1],
            "heldout_se": [0.03, 0.01, 0.02],
            "stability": [0.4, 1, 0.9],
        }
    )
    write_selection(adata, {"table": table, "recommended": 4})
    figure = st.pl.select_n_topics(adata, show=False)
    loglik, stability = figure.axes
    np.testing.assert_allclose(loglik.lines[0].get_xydata(), [[2, -0.5], [4, 0], [8, -0.1]])
    np.testing.assert_allclose(loglik.collections[0].get_segments()[0], [[2, -0.51], [2, -0.49]])
    np.testing.assert_allclose(stability.lines[0].get_ydata(), [1, 0.9, 0.4])
    assert [ax.lines[-1].get_xdata()[0] for ax in figure.axes] == [4, 4]
    assert "Recommended: 4" in assert_legible(figure)
    with pytest.raises(ValueError, match=r"Run tl\.select_n_topics again"):
        st.pl.select_n_topics(adata[:50])


def test_a_missing_result_names_the_function_to_run():
    with pytest.raises(ValueError, match=r"Run tl\.select_n_topics first"):
        st.pl.select_n_topics(create_fitted_adata())
