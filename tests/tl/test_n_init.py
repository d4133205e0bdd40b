import numpy as np
import pytest

import sctopics as st
from tests.helpers.simulated import (
    fit_in_place,
    get_stored_loglik,
    match_true_topics,
    simulate_mixtures,
)


def get_objective(adata):
    final_row = adata.uns["topics"]["progress"].iloc[-1]
    return final_row["objective"] if "objective" in final_row else get_stored_loglik(adata)


@pytest.mark.parametrize("seed", range(3))
def test_stability_separates_true_topics_from_extra_topics(seed):
    adata = simulate_mixtures(800, 500, 5, seed=seed, depth=1500)
    single_start_objective = get_objective(fit_in_place(adata, 8, rng=seed))
    assert adata.uns["topics"]["topics"]["stability"].isna().all()
    fit_in_place(adata, 8, n_init=10, rng=seed)
    assert get_objective(adata) >= single_start_objective
    stability = adata.uns["topics"]["topics"]["stability"]
    true_topics, _ = match_true_topics(adata.obsm["true"], adata.obsm["topics"])
    assert stability[true_topics].min() > 0.9
    assert stability.drop(true_topics).max() < stability[true_topics].min()
    np.testing.assert_array_equal(st.get.summary(adata).topics["stability"], stability)


@pytest.mark.parametrize("estimator", ["robust", "mle"])
def test_more_starts_never_lower_the_objective(estimator):
    adata = simulate_mixtures(300, 200, 12, size=1, depth=5000)
    for seed in range(3):
        single, best = (
            get_objective(
                fit_in_place(adata, 8, estimator=estimator, init="random", n_init=n, rng=seed)
            )
            for n in (1, 8)
        )
        assert best >= single


def test_best_of_many_starts_is_at_least_as_good_as_a_typical_start():
    adata = simulate_mixtures(300, 200, 12, size=1, depth=5000)
    single, best = (
        [
            get_stored_loglik(
                fit_in_place(adata, 8, estimator="mle", init="random", n_init=n_init, rng=seed)
            )
            for seed in range(6)
        ]
        for n_init in (1, 8)
    )
    assert min(best) >= np.median(single) * (1 + 1e-5)


def test_n_init_with_initial_values_raises():
    adata = fit_in_place(simulate_mixtures())
    with pytest.raises(ValueError, match="n_init"):
        fit_in_place(adata, init="topics", n_init=3)
