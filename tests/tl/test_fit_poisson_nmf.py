import anndata as ad
import numpy as np
import pandas as pd
import pytest

import sctopics as st
from tests.helpers.simulated import match_true_topics, simulate_mixtures
from tests.helpers.stored_fits import write_and_read


@pytest.fixture
def adata(small):
    return ad.AnnData(small["counts"])


@pytest.fixture
def initial_values(small):
    return {name: small["start"][name] for name in ("loadings", "factors")}


def compute_rates(adata):
    return adata.obsm["nmf"].to_numpy() @ adata.varm["nmf"].to_numpy().T


def get_final_value(adata, column="loglik_poisson"):
    return adata.uns["nmf"]["progress"][column].iloc[-1]


@pytest.mark.parametrize("method", ["em", "mu"])
def test_five_updates_match_fasttopics(adata, small, initial_values, method):
    st.tl.fit_poisson_nmf(adata, method=method, max_iter=5, tol=0, **initial_values)
    expected = small["five_updates"][method]
    np.testing.assert_allclose(compute_rates(adata), expected["rates"], rtol=1e-4)
    assert get_final_value(adata) == pytest.approx(expected["loglik_poisson"], rel=1e-6)


def test_inner_updates_match_dense_implementation(adata, initial_values):
    counts, loadings, factors = adata.X, initial_values["loadings"], initial_values["factors"]
    for _ in range(3):
        loadings = loadings * (counts / (loadings @ factors.T) @ factors) / factors.sum(axis=0)
    for _ in range(3):
        factors = factors * ((counts / (loadings @ factors.T)).T @ loadings) / loadings.sum(axis=0)
    st.tl.fit_poisson_nmf(adata, method="em", n_inner=3, max_iter=1, tol=0, **initial_values)
    np.testing.assert_allclose(adata.obsm["nmf"], loadings, rtol=1e-4)
    np.testing.assert_allclose(adata.varm["nmf"], factors, rtol=1e-4)


@pytest.mark.parametrize("extrapolate", [False, True])
@pytest.mark.parametrize("method", ["newton", "scd", "ccd"])
def test_all_methods_reach_the_fasttopics_likelihood(
    adata, small, initial_values, method, extrapolate
):
    st.tl.fit_poisson_nmf(adata, method=method, extrapolate=extrapolate, **initial_values)
    assert get_final_value(adata) == pytest.approx(small["converged"]["loglik_poisson"], rel=1e-5)
    assert get_final_value(adata, "deviance") == pytest.approx(
        st.get.deviance(adata, key="nmf").sum(), rel=1e-5
    )
    assert adata.uns["nmf"]["progress"]["loglik_poisson"].is_monotonic_increasing
    assert (adata.uns["nmf"]["progress"]["extrapolate"] == extrapolate).all()


@pytest.mark.parametrize(
    "init", ["spectral", "topicscore", "random", "cluster", "loadings", "factors"]
)
def test_each_initialization_recovers_the_true_topics(init):
    adata = simulate_mixtures()
    adata.obs["cluster"] = np.array(["T/NK", "B", "mono"])[adata.obsm["true"].argmax(axis=1)]
    tables = {"loadings": adata.obsm["true"], "factors": adata.X.T @ adata.obsm["true"]}
    st.tl.fit_poisson_nmf(adata, 3, **({init: tables[init]} if init in tables else {"init": init}))
    st.tl.to_multinomial(adata, key="nmf", key_added="topics")
    order, correlations = match_true_topics(adata.obsm["true"], adata.obsm["topics"])
    assert correlations.min() > 0.98
    if init in tables:
        assert order.tolist() == [0, 1, 2]
    if init == "cluster":
        assert adata.uns["nmf"]["topics"]["label"][order].tolist() == ["T/NK", "B", "mono"]


def test_rank_one_is_the_closed_form(adata):
    st.tl.fit_poisson_nmf(adata, 1)
    counts = adata.X
    np.testing.assert_allclose(
        compute_rates(adata), np.outer(counts.sum(1), counts.sum(0)) / counts.sum(), rtol=1e-4
    )
    assert adata.obsm["nmf"].mean().item() == pytest.approx(adata.varm["nmf"].mean().item())


def test_resumed_fit_equals_uninterrupted_fit(adata, initial_values, tmp_path):
    uninterrupted = st.tl.fit_poisson_nmf(
        adata, method="em", max_iter=9, tol=0, copy=True, **initial_values
    )
    st.tl.fit_poisson_nmf(adata, max_iter=0, **initial_values)
    np.testing.assert_allclose(adata.obsm["nmf"], initial_values["loadings"], rtol=1e-6)
    for max_iter in (4, 5):
        adata = write_and_read(adata, tmp_path, "h5ad")
        st.tl.fit_poisson_nmf(adata, init="nmf", method="em", max_iter=max_iter, tol=0)
    np.testing.assert_allclose(adata.varm["nmf"], uninterrupted.varm["nmf"], rtol=1e-4)
    progress = adata.uns["nmf"]["progress"]
    columns = ["iteration", "loglik_poisson", "deviance"]
    pd.testing.assert_frame_equal(progress[columns], uninterrupted.uns["nmf"]["progress"][columns])
    assert progress["seconds"].is_monotonic_increasing


@pytest.mark.parametrize("method", ["newton", "em"])
def test_fixed_rows_are_unchanged_and_free_rows_are_optimal(adata, initial_values, method):
    free_cells, free_genes = np.arange(60) >= 20, np.arange(80) % 4 > 0
    options = {
        "update_obs": adata.obs_names[free_cells],
        "update_var": free_genes,
        "max_iter": 3000,
    }
    st.tl.fit_poisson_nmf(adata, method=method, tol=1e-8, **options, **initial_values)
    loadings, factors = adata.obsm["nmf"].to_numpy(), adata.varm["nmf"].to_numpy()
    np.testing.assert_allclose(
        loadings[~free_cells], initial_values["loadings"][~free_cells], rtol=1e-5
    )
    np.testing.assert_allclose(
        factors[~free_genes], initial_values["factors"][~free_genes], rtol=1e-5
    )
    gradient = 1 - adata.X / compute_rates(adata)
    assert np.abs(loadings * (gradient @ factors))[free_cells].max() < 0.05
    assert np.abs(factors * (gradient.T @ loadings))[free_genes].max() < 0.05
    assert get_final_value(adata) == pytest.approx(st.get.loglik(adata, key="nmf").sum(), rel=1e-6)


def test_fixing_all_factors_equals_projection(small):
    query, factors = ad.AnnData(small["new_counts"]), small["converged"]["gene_probabilities"]
    st.tl.fit_poisson_nmf(query, factors=factors, update_var=False)
    loadings = query.obsm["nmf"].to_numpy()
    np.testing.assert_allclose(
        loadings / loadings.sum(axis=1)[:, None], small["projected"], atol=2e-3
    )


def test_fit_stops_at_kkt_tol(adata, initial_values):
    st.tl.fit_poisson_nmf(adata, tol=0, kkt_tol=0.05, **initial_values)
    residuals = adata.uns["nmf"]["progress"]["kkt_residual"]
    assert residuals.iloc[-1] < 0.05 <= residuals.iloc[:-1].min()
    gradient, loadings = 1 - adata.X / compute_rates(adata), adata.obsm["nmf"].to_numpy()
    assert np.abs(loadings * (gradient @ adata.varm["nmf"].to_numpy())).max() < 0.051


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_topics": 3, "method": "sgd"}, "'newton', 'scd'"),
        ({"loadings": np.ones((59, 3))}, "59 rows"),
        ({"loadings": -np.ones((60, 3))}, "negative"),
        ({"factors": np.eye(80, 3) * [1, 0, 1]}, "all 0 for the topics 'k2'"),
        ({"loadings": np.ones((60, 3)), "factors": np.ones((80, 2))}, "same topics"),
        ({"n_topics": 2, "loadings": np.ones((60, 3))}, "initial values have 3"),
        ({"init": "random", "loadings": np.ones((60, 3))}, "not both"),
        ({"n_topics": 3, "update_var": False}, "none are given"),
        ({"factors": np.ones((80, 3)), "update_var": ["nope"]}, "'nope'"),
    ],
)
def test_invalid_arguments_raise(adata, options, message):
    with pytest.raises(ValueError, match=message):
        st.tl.fit_poisson_nmf(adata, **options)
    assert not adata.uns
