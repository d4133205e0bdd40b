import numpy as np
import pandas as pd
import pytest

import sctopics as st
from sctopics._core.fit import selection
from tests.helpers.simulated import sample_counts, simulate_mixtures


def recommend_n_topics(adata, candidates, **options):
    st.tl.select_n_topics(adata, candidates, **options)
    return adata.uns["select_n_topics"]["recommended"]


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("true_n_topics", [3, 7, 11])
def test_true_n_topics_is_recovered_with_and_without_overdispersion(true_n_topics, size):
    adata = simulate_mixtures(1000, 500, true_n_topics, seed=true_n_topics, size=size, depth=1500)
    assert (
        abs(recommend_n_topics(adata, range(true_n_topics - 2, true_n_topics + 4)) - true_n_topics)
        <= 1
    )


@pytest.mark.parametrize("size", [None, 1])
def test_noise_gets_the_smallest_candidate(size):
    rng = np.random.default_rng(0)
    adata = sample_counts(np.tile(rng.lognormal(0, 1.2, 200), (500, 1)), rng, size)
    assert recommend_n_topics(adata, [8, 2, 4, 3]) == 2
    table = adata.uns["select_n_topics"]["table"]
    assert table["n_topics"].tolist() == [2, 3, 4, 8]


def test_stability_drops_above_true_n_topics_and_is_independent_of_n_jobs():
    adata = simulate_mixtures(600, 300, 4)
    serial, threaded = (
        st.tl.select_n_topics(adata, [4, 8], n_jobs=n, copy=True).uns["select_n_topics"]["table"]
        for n in (1, 2)
    )
    pd.testing.assert_frame_equal(serial, threaded, check_exact=True)
    assert serial["stability"][0] > 0.95
    assert serial["stability"][1] < 0.8
    assert not adata.uns


def test_batch_effects_add_no_topics_with_batch_key():
    adata, rng = simulate_mixtures(600, 300, 3, depth=3000), np.random.default_rng(0)
    adata.obs["batch"] = batch = np.arange(600) % 3
    adata.X = rng.binomial(adata.X.toarray().astype(int), rng.uniform(0.2, 1, (3, 300))[batch])
    assert recommend_n_topics(adata, range(2, 7)) > 3
    assert recommend_n_topics(adata, range(2, 7), batch_key="batch") == 3


def test_recommendation_on_real_data_is_below_the_largest_candidate(real):
    assert 5 <= recommend_n_topics(real("pbmc_facs"), [3, 6, 9, 12, 16, 22, 30]) < 30


@pytest.mark.parametrize(
    ("candidates", "message"),
    [(5, "two or more"), ([3, 3], "two or more"), ([0, 2], "at least 1"), ([2, 101], "above 100")],
)
def test_invalid_candidates_raise(candidates, message):
    with pytest.raises(ValueError, match=message):
        st.tl.select_n_topics(simulate_mixtures(), candidates)


def test_candidates_are_extended_if_the_largest_scores_best():
    adata = simulate_mixtures(600, 300, 5)
    assert recommend_n_topics(adata, [1, 2]) == 5
    assert adata.uns["select_n_topics"]["table"]["n_topics"].max() > 5


def test_warning_is_logged_if_candidates_cannot_be_extended(caplog, monkeypatch):
    monkeypatch.setattr(selection, "DEFAULT_RANK_GRID", (1, 2, 3))
    assert recommend_n_topics(simulate_mixtures(600, 300, 5), None) == 3
    assert "largest candidate" in caplog.text


@pytest.mark.parametrize("estimator", ["robust", "mle"])
@pytest.mark.parametrize("n_cells", [100, 400])
def test_sparse_noise_has_one_topic(n_cells, estimator):
    rng = np.random.default_rng(n_cells)
    genes = rng.lognormal(0, 1.5, 6000)
    adata = sample_counts(np.outer(rng.lognormal(6.5, 0.5, n_cells), genes / genes.sum()), rng)
    assert recommend_n_topics(adata, [1, 2, 5, 10], estimator=estimator) == 1


@pytest.mark.parametrize("true_n_topics", [1, 4])
def test_fit_without_n_topics_selects_and_logs_it(true_n_topics, caplog):
    adata = simulate_mixtures(500, 300, true_n_topics)
    st.tl.fit_topics(adata)
    assert (
        adata.obsm["topics"].shape[1]
        == adata.uns["select_n_topics"]["recommended"]
        == true_n_topics
    )
    assert ("4 topics" if true_n_topics == 4 else "a single topic") in caplog.text
    assert adata.uns["topics"]["params"]["n_topics_chosen"]
