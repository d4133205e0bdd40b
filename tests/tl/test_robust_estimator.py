from functools import partial

import anndata as ad
import numpy as np
import pytest

import sctopics as st
from tests.helpers.simulated import (
    fit_in_place,
    get_stored_loglik,
    match_true_topics,
    sample_counts,
    simulate_gene_probabilities,
    simulate_mixtures,
)


def compute_proportion_error(truth, adata):
    """Return the mean total variation distance between true and estimated proportions."""
    estimate = adata.obsm["X_topics"]
    return np.abs(estimate[:, match_true_topics(truth, estimate)[0]] - truth).sum(axis=1).mean() / 2


@pytest.mark.parametrize("seed", range(2))
def test_activity_program_and_proportions_are_recovered_despite_overdispersion(seed):
    adata = st.datasets.simulate_programs(1500, 3000, 4, strength=1.5, rng=seed)
    deep_cells = fit_in_place(adata, 5)[adata.X.sum(axis=1).A1 >= 1000]
    truth = deep_cells.obsm["X_truth"]
    assert match_true_topics(truth, deep_cells.obsm["X_topics"])[1].min() > 0.85
    assert compute_proportion_error(truth, deep_cells) < 0.08


@pytest.mark.parametrize("concentration", [0.05, 0.3, 1, 3])
def test_robust_estimator_matches_mle_on_multinomial_counts(concentration):
    rng = np.random.default_rng(0)
    truth = rng.dirichlet(np.full(5, concentration), 1000)
    adata = sample_counts(600 * truth @ rng.dirichlet(np.full(300, 0.3), 5), rng)
    robust, mle = (fit_in_place(adata.copy(), 5, estimator=name) for name in ("robust", "mle"))
    assert compute_proportion_error(truth, robust) < compute_proportion_error(truth, mle) + 0.005
    assert robust.var["topics_weight"].min() > 0.9
    assert (robust.uns["topics"]["params"]["sparsity"] == 0) == (concentration >= 1)


def test_weights_follow_the_dispersion():
    adata = fit_in_place(simulate_mixtures(1000, 200, size=20, depth=5000))
    means = adata.X.mean(axis=0).A1
    dispersions = (1 / adata.var["topics_weight"] - 1) / means
    assert dispersions.median() == pytest.approx(2 / 20, rel=0.15)


def test_overdispersed_gene_is_downweighted_and_gets_no_topic():
    rng = np.random.default_rng(0)
    truth = np.c_[rng.dirichlet(np.full(3, 0.3), 1500), np.zeros(1500)]
    truth[::20] = 0.5 * truth[::20] + [0, 0, 0, 0.5]
    rates = 1000 * truth @ simulate_gene_probabilities(400, 4, rng).T
    rates[:, 0] = rng.gamma(1, 150, 1500)
    adata = sample_counts(rates, rng)
    assert match_true_topics(truth, fit_in_place(adata, 4).obsm["topics"])[1].min() > 0.8
    assert adata.var["topics_weight"].argmin() == 0


@pytest.mark.parametrize("n_dominant", [1, 3])
def test_dominant_genes_are_downweighted_or_raise(n_dominant):
    rng = np.random.default_rng(0)
    truth = rng.dirichlet(np.full(3, 0.3), 300)
    counts = rng.poisson(1000 * truth @ simulate_gene_probabilities(200, 3, rng).T)
    counts[:, :n_dominant] = rng.poisson(1e9, (300, n_dominant))
    adata = ad.AnnData(counts)
    assert match_true_topics(truth, fit_in_place(adata).obsm["topics"])[1].min() > 0.95
    for fit in (partial(st.tl.fit_topics, estimator="mle"), st.tl.fit_poisson_nmf, st.tl.fit_lda):
        with pytest.raises(ValueError, match=r"genes '0'.*mask_var"):
            fit(adata, 3)
        fit(adata, 3, mask_var=np.arange(200) >= n_dominant)


def test_objective_matches_the_documented_formula():
    adata = fit_in_place(simulate_mixtures(size=5), tol=1e-8)
    params, counts = adata.uns["topics"]["params"], adata.X.toarray()
    weights, genes = adata.var["topics_weight"].to_numpy(), adata.varm["topics"].to_numpy()
    weighted_proportions = adata.obsm["X_topics"] * (weights @ genes)
    weighted_proportions /= weighted_proportions.sum(axis=1, keepdims=True)
    rates = (counts @ weights)[:, None] * weighted_proportions @ (genes / (weights @ genes)).T
    divergence = (weights * counts * np.log(np.maximum(counts, 1e-30) / rates)).sum()
    scales = np.ones(3)
    for _ in range(200):
        scales = 1 / (weights / (genes @ scales) @ genes)
    ratios = 3 * genes * scales / (genes @ scales)[:, None]
    penalty = params["sparsity"] * np.log1p(weighted_proportions / 0.01).sum()
    penalty -= params["shrinkage"] * weights @ np.log(ratios).sum(axis=1)
    assert min(params["sparsity"], params["shrinkage"]) > 0
    final_objective = adata.uns["topics"]["progress"]["objective"].iloc[-1]
    assert final_objective == pytest.approx(-divergence - penalty, rel=1e-4)


@pytest.mark.parametrize("estimator", ["robust", "mle"])
def test_resumed_fit_inherits_omitted_arguments(estimator):
    adata = simulate_mixtures(size=5)
    adata.obs["lane"], adata.layers["counts"], adata.X = np.arange(200) % 2, adata.X, None
    options = {"layer": "counts", "batch_key": "lane", "tol": 1e-7, "estimator": estimator}
    fit_in_place(adata, mask_var=np.arange(120) > 3, **options)
    resumed = st.tl.fit_topics(adata, init="topics", copy=True)
    before, after = (fit.uns["topics"]["params"] for fit in (adata, resumed))
    assert {name for name in before if before[name] != after[name]} == {"init"}
    assert resumed.var["topics_genes"].equals(adata.var["topics_genes"])
    assert get_stored_loglik(resumed) == pytest.approx(get_stored_loglik(adata), rel=1e-5)
    st.tl.fit_topics(adata, init="topics", batch_key=None)
    assert "topics_batch_factors" not in adata.varm


def test_resumed_nmf_inherits_method_and_fixed_genes():
    adata = fit_in_place(simulate_mixtures(), estimator="mle", max_iter=1, tol=0)
    free_genes = np.arange(120) >= 10
    st.tl.fit_poisson_nmf(
        adata, init="topics", method="em", update_var=free_genes, max_iter=2, tol=0
    )
    before = adata.varm["nmf"].to_numpy().copy()
    st.tl.fit_poisson_nmf(adata, init="nmf", max_iter=2, tol=0)
    assert adata.uns["nmf"]["params"]["method"] == "em"
    np.testing.assert_allclose(adata.varm["nmf"][~free_genes], before[~free_genes], rtol=1e-5)
    assert not np.allclose(adata.varm["nmf"][free_genes], before[free_genes], rtol=1e-3)


@pytest.mark.parametrize("rng", range(3))
def test_interferon_response_is_one_testable_topic(real, rng):
    # At a saddle point the response is split between two topics, and neither can be tested.
    adata = real("kang_ifnb")
    st.tl.fit_topics(adata, 10, rng=rng)
    st.tl.differential_expression(adata)
    upregulated = st.get.differential_expression(adata, contrast="null", max_lfsr=0.01, min_lfc=1)
    assert {"ISG15", "CXCL10"} <= set(upregulated["gene"])
    assert adata.uns["topics_de"]["held_out"]["agreement"].min() > 0.8
