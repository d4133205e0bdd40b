import numpy as np
import pytest
from hypothesis import given, strategies
from numpy.testing import assert_allclose, assert_array_equal

import sctopics as st
from sctopics.datasets import (
    _drawing,
    simulate_counts,
    simulate_lda,
    simulate_multinomial_genes,
    simulate_poisson_genes,
    simulate_toy,
)
from tests.helpers.stored_fits import write_and_read

SIMULATORS = [
    simulate_counts,
    simulate_poisson_genes,
    simulate_multinomial_genes,
    simulate_toy,
    simulate_lda,
]


@pytest.mark.parametrize(
    ("simulate", "options", "poisson"),
    [
        (simulate_counts, {}, True),
        (simulate_counts, {"max_loading": 10, "max_factor": 50}, True),
        (simulate_poisson_genes, {"size_factors": np.geomspace(5, 5000, 600)}, True),
        (simulate_multinomial_genes, {}, False),
        (simulate_toy, {"size": 10**6}, False),
        (simulate_lda, {"topic_counts": True}, False),
    ],
)
def test_counts_have_expected_mean_and_variance(simulate, options, poisson, monkeypatch):
    monkeypatch.setattr(_drawing, "_BLOCK_SIZE", 5000)
    adata = simulate(600, 200, 3, **options)
    counts, means = adata.X.toarray(), st.get.expected_counts(adata, key="truth").to_numpy(float)
    totals = means.sum(axis=1, keepdims=True)
    variances = means if poisson else means * (1 - means / totals)
    is_testable = means > 0.2
    z = (counts - means)[is_testable] / np.sqrt(variances[is_testable])
    assert abs(z.mean()) < 0.015
    assert z.var() == pytest.approx(1, abs=0.03)
    total_variance = np.var((counts.sum(axis=1, keepdims=True) - totals) / np.sqrt(totals))
    assert total_variance == pytest.approx(1 if poisson else 0, abs=0.2)


@given(
    strategies.sampled_from(SIMULATORS),
    strategies.integers(1, 30),
    strategies.integers(2, 30),
    strategies.integers(1, 6),
)
def test_output_is_canonical_csr_and_deterministic_in_rng(simulate, n_cells, n_genes, n_topics):
    adata, repeated, other = (simulate(n_cells, n_genes, n_topics, rng=seed) for seed in (0, 0, 1))
    adata.X.check_format()
    assert (adata.X.format, adata.X.dtype, adata.shape) == ("csr", np.float32, (n_cells, n_genes))
    assert adata.X.has_canonical_format
    assert adata.X.data.all()
    assert_array_equal(adata.X.toarray(), repeated.X.toarray())
    if n_genes > 10:
        assert not adata.varm["truth"].equals(other.varm["truth"])


def test_large_sparse_matrix_has_valid_indices():
    adata = simulate_toy(50_000, 100_000, 2, size=2)
    assert_array_equal(adata.X.sum(axis=1), 2)
    assert adata.X.indices.min() >= 0
    assert adata.X.indices.mean() == pytest.approx(50_000, rel=0.01)


def test_uniform_parameters_reach_their_bounds():
    adata = simulate_counts(2000, 500, 2, max_loading=3, max_factor=0.1)
    levels = np.linspace(0, 1, 5)
    assert_allclose(np.quantile(adata.obsm["truth"], levels), 3 * levels, atol=0.1)
    assert_allclose(np.quantile(adata.varm["truth"], levels), 0.1 * levels, atol=0.005)


def test_expression_parameters_match_their_distributions():
    adata = simulate_poisson_genes(4000, 4000, 3, size_factors=0.01, p=0.25)
    loadings, log_rates = adata.obsm["truth"], np.log(adata.varm["truth"].to_numpy())
    n_active = (loadings > 0).sum(axis=1).value_counts(normalize=True).sort_index()
    assert_allclose(n_active, [4 / 7, 2 / 7, 1 / 7], atol=0.025)
    assert_allclose(loadings.sum(axis=1), 0.01)
    assert log_rates.min() == pytest.approx(-5)
    assert np.median(log_rates) == pytest.approx(2 * 0.6745 - 5, abs=0.1)
    assert (np.ptp(log_rates, axis=1) < 1e-9).mean() == pytest.approx(0.75**3, abs=0.03)
    depths = np.log10(simulate_multinomial_genes(2000, 5, 2).X.sum(axis=1).A1)
    assert_allclose([depths.mean(), depths.std()], [3, 0.2], atol=0.02)


def test_toy_cells_are_nearly_pure_or_evenly_mixed():
    largest = simulate_toy(4000, 5, 4, size=1).obsm["truth"].max(axis=1)
    assert (largest > 0.85).mean() == pytest.approx(0.9, abs=0.02)
    assert ((largest > 0.85) | (largest < 0.4)).all()


def test_topic_layers_match_true_proportions(tmp_path):
    adata = simulate_lda(500, 4, 2, eta=[1e4, 2e4, 3e4, 4e4], topic_counts=True)
    adata = write_and_read(adata, tmp_path, "h5ad")
    assert_allclose(adata.varm["truth"].T, [[0.1, 0.2, 0.3, 0.4]] * 2, atol=0.01)
    fractions = adata.layers["truth_k2"].sum(axis=1).A1 / 1000
    assert_allclose(fractions, adata.obsm["truth"]["k2"], atol=0.06)


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: simulate_counts(0, 5, 2), "n_cells"),
        (lambda: simulate_counts(5, 5, 2, max_factor=0), "max_factor"),
        (lambda: simulate_toy(5, 5, 2, size=2.5), "size must be an integer"),
        (lambda: simulate_poisson_genes(5, 5, 2, size_factors=[1, 2]), "one per cell"),
        (lambda: simulate_poisson_genes(5, 5, 2, p=2), "p must"),
        (lambda: simulate_lda(5, 5, 2, alpha=[1, -1]), "alpha must be positive"),
        (lambda: simulate_lda(5, 5, 2, proportions=np.ones((5, 2))), "sum to 1"),
    ],
)
def test_invalid_arguments_raise(call, match):
    with pytest.raises(ValueError, match=match):
        call()


def test_simulate_programs_matches_its_parameters():
    adata = st.datasets.simulate_programs(
        1500, 500, 6, n_activities=2, frequencies=[5, 1, 1, 1, 1, 1]
    )
    truth, is_singlet = adata.obsm["X_truth"], ~adata.obs["doublet"].to_numpy()
    types = adata.obs["cell_type"].cat.codes.to_numpy()
    assert np.mean(types == 0) == pytest.approx(0.5, abs=0.04)
    assert set(types[is_singlet & (truth[:, 6] > 0)]) == {0, 1, 2, 3}
    assert set(types[is_singlet & (truth[:, 7] > 0)]) == {2, 3, 4, 5}
    assert np.mean(truth[is_singlet & (types < 4), 6] > 0) == pytest.approx(0.3, abs=0.04)
    assert ((adata.varm["fold_changes"] > 1).sum(axis=0)[6:] == 20).all()
    means, counts = st.get.expected_counts(adata, key="truth").to_numpy(), adata.X.toarray()
    assert counts.sum() == pytest.approx(means.sum(), rel=0.02)
    is_abundant = means > 10
    ratios = (counts - means)[is_abundant] ** 2 / (means + (0.448 * means + np.sqrt(means)) ** 2)[
        is_abundant
    ]
    assert ratios.mean() == pytest.approx(22.087 / 20.087, rel=0.15)
