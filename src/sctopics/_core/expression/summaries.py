"""From weighted draws of the log rates to the posterior of each contrast."""

import numpy as np

from ..simd.jit import inlined
from ..simd.vector import LANES, fma, lane_sum, load, maximum, minimum, splat, store
from ..types import Floats, Integers
from .contrasts import LEAST_EXTREME, LogFoldChanges

#: The columns of a summary. The last two measure from the mean towards zero: the distance to the
#: end of the 68% interval, and the standard deviation of that half of the posterior.
MEAN, LOWER, UPPER, NEAR_DISTANCE, HALF_SD, N_COLUMNS = range(6)
_ONE_SIGMA = 0.68
#: The minimum of NEAR_DISTANCE / HALF_SD: a bimodal posterior's mean can lie outside its interval.
_MIN_DISTANCE_RATIO = 0.5

_N_BINS, _N_CANDIDATES = 160, 24
#: The length of the float64 workspace of `summarize_draws`.
WORK_SIZE = _N_BINS + 2 * _N_CANDIDATES


@inlined
def _find_shortest_interval(work: Floats, level: float, tolerance: float) -> tuple[float, float]:
    """Return the shortest interval, in bins, with mass `level` in the cumulative histogram."""
    for side in range(2):
        bin_index, mass_below = 0, 0.0
        for candidate in range(_N_CANDIDATES):
            mass = (1 - level) * (candidate + 0.5) / _N_CANDIDATES + side * level
            mass *= work[_N_BINS - 1]
            while work[bin_index] < mass and bin_index < _N_BINS - 1:
                mass_below = work[bin_index]
                bin_index += 1
            fraction = (mass - mass_below) / (work[bin_index] - mass_below)
            work[_N_BINS + 2 * candidate + side] = bin_index + fraction
    min_length = np.inf
    for offset in range(_N_BINS, WORK_SIZE, 2):
        min_length = min(min_length, work[offset + 1] - work[offset])
    # Average the candidates within `tolerance` of the shortest, whose order is Monte Carlo noise.
    total_weight = weighted_sum = 0.0
    for candidate in range(_N_CANDIDATES):
        length = work[_N_BINS + 2 * candidate + 1] - work[_N_BINS + 2 * candidate]
        weight = max(0.0, 1 - (length / min_length - 1) / tolerance) ** 2
        total_weight, weighted_sum = total_weight + weight, weighted_sum + weight * candidate
    candidate = max(0, min(int(weighted_sum / total_weight), _N_CANDIDATES - 2))
    remainder, offset = weighted_sum / total_weight - candidate, _N_BINS + 2 * candidate
    lower = work[offset] + remainder * (work[offset + 2] - work[offset])
    return lower, work[offset + 1] + remainder * (work[offset + 3] - work[offset + 1])


@inlined
def _compute_moments(values: Floats, weights: Floats) -> tuple[float, float, float]:
    """Return the mean, the standard deviation, and that of the half on the side of zero."""
    n_draws, total = len(values), splat(0)
    for offset in range(0, n_draws, LANES):
        total = fma(load(values, offset), load(weights, offset), total)
    mean = lane_sum(total)
    direction = -1.0 if mean > 0 else 1.0
    squares = half_squares = splat(0)
    for offset in range(0, n_draws, LANES):
        deviation, weight = load(values, offset) - splat(mean), load(weights, offset)
        squares = fma(deviation * weight, deviation, squares)
        deviation = maximum(deviation * splat(direction), splat(0))
        half_squares = fma(deviation * weight, deviation, half_squares)
    sd, half_sd = np.sqrt(lane_sum(squares)), np.sqrt(2 * lane_sum(half_squares))
    return mean, max(sd, 1e-9), max(half_sd, 1e-9)


@inlined
def summarize_draws(
    values: Floats, weights: Floats, n_effective: float, level: float, work: Floats, out: Floats
) -> None:
    """Fill in one summary from weighted draws, and overwrite `values`."""
    n_draws = len(values)
    mean, sd, out[HALF_SD] = _compute_moments(values, weights)
    # By Chebyshev's inequality, the histogram reaches past both intervals.
    half_range = sd * max(4.0, 1 / np.sqrt(1 - level))
    origin, bin_width = mean - half_range, 2 * half_range / _N_BINS
    for offset in range(0, n_draws, LANES):
        index = maximum((load(values, offset) - splat(origin)) * splat(1 / bin_width), splat(0))
        store(values, offset, minimum(index, splat(_N_BINS - 0.5)))
    for index in range(_N_BINS):
        work[index] = 0
    for draw in range(n_draws):
        work[np.uint32(values[draw])] += weights[draw]
    for index in range(1, _N_BINS):
        work[index] += work[index - 1]

    out[MEAN], tolerance = mean, 1.5 / np.sqrt(n_effective)
    for repeat in range(1 if level == _ONE_SIGMA else 2):
        lower, upper = _find_shortest_interval(work, level if repeat else _ONE_SIGMA, tolerance)
        out[LOWER], out[UPPER] = origin + lower * bin_width, origin + upper * bin_width
        if repeat == 0:
            out[NEAR_DISTANCE] = mean - out[LOWER] if mean > 0 else out[UPPER] - mean


def _find_nearest_topics(rates: Floats) -> Integers:
    """Return, for each gene and topic, the other topic whose rate is closest in ratio."""
    order = np.argsort(rates, axis=1, kind="stable")
    gaps = np.diff(np.log(np.take_along_axis(rates, order, axis=1)), axis=1)
    gaps = np.pad(gaps, ((0, 0), (1, 1)), constant_values=np.inf)
    neighbours = np.arange(rates.shape[1]) + np.where(gaps[:, :-1] <= gaps[:, 1:], -1, 1)
    nearest = np.empty_like(order)
    np.put_along_axis(nearest, order, np.take_along_axis(order, neighbours, axis=1), axis=1)
    return nearest


def extract_changes(summaries: Floats, rates: Floats, contrast: int) -> LogFoldChanges:
    """Read one contrast from its genes x topics summaries."""
    is_nearest = contrast == LEAST_EXTREME
    versus = _find_nearest_topics(rates) if is_nearest else np.full(rates.shape, contrast)
    mean, lower, upper, near_distance, half_sd = np.moveaxis(summaries, -1, 0)
    errors = np.maximum(near_distance, _MIN_DISTANCE_RATIO * half_sd)
    return LogFoldChanges(mean, errors, lower, upper, versus)
