import anndata as ad
import numpy as np
from numpy.testing import assert_allclose

import sctopics as st
from tests.helpers.stored_fits import (
    assert_raises_without_writing,
    create_fasttopics_fit,
    multiply_factors,
    simulate_fitted_adata,
)


def test_multinomial_form_matches_fasttopics(small):
    adata, initial = ad.AnnData(small["counts"]), small["start"]
    st.tl.fit_poisson_nmf(
        adata, 3, loadings=initial["loadings"], factors=initial["factors"], max_iter=0
    )
    st.tl.to_multinomial(adata, key="nmf", key_added="topics")
    assert_allclose(adata.obsm["topics"], initial["proportions"], rtol=1e-5)
    assert_allclose(adata.varm["topics"], initial["gene_probabilities"], rtol=1e-5)
    assert_allclose(adata.obs["topics_size_factor"], initial["size_factors"], rtol=1e-5)
    assert (adata.uns["nmf"]["model"], adata.uns["topics"]["model"]) == (
        "poisson_nmf",
        "multinomial",
    )


def test_poisson_form_has_the_same_rates(small):
    adata = create_fasttopics_fit(small)
    rates = small["converged"]["size_factors"][:, None] * multiply_factors(adata)
    assert_allclose(multiply_factors(st.tl.to_poisson(adata, copy=True)), rates)
    assert adata.uns["topics"]["model"] == "multinomial"


def test_to_poisson_is_idempotent():
    adata = st.datasets.simulate_counts(20, 30, 2)
    assert_allclose(
        st.tl.to_poisson(adata, key="truth", copy=True).obsm["truth"], adata.obsm["truth"]
    )


def test_round_trip_preserves_values_empty_cells_and_results():
    adata = simulate_fitted_adata()
    adata.X = adata.X.multiply(np.arange(40)[:, None] > 0).tocsr()
    proportions = adata.obsm["truth"].copy()
    proportions.iloc[0] = np.nan
    st.tl.add_fit(adata, proportions, gene_probabilities=adata.varm["truth"])
    st.tl.check_model(adata)
    st.tl.to_poisson(adata)
    st.tl.to_multinomial(adata)
    assert_allclose(adata.obsm["topics"], proportions)
    assert st.get.check_model(adata).cells["dispersion"].isna().sum() == 1


def test_to_poisson_requires_gene_probabilities():
    adata = simulate_fitted_adata()
    st.tl.add_fit(adata, adata.obsm["truth"])
    assert_raises_without_writing(adata, st.tl.to_poisson, "proportions only")
