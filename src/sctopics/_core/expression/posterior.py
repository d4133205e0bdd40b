"""Conditional inference (fastTopics' method): each gene's posterior, by importance sampling."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ..simd.jit import inlined, kernel
from ..simd.threads import run_parallel
from ..simd.vector import LANES, allocate_scratch, fma, load, log, splat, store
from ..simd.work_counter import fetch_next_task
from ..types import Floats, Integers
from .contrasts import compute_contrast
from .expansion import approximate_mean, invert_hessian, select_terms, unpack_hessian
from .rates import RateRegression, compute_packed_hessians, solve_rates
from .resampling import accept_moves, advance_lcg, normalize_weights, propose_moves, resample_draws
from .summaries import N_COLUMNS, WORK_SIZE, summarize_draws
from .target_density import TILE_SIZE, TargetDensity, compute_log_weights

#: The count that the cube-root transformation's Jacobian adds to each topic's pseudocell.
_JACOBIAN_COUNT = 2 / 3
#: Below this fraction of effective draws, the draws are resampled and moved. With this and the next
#: value, the posterior matches quadrature and long chains.
_MIN_EFFECTIVE_FRACTION = 0.3
#: Moves continue until the accepted squared steps sum to this, in variances of the proposal.
_TARGET_SQUARED_DISTANCE, _MAX_MOVES = 1.5, 60


class RandomPool(NamedTuple):
    """Random numbers that all genes share. Each gene reads them in its own order."""

    #: Topics x draws quasi-random normals.
    points: Floats
    normals: Floats
    exponentials: Floats

    @classmethod
    def from_rng(cls, rank: int, n_draws: int, rng: np.random.Generator) -> RandomPool:
        """Prepare at least `n_draws` draws, rounded up to a power of 2."""
        from scipy.stats import qmc

        uniform = qmc.Sobol(rank, rng=rng).random_base2((max(n_draws, TILE_SIZE) - 1).bit_length())
        points = np.ascontiguousarray(ndtri(uniform.T + 2.0**-31), np.float32)
        size = 2**16 + 16 * len(uniform)
        normals = rng.standard_normal(size, np.float32)
        return cls(points, normals, rng.standard_exponential(size, np.float32))


@inlined
def _draw_samples(
    density: TargetDensity,
    seed: int,
    pool: RandomPool,
    tile: Floats,
    draws: Floats,
    proposed: Floats,
    weights: Floats,
) -> tuple[float, int]:
    """Fill `draws` and `weights`; return the initial effective draws and the number of moves."""
    points, normals, exponentials = pool
    rank, n_draws = points.shape
    state, shift = advance_lcg(seed)
    for k in range(rank):
        state, bits = advance_lcg(state)
        sign, source = splat(2 * (bits >> 29) - 1), (k + shift) % rank * n_draws
        for offset in range(0, n_draws, LANES):
            store(draws, k * n_draws + offset, sign * load(points, source + offset))
    n_effective, step, squared_distance, latest = 0.0, 0.8, 0.0, draws
    for n_moves in range(_MAX_MOVES + 1):
        compute_log_weights(density, n_draws, tile, latest)
        if n_moves == 0:
            n_effective = normalize_weights(draws[2 * rank * n_draws :], weights)
            if n_effective >= _MIN_EFFECTIVE_FRACTION * n_draws:
                break
            resample_draws(weights, 2 * rank + 1, proposed, draws)
            latest = proposed
        else:
            state, bits = advance_lcg(state)
            start = bits % (len(exponentials) - n_draws)
            acceptance = accept_moves(proposed, exponentials, start, 2 * rank + 1, n_draws, draws)
            squared_distance += acceptance * step * step
            if squared_distance >= _TARGET_SQUARED_DISTANCE:
                break
            step = min(1.0, step * (0.65 + acceptance))
        state = propose_moves(draws, step, normals, state, rank, n_draws, proposed)
    return n_effective, n_moves


@kernel
def _sample_kernel(
    work_counter: Integers,
    regression: RateRegression,
    order: Integers,
    modes: Floats,
    packed_hessians: Floats,
    log_modes: Floats,
    seeds: Integers,
    pool: RandomPool,
    contrasts: Integers,
    level: float,
    summaries: Floats,
    diagnostics: Floats,
) -> None:
    (indptr, indices, data), (loadings, _, _), exposures = regression
    rank, n_draws = pool.points.shape
    width, size = -(-rank // LANES) * LANES, rank * n_draws
    hessian, root, covariance = (
        allocate_scratch(rank * width),
        allocate_scratch(rank * width),
        allocate_scratch(rank * width),
    )
    term_work, tile = allocate_scratch((3 * rank + 1) * LANES), allocate_scratch(rank * TILE_SIZE)
    weights, values, mean = (
        allocate_scratch(n_draws),
        allocate_scratch(n_draws),
        allocate_scratch(width),
    )
    draws, proposed = allocate_scratch(2 * size + n_draws), allocate_scratch(2 * size + n_draws)
    gradient, skew = np.empty(rank), np.empty(rank)
    work = np.empty(rank * width + WORK_SIZE)
    log_rates, terms = draws[size:], allocate_scratch(TILE_SIZE * rank)

    while True:
        task = fetch_next_task(work_counter)
        if task < 0:
            break
        gene = order[task]
        entries, mode = slice(indptr[gene], indptr[gene + 1]), modes[gene]
        unpack_hessian(packed_hessians[gene], mode, width, hessian)
        invert_hessian(hessian, rank, width, work, root, covariance)
        terms, n_terms = select_terms(
            indices[entries], data[entries], loadings, mode, exposures[gene], covariance, width,
            term_work, terms, gradient, skew,
        )  # fmt: skip
        density = TargetDensity(mean, root, gradient, hessian, terms, n_terms, rank, width)
        approximate_mean(density, covariance, skew)
        seed = seeds[gene]
        n_effective, n_moves = _draw_samples(density, seed, pool, tile, draws, proposed, weights)
        diagnostics[gene, 0], diagnostics[gene, 1] = n_effective, n_moves
        for k in range(rank):
            log_mode = splat(log_modes[gene, k])
            for offset in range(k * n_draws, (k + 1) * n_draws, LANES):
                log_root = log(load(log_rates, offset))
                store(log_rates, offset, fma(log_root, splat(3 / np.log(2)), log_mode))
        n_effective = max(n_effective, _MIN_EFFECTIVE_FRACTION * n_draws)
        for index, contrast in enumerate(contrasts):
            for k in range(rank):
                compute_contrast(log_rates, rank, k, contrast, values)
                summary = summaries[gene, index, k]
                summarize_draws(values, weights, n_effective, level, work, summary)


def sample_posterior(
    regression: RateRegression,
    rates: Floats,
    null_rates: Floats,
    seeds: Integers,
    pool: RandomPool,
    contrasts: Integers,
    level: float,
) -> tuple[Floats, Floats]:
    """Return genes x contrasts x topics summaries, and each gene's effective draws and moves."""
    regression = regression.add_prior(_JACOBIAN_COUNT)
    modes = solve_rates(regression, rates + _JACOBIAN_COUNT / regression.exposures, 0.03)
    rows, _, exposures = regression
    (n_genes, rank), order = exposures.shape, rows.argsort_by_length()
    packed_hessians = compute_packed_hessians(regression, modes)
    log_modes = np.log2(modes / null_rates[:, None])
    summaries = np.zeros((n_genes, len(contrasts), rank, N_COLUMNS))
    diagnostics = np.zeros((n_genes, 2))
    cost = np.minimum(np.diff(rows.indptr) + 100, 500 * rank).sum() * pool.points.size / 30
    run_parallel(
        _sample_kernel, len(order), cost, regression, order, modes.astype(np.float32),
        packed_hessians, log_modes, seeds, pool, contrasts, level, summaries, diagnostics,
    )  # fmt: skip
    return summaries, diagnostics
