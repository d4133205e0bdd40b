import numpy as np
import pytest
from hypothesis import given, strategies
from numpy.testing import assert_allclose
from scipy import special, stats

from sctopics._core.abundance.design import SampleDesign
from sctopics._core.abundance.quasi_likelihood import run_abundance_test
from sctopics._core.abundance.sample_summary import SampleSummary

ABUNDANCES = np.array([0.5, 0.25, 0.12, 0.07, 0.04, 0.02])


def run_on_cell_types(counts, predictor, covariates=(), shrink=True):
    """Test samples x types cell counts, as topics of which each cell has exactly one."""
    predictor = np.array(predictor, float)
    summary = SampleSummary(counts.sum(axis=1), counts * 1.0, counts * 1.0, counts > 0)
    is_high = predictor > predictor.mean()
    design = SampleDesign(predictor, covariates)
    return run_abundance_test(summary, design, (is_high, ~is_high), level=0.95, shrink=shrink)


def simulate_tests(predictor, log_sds, *, n_cells=500, base=1, fold=1, n_studies=300, **options):
    """Return studies x topics p-values and effects. Only the first topic changes, by `fold`."""
    rng = np.random.default_rng(0)
    abundances = base * rng.lognormal(0, log_sds, (n_studies, len(predictor), len(log_sds)))
    abundances[..., 0] *= fold ** np.array(predictor)
    studies = rng.multinomial(n_cells, abundances / abundances.sum(axis=2, keepdims=True))
    tests = [run_on_cell_types(counts, predictor, **options) for counts in studies]
    return np.array([test.pvalue for test in tests]), np.array([test.effect for test in tests])


def test_shrinkage_is_calibrated_and_increases_power():
    predictor, log_sds = [0] * 4 + [1] * 4, [0.25] * 6
    assert 0.03 < (simulate_tests(predictor, log_sds, n_studies=400)[0] < 0.05).mean() < 0.07
    moderated, ordinary = (
        (simulate_tests(predictor, log_sds, fold=2, n_studies=1000, shrink=shrink)[0] < 0.05).mean(
            0
        )
        for shrink in (True, False)
    )
    assert moderated[0] > max(0.8, ordinary[0])


@pytest.mark.parametrize("log_sd", [0.3, 1.2])
def test_false_positive_rate_of_a_high_variance_topic_is_bounded(log_sd):
    pvalues, _ = simulate_tests([0] * 3 + [1] * 3, [log_sd] + [0.15] * 14, n_studies=1000)
    assert (pvalues[:, 0] < 0.05).mean() < 0.1


def test_trend_is_calibrated():
    pvalues, _ = simulate_tests([0, 0, 1, 1, 3, 3, 10, 10], np.linspace(0.1, 0.6, 8))
    assert 0.03 < (pvalues < 0.05).mean() < 0.07


@pytest.mark.parametrize("log_sd", [0, 0.5])
@pytest.mark.parametrize(
    ("predictor", "n_cells", "covariates"),
    [
        ([0] * 8 + [1] * 8, [200] * 8 + [20] * 8, []),
        ([0] * 40 + [1] * 40, [2000] * 40 + [10] * 40, []),
        ([0] * 8 + [1] * 8, [400] * 8 + [15] * 8, [np.arange(16) % 8]),
        (range(12), np.geomspace(10, 2000, 12).astype(int), []),
    ],
    ids=["unequal", "many", "paired", "trend"],
)
def test_null_is_calibrated_at_unequal_sample_sizes(predictor, n_cells, covariates, log_sd):
    options = {"n_cells": n_cells, "base": ABUNDANCES, "covariates": covariates, "n_studies": 80}
    pvalues, _ = simulate_tests(predictor, [log_sd] * 6, **options)
    assert (pvalues < 0.05).mean() < 0.07


def test_two_unequal_samples_per_condition_are_not_very_conservative():
    pvalues, _ = simulate_tests(
        [0, 0, 1, 1], [0.3] * 6, n_cells=[600, 600, 60, 60], base=ABUNDANCES
    )
    assert 0.025 < (pvalues < 0.05).mean() < 0.07


def test_effect_is_unbiased_and_detected_in_small_samples():
    predictor, n_cells = [0] * 30 + [1] * 30, [1000] * 30 + [20] * 30
    options = {"n_cells": n_cells, "base": ABUNDANCES[::-1], "n_studies": 60}
    pvalues, effects = simulate_tests(predictor, [0.2] * 6, fold=3, **options)
    assert effects[:, 0].mean() == pytest.approx(np.log2(3 / 1.04), abs=0.1)
    assert (pvalues[:, 0] < 0.05).mean() > 0.9


def test_statistic_tends_to_the_poisson_likelihood_ratio():
    """Huge, identical reference samples fix the null rate, and leave only sampling variance."""
    rare_counts = np.array([10**6] * 4 + [1, 1, 1, 2])
    n_cells = np.array([10**9] * 4 + [200] * 4)
    counts = np.c_[rare_counts, n_cells - rare_counts]
    test = run_on_cell_types(counts, [0] * 4 + [1] * 4, shrink=False)
    assert_allclose(test.effect[0], np.log2(5 / 0.8), rtol=1e-3)
    expected = np.sqrt(2 * special.kl_div(5, 0.8))
    # The variance is known from the cells, so the 6 residual degrees of freedom are doubled.
    assert_allclose(stats.t.isf(test.pvalue[0] / 2, 12), expected, rtol=2e-3)


@given(strategies.integers(0, 1000), strategies.integers(0, 3), strategies.integers(0, 2))
def test_design_equals_weighted_least_squares_on_dummy_columns(seed, n_categorical, n_numeric):
    rng = np.random.default_rng(seed)
    labels = [rng.integers(size, size=30) for size in rng.integers(1, 7, n_categorical)]
    numeric = list(rng.normal(1e3, 10, (n_numeric, 30)))
    predictor, responses = rng.normal(5, 3, 30), rng.normal(size=(30, 2))
    weights = rng.uniform(0.01, 1, (30, 2))
    matrix = np.column_stack([predictor, np.ones(30), *numeric, *(np.eye(6)[x] for x in labels)])
    design = SampleDesign(predictor, labels + numeric + labels[:1])
    fit, null_fitted_values = design.fit(responses, weights)
    assert design.degrees_of_freedom == 30 - np.linalg.matrix_rank(matrix)
    for index, (response, roots) in enumerate(zip(responses.T, np.sqrt(weights.T), strict=True)):
        inverse, null_inverse = (
            np.linalg.pinv(x * roots[:, None], 1e-12) for x in (matrix, matrix[:, 1:])
        )
        hat, null_hat = matrix @ inverse * roots, matrix[:, 1:] @ null_inverse * roots
        assert_allclose(fit.coefficients[index], inverse[0] @ (roots * response), atol=1e-9)
        assert_allclose(1 / fit.information[index], (inverse[0] ** 2).sum())
        assert_allclose(fit.fitted_values[:, index], hat @ response, atol=1e-8)
        assert_allclose(null_fitted_values[:, index], null_hat @ response, atol=1e-8)
        assert_allclose(fit.leverages[:, index], np.diag(hat), atol=1e-8)
