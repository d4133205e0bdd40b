"""Weighted draws from one gene's posterior.

The rates f are written as mode * t^3. Cube roots of gamma variables are close to normal, and so
is t, for a rate at zero as for one with a million counts. With the prior and the Jacobian
entered as counts in pseudocells, and d = t^3 - 1, the log density of t is

    g.d - d'Hd / 2 + sum x (log(1 + u) - u + u^2 / 2),    u = r.d,

where r is a count's fractions among the topics at the mode, H = sum x r r' and g is the gradient.
The sum skips the counts whose u has a small variance, which bounds the work for a gene.

Draws are topics x draws arrays, flat. Matrices are topics x topics, flat, with rows `width` apart.
"""

from typing import NamedTuple

import numpy as np

from ..simd.jit import inlined
from ..simd.vector import LANES, compare_greater, fma, load, log, maximum, splat, store
from ..types import Floats

#: The number of draws processed together. n_draws is a multiple of it.
TILE_SIZE = 4 * LANES
_MIN_CUBE_ROOT = np.float32(1e-4)


class TargetDensity(NamedTuple):
    """The log density of t, and the normal proposal ``mean + root @ normals / 3``."""

    mean: Floats
    root: Floats
    gradient: Floats
    hessian: Floats
    #: For each count in the sum: r, then x.
    terms: Floats
    n_terms: int
    rank: int
    width: int


@inlined
def _combine_rows(weights: Floats, offset: int, start: int, stop: int, tile: Floats) -> tuple:
    """Return the sum of ``weights[offset + k] * tile[k]`` over a range of k, as four vectors."""
    a = b = c = d = splat(0)
    for k in range(start, stop):
        weight, row = splat(weights[np.uint64(offset + k)]), k * TILE_SIZE
        a, b = fma(weight, load(tile, row), a), fma(weight, load(tile, row + LANES), b)
        c = fma(weight, load(tile, row + 2 * LANES), c)
        d = fma(weight, load(tile, row + 3 * LANES), d)
    return a, b, c, d


@inlined
def _transform_normals(step: Floats, mean: float, normals: Floats, roots: Floats, i: int) -> Floats:
    """Store t in `roots`, and d in `normals`, at vector i. Return -log(proposal density)."""
    normal = load(normals, i * LANES)
    t = maximum(fma(step, splat(1 / 3), splat(mean)), splat(_MIN_CUBE_ROOT))
    store(roots, i * LANES, t)
    store(normals, i * LANES, (t - splat(1)) * fma(t, t, t + splat(1)))
    return fma(
        compare_greater(splat(2 * _MIN_CUBE_ROOT), t), splat(-1e3), normal * normal * splat(0.5)
    )


@inlined
def _add_quadratic(total: Floats, d: Floats, g: float, h: float, off_diagonal: Floats) -> Floats:
    return fma(fma(d, splat(-0.5 * h), splat(g) - off_diagonal), d, total)


@inlined
def _compute_remainder(u: Floats) -> Floats:
    """Return log(1 + u) - u + u^2 / 2."""
    return fma(u, fma(u, splat(0.5), splat(-1)), log(maximum(splat(1) + u, splat(1e-12))))


@inlined
def compute_log_weights(density: TargetDensity, n_draws: int, tile: Floats, draws: Floats) -> None:
    """Complete `draws`: rows of standard normals (input), rows of t, and a row of log weights."""
    mean, root, gradient, hessian, terms, n_terms, rank, width = density
    normals, roots, log_weights = draws, draws[rank * n_draws :], draws[2 * rank * n_draws :]
    for start in range(0, n_draws, TILE_SIZE):
        for k in range(rank):
            for offset in range(0, TILE_SIZE, LANES):
                store(tile, k * TILE_SIZE + offset, load(normals, k * n_draws + start + offset))
        a = b = c = d = splat(0)
        for k in range(rank):
            steps = _combine_rows(root, k * width, k, rank, tile)
            tile_row, roots_row = tile[k * TILE_SIZE :], roots[k * n_draws + start :]
            a += _transform_normals(steps[0], mean[k], tile_row, roots_row, 0)
            b += _transform_normals(steps[1], mean[k], tile_row, roots_row, 1)
            c += _transform_normals(steps[2], mean[k], tile_row, roots_row, 2)
            d += _transform_normals(steps[3], mean[k], tile_row, roots_row, 3)
            # H is symmetric, so the topics before k give all its terms off the diagonal.
            off_diagonal = _combine_rows(hessian, k * width, 0, k, tile)
            g, h = gradient[k], hessian[k * width + k]
            a = _add_quadratic(a, load(tile_row, 0), g, h, off_diagonal[0])
            b = _add_quadratic(b, load(tile_row, LANES), g, h, off_diagonal[1])
            c = _add_quadratic(c, load(tile_row, 2 * LANES), g, h, off_diagonal[2])
            d = _add_quadratic(d, load(tile_row, 3 * LANES), g, h, off_diagonal[3])
        for offset in range(0, n_terms * (rank + 1), rank + 1):
            u, count = _combine_rows(terms, offset, 0, rank, tile), splat(terms[offset + rank])
            a, b = fma(count, _compute_remainder(u[0]), a), fma(count, _compute_remainder(u[1]), b)
            c, d = fma(count, _compute_remainder(u[2]), c), fma(count, _compute_remainder(u[3]), d)
        for index, value in enumerate((a, b, c, d)):
            store(log_weights, start + index * LANES, value)
