"""Adaptive shrinkage (Stephens 2017) with a mixture of zero-centred normals as the prior."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from ..types import Floats

#: The prior is fitted to bins of estimates if there are more than this many.
_MAX_UNBINNED = 4000
#: The number of estimates shrunk at a time, chosen to fit in the CPU cache.
_BLOCK_SIZE = 8192
#: With a point mass, the number of pseudo-observations whose effect is exactly 0.
_NULL_PSEUDOCOUNT = 9


class MixturePrior(NamedTuple):
    """A mixture of normals with mean 0. A standard deviation of 0 is a point mass."""

    sd: Floats
    weight: Floats
    loglik: float


class ShrunkEffects(NamedTuple):
    """Each effect's posterior mean, standard deviation and local false sign rate."""

    mean: Floats
    sd: Floats
    lfsr: Floats


def _build_sd_grid(estimates: Floats, errors: Floats) -> Floats:
    """Step by sqrt(2) from twice the largest effect down to a tenth of the smallest error."""
    min_sd = errors.min() / 10
    excess = np.max(estimates**2 - errors**2)
    max_sd = max(2 * np.sqrt(excess), min_sd) if excess > 0 else 8 * min_sd
    n_steps = int(np.ceil(2 * np.log2(max_sd / min_sd)))
    return max_sd * np.sqrt(2) ** np.arange(-n_steps, 1)


def _compute_likelihoods(estimates: Floats, errors: Floats, sd: Floats) -> tuple[Floats, Floats]:
    """Return components x estimates likelihoods, divided by exp(log_scale), and log_scale."""
    precision = 1 / (sd[:, None] ** 2 + errors**2)
    exponent = precision * (-0.5 * estimates**2)
    log_scale = exponent.max(axis=0)
    exponent -= log_scale
    # The floor keeps subnormal numbers, which are slow, out of the products.
    likelihoods = np.exp(np.maximum(exponent, -100, out=exponent), out=exponent)
    likelihoods *= np.sqrt(precision, out=precision)
    return likelihoods, log_scale - 0.5 * np.log(2 * np.pi)


def _fit_mixture_weights(likelihoods: Floats, frequencies: Floats) -> Floats:
    """Maximise ``frequencies @ log(weights @ likelihoods)`` on the simplex, by Newton steps.

    Subtracting the sum of the weights from the objective makes them sum to 1 at the optimum,
    so that each step is a non-negative least-squares problem (Kim et al. 2020).
    """
    from scipy.optimize import nnls

    n_components = len(likelihoods)
    weights = np.full(n_components, 1 / n_components)
    density = weights @ likelihoods
    for _ in range(200):
        gradient = likelihoods @ (frequencies / density) - 1
        if gradient.max() < 1e-7 and np.abs(gradient * weights).max() < 1e-7:
            break
        scaled = likelihoods * (np.sqrt(frequencies) / density)
        hessian = scaled @ scaled.T
        cholesky = np.linalg.cholesky(hessian + np.diag(1e-10 * hessian.diagonal() + 1e-14))
        target = cholesky.T @ weights + np.linalg.solve(cholesky, gradient)
        step = nnls(cholesky.T, target, maxiter=50 * n_components)[0] - weights
        relative_change = step @ likelihoods / density
        # Limit each density's decrease to 90%: the quadratic model ignores rare components.
        step_size = min(1.0, 0.9 / max(-relative_change.min(), 1e-300))
        while (
            step_size > 1e-9
            and frequencies @ np.log1p(step_size * relative_change) < step_size * step.sum()
        ):
            step_size /= 2
        if step_size <= 1e-9:
            break
        weights = np.maximum(weights + step_size * step, 0)
        density = weights @ likelihoods
    return weights / weights.sum()


def _bin_estimates(estimates: Floats, errors: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each bin's mean estimate, mean error and number of estimates.

    A bin spans 0.2 in the log of the error and, near 0, 0.1 in the z-score. The likelihoods are
    nearly linear over that range.
    """
    z, log_errors = np.abs(estimates / errors), np.log(errors)
    z_bins = (60 * np.log1p(z / 6)).astype(np.intp)
    error_bins = (5 * (log_errors - log_errors.min())).astype(np.intp)
    bins = z_bins * (error_bins.max() + 1) + error_bins
    nonempty = np.flatnonzero(bin_sizes := np.bincount(bins))
    bin_sizes = bin_sizes[nonempty]
    z_squares, log_errors = (np.bincount(bins, x)[nonempty] / bin_sizes for x in (z**2, log_errors))
    return np.sqrt(z_squares) * np.exp(log_errors), np.exp(log_errors), bin_sizes.astype(float)


def fit_prior(estimates: Floats, errors: Floats, *, point_mass: bool = False) -> MixturePrior:
    """Fit the prior by maximum likelihood; `point_mass` adds a favoured component at 0."""
    sd = _build_sd_grid(estimates, errors)
    if point_mass:
        sd = np.concatenate([[0], sd])
    bin_sizes: Floats = np.ones(len(estimates))
    if len(estimates) > _MAX_UNBINNED:
        estimates, errors, bin_sizes = _bin_estimates(estimates, errors)
    likelihoods, log_scale = _compute_likelihoods(estimates, errors, sd)
    augmented, counts = likelihoods, bin_sizes
    if point_mass:
        augmented = np.column_stack([likelihoods, sd == 0])
        counts = np.append(bin_sizes, _NULL_PSEUDOCOUNT)
    weights = _fit_mixture_weights(augmented, counts / counts.sum())
    return MixturePrior(sd, weights, float(bin_sizes @ (np.log(weights @ likelihoods) + log_scale)))


def shrink_effects(estimates: Floats, errors: Floats, prior: MixturePrior) -> ShrunkEffects:
    """Return the posterior of each effect. An effect of exactly 0 counts as a wrong sign."""
    is_used = prior.weight > 0
    sd, weight = prior.sd[is_used], prior.weight[is_used, None]
    shrunk = ShrunkEffects(*np.empty((3, len(estimates))))
    for start in range(0, len(estimates), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        estimate, error = estimates[block], errors[block]
        posterior = weight * _compute_likelihoods(estimate, error, sd)[0]
        posterior /= posterior.sum(axis=0)
        shrinkage = sd[:, None] ** 2 / (sd[:, None] ** 2 + error**2)
        mean_shrinkage = (posterior * shrinkage).sum(axis=0)
        shrinkage_variance = (posterior * (shrinkage - mean_shrinkage) ** 2).sum(axis=0)
        sign_error = ndtr(-np.abs(estimate / error) * np.sqrt(shrinkage))
        sign_error[sd == 0] = 1
        shrunk.mean[block] = mean_shrinkage * estimate
        shrunk.sd[block] = np.sqrt(mean_shrinkage * error**2 + shrinkage_variance * estimate**2)
        shrunk.lfsr[block] = np.minimum((posterior * sign_error).sum(axis=0), 1)
    return shrunk


def compute_svalues(lfsr: Floats) -> Floats:
    """Return, for each test, the mean lfsr of all tests whose lfsr is no larger."""
    _, ranks, tie_counts = np.unique(lfsr, return_inverse=True, return_counts=True)
    return (np.bincount(ranks, lfsr).cumsum() / tie_counts.cumsum())[ranks]
