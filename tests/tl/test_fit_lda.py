import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linear_sum_assignment
from scipy.special import digamma, gammaln, logsumexp, softmax

import sctopics as st
from sctopics._core.backends.cpu.dirichlet import compute_expectations
from sctopics._core.matrix import counts as counts_module
from tests.helpers.stored_fits import STORAGES, assert_raises_without_writing, convert_storage


def compute_expected_logs(parameters, axis):
    return digamma(parameters) - digamma(parameters.sum(axis=axis, keepdims=True))


def compute_kl_divergence(posterior, prior):
    """Return the sum of KL(Dirichlet(row) || Dirichlet(prior))."""
    normalisers = gammaln(posterior.sum(axis=1)) - gammaln(posterior).sum(axis=1)
    normalisers -= gammaln(prior.sum()) - gammaln(prior).sum()
    return normalisers.sum() + ((posterior - prior) * compute_expected_logs(posterior, 1)).sum()


class DenseLda:
    """Reference coordinate ascent, on dense cells x genes x topics arrays."""

    def __init__(self, adata):
        self.counts = adata.X.toarray().astype(float)
        self.alpha, self.eta = adata.uns["topics"]["alpha"], adata.var["topics_eta"].to_numpy()
        self.cells, self.genes = adata.obsm["topics_posterior"], adata.varm["topics_posterior"]

    def compute_log_weights(self):
        return compute_expected_logs(self.cells, 1)[:, None] + compute_expected_logs(self.genes, 0)

    def compute_bound(self):
        log_coefficients = (
            gammaln(self.counts.sum(axis=1) + 1).sum() - gammaln(self.counts + 1).sum()
        )
        data_term = (self.counts * logsumexp(self.compute_log_weights(), axis=2)).sum()
        priors = compute_kl_divergence(self.cells, self.alpha) + compute_kl_divergence(
            self.genes.T, self.eta
        )
        return log_coefficients + data_term - priors

    def run_iteration(self):
        topic_counts = self.counts[:, :, None] * softmax(self.compute_log_weights(), axis=2)
        self.cells, self.genes = (
            self.alpha + topic_counts.sum(axis=1),
            self.eta[:, None] + topic_counts.sum(axis=0),
        )


@pytest.fixture
def adata():
    return st.datasets.simulate_lda(80, 50, 3, size=300)


def test_special_functions_match_scipy():
    values = np.geomspace(1e-8, 1e9, 400).reshape(-1, 2)
    for row in values:
        weights, bound = compute_expectations(np.zeros((1, 2)), row)
        assert bound == pytest.approx(gammaln(row).sum(), rel=1e-12, abs=1e-10)
        expected = np.maximum(np.exp(digamma(row) - digamma(row).max()), 1e-15)
        assert_allclose(weights.values[0], expected, rtol=1e-6)


@pytest.mark.parametrize("priors", [{}, {"alpha": [0.2, 2, 1], "eta": np.linspace(0.01, 3, 50)}])
def test_fit_is_a_fixed_point_of_the_dense_implementation(adata, priors):
    with pytest.warns(UserWarning, match="did not converge"):
        st.tl.fit_lda(adata, 3, tol=0, max_iter=400, **priors)
    dense, result = DenseLda(adata), adata.uns["topics"]
    assert_allclose(dense.alpha, priors.get("alpha", 1 / 3))
    assert_allclose(dense.eta, priors.get("eta", 1 / 3))
    assert result["bound"] == result["progress"]["bound"].iloc[-1]
    assert result["bound"] == pytest.approx(dense.compute_bound(), rel=1e-6)
    for _ in range(300):
        dense.run_iteration()
    assert result["bound"] == pytest.approx(dense.compute_bound(), rel=1e-6)
    assert_allclose(adata.obsm["topics"], dense.cells / dense.cells.sum(axis=1)[:, None], atol=1e-3)
    assert_allclose(adata.varm["topics"], dense.genes / dense.genes.sum(axis=0), atol=2e-4)
    assert result["loglik"] == pytest.approx(st.get.loglik(adata).sum())
    assert list(result["progress"]) == ["iteration", "bound", "seconds"]


def test_bound_increases_in_each_iteration(adata):
    bounds = []
    for max_iter in range(1, 25):
        with pytest.warns(UserWarning, match="did not converge"):
            st.tl.fit_lda(adata, 5, max_iter=max_iter, tol=0)
        bounds.append(DenseLda(adata).compute_bound())
    assert_allclose(adata.uns["topics"]["progress"]["bound"], bounds, rtol=1e-6)
    assert np.diff(bounds).min() >= 0
    assert bounds[-1] > bounds[0] + 1


def test_bound_is_slightly_below_the_exact_evidence():
    counts, alpha, eta = np.array([[4, 0, 1], [0, 3, 0]]), 2.0, 3.0
    adata = ad.AnnData(counts)
    st.tl.fit_lda(adata, 2, alpha=alpha, eta=eta)
    rng = np.random.default_rng(0)
    p = rng.dirichlet([alpha] * 2, (200_000, 2)) @ rng.dirichlet([eta] * 3, (200_000, 2))
    evidence = np.log(5 * (p**counts).prod(axis=(1, 2)).mean())
    assert evidence - 1.5 < adata.uns["topics"]["bound"] < evidence


@given(
    strategies.integers(2, 18),
    strategies.sampled_from([3, 200, 10**6]),
    strategies.sampled_from([1e-8, 1e-3, 0.1, 50]),
    strategies.sampled_from([1e-8, 1e-3, 0.1, 50]),
    strategies.integers(0, 99),
)
def test_any_priors_give_a_valid_posterior(n_topics, size, alpha, eta, seed):
    adata = st.datasets.simulate_lda(30, 40, 4, eta=1, size=size, rng=seed)
    st.tl.fit_lda(adata, n_topics, alpha=alpha, eta=eta, tol=1e-3)
    dense = DenseLda(adata)
    assert_allclose((dense.cells - alpha).sum(axis=1), size, rtol=1e-6)
    assert_allclose(
        (dense.genes - dense.eta[:, None]).sum(axis=1),
        dense.counts.sum(axis=0),
        rtol=1e-6,
        atol=1e-9,
    )
    tolerance = 2e-7 * dense.counts.sum() * (1 + np.log(size))
    assert adata.uns["topics"]["bound"] == pytest.approx(
        dense.compute_bound(), rel=1e-6, abs=tolerance
    )
    assert adata.obsm["topics"].sum().round(9).is_monotonic_decreasing


def test_simulated_topics_are_recovered_in_the_order_of_alpha():
    alpha = [0.1, 1.5, 0.5]
    adata = st.datasets.simulate_lda(400, 200, 3, alpha=alpha)
    st.tl.fit_lda(adata, 3, alpha=alpha)
    correlations = np.corrcoef(adata.varm["truth"].T, adata.varm["topics"].T)[:3, 3:]
    assert linear_sum_assignment(-correlations)[1].tolist() == [0, 1, 2]
    assert correlations.diagonal().min() > 0.99


def test_init_and_n_init_work_as_in_fit_topics():
    adata = st.datasets.simulate_lda(400, 200, 3)
    adata.layers["counts"], adata.X = adata.X, None
    st.tl.fit_lda(adata, 3, layer="counts", n_init=3, key_added="searched")
    assert adata.uns["searched"]["topics"]["stability"].min() > 0.95
    initial_proportions = adata.obsm["searched"].iloc[:, ::-1].set_axis(["c", "b", "a"], axis=1)
    st.tl.fit_topics(adata, init=initial_proportions, layer="counts")
    st.tl.fit_lda(adata, init="topics")
    assert adata.uns["topics"]["topics"]["label"].tolist() == ["c", "b", "a"]
    assert adata.uns["topics"]["params"]["tol"] == 1e-5
    assert_allclose(adata.obsm["topics"], initial_proportions, atol=0.02)
    with pytest.raises(ValueError, match="have 3 topics"):
        st.tl.fit_lda(adata, 4, init="topics")


def test_mask_var_equals_subsetting(adata):
    gene_mask, eta = np.arange(50) % 5 > 0, pd.Series(np.linspace(0.1, 1, 50), adata.var_names)
    adata.var["eta"] = eta
    subset = st.tl.fit_lda(adata[:, gene_mask], 3, eta="eta", copy=True)
    st.tl.fit_lda(adata, 3, mask_var=gene_mask, eta=eta[::-1])
    assert_array_equal(adata.obsm["topics"], subset.obsm["topics"])
    assert adata.uns["topics"]["bound"] == subset.uns["topics"]["bound"]
    assert not adata.varm["topics"][~gene_mask].any(axis=None)


def test_fit_is_independent_of_n_jobs():
    adata = st.datasets.simulate_lda(1000, 3000, 4)
    serial, threaded = (st.tl.fit_lda(adata, 4, tol=1e-4, n_jobs=n, copy=True) for n in (1, 2))
    assert_array_equal(serial.varm["topics_posterior"], threaded.varm["topics_posterior"])


@pytest.mark.parametrize("storage", STORAGES)
def test_fit_is_independent_of_storage_and_block_size(adata, tmp_path, storage, monkeypatch):
    stored = convert_storage(ad.AnnData(adata.X), tmp_path, storage)
    st.tl.fit_lda(adata, 3, tol=1e-8)
    monkeypatch.setattr(counts_module, "MAX_BLOCK_CELLS", 32)
    st.tl.fit_lda(stored, 3, tol=1e-8)
    assert stored.uns["topics"]["bound"] == pytest.approx(adata.uns["topics"]["bound"], rel=1e-5)
    assert_allclose(stored.obsm["topics"], adata.obsm["topics"], atol=0.01)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"alpha": 0}, "alpha must be positive"),
        ({"alpha": [1, 1]}, r"one per topic \(3\)"),
        ({"alpha": "auto"}, "alpha must be one number"),
        ({"eta": np.nan}, "eta must be positive"),
        ({"eta": 1e-30}, "eta must lie between"),
        ({"eta": "prior"}, "no column 'prior'"),
        ({"eta": pd.Series(1.0, list("abc"))}, "eta lacks 50"),
        ({"max_iter": 0}, "max_iter"),
        ({"tol": -1}, "tol"),
    ],
)
def test_invalid_arguments_raise(adata, options, match):
    assert_raises_without_writing(adata, lambda adata: st.tl.fit_lda(adata, 3, **options), match)


def test_genes_without_counts_do_not_change_the_topics(adata):
    padded = ad.AnnData(np.c_[adata.X.toarray(), np.zeros((80, 20_000))])
    for counts in (adata, padded):
        st.tl.fit_lda(counts, 3, tol=1e-9)
    assert_allclose(padded.obsm["topics"], adata.obsm["topics"], atol=0.01)
    assert padded.varm["topics"].iloc[50:].sum().max() < 1e-3
