"""A quasi-likelihood test of the topics' log mean proportions, with samples as the replicates.

Let m be a topic's mean proportion in a sample of n cells, mu its fitted value, and s2 the variance
of log m in a sample of the largest size N. If the variance between cells is d * mu, a smaller
sample has the additional variance e / mu in log m, with e = d * (1 / n - 1 / N), and to second
order log m is lower by half of that. With the pseudocount a = e / s2, the residual

    r = log(m + a) - log(mu + a)

has mean 0 to second order at every n, and the variance s2 * w, where w = mu / (mu + a). So r / s2
is a quasi-score for log mu (Wedderburn 1974). With equal sizes, a = 0 and the test is the t-test of
log m. If the sampling of cells dominates, it is a quasi-Poisson regression, which is unbiased even
if most samples have no cell of the topic. The statistic is the signed root of the difference in
quasi-deviance, whose distribution is much less skewed for rare topics than that of Wald's.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from ..types import Floats, Mask
from .design import LeastSquaresFit, SampleDesign
from .moderation import MIN_VARIANCE, predict_variances, shrink_variances
from .sample_summary import SampleSummary

#: A topic is tested if it is present in this many of the compared samples, or in as many as the
#: smaller side has. Two could be one donor's pair.
_MIN_PRESENT_SAMPLES = 3
_MAX_ITERATIONS = 50
#: On the change in an iteration of log s2, and of log mu. Equal sizes take one iteration.
_COARSE_TOLERANCE, _TOLERANCE = 1e-2, 1e-4
#: Below this t statistic, the deviance is quadratic and its difference is imprecise: use Wald's.
_MIN_DEVIANCE_STATISTIC = 0.1
#: Satterthwaite's formula takes the estimate of s2 as exact, so its gain in df is bounded. Without
#: a bound, null rates reached 7% with two residual degrees of freedom.
_MAX_DF_RATIO = 2
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = special.roots_sh_legendre(6)


class AbundanceTest(NamedTuple):
    """The columns of the stored table: one value per topic, or one for all."""

    effect: Floats
    lower: Floats
    upper: Floats
    pvalue: Floats
    tested: Mask
    share: Floats
    reference_share: Floats
    n_samples: int
    n_reference: int


def run_abundance_test(
    summary: SampleSummary,
    design: SampleDesign,
    sides: tuple[Mask, Mask],
    *,
    level: float,
    shrink: bool,
) -> AbundanceTest:
    """Test the design's predictor. `sides` are the samples of the condition and of the reference.

    A topic that is present in too few of those gets the effect 0, and an interval about 0 that is
    widened by the estimate.
    """
    side_sizes = [int(side.sum()) for side in sides]
    present_counts = summary.is_present[sides[0] | sides[1]].sum(axis=0)
    is_tested = present_counts >= min(_MIN_PRESENT_SAMPLES, *side_sizes)
    means, dispersions, max_cells = floor_means(summary), summary.dispersions, summary.n_cells.max()
    excess_dispersions = np.outer(1 / summary.n_cells - 1 / max_cells, dispersions)

    overall_means = means.mean(axis=0)
    sampling_variances = dispersions / (max_cells * overall_means)
    # Noisy small samples can drive the estimate of s2 to 0, and give the largest all the weight.
    min_variances = np.minimum(sampling_variances, excess_dispersions.mean(axis=0) / overall_means)
    min_variances = np.maximum(min_variances, MIN_VARIANCE)
    variances, offsets, log_fitted = _estimate_variances(
        design, means, excess_dispersions, min_variances
    )
    df = np.full(len(variances), float(design.degrees_of_freedom))
    if shrink:
        trend = predict_variances(variances, overall_means, sampling_variances + offsets)
        variances[is_tested], df[is_tested] = shrink_variances(
            variances[is_tested], trend[is_tested], design.degrees_of_freedom
        )
    variances = np.maximum(variances - offsets, min_variances)

    fit, deviances = _compare_models(design, means, excess_dispersions / variances, log_fitted)
    fitted = np.exp(fit.fitted_values)
    df *= _compute_df_ratios(fit, fitted / (fitted + excess_dispersions / variances), design)
    is_quadratic = deviances <= _MIN_DEVIANCE_STATISTIC**2 * variances
    information = np.divide(
        deviances, fit.coefficients**2, out=fit.information, where=~is_quadratic
    )
    effects, errors = fit.coefficients / np.log(2), np.sqrt(variances / information) / np.log(2)
    margins = errors * special.stdtrit(df, (1 + level) / 2) + np.abs(effects) * ~is_tested
    effects = np.where(is_tested & (effects**2 * information > MIN_VARIANCE), effects, 0)
    pvalues = 2 * special.stdtr(df, -np.abs(effects) / errors)
    share, reference_share = (summary.means[side].mean(axis=0) for side in sides)
    lower, upper = effects - margins, effects + margins
    return AbundanceTest(
        effects, lower, upper, pvalues, is_tested, share, reference_share, *side_sizes
    )


def floor_means(summary: SampleSummary) -> Floats:
    """Return the mean proportions, bounded below by 0.001 or half a cell of the median sample."""
    return np.maximum(summary.means, min(1e-3, 0.5 / float(np.median(summary.n_cells))))


def _estimate_variances(
    design: SampleDesign, means: Floats, excess_dispersions: Floats, min_variances: Floats
) -> tuple[Floats, Floats, Floats]:
    """Solve each topic's REML equation. Return s2 + offset, the offset, and log mu.

    The offset is the residuals' mean additional variance from small samples. Unlike s2 alone, the
    sum is about chi-squared, as shrinkage assumes. `min_variances` bound s2 in the weights only.
    """
    log_fitted, variances = np.log(means), np.ones(means.shape[1])
    for _ in range(_MAX_ITERATIONS):
        pseudocounts = excess_dispersions / variances
        fit, _ = design.fit(*_linearize_score(means, pseudocounts, log_fitted))
        fitted = np.exp(fit.fitted_values)
        residuals = _compute_residuals(means, pseudocounts, fitted)
        effective_df = (fitted / (fitted + pseudocounts) * (1 - fit.leverages)).sum(axis=0)
        estimates = np.maximum((residuals**2).sum(axis=0) / effective_df, MIN_VARIANCE)
        updated = np.maximum(estimates, min_variances)
        change = np.abs(np.log(updated / variances)).max()
        log_fitted, variances = fit.fitted_values, updated
        if change < _COARSE_TOLERANCE or not pseudocounts.any():
            break
    ratios = design.degrees_of_freedom / effective_df
    return estimates * ratios, variances * (ratios - 1), log_fitted


def _compare_models(
    design: SampleDesign, means: Floats, pseudocounts: Floats, log_fitted: Floats
) -> tuple[LeastSquaresFit, Floats]:
    """Return the full model's fit, and s2 times its decrease in deviance from the null model."""
    # Both models are fitted in the same calls: the full model's topics, then the null model's.
    n_topics = means.shape[1]
    both_means, both_pseudocounts, current = (
        np.tile(x, 2) for x in (means, pseudocounts, log_fitted)
    )
    for _ in range(_MAX_ITERATIONS):
        fit, null_fitted = design.fit(*_linearize_score(both_means, both_pseudocounts, current))
        full, null = fit.fitted_values[:, :n_topics], null_fitted[:, n_topics:]
        previous, current = current, np.hstack([full, null])
        if np.abs(current - previous).max() < _TOLERANCE or not pseudocounts.any():
            break
    path = np.exp(null + _QUADRATURE_NODES[:, None, None] * (full - null))
    scores = _compute_residuals(means, pseudocounts, path) * (full - null)
    deviances = 2 * _QUADRATURE_WEIGHTS @ scores.sum(axis=1)
    return LeastSquaresFit._make(field[..., :n_topics] for field in fit), deviances


def _compute_df_ratios(fit: LeastSquaresFit, weights: Floats, design: SampleDesign) -> Floats:
    """Return Satterthwaite's degrees of freedom over those of equal sizes.

    Mainly the large samples estimate s2, which lowers the ratio. The small samples' additional
    variance is known from their cells, which raises it.
    """
    variance_df = np.maximum((weights**2 * (1 - fit.leverages)).sum(axis=0), 1)
    estimated_fractions = (fit.variance_fractions * weights).sum(axis=0)
    ratios = variance_df / estimated_fractions**2 / design.degrees_of_freedom
    return np.minimum(ratios, _MAX_DF_RATIO)


def _compute_residuals(means: Floats, pseudocounts: Floats, fitted: Floats) -> Floats:
    return np.log((means + pseudocounts) / (fitted + pseudocounts))


def _linearize_score(
    means: Floats, pseudocounts: Floats, log_fitted: Floats
) -> tuple[Floats, Floats]:
    """Return the working responses and weights of one step of Fisher scoring."""
    fitted = np.exp(log_fitted)
    residuals = _compute_residuals(means, pseudocounts, fitted)
    # For m > mu the slope w would overshoot log m. The secant slope steps to it.
    secants = residuals / np.maximum(np.log(means) - log_fitted, 1e-6)
    weights = np.maximum(fitted / (fitted + pseudocounts), secants)
    return log_fitted + residuals / weights, weights
