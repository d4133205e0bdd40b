import anndata as ad
import numpy as np
import pytest
from scipy import stats

import sctopics as st
from tests.helpers.simulated import fit_in_place, simulate_mixtures


def test_loglik_and_deviance_equal_fasttopics(small):
    adata, start = ad.AnnData(small["counts"]), small["start"]
    st.tl.fit_poisson_nmf(adata, loadings=start["loadings"], factors=start["factors"], max_iter=0)
    for actual, name in (
        (st.get.loglik(adata, key="nmf"), "loglik_poisson"),
        (st.get.loglik(adata, key="nmf", family="multinomial"), "loglik_multinomial"),
        (st.get.deviance(adata, key="nmf"), "deviance"),
    ):
        np.testing.assert_allclose(actual, start[name], rtol=1e-5)
        assert actual.index.equals(adata.obs_names)


def test_loglik_conditions_on_remaining_genes():
    adata = fit_in_place(simulate_mixtures())[10:, 40:].copy()
    counts = adata.X.toarray()
    probabilities = adata.obsm["topics"].to_numpy() @ adata.varm["topics"].to_numpy().T
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    expected = stats.multinomial.logpmf(counts, counts.sum(axis=1), probabilities)
    np.testing.assert_allclose(st.get.loglik(adata), expected, rtol=1e-9)


def test_normalized_counts_raise():
    adata = fit_in_place(simulate_mixtures())
    adata.X = adata.X.log1p()
    with pytest.raises(ValueError, match="log-normalised"):
        st.get.loglik(adata)
