import numpy as np
import pytest
from scipy import stats
from scipy.spatial import KDTree

import sctopics as st
from tests.helpers.simulated import (
    fit_in_place,
    get_stored_loglik,
    match_true_topics,
    sample_counts,
    simulate_gene_probabilities,
)


def simulate_batches(n_batches, seed=0):
    """Return counts of four cell types, the last in the first batch only, and the batch effects."""
    rng = np.random.default_rng(seed)
    batch = np.arange(900) % n_batches
    cell_types = rng.integers(0, np.where(batch == 0, 4, 3))
    proportions = 0.9 * np.eye(4)[cell_types]
    proportions[:, :3] += 0.1 * rng.dirichlet(np.ones(3), 900)
    effects = rng.lognormal(0, 0.6, (n_batches, 300))
    adata = sample_counts(
        1500 * proportions @ simulate_gene_probabilities(300, 4, rng).T * effects[batch], rng
    )
    adata.obs["batch"], adata.obsm["true"] = batch, proportions
    return adata, effects


@pytest.mark.parametrize("n_batches", [2, 3, 20])
def test_batches_share_topics_and_a_batch_specific_type_keeps_its_topic(n_batches):
    adata, effects = simulate_batches(n_batches)
    fit_in_place(adata, 4, batch_key="batch")
    assert match_true_topics(adata.obsm["true"], adata.obsm["topics"])[1].min() > 0.95
    log_factors = np.log(adata.varm["topics_batch_factors"])
    is_abundant = 100 * n_batches < adata.X.sum(axis=0).A1
    true_log_factors = np.log(effects.T / effects.mean(axis=0)[:, None])
    assert (
        np.corrcoef(log_factors[is_abundant].ravel(), true_log_factors[is_abundant].ravel())[0, 1]
        > 0.9
    )


@pytest.mark.parametrize("mask", [None, np.arange(300) % 7 > 0])
def test_batch_factors_are_count_ratios_and_enter_the_likelihood(mask):
    adata, _ = simulate_batches(2)
    fit_in_place(adata, 4, estimator="mle", batch_key="batch", mask_var=mask)
    adata = adata if mask is None else adata[:, mask]
    counts, batch = adata.X.toarray().astype(float), adata.obs["batch"].to_numpy()
    factors = adata.varm["topics_batch_factors"]
    rates_without_batches = adata.obsm["topics"].to_numpy() @ adata.varm["topics"].to_numpy().T
    rates_without_batches *= adata.obs["topics_size_factor"].to_numpy()[:, None]
    ratios = (counts.T @ np.eye(2)[batch] + 10) / (rates_without_batches.T @ np.eye(2)[batch] + 10)
    assert np.abs(factors / ratios - 1).mean() < 0.01
    rates = rates_without_batches * factors.T[batch]
    probabilities = rates / rates.sum(axis=1, keepdims=True)
    expected = stats.multinomial.logpmf(counts, counts.sum(axis=1), probabilities).sum()
    assert get_stored_loglik(adata) == pytest.approx(expected, rel=1e-9)
    final_row = adata.uns["topics"]["progress"].iloc[-1]
    assert final_row["loglik_poisson"] == pytest.approx(
        stats.poisson.logpmf(counts, rates).sum(), rel=1e-6
    )


def test_proportions_follow_marker_genes_in_every_batch():
    """Each of two types is in one batch only, and there is one topic for both."""
    rng, batch = np.random.default_rng(0), np.arange(1200) % 6
    genes = 1 + 12 * np.kron(np.eye(4), np.ones((25, 1))) * rng.uniform(0.5, 1.5, (100, 1))
    genes = np.r_[genes, np.ones((200, 4))]
    cell_types = np.where(
        (batch < 2) & (rng.random(1200) < 0.5), 2 + batch, rng.integers(2, size=1200)
    )
    adata = sample_counts(2 * genes.T[cell_types], rng)
    adata.obs["batch"] = batch
    fit_in_place(adata, 3, batch_key="batch")
    counts = adata.X.toarray()
    for topic, genes in st.get.top_genes(adata, 10).items():
        marker_fractions = adata[:, genes.to_numpy()].X.sum(axis=1).A1 / counts.sum(axis=1)
        assert np.corrcoef(adata.obsm["topics"][topic], marker_fractions)[0, 1] > 0.6


def test_several_columns_equal_their_combination():
    adata, _ = simulate_batches(4)
    adata.obs["donor"], adata.obs["lane"] = np.divmod(adata.obs["batch"], 2)
    expected = fit_in_place(adata.copy(), 4, batch_key="batch").obsm["topics"]
    fit_in_place(adata, 4, batch_key=("donor", "lane"))
    np.testing.assert_array_equal(adata.obsm["topics"], expected)
    assert list(adata.uns["topics"]["params"]["batch_key"]) == ["donor", "lane"]
    st.tl.fit_topics(adata, init="topics")
    assert len(adata.uns["topics"]["batches"]) == 4


def test_no_topic_correlates_with_the_protocol(real):
    adata = fit_in_place(real("mixology_rnamix"), batch_key="protocol")
    proportions = adata.obsm["topics"]
    assert proportions.corrwith(adata.obs["protocol"].cat.codes).abs().max() < 0.1
    assert match_true_topics(adata.obs.filter(like="_prop"), proportions)[1].min() >= 0.955


@pytest.mark.parametrize("seed", [0, 1])
def test_conditions_mix_while_cell_types_stay_apart(real, seed):
    adata = fit_in_place(real("kang_ifnb"), 10, batch_key="condition", rng=seed)
    proportions, condition = adata.obsm["topics"], adata.obs["condition"].cat.codes.to_numpy()
    neighbours = KDTree(proportions).query(proportions, 31)[1][:, 1:]
    assert (condition[neighbours] != condition[:, None]).mean() >= 0.3
    top_genes = st.get.top_genes(adata, 30)
    marker_topics = [
        top_genes.isin(markers).any().idxmax() for markers in (["CD79A"], ["LYZ", "FTL"], ["GNLY"])
    ]
    assert len(set(marker_topics)) == 3
    assert {"CD79A", "GNLY"} <= set(top_genes.to_numpy().ravel())


def test_continuous_or_incomplete_batch_columns_raise():
    adata, _ = simulate_batches(2)
    adata.obs["depth"] = np.arange(900.0)
    with pytest.raises(ValueError, match="900 different values"):
        fit_in_place(adata, batch_key="depth")
    adata.obs["gaps"] = [None, "a", "b"] * 300
    with pytest.raises(ValueError, match="missing for 300 cells"):
        fit_in_place(adata, batch_key="gaps")
