"""The test of whether two rates of a gene differ. Each is one record of `RATE_DTYPE`.

A rate's estimate is taken to have a variance that is linear in the true rate. That makes it a
shifted Poisson count, and two of them are compared by their likelihood ratio. A Wald test would
use the variance at the estimates instead, and so has little power for a large change in few cells.

The larger of two statistics is used:

- On the counts, whose variance is inflated by the dispersion, with Student's t for its uncertainty.
- On the cells in which the higher side detects the gene. Whatever the dispersion, there are no
  more of those than the expected counts. So this test is conservative, and matters only for a
  gene that is nearly absent from the lower side, and overdispersed in the higher.
"""

from typing import Any, NamedTuple

import numpy as np

from ..simd.jit import inlined

type Pair = tuple[Any, Any]


class _RateEstimate(NamedTuple):
    """A rate, and its variance at a true rate t: ``variance + slope * (t - rate)``."""

    rate: float
    variance: float
    slope: float


@inlined
def compute_inflation(record: Any, dispersion: float, rate: float) -> float:
    """Return the ratio of the record's variance to Poisson's, if its true rate is `rate`."""
    return 1 + dispersion * (record.mean + record.topic_mean * (rate / record.rate - 1))


@inlined
def _solve_common_rate(high: _RateEstimate, low: _RateEstimate) -> float:
    """Return the t at which the two scores, (rate - t) / variance(t), cancel."""
    gap = high.rate - low.rate
    linear = high.variance + low.variance - (high.slope + low.slope) * gap
    root = np.sqrt(linear**2 + 4 * (high.slope + low.slope) * gap * low.variance)
    if linear > 0:
        return low.rate + 2 * gap * low.variance / (root + linear)
    return low.rate + (root - linear) / (2 * (high.slope + low.slope))


@inlined
def _compute_deviance(estimate: _RateEstimate, rate: float) -> float:
    change = max(estimate.slope * (rate - estimate.rate) / estimate.variance, 1e-12 - 1)
    return 2 * estimate.variance / estimate.slope**2 * (change - np.log1p(change))


@inlined
def _inflate_variance(
    estimate: _RateEstimate, record: Any, dispersion: float, rate: float
) -> _RateEstimate:
    inflation = compute_inflation(record, dispersion, rate)
    return _RateEstimate(estimate.rate, inflation * estimate.variance, inflation * estimate.slope)


@inlined
def _compute_statistic(
    high: _RateEstimate, low: _RateEstimate, records: Pair, dispersions: Pair, correlation: float
) -> float:
    """Return twice the log likelihood ratio, given the estimates under Poisson noise."""
    common_rate = _solve_common_rate(high, low)
    inflated_high = _inflate_variance(high, records[0], dispersions[0], common_rate)
    inflated_low = _inflate_variance(low, records[1], dispersions[1], common_rate)
    common_rate = _solve_common_rate(inflated_high, inflated_low)
    variances = inflated_high.variance, inflated_low.variance
    overlap = 2 * np.sqrt(variances[0] * variances[1]) / (variances[0] + variances[1])
    # The inflation changes on the way from the common rate to the estimate. Its value a third of
    # that way, in logarithms, gives nearly the deviance of a negative binomial.
    ratio = 0.0
    for i, estimate in enumerate((high, low)):
        typical = common_rate * max(np.cbrt(estimate.rate / common_rate), 1 / 3)
        inflation = compute_inflation(records[i], dispersions[i], typical)
        ratio += _compute_deviance(estimate, common_rate) / inflation
    return max(ratio, 0.0) / (1 - correlation * overlap)


@inlined
def _compute_z_score(
    high: Any, low: Any, dispersions: Pair, df: float, correlation: float
) -> float:
    """Return the z-score for the hypothesis that `high` has the higher rate."""
    rate, inflation = np.float64(high.rate), compute_inflation(high, dispersions[0], high.rate)
    # Part of each variance comes from other topics' counts. Conservatively, that part is fixed as
    # the higher rate falls to the common one, but grows with the lower rate.
    slope, variance = rate / high.counts, high.variance * rate**2
    lower_slope = np.float64(low.variance) * low.rate
    lower = _RateEstimate(np.float64(low.rate), lower_slope * low.rate, lower_slope)
    by_counts = _RateEstimate(rate, variance, slope)
    ratio = _compute_statistic(by_counts, lower, (high, low), dispersions, correlation)
    # A rate estimated from a few large counts is a gamma variable of few degrees of freedom.
    df = 1 / (1 / df + high.variance * (inflation - 1) / 2)
    # Wallace's normal approximation to Student's t.
    ratio = df * np.log1p(ratio / df) * ((8 * df + 1) / (8 * df + 3)) ** 2
    capped_rate = high.detected * rate
    if capped_rate > low.rate:
        extra_variance = inflation * high.detected**2 * max(variance - slope * rate, 0.0)
        capped = _RateEstimate(capped_rate, slope * capped_rate + extra_variance, slope)
        dispersions = 0.0, dispersions[1]
        ratio = max(ratio, _compute_statistic(capped, lower, (high, low), dispersions, correlation))
    return np.sqrt(ratio)


@inlined
def compute_ratio_error(
    high: Any, low: Any, dispersions: Pair, df: float, correlation: float
) -> float:
    """Return the standard error of the log2 ratio implied by the z-score. Takes either order."""
    if high.rate < low.rate:
        high, low, dispersions = low, high, (dispersions[1], dispersions[0])
    if high.rate < 1.001 * low.rate:  # The limit of the ratio below.
        high_variance = high.variance * compute_inflation(high, dispersions[0], high.rate)
        low_variance = low.variance * compute_inflation(low, dispersions[1], low.rate)
        twice_covariance = 2 * correlation * np.sqrt(high_variance * low_variance)
        return np.sqrt(high_variance + low_variance - twice_covariance) / np.log(2)
    z = _compute_z_score(high, low, dispersions, df, correlation)
    return np.log2(np.float64(high.rate) / low.rate) / max(z, 1e-12)
