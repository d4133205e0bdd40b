"""The worked examples of the LDA text: two topics and three genes."""

import anndata as ad
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sctopics as st

TOPICS = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]]).T
MIXTURES = np.array([[0.8, 0.2], [0.25, 0.75], [0.5, 0.5]])
FROM_TOPIC_1 = np.array([[6, 1, 1], [1, 1, 0], [3, 1, 1]])
FROM_TOPIC_2 = np.array([[0, 1, 1], [1, 1, 4], [1, 1, 3]])


def create_fitted_adata(counts, mixtures=MIXTURES, topics=TOPICS):
    adata = ad.AnnData(np.array(counts))
    st.tl.add_fit(adata, mixtures, gene_probabilities=topics)
    return adata


@pytest.fixture
def example():
    return create_fitted_adata(FROM_TOPIC_1 + FROM_TOPIC_2)


def simulate_copies_of_cell_a(n_cells, size):
    return st.datasets.simulate_lda(
        n_cells,
        3,
        2,
        size=size,
        proportions=MIXTURES[[0] * n_cells],
        gene_probabilities=TOPICS,
        topic_counts=True,
    )


def test_expected_counts_follow_the_mixture_probabilities():
    expected = st.get.expected_counts(create_fitted_adata([[20, 0, 0]], MIXTURES[:1]))
    assert_allclose(expected, [[11.6, 4.4, 4.0]], rtol=1e-6)
    assert_allclose(expected / 20, [[0.58, 0.22, 0.20]], rtol=1e-6)


def test_size_factors_equal_library_sizes(example):
    assert st.pp.check_counts(example).ok
    assert st.get.summary(example).size_factors.tolist() == pytest.approx([10, 8, 10])


def test_simulated_counts_are_the_sum_of_topic_counts():
    adata = st.datasets.simulate_lda(
        3,
        3,
        2,
        size=[10, 8, 10],
        proportions=MIXTURES,
        gene_probabilities=TOPICS,
        topic_counts=True,
    )
    counts = adata.X.toarray()
    assert_array_equal(counts, (adata.layers["truth_k1"] + adata.layers["truth_k2"]).toarray())
    assert_array_equal(counts.sum(axis=1), [10, 8, 10])


def test_loglik_of_cell_a_is_its_multinomial_probability(example):
    probability = np.exp(st.get.loglik(example).iloc[0])
    assert probability == pytest.approx(1260 * 0.58**6 * 0.22**2 * 0.20**2)
    assert round(probability, 4) == 0.0929


def test_cell_b_differs_from_its_expectation(example):
    expected = st.get.expected_counts(example, cells=[1]).to_numpy()
    assert_allclose(expected, [[2.0, 2.2, 3.8]], rtol=1e-6)
    assert_allclose(example.X[[1]] - expected, [[0, -0.2, 0.2]], atol=1e-6)


def test_simulated_moments_are_multinomial():
    adata, p = simulate_copies_of_cell_a(20_000, 20), np.array([0.58, 0.22, 0.20])
    counts = adata.X.toarray()
    assert_allclose(counts.mean(axis=0), 20 * p, rtol=0.01)
    assert_allclose(np.cov(counts.T), 20 * (np.diag(p) - np.outer(p, p)), atol=0.15)
    st.tl.check_model(adata, key="truth")
    genes = st.get.check_model(adata, key="truth").genes
    assert_allclose(genes["expected_variance"], 20 * p * (1 - p), rtol=1e-4)
    assert_allclose(genes["expected_zeros"], (1 - p) ** 20, atol=1e-6)


def test_the_same_row_arises_from_many_allocations():
    adata = simulate_copies_of_cell_a(20_000, 10)
    is_same_row = (adata.X.toarray() == [6, 2, 2]).all(axis=1)
    assert is_same_row.mean() == pytest.approx(0.0929, abs=0.007)
    allocations = np.unique(adata.layers["truth_k1"][is_same_row].toarray(), axis=0).tolist()
    assert [6, 1, 1] in allocations
    assert len(allocations) > 10


def test_simulated_proportions_have_the_dirichlet_mean():
    adata = st.datasets.simulate_lda(20_000, 3, 3, alpha=[1, 2, 5], size=1)
    assert_allclose(adata.obsm["truth"].mean(), [1 / 8, 2 / 8, 5 / 8], atol=0.005)


def test_exercises_have_the_stated_answers():
    adata = create_fitted_adata([[4, 6]], [[0.6, 0.4]], [[0.5, 0.2], [0.5, 0.8]])
    assert st.get.expected_counts(adata).iloc[0, 0] == pytest.approx(10 * 0.38)
    assert st.get.summary(create_fitted_adata([[3, 0, 5]], MIXTURES[:1])).size_factors.iloc[
        0
    ] == pytest.approx(8)


def test_input_and_model_checks_match_the_text(example):
    st.tl.check_model(example)
    assert_allclose(st.get.check_model(example).cells["proportion_sum"], 1)
    assert_allclose(example.uns["topics_check"]["topics"]["probability_sum"], 1)
    with pytest.raises(ValueError, match="not integers"):
        st.tl.fit_lda(ad.AnnData(np.log1p(example.X)), 2)
    with_empty_cell = ad.AnnData(np.vstack([example.X, [0, 0, 0]]))
    with pytest.warns(UserWarning, match="filter_empty"):
        st.tl.fit_lda(with_empty_cell, 2)
    assert with_empty_cell.obsm["topics"].iloc[3].isna().all()
