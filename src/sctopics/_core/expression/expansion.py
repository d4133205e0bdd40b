"""Expansion of a gene's posterior about its mode, in the notation of `target_density`."""

import numpy as np

from ..backends.cpu.derivatives import get_hessian_offset
from ..simd.jit import inlined, inlined_with_allocation
from ..simd.vector import (
    LANES,
    allocate_scratch,
    compare_greater,
    fma,
    lane_sum,
    load,
    splat,
    store,
)
from ..types import Floats, Integers
from .target_density import TargetDensity

#: A count is omitted from the sum if the variance of its u is below this. On blood cells, the
#: resulting error exceeds the Monte Carlo error from three times this value.
_MIN_TERM_VARIANCE = 1e-2
#: The multiplier of the mean's third-order correction. 1 overshoots for a rate near zero.
_SKEW_DAMPING = 0.7


@inlined
def invert_hessian(
    hessian: Floats, rank: int, width: int, work: Floats, root: Floats, covariance: Floats
) -> None:
    """Set `covariance` to the inverse of H, which is root root' with `root` upper triangular."""
    for row in range(rank):
        for column in range(row + 1):
            total: float = np.float64(hessian[row * width + column])
            for k in range(column):
                total -= work[row * width + k] * work[column * width + k]
            if column < row:
                work[row * width + column] = total / work[column * width + column]
            else:
                # Rounding can cancel the pivot when two topics are nearly collinear.
                work[row * width + row] = np.sqrt(max(total, 1e-7 * hessian[row * width + row]))
    for column in range(rank):
        for row in range(column, -1, -1):
            total = 1.0 if row == column else 0.0
            for k in range(row + 1, column + 1):
                total -= work[k * width + row] * root[k * width + column]
            root[row * width + column] = total / work[row * width + row]
    for row in range(rank):
        for column in range(row + 1):
            total = 0.0
            for k in range(row, rank):
                total += root[row * width + k] * root[column * width + k]
            covariance[row * width + column] = covariance[column * width + row] = total


@inlined
def unpack_hessian(packed_hessian: Floats, mode: Floats, width: int, hessian: Floats) -> None:
    """Set H from the solver's packed Hessian of the rates."""
    for row in range(len(mode)):
        for column in range(row + 1):
            entry = (
                packed_hessian[get_hessian_offset(row, column) // LANES] * mode[row] * mode[column]
            )
            hessian[row * width + column] = hessian[column * width + row] = entry


@inlined_with_allocation
def _double_capacity(values: Floats) -> Floats:
    doubled = allocate_scratch(2 * len(values))
    for index in range(len(values)):
        doubled[index] = values[index]
    return doubled


@inlined_with_allocation
def select_terms(
    cells: Integers,
    counts: Floats,
    loadings: Floats,
    mode: Floats,
    exposure: Floats,
    covariance: Floats,
    width: int,
    work: Floats,
    terms: Floats,
    gradient: Floats,
    skew: Floats,
) -> tuple[Floats, int]:
    """Return `terms`, reallocated if needed, with the non-negligible counts, and their number.

    Sets g, to which each other count adds the mean slope of its term; and `skew`, which is
    sum x var(u) r over the kept counts. `work` has three vectors for each topic and one more.
    """
    rank, n_kept = len(mode), 0
    size = rank * LANES
    fractions, slopes = work, work[size:]
    skew_sums, kept_counts = work[2 * size :], work[3 * size :]
    for offset in range(0, 2 * size, LANES):
        store(slopes, offset, splat(0))
    # Each lane takes one count. Padding lanes repeat the last cell, with a count of 0.
    for start in range(0, len(cells), LANES):
        for lane in range(LANES):
            entry = np.uint64(min(start + lane, len(cells) - 1))
            kept_counts[lane] = counts[entry] * (start + lane < len(cells))
            for k in range(rank):
                loading = loadings[np.uint32(cells[entry]), k]
                fractions[np.uint64(k * LANES + lane)] = loading * mode[k]
        rate = variance = splat(0)
        for offset in range(0, size, LANES):
            rate += load(fractions, offset)
        inverse = splat(1) / rate
        for k in range(rank):
            fraction = load(fractions, k * LANES) * inverse
            store(fractions, k * LANES, fraction)
            product = fraction * splat(0.5 * covariance[k * width + k])
            for j in range(k):
                product = fma(load(fractions, j * LANES), splat(covariance[k * width + j]), product)
            variance = fma(fraction + fraction, product, variance)
        count = load(kept_counts, 0)
        kept = count * compare_greater(variance, splat(_MIN_TERM_VARIANCE))
        slope, skew_term = fma(count - kept, variance, count), kept * variance
        for offset in range(0, size, LANES):
            store(slopes, offset, fma(slope, load(fractions, offset), load(slopes, offset)))
            store(
                skew_sums, offset, fma(skew_term, load(fractions, offset), load(skew_sums, offset))
            )
        store(kept_counts, 0, kept)
        if len(terms) < (n_kept + LANES) * (rank + 1):
            terms = _double_capacity(terms)
        for lane in range(LANES if lane_sum(kept) else 0):
            if kept_counts[lane]:
                term = n_kept * (rank + 1)
                for k in range(rank):
                    terms[np.uint64(term + k)] = fractions[np.uint64(k * LANES + lane)]
                terms[term + rank], n_kept = kept_counts[lane], n_kept + 1
    for k in range(rank):
        gradient[k] = lane_sum(load(slopes, k * LANES)) - np.float64(exposure[k]) * mode[k]
        skew[k] = lane_sum(load(skew_sums, k * LANES))
    return terms, n_kept


@inlined
def approximate_mean(density: TargetDensity, covariance: Floats, skew: Floats) -> None:
    """Set `density.mean` to a Newton step from t = 1, with a third-order correction."""
    mean, _, gradient, hessian, _, _, rank, width = density
    for k in range(rank):
        third_derivative = 3 * skew[k] - 2
        for j in range(rank):
            third_derivative -= hessian[k * width + j] * covariance[j * width + j]
        skew[k] = gradient[k] / 3 + _SKEW_DAMPING * third_derivative / 9
    for k in range(rank):
        shift = 0.0
        for j in range(rank):
            shift += covariance[k * width + j] * skew[j]
        mean[k] = 1 + min(max(shift, -0.3), 0.5)
