"""Empirical Bayes shrinkage of the topics' variances, robust to outlier topics.

The variances are taken as a sample from a scaled inverse chi-squared distribution about a trend
(Smyth 2004). That alone underestimates the variance of an outlier topic, and inflates its false
positive rate. So, as in limma's robust mode, each topic has its own prior degrees of freedom
(`prior_df`), which fall to 0 as its posterior probability of being an outlier rises.
"""

import numpy as np
from scipy import special

from ..types import Floats

#: A residual variance below this is rounding error: the response is constant within conditions.
MIN_VARIANCE = 1e-20
#: The prior density of outliers per unit of log variance, relative to the mass of the inliers.
#: Chosen in simulations of three or four samples per condition, to keep each topic's false
#: positive rate at the 5% level under 8%, and the power for a doubling with four samples over 80%.
_OUTLIER_DENSITY = 0.6


def predict_variances(variances: Floats, means: Floats, sampling_variances: Floats) -> Floats:
    """Predict each topic's variance if all topics' log abundances had the same variance.

    To first order, normalising to a sum of 1 multiplies that variance by 1 - 2 m + sum(m^2), for
    the mean proportions m. The sampling of cells adds `sampling_variances`.
    """
    multipliers = np.maximum(1 - 2 * means + means @ means, MIN_VARIANCE)
    abundance_variance = max(np.median((variances - sampling_variances) / multipliers), 0)
    return np.maximum(abundance_variance * multipliers + sampling_variances, MIN_VARIANCE)


def shrink_variances(variances: Floats, trend: Floats, df: float) -> tuple[Floats, Floats]:
    """Return the posterior variances and their degrees of freedom, from estimates with `df`."""
    log_ratios = np.log(variances / trend)[variances > MIN_VARIANCE]
    if len(log_ratios) < 3:
        return variances, np.full(len(variances), df)
    # Proportions sum to 1, so n topics have n - 1 independent variances, of which one is its own.
    prior_df = _estimate_prior_df(log_ratios.var(ddof=1), df, (len(log_ratios) - 2) * df)
    prior = trend * np.exp(log_ratios.mean() - _compute_log_bias(df) + _compute_log_bias(prior_df))
    inlier_probability = _compute_inlier_probability(variances / prior, df, prior_df)
    # The tail probability of a t distribution is about linear in 1 / df.
    total_df = 1 / (inlier_probability / (df + prior_df) + (1 - inlier_probability) / df)
    return ((total_df - df) * prior + df * variances) / total_df, total_df


def _compute_log_bias(df: float) -> float:
    """Return E log(estimate / variance), for an estimate with `df` degrees of freedom."""
    return special.digamma(df / 2) - np.log(df / 2)


def _estimate_prior_df(variance_of_logs: float, df: float, max_prior_df: float) -> float:
    """Solve trigamma(prior_df / 2) = variance_of_logs - trigamma(df / 2)."""
    from scipy.optimize import brentq

    excess = variance_of_logs - special.polygamma(1, df / 2)
    if excess <= special.polygamma(1, max_prior_df / 2):
        return max_prior_df
    return brentq(lambda prior_df: special.polygamma(1, prior_df / 2) - excess, 1e-6, max_prior_df)


def _compute_inlier_probability(ratios: Floats, df: float, prior_df: float) -> Floats:
    """Return the posterior probability that each ratio of estimate to prior is not an outlier.

    An inlier has an F distribution. An outlier is larger by a log-uniform factor, so the density
    of its log is proportional to the cumulative F distribution.
    """
    alpha, beta = df / 2, prior_df / 2
    log_odds = np.log(ratios * alpha / beta)
    log_density = alpha * log_odds - (alpha + beta) * np.logaddexp(0, log_odds)
    cumulative = np.maximum(special.fdtr(df, prior_df, ratios), 1e-300)
    outlier_log_density = np.log(_OUTLIER_DENSITY * cumulative)
    return special.expit(log_density - special.betaln(alpha, beta) - outlier_log_density)
