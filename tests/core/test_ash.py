import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies
from scipy.stats import norm

from sctopics._core.expression import ash


def simulate_effects(size, fraction, seed):
    rng = np.random.default_rng(seed)
    effects = rng.normal(0, 2, size) * (rng.random(size) < fraction)
    errors = rng.uniform(0.1, 1, size)
    return effects, rng.normal(effects, errors), errors


def test_matches_ashr():
    text = (Path(__file__).parents[1] / "data" / "ash.json").read_text()
    expected = {name: np.array(value) for name, value in json.loads(text).items()}
    prior = ash.fit_prior(expected["estimate"], expected["se"])
    shrunk = ash.shrink_effects(expected["estimate"], expected["se"], prior)
    np.testing.assert_allclose(prior.sd, expected["prior_sd"], rtol=1e-5)
    np.testing.assert_allclose(prior.weight, expected["prior_weight"], atol=1e-4)
    assert prior.loglik == pytest.approx(expected["loglik"], abs=1e-3)
    np.testing.assert_allclose(shrunk.mean, expected["posterior_mean"], atol=1e-3)
    np.testing.assert_allclose(shrunk.sd, expected["posterior_sd"], atol=1e-3)
    np.testing.assert_allclose(shrunk.lfsr, expected["lfsr"], atol=1e-5)
    np.testing.assert_allclose(ash.compute_svalues(shrunk.lfsr), expected["svalue"], atol=1e-5)


def test_point_mass_counts_as_sign_error():
    prior = ash.MixturePrior(np.array([0.0, 1.0]), np.array([0.8, 0.2]), np.nan)
    shrunk = ash.shrink_effects(np.array([2.0]), np.array([1.0]), prior)
    null, effect = 0.8 * norm.pdf(2), 0.2 * norm.pdf(2, scale=np.sqrt(2))
    fraction = effect / (null + effect)
    assert shrunk.mean[0] == pytest.approx(fraction)
    assert shrunk.lfsr[0] == pytest.approx(1 - fraction * norm.cdf(np.sqrt(2)))


def test_svalues_match_empirical_error_rate():
    effects, estimates, errors = simulate_effects(50_000, 0.1, 0)
    prior = ash.fit_prior(estimates, errors, point_mass=True)
    is_significant = ash.compute_svalues(ash.shrink_effects(estimates, errors, prior).lfsr) < 0.05
    assert np.mean((estimates * effects)[is_significant] <= 0) == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize("point_mass", [False, True])
def test_binning_preserves_posterior(monkeypatch, point_mass):
    _, *data = simulate_effects(20_000, 0.02, 1)
    binned = ash.shrink_effects(*data, ash.fit_prior(*data, point_mass=point_mass))
    monkeypatch.setattr(ash, "_MAX_UNBINNED", 20_000)
    unbinned = ash.shrink_effects(*data, ash.fit_prior(*data, point_mass=point_mass))
    np.testing.assert_allclose(binned.mean, unbinned.mean, atol=0.02)
    np.testing.assert_allclose(binned.lfsr, unbinned.lfsr, atol=0.01)


@given(
    strategies.integers(1, 300),
    strategies.floats(-6, 1),
    strategies.booleans(),
    strategies.integers(0, 99),
)
def test_prior_is_optimal_and_shrinks(size, log_error, point_mass, seed):
    rng = np.random.default_rng(seed)
    estimates = rng.standard_cauchy(size) * (rng.random(size) < 0.5)
    errors = 10 ** rng.uniform(log_error, 1, size)
    prior = ash.fit_prior(estimates, errors, point_mass=point_mass)
    shrunk = ash.shrink_effects(estimates, errors, prior)
    assert np.all(np.abs(shrunk.mean) <= np.abs(estimates) * (1 + 1e-12))
    assert np.all((shrunk.lfsr >= 0) & (shrunk.lfsr <= 1))
    assert np.all(ash.compute_svalues(shrunk.lfsr) <= shrunk.lfsr + 1e-12)
    densities = norm.pdf(estimates, scale=np.hypot(prior.sd[:, None], errors))
    # At the optimum, no component would gain from more weight.
    gains = (densities / (prior.weight @ densities)).sum(axis=1)
    assert gains.max() <= (size + 9 * point_mass) * 1.001
