import numpy as np
import pytest
from numpy.testing import assert_allclose

import sctopics as st
from tests.helpers.stored_fits import simulate_fitted_adata


def test_table_matches_per_cell_scores_for_every_model():
    adata = simulate_fitted_adata()
    adata.obs["group"] = np.arange(40) % 2
    st.tl.fit_poisson_nmf(adata, 3)
    st.tl.fit_lda(adata, 4, key_added="lda")
    st.tl.fit_groups(adata, "group", key_added="groups")
    keys = ["nmf", "lda", "groups", "truth"]
    table = st.get.compare_fits(adata, keys)
    logliks = np.array([st.get.loglik(adata, key=key, family="multinomial").sum() for key in keys])
    deviances = np.array([st.get.deviance(adata, key=key).sum() for key in keys])
    assert table["n_topics"].to_dict() == {"nmf": 3, "lda": 4, "groups": 2, "truth": 4}
    assert_allclose(table["loglik_diff"], logliks - logliks.min(), rtol=1e-5)
    assert_allclose(table["deviance_diff"], deviances.max() - deviances, rtol=1e-5)
    assert table.loc["groups", "nonzero_loadings"] == 0.5
    assert (table["n_iterations"] > 0).tolist() == [True, True, False, False]
    assert set(st.get.compare_fits(adata).index) == {*keys, "topics"}


def test_fits_of_different_counts_raise():
    adata = simulate_fitted_adata()
    adata.layers["same"], adata.layers["double"] = adata.X, 2 * adata.X
    for layer in ("same", "double"):
        st.tl.fit_topics(adata, 2, layer=layer, key_added=layer)
    st.tl.fit_topics(adata, 2, mask_var=np.arange(30) > 3, key_added="masked")
    assert len(st.get.compare_fits(adata, ["topics", "same"])) == 2
    for key in ("double", "masked"):
        with pytest.raises(ValueError, match="different genes or counts"):
            st.get.compare_fits(adata, ["topics", key])
