import anndata as ad
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sctopics as st
from tests.helpers.stored_fits import create_fasttopics_fit, simulate_fitted_adata


def test_summary_matches_fasttopics(small):
    summary, expected = st.get.summary(create_fasttopics_fit(small)), small["converged"]
    assert (summary.n_cells, summary.n_genes, summary.n_topics) == (60, 80, 3)
    for name in ("loglik_poisson", "loglik_multinomial", "deviance", "size_factors"):
        assert_allclose(getattr(summary, name), expected[name], rtol=1e-6)
    assert list(summary.proportion_bins) == list(expected["proportion_bins"])
    assert_array_equal(summary.proportion_bins, expected["cells_per_bin"])
    assert_allclose(summary.representatives, expected["representatives"], rtol=1e-6)
    assert "-6,651.69" in repr(summary)


def test_mle_summary_matches_fasttopics_optimum(small):
    adata, expected = ad.AnnData(small["counts"]), small["converged"]
    st.tl.fit_topics(adata, 3, estimator="mle")
    summary = st.get.summary(adata)
    assert summary.converged
    assert summary.n_iterations == adata.uns["topics"]["progress"]["iteration"].max()
    assert summary.kkt_residual >= 0
    assert summary.loglik_multinomial == pytest.approx(expected["loglik_multinomial"], rel=1e-5)
    poisson = st.get.loglik(adata, family="poisson").sum()
    assert summary.loglik_poisson == pytest.approx(poisson, rel=1e-5)
    assert summary.deviance == pytest.approx(st.get.deviance(adata).sum(), rel=1e-5)


def test_stability_is_shown():
    adata = simulate_fitted_adata(100)
    st.tl.fit_topics(adata, 4, n_init=3)
    summary = st.get.summary(adata)
    assert summary.topics["stability"].between(0, 1).all()
    assert "stability" in repr(summary)


def test_summary_of_proportions_only_fit_skips_empty_cell():
    adata = simulate_fitted_adata(3)
    st.tl.add_fit(adata, [[np.nan] * 2, [0.95, 0.05], [0.4, 0.6]])
    st.tl.rename_topics(adata, {"k2": "T/NK"})
    summary = st.get.summary(adata)
    assert summary.representatives.index.tolist() == [("k1", "cell1"), ("T/NK", "cell2")]
    assert_array_equal(summary.proportion_bins, [[0, 1, 0, 1], [1, 0, 1, 0]])
    assert np.isnan(summary.deviance)
    assert "nan" not in repr(summary).lower()
