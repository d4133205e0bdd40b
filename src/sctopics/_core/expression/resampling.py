"""Importance weights: normalisation and, if they degenerate, resampling and Metropolis moves."""

import numpy as np

from ..simd.jit import inlined
from ..simd.special import exp
from ..simd.vector import (
    LANES,
    compare_greater,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from ..types import Floats


@inlined
def advance_lcg(state: int) -> tuple[int, int]:
    """Advance a linear congruential generator; return its state and 30 of its high bits."""
    state = state * 6364136223846793005 + 1442695040888963407
    return state, (state >> 33) & 0x3FFFFFFF


@inlined
def resample_draws(weights: Floats, n_rows: int, buffer: Floats, draws: Floats) -> None:
    """Repeat each column of `draws` in proportion to its weight, and equalise the weights."""
    n_draws = len(weights)
    source, cumulative = 0, np.float64(weights[0])
    for draw in range(n_draws):
        while cumulative * n_draws < draw + 0.5 and source < n_draws - 1:
            source += 1
            cumulative += weights[source]
        for offset in range(0, n_rows * n_draws, n_draws):
            buffer[offset + draw] = draws[offset + source]
    for offset in range(0, n_rows * n_draws, LANES):
        store(draws, offset, load(buffer, offset))
    for offset in range(0, n_draws, LANES):
        store(weights, offset, splat(1 / n_draws))


@inlined
def propose_moves(
    normals: Floats, step: float, noise: Floats, state: int, rank: int, n_draws: int, out: Floats
) -> int:
    """Write a preconditioned Crank-Nicolson proposal from `normals` to `out`; return `state`."""
    noise_scale, state_scale = splat(step), splat(np.sqrt(1 - step * step))
    for k in range(rank):
        state, bits = advance_lcg(state)
        start = bits % (len(noise) - n_draws)
        for offset in range(0, n_draws, LANES):
            current = load(normals, k * n_draws + offset)
            proposed = fma(noise_scale, load(noise, start + offset), state_scale * current)
            store(out, k * n_draws + offset, proposed)
    return state


@inlined
def accept_moves(
    proposed: Floats, exponentials: Floats, start: int, n_rows: int, n_draws: int, current: Floats
) -> float:
    """Accept each proposed column with Metropolis' probability; return the acceptance rate.

    The last row has the log weights. `exponentials` are standard exponential variates.
    """
    n_accepted, last_row = splat(0), (n_rows - 1) * n_draws
    for offset in range(0, n_draws, LANES):
        threshold = load(proposed, last_row + offset) + load(exponentials, start + offset)
        is_accepted = compare_greater(threshold, load(current, last_row + offset))
        n_accepted += is_accepted
        for index in range(offset, n_rows * n_draws, n_draws):
            retained = (splat(1) - is_accepted) * load(current, index)
            store(current, index, fma(is_accepted, load(proposed, index), retained))
    return lane_sum(n_accepted) / n_draws


@inlined
def normalize_weights(log_weights: Floats, weights: Floats) -> float:
    """Set weights that sum to 1, and return the effective number of draws."""
    n_draws, maxima = len(log_weights), splat(-1e30)
    for offset in range(0, n_draws, LANES):
        maxima = maximum(load(log_weights, offset), maxima)
    max_log_weight, total, squares = splat(lane_max(maxima)), splat(0), splat(0)
    for offset in range(0, n_draws, LANES):
        weight = exp(load(log_weights, offset) - max_log_weight)
        store(weights, offset, weight)
        total, squares = total + weight, fma(weight, weight, squares)
    weight_sum = lane_sum(total)
    for offset in range(0, n_draws, LANES):
        store(weights, offset, load(weights, offset) * splat(1 / weight_sum))
    return weight_sum * weight_sum / lane_sum(squares)
