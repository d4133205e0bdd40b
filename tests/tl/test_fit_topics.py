import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from hypothesis import given
from hypothesis import strategies as strategy
from scipy import sparse, stats

import sctopics as st
from tests.helpers.simulated import (
    fit_in_place,
    get_stored_loglik,
    has_no_results,
    match_true_topics,
    simulate_mixtures,
)
from tests.helpers.stored_fits import write_and_read

FASTTOPICS_LOGLIKS = [
    ("granja_atac", 6, -260427.68),
    ("pbmc_facs", 6, -8677485.91),
    ("kang_ifnb", 10, -3830667.85),
    ("mixology_rnamix", 3, -11155381.06),
    ("deng_smartseq", 6, -149033161.84),
    ("pbmc3k", 20, -7432886.48),
]


def test_mle_reaches_the_fasttopics_likelihood(small):
    adata, expected = ad.AnnData(small["counts"]), small["converged"]
    fit_in_place(adata, estimator="mle", tol=1e-8)
    order, _ = match_true_topics(expected["proportions"], adata.obsm["topics"])
    assert get_stored_loglik(adata) == pytest.approx(expected["loglik_multinomial"], rel=1e-6)
    np.testing.assert_allclose(
        adata.obsm["topics"].iloc[:, order], expected["proportions"], atol=5e-3
    )


@pytest.mark.parametrize(
    ("estimator", "objective_column"), [("mle", "loglik_poisson"), ("robust", "objective")]
)
def test_stored_fit_is_normalized_and_consistent_with_its_loglik(estimator, objective_column):
    adata = fit_in_place(simulate_mixtures(), estimator=estimator)
    proportions, genes, result = adata.obsm["topics"], adata.varm["topics"], adata.uns["topics"]
    assert list(proportions.columns) == list(genes.columns) == ["k1", "k2", "k3"]
    np.testing.assert_allclose(proportions.sum(axis=1), 1)
    np.testing.assert_allclose(genes.sum(axis=0), 1)
    assert proportions.sum().is_monotonic_decreasing
    counts = adata.X.toarray()
    np.testing.assert_allclose(adata.obs["topics_size_factor"], counts.sum(axis=1), rtol=1e-3)
    cell_logliks = stats.multinomial.logpmf(counts, counts.sum(axis=1), proportions @ genes.T)
    assert result["loglik"] == pytest.approx(cell_logliks.sum(), rel=1e-9)
    assert result["progress"]["loglik_multinomial"].iloc[-1] == pytest.approx(
        cell_logliks.sum(), rel=1e-6
    )
    assert result["progress"][objective_column].is_monotonic_increasing
    assert result["converged"]
    assert match_true_topics(adata.obsm["true"], proportions)[1].min() > 0.98


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("name", "n_topics", "reference_loglik"), FASTTOPICS_LOGLIKS)
def test_mle_on_real_data_reaches_the_fasttopics_likelihood_and_converges(
    real, name, n_topics, reference_loglik, seed
):
    adata = fit_in_place(real(name), n_topics, estimator="mle", rng=seed)
    assert get_stored_loglik(adata) > reference_loglik * (1 + 1e-4)
    if seed == 0:
        st.tl.fit_topics(adata, init="topics", max_iter=100, tol=0, key_added="resumed")
        assert get_stored_loglik(adata, "resumed") < get_stored_loglik(adata) * (1 - 1e-5)


def test_known_mixtures_are_recovered(real):
    adata = fit_in_place(real("mixology_rnamix"))
    assert match_true_topics(adata.obs.filter(like="_prop"), adata.obsm["topics"])[1].min() >= 0.93


def test_fit_is_deterministic_in_rng_and_independent_of_n_jobs():
    adata = simulate_mixtures(1500, 400, 4)
    serial, threaded = (
        fit_in_place(adata.copy(), 5, n_jobs=n, rng=7).obsm["topics"] for n in (1, 3)
    )
    pd.testing.assert_frame_equal(serial, threaded, check_exact=True)
    assert not serial.equals(fit_in_place(adata, 5, rng=8).obsm["topics"])


def test_layer_raw_and_mask_select_the_counts():
    adata = simulate_mixtures()
    adata.var["keep"] = np.arange(adata.n_vars) % 3 > 0
    expected = fit_in_place(adata[:, adata.var["keep"]].copy()).obsm["topics"]
    adata.layers["counts"], adata.raw = adata.X.copy(), adata.copy()
    sc.pp.log1p(adata)
    for fit_input, options in (
        (adata, {"layer": "counts", "mask_var": "keep"}),
        (adata, {"use_raw": True, "mask_var": adata.var["keep"].iloc[::-1]}),
        (adata[:, adata.var["keep"]].copy(), {"use_raw": True}),
    ):
        pd.testing.assert_frame_equal(fit_in_place(fit_input, **options).obsm["topics"], expected)
    assert not adata.varm["topics"][~adata.var["keep"]].any(axis=None)


def test_empty_cells_get_nan_and_one_warning():
    counts = simulate_mixtures().X.toarray()
    counts[5], counts[:, 9] = 0, 0
    with pytest.warns(UserWarning, match="'5'.*pp.filter_empty") as records:
        adata = fit_in_place(ad.AnnData(counts))
    assert len(records) == 1
    assert records[0].filename.endswith("simulated.py")
    assert adata.obsm["topics"].isna().any(axis=1).tolist() == [cell == 5 for cell in range(200)]
    assert not adata.varm["topics"].iloc[9].any()


def test_unconverged_fit_warns():
    with pytest.warns(UserWarning, match="did not converge in max_iter=2"):
        adata = fit_in_place(simulate_mixtures(), max_iter=2)
    assert not adata.uns["topics"]["converged"]
    assert len(adata.uns["topics"]["progress"]) == 2


def test_fitting_a_copy_or_view_does_not_modify_the_original():
    adata = simulate_mixtures()
    assert "topics" in st.tl.fit_topics(adata, 3, copy=True).obsm
    view = adata[:100]
    with pytest.warns(ad.ImplicitModificationWarning, match="view"):
        view.obs["user_column"] = 1
    assert "topics" in fit_in_place(view).obsm
    assert "topics" in fit_in_place(adata[:100]).obsm
    assert has_no_results(adata)


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
def test_fit_survives_round_trip_and_works_with_scanpy_neighbors(tmp_path, file_format):
    adata = fit_in_place(simulate_mixtures())
    restored = write_and_read(adata, tmp_path, file_format)
    pd.testing.assert_series_equal(st.get.loglik(restored), st.get.loglik(adata), check_index=False)
    np.testing.assert_equal(restored.uns["topics"]["params"], adata.uns["topics"]["params"])
    pd.testing.assert_frame_equal(
        restored.uns["topics"]["progress"], adata.uns["topics"]["progress"]
    )
    # The default method imports UMAP, which compiles for a minute.
    sc.pp.neighbors(restored, use="obsm.topics", transformer="sklearn", method="gauss")
    assert restored.obsp["distances"].nnz > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_topics": 1}, "at least 2"),
        ({"estimator": "map"}, "'robust', 'mle'"),
        ({"n_topics": 2.5}, "n_topics must be an integer"),
        ({"n_topics": 121}, "at most 120"),
        ({"n_topics": 10**9}, "limit of 256"),
        ({"layer": "nope"}, "no layer 'nope'"),
        ({"use_raw": True}, "raw is None"),
        ({"mask_var": np.zeros(120, bool)}, "False for every gene"),
        ({"mask_var": np.arange(120)}, "True or False"),
        ({"init": "best"}, "'spectral'"),
        ({"n_init": 0}, "n_init"),
        ({"n_init": 10**6}, "limit of 100"),
        ({"tol": np.nan}, "tol"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"key_added": "a/b"}, "slashes"),
        ({"batch_key": "nope"}, "no column 'nope'"),
    ],
)
def test_invalid_arguments_raise(options, message):
    adata = simulate_mixtures()
    with pytest.raises(ValueError, match=message):
        fit_in_place(adata, **options)
    assert has_no_results(adata)


@pytest.mark.filterwarnings("ignore:.*(have no counts|did not converge)")
@pytest.mark.parametrize("estimator", ["robust", "mle"])
@pytest.mark.parametrize("init", ["spectral", "topicscore", "random"])
@given(
    shape=strategy.tuples(strategy.integers(2, 20), strategy.integers(2, 20)),
    n_topics=strategy.integers(2, 9),
    mean=strategy.sampled_from([0.1, 2, 1e8]),
    n_distinct=strategy.sampled_from([1, 2, 20]),
    seed=strategy.integers(0, 99),
)
def test_degenerate_data_give_a_valid_fit_or_a_clear_error(
    estimator, init, shape, n_topics, mean, n_distinct, seed
):
    rng = np.random.default_rng(seed)
    distinct_rows = rng.poisson(mean * rng.gamma(0.5, 2, (n_distinct, shape[1])))
    counts = distinct_rows[np.arange(shape[0]) % n_distinct].astype(np.float32)
    adata = ad.AnnData(sparse.csr_matrix(counts))
    if n_topics > min(counts.any(axis=0).sum(), counts.any(axis=1).sum()):
        with pytest.raises(ValueError, match=r"more than the data can hold|only zeros"):
            fit_in_place(adata, n_topics, init=init)
        return
    fit_in_place(adata, n_topics, estimator=estimator, init=init, rng=seed)
    has_counts = counts.any(axis=1)
    np.testing.assert_allclose(adata.obsm["topics"][has_counts].sum(axis=1, skipna=False), 1)
    np.testing.assert_allclose(adata.varm["topics"].sum(skipna=False), 1)
    if estimator == "robust":
        return
    # No worse than giving all cells the same profile, to single precision.
    counts = counts.astype(float)
    null_logliks = stats.multinomial.logpmf(
        counts, counts.sum(axis=1), counts.sum(axis=0) / counts.sum()
    )
    assert get_stored_loglik(adata) >= null_logliks.sum() - 1e-3 - 1e-7 * counts.sum()
