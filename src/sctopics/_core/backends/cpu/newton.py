"""One step of `LANES` rows from their statistics. `derivatives` defines the symbols."""

import numpy as np

from ...simd.jit import inlined
from ...simd.vector import LANES, absolute, compare_greater, fma, load, maximum, splat, store
from ...types import Floats
from ..protocol import MIN_FRACTION, NONZERO_FRACTION, RowUpdateOptions
from .derivatives import TINY, add_vector, get_hessian_offset

#: The quadratic model of -log(r) is poor far below r, so a step keeps this fraction of each value.
_MIN_STEP_RATIO = np.float32(0.2)
#: An extrapolation keeps this fraction of each value.
_MIN_EXTRAPOLATION_RATIO = np.float32(0.1)


@inlined
def _multiply_row(hessian: Floats, row: int, vector: Floats) -> Floats:
    """Return the sum of H[row, j] vector[j] over j < row."""
    start, size = get_hessian_offset(row, 0), row * LANES
    a = b = c = d = splat(0)
    # Four accumulators hide the latency of the multiply-add.
    for index in range(0, size - 3 * LANES, 4 * LANES):
        a = fma(load(hessian, start + index), load(vector, index), a)
        b = fma(load(hessian, start + index + LANES), load(vector, index + LANES), b)
        c = fma(load(hessian, start + index + 2 * LANES), load(vector, index + 2 * LANES), c)
        d = fma(load(hessian, start + index + 3 * LANES), load(vector, index + 3 * LANES), d)
    total = a + b + (c + d)
    for index in range(size & -4 * LANES, size, LANES):
        total = fma(load(hessian, start + index), load(vector, index), total)
    return total


@inlined
def _add_scaled_row(hessian: Floats, row: int, scale: Floats, out: Floats) -> None:
    """Add H[row, j] times `scale` to out[j], for j < row."""
    start = get_hessian_offset(row, 0)
    for offset in range(0, row * LANES, LANES):
        store(out, offset, fma(load(hessian, start + offset), scale, load(out, offset)))


@inlined
def _load_diagonal(hessian: Floats, row: int) -> Floats:
    return load(hessian, get_hessian_offset(row, row))


@inlined
def _compute_data_term(hessian: Floats, values: Floats, rank: int, out: Floats) -> None:
    """Set `out` to g = H w."""
    for k in range(rank):
        value, lower_product = load(values, k * LANES), _multiply_row(hessian, k, values)
        store(out, k * LANES, fma(_load_diagonal(hessian, k), value, lower_product))
        _add_scaled_row(hessian, k, value, out)


@inlined
def _run_coordinate_descent(
    hessian: Floats, gradient: Floats, values: Floats, options: RowUpdateOptions, stepped: Floats
) -> None:
    """Set `stepped` to the quadratic model's minimum, and `gradient` to the model's gradient there.

    A sweep reads H once, in storage order. So a coordinate's slope is assembled from this sweep's
    steps in the lower coordinates, and from the previous sweep's steps in the higher ones.
    """
    size = options.rank * LANES
    steps, slopes, inverses = gradient[size:], gradient[2 * size :], gradient[3 * size :]
    for k in range(options.rank):
        offset = k * LANES
        store(steps, offset, splat(0))
        store(slopes, offset, load(gradient, offset))
        store(inverses, offset, splat(-1) / maximum(_load_diagonal(hessian, k), splat(TINY)))
    for sweep in range(options.n_sweeps):
        for k in range(options.n_fixed, options.rank):
            offset = k * LANES
            lower_product, inverse = _multiply_row(hessian, k, steps), load(inverses, offset)
            min_step = load(values, offset) * splat(_MIN_STEP_RATIO - 1)
            step = maximum(fma(lower_product, inverse, load(slopes, offset) * inverse), min_step)
            slope = load(gradient, offset)
            if sweep == options.n_sweeps - 1:
                slope = fma(_load_diagonal(hessian, k), step, slope + lower_product)
            store(steps, offset, step)
            store(slopes, offset, slope)
            _add_scaled_row(hessian, k, step, slopes)
    for offset in range(0, size, LANES):
        store(stepped, offset, load(values, offset) + load(steps, offset))
        store(gradient, offset, load(slopes, offset))


@inlined
def take_step(
    statistics: Floats,
    values: Floats,
    linear: Floats,
    penalty_terms: Floats,
    options: RowUpdateOptions,
    gradient: Floats,
    stepped: Floats,
) -> Floats:
    """Set `stepped` by a Newton or an EM step, and return the largest KKT residual.

    `penalties` defines `penalty_terms`. `gradient` is a buffer of 4 x rank vectors.
    """
    size, is_newton, residual = options.rank * LANES, options.n_sweeps > 0, splat(0)
    if is_newton:
        _compute_data_term(statistics, values, options.rank, gradient)
    for k in range(options.rank):
        offset, is_free = k * LANES, k >= options.n_fixed
        value = load(values, offset)
        data_term = load(gradient, offset) if is_newton else load(statistics, offset)
        negative = data_term + load(penalty_terms, offset)
        positive = load(linear, offset) + load(penalty_terms, size + offset)
        store(gradient, offset, positive - negative)
        store(stepped, offset, value * negative / positive if is_free and not is_newton else value)
        if is_free:
            residual = maximum(absolute(value * (positive - negative)), residual)
        if is_newton:
            add_vector(statistics, get_hessian_offset(k, k), load(penalty_terms, 2 * size + offset))
    if is_newton:
        _run_coordinate_descent(statistics, gradient, values, options, stepped)
    return residual


@inlined
def compute_basis_derivatives(
    hessian: Floats,
    gradient: Floats,
    penalty_terms: Floats,
    values: Floats,
    stepped: Floats,
    weight: Floats,
    rank: int,
    out: Floats,
) -> None:
    """After a Newton step, set `out` to the slopes s and the curvatures h of `basis_step`."""
    size = rank * LANES
    for k in range(rank):
        offset = k * LANES
        before, after = load(values, offset), load(stepped, offset)
        is_at_bound = compare_greater(before * splat(1.0001 * _MIN_STEP_RATIO), after)
        penalty_curvature = load(penalty_terms, 2 * size + offset)
        data_curvature = maximum(_load_diagonal(hessian, k), splat(TINY)) - penalty_curvature
        penalty_slope = load(penalty_terms, size + offset) - load(penalty_terms, offset)
        penalty_slope = fma(penalty_curvature, after - before, penalty_slope)
        store(out, offset, (load(gradient, offset) * is_at_bound - penalty_slope) * weight)
        curvature = fma(data_curvature, is_at_bound, penalty_curvature)
        store(out, len(out) // 2 + offset, curvature * weight)


@inlined
def add_basis_terms(stepped: Floats, derivatives: Floats, terms: Floats) -> None:
    """Add the concatenation of w s' and w^2 h' to `terms`. `derivatives` has a row per lane."""
    width = terms.shape[1]
    for j in range(len(terms)):
        for column in range(0, width // 2, LANES):
            slopes = curvatures = splat(0)
            for lane in range(LANES):
                value, offset = splat(stepped[np.uint64(j * LANES + lane)]), lane * width + column
                slopes = fma(value, load(derivatives, offset), slopes)
                curvatures = fma(value * load(derivatives, offset + width // 2), value, curvatures)
            add_vector(terms, j * width + column, slopes)
            add_vector(terms, j * width + column + width // 2, curvatures)


@inlined
def compute_expected_total(values: Floats, linear: Floats, rank: int) -> Floats:
    """Return c @ w."""
    total = splat(TINY)
    for offset in range(0, rank * LANES, LANES):
        total = fma(load(values, offset), load(linear, offset), total)
    return total


@inlined
def _rescale_row(values: Floats, linear: Floats, total: Floats, options: RowUpdateOptions) -> None:
    """Scale w to its optimal multiple, at which c @ w is `total`, and apply the lower bound."""
    rank, n_fixed = options.rank, options.n_fixed
    scale = splat(1) if n_fixed else total / compute_expected_total(values, linear, rank)
    min_counts = total * splat(MIN_FRACTION)
    for offset in range(n_fixed * LANES, rank * LANES, LANES):
        lower_bound = min_counts / load(linear, offset)
        store(values, offset, maximum(load(values, offset) * scale, lower_bound))


@inlined
def extrapolate_step(
    values: Floats,
    linear: Floats,
    total: Floats,
    options: RowUpdateOptions,
    stepped: Floats,
    extrapolated: Floats,
    max_change: Floats,
) -> tuple[Floats, Floats]:
    """Rescale `stepped`, and overwrite the previous step in `extrapolated` with the extrapolation.

    Return `max_change` updated with the change between the steps, and the number of non-zeros.
    """
    _rescale_row(stepped, linear, total, options)
    nonzero_count = splat(0)
    for offset in range(0, options.rank * LANES, LANES):
        value = load(stepped, offset)
        change = value - load(extrapolated, offset)
        max_change = maximum(absolute(change), max_change)
        nonzero_count += compare_greater(
            value * load(linear, offset), total * splat(NONZERO_FRACTION)
        )
        relaxed = fma(value - load(values, offset), splat(options.relaxation), value)
        target = fma(change, splat(options.momentum), relaxed)
        store(extrapolated, offset, maximum(target, value * splat(_MIN_EXTRAPOLATION_RATIO)))
    _rescale_row(extrapolated, linear, total, options)
    return max_change, nonzero_count
