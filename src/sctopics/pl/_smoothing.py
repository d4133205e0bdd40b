"""Running means of topic proportions along a numeric value, with confidence bands."""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from .._core.types import Floats, Integers

#: A column with at most this many distinct values is treated as discrete levels, such as doses.
MAX_DISCRETE_VALUES = 8
_N_BINS = 400
_N_POINTS = 80
# In sparse regions, the bandwidth is increased until it covers this many cells, or 20% of all.
_MIN_WINDOW_CELLS = 10


class Curve(NamedTuple):
    """The x coordinates, and the points x topics means with their 95% confidence limits."""

    x: Floats
    mean: Floats
    lower: Floats
    upper: Floats


def compute_running_mean(
    values: Floats, proportions: Floats, bandwidth: float, samples: Integers | None = None
) -> Curve:
    """Average `proportions` in Gaussian windows of `values`, or per value if `bandwidth` is 0.

    Each x is the weighted mean of `values` in its window, so a slope causes no bias at boundaries
    or under uneven density. The variance is the leave-one-out jackknife estimate over `samples`, or
    without `samples` that of a weighted mean of independent cells.
    """
    bin_width = np.ptp(values) / _N_BINS if bandwidth else 0
    binned_values = (values - values.min()) // bin_width if bin_width else values
    _, bins = np.unique(binned_values, return_inverse=True)
    indicator = sparse.csr_array((np.ones(len(bins)), (bins, np.arange(len(bins)))))
    bin_sizes = np.bincount(bins)
    bin_means, sums = indicator @ values / bin_sizes, indicator @ proportions
    weights = _compute_weights(bin_means, bin_sizes, bandwidth) if bin_width else np.eye(len(sums))
    weights /= (weights @ bin_sizes)[:, None]
    mean = weights @ sums

    if samples is None:
        squared_weights = weights**2
        concentration = squared_weights @ bin_sizes
        sum_squares = squared_weights @ (indicator @ proportions**2)
        sum_squares -= 2 * mean * (squared_weights @ sums)
        sum_squares += mean**2 * concentration[:, None]
        variance = np.maximum(sum_squares, 0) / np.maximum(1 - concentration, 1e-12)[:, None]
    else:
        concentration, variance = np.zeros(len(mean)), np.zeros_like(mean)
        for sample in np.unique(samples):
            cells = np.flatnonzero(samples == sample)
            sample_indicator = indicator[:, cells]
            fraction = weights @ sample_indicator.sum(axis=1)
            residual = weights @ (sample_indicator @ proportions[cells]) - fraction[:, None] * mean
            variance += np.square(residual / np.maximum(1 - fraction, 1e-12)[:, None])
            concentration += fraction**2
        variance *= (1 - concentration)[:, None]
    # Kish's effective sample size, minus 1. With a single replicate the interval is NaN.
    degrees_of_freedom = 1 / concentration - 1
    quantile = special.stdtrit(np.maximum(degrees_of_freedom, 0.5), 0.975)
    quantile[degrees_of_freedom <= 0.5] = np.nan
    half_width = quantile[:, None] * np.sqrt(np.maximum(variance, 0))
    x = weights @ (bin_sizes * bin_means)
    # Beyond the data range the windows widen and x is no longer monotone: drop those points.
    first = x.argmin()
    indices = first + np.flatnonzero(x[first:] >= np.maximum.accumulate(x[first:]))
    indices = indices[np.diff(x[indices], prepend=-np.inf) > 1e-6 * bin_width]
    bands = np.clip([mean, mean - half_width, mean + half_width], 0, 1)
    return Curve(x[indices], *bands[:, indices])


def _compute_weights(bin_means: Floats, bin_sizes: Integers, bandwidth: float) -> Floats:
    """Return the points x bins Gaussian kernel weights of a single cell."""
    # Centres outside the data range extend the curve towards its boundaries.
    centers = np.linspace(bin_means[0] - bandwidth, bin_means[-1] + bandwidth, _N_POINTS)
    distances = abs(centers[:, None] - bin_means)
    nearest = np.argsort(distances, axis=1)
    min_cells = min(_MIN_WINDOW_CELLS, bin_sizes.sum() / 5)
    last_bin = (np.cumsum(bin_sizes[nearest], axis=1) >= min_cells).argmax(axis=1)
    radius = np.take_along_axis(distances, nearest, axis=1)[np.arange(_N_POINTS), last_bin]
    return np.exp(-0.5 * np.square(distances / np.maximum(bandwidth, radius)[:, None]))
