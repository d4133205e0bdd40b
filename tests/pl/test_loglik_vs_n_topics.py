import numpy as np
import pytest
from scipy.special import xlogy

import sctopics as st
from tests.helpers.plotting import assert_legible, close_figures, create_fitted_adata  # noqa: F401


def test_line_shows_loglik_gain_of_best_fit_per_n_topics():
    adata = create_fitted_adata()
    rng = np.random.default_rng(2)
    for key, n_topics in (("two", 2), ("poor", 3)):
        genes = rng.dirichlet(np.ones(adata.n_vars), n_topics).T
        proportions = rng.dirichlet(np.ones(n_topics), adata.n_obs)
        st.tl.add_fit(adata, proportions, gene_probabilities=genes, key_added=key)
    two_topic_loglik, true_loglik = (
        xlogy(adata.X, adata.obsm[key].to_numpy() @ adata.varm[key].to_numpy().T).sum()
        for key in ("two", "topics")
    )
    ax = st.pl.loglik_vs_n_topics(adata, show=False)
    np.testing.assert_allclose(
        ax.lines[0].get_xydata(), [[2, 0], [3, true_loglik - two_topic_loglik]], rtol=1e-5
    )
    assert_legible(ax.figure)


def test_single_fit_raises():
    with pytest.raises(ValueError, match=r"Run tl\.fit_topics for several"):
        st.pl.loglik_vs_n_topics(create_fitted_adata())
