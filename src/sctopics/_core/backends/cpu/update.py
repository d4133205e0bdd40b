"""The row solver: with one factor fixed, update every row of the other.

Fitting, projection, LDA and the rates of differential expression all run on one kernel. It reduces
each row's non-zeros to statistics, and then either stores those or takes a step from them.
"""

from operator import call

import numpy as np

from ...matrix.csr import CsrArrays
from ...matrix.packing import TILE_LENGTH, SortedRows, load_row_bounds
from ...simd.jit import kernel
from ...simd.lanes import (
    GATHER_WIDTH,
    allocate_padded_array,
    gather_rows,
    scatter_rows,
    to_padded_array,
)
from ...simd.threads import run_parallel
from ...simd.vector import (
    LANES,
    allocate_scratch,
    compare_greater,
    lane_max,
    lane_sum,
    load,
    log,
    maximum,
    splat,
    store,
)
from ...simd.work_counter import fetch_next_task
from ...types import Floats, Integers
from ..protocol import RowLossTerms, RowUpdateOptions, UpdateSummary
from .derivatives import TILE, add_derivatives, get_workspace_size
from .newton import (
    add_basis_terms,
    compute_basis_derivatives,
    compute_expected_total,
    extrapolate_step,
    take_step,
)
from .penalties import PackedPenalties, compute_penalty_terms, pack_penalties
from .state import PaddedState

#: A thread fetches one chunk of rows at a time, and each chunk has its own row of `summaries`.
#: There are enough chunks to balance the threads, and few enough that their reduction is cheap.
_MIN_CHUNKS, _MAX_CHUNKS, _NS_PER_CHUNK = 48, 256, 5e4
#: The columns of `summaries`, in the order of the fields of `UpdateSummary`.
_DIVERGENCE, _PENALTY, _TOTALS_DEVIANCE, _RESIDUAL, _NONZERO, _CHANGE, _COLUMN_SUMS = range(7)
_NO_STATISTICS = np.empty((0, 0), np.float32)
_NO_TERMS = RowLossTerms(_NO_STATISTICS, np.empty(0, np.int32), np.empty(0))


@kernel
def _update_rows_kernel(
    work_counter: Integers,
    counts: tuple[Integers, Integers, Floats, Integers, Integers, int],
    fixed: Floats,
    state: PaddedState,
    loss_terms: tuple[Floats, Integers, Floats, Floats, Floats],
    penalties: PackedPenalties,
    options: RowUpdateOptions,
    accumulated: Floats,
    output: PaddedState,
    summaries: Floats,
    basis_terms: Floats,
) -> None:
    """Add the rows' statistics to `accumulated`. Step from the sum, or without totals store it."""
    indptr, indices, data, order, group_offsets, column_bits = counts
    linear_terms, term_indices, totals, column_weights, row_weights = loss_terms
    rank, width, takes_step = options.rank, fixed.shape[1], len(totals) > 0
    size, tiled_rank = (width + GATHER_WIDTH) * LANES, (rank + TILE - 1) // TILE * TILE
    n_statistics = (
        tiled_rank * (tiled_rank + 1) // 2 if options.n_sweeps else tiled_rank
    ) + GATHER_WIDTH
    memory = allocate_scratch(9 * size + n_statistics * LANES + get_workspace_size(width))
    values, linear, stepped = memory[:size], memory[size:], memory[2 * size :]
    extrapolated, lane_scalars, gradient = (
        memory[3 * size :],
        memory[4 * size :],
        memory[5 * size :],
    )
    statistics, workspace = memory[9 * size :], memory[9 * size + n_statistics * LANES :]
    gather_offsets, lanes = np.empty(TILE_LENGTH * LANES, np.int32), np.empty((4, LANES), np.int64)
    rows, lane_term_indices, lane_indices = lanes[2], lanes[3], np.arange(LANES)
    basis_derivatives = allocate_scratch(basis_terms.shape[2] * LANES)
    basis_derivative_rows = allocate_scratch(len(basis_derivatives)).reshape(LANES, -1)
    penalty_terms = allocate_scratch(3 * size)

    while True:
        chunk = fetch_next_task(work_counter)
        if chunk < 0:
            return
        summary = summaries[chunk]
        residual = change = nonzero_count = splat(0)
        for group in range(chunk, -(-len(order) // LANES), len(summaries)):
            max_length = load_row_bounds(indptr, order, group, lanes)
            for lane, row in enumerate(rows):
                # Padding lanes repeat the last row with weight 0.
                lane_scalars[lane] = group * LANES + lane < len(order)
                if len(row_weights):
                    lane_scalars[lane] *= row_weights[row]
                if takes_step:
                    lane_term_indices[lane] = term_indices[row]
                    lane_scalars[LANES + lane] = totals[row]
            weight, total = load(lane_scalars, 0), load(lane_scalars, LANES)
            for offset in range(0, n_statistics * LANES, LANES):
                store(statistics, offset, splat(0))
            if len(accumulated):
                gather_rows(accumulated, rows, gather_offsets, statistics)
            gather_rows(state.extrapolated, rows, gather_offsets, values)
            source = indices, data, group_offsets[group] if column_bits else 0, column_bits, lanes
            summary[_DIVERGENCE] += add_derivatives(
                source, max_length, column_weights, fixed, values, weight, rank,
                options.n_sweeps > 0, options.compute_divergence, gather_offsets, workspace,
                statistics,
            )  # fmt: skip
            if not takes_step:
                scatter_rows(accumulated, rows, gather_offsets, statistics)
                continue

            gather_rows(linear_terms, lane_term_indices, gather_offsets, linear)
            expected = compute_expected_total(values, linear, rank)
            penalty = compute_penalty_terms(
                penalties, rows, values, linear, expected, rank, extrapolated, penalty_terms
            )
            row_residual = take_step(
                statistics, values, linear, penalty_terms, options, gradient, stepped
            )
            residual = maximum(row_residual * weight, residual)
            if options.compute_basis_terms:
                compute_basis_derivatives(
                    statistics, gradient, penalty_terms, values, stepped, weight, rank,
                    basis_derivatives,
                )  # fmt: skip
                scatter_rows(basis_derivative_rows, lane_indices, gather_offsets, basis_derivatives)
                add_basis_terms(stepped, basis_derivative_rows, basis_terms[chunk])
            gather_rows(state.stepped, rows, gather_offsets, extrapolated)
            change, row_nonzeros = extrapolate_step(
                values, linear, total, options, stepped, extrapolated, change
            )
            nonzero_count += row_nonzeros * compare_greater(weight, splat(0))
            ratio = expected / total
            summary[_PENALTY] += lane_sum(penalty * weight)
            summary[_TOTALS_DEVIANCE] += lane_sum((ratio - splat(1) - log(ratio)) * total * weight)
            for k in range(rank):
                summary[_COLUMN_SUMS + k] += lane_sum(load(extrapolated, k * LANES) * weight)
            scatter_rows(output.stepped, rows, gather_offsets, stepped)
            scatter_rows(output.extrapolated, rows, gather_offsets, extrapolated)
        summary[_RESIDUAL], summary[_CHANGE] = lane_max(residual), lane_max(change)
        summary[_NONZERO] = lane_sum(nonzero_count)


def _count_statistics(options: RowUpdateOptions) -> int:
    """Return the length of a row's statistics: its Hessian's lower triangle, or its data term."""
    tiled_rank = -(-options.rank // TILE) * TILE
    return tiled_rank * (tiled_rank + 1) // 2 if options.n_sweeps else tiled_rank


def update_rows(
    rows: SortedRows,
    fixed: PaddedState,
    state: PaddedState,
    terms: RowLossTerms,
    options: RowUpdateOptions,
    output: PaddedState,
    statistics: Floats = _NO_STATISTICS,
) -> UpdateSummary:
    """Implement `Backend.update_rows`. `statistics` holds those of any other blocks of columns."""
    # A field of another type, such as 0 for 0.0, would compile the kernel again.
    field_types = RowUpdateOptions.__annotations__.values()
    options = RowUpdateOptions._make(map(call, field_types, options, strict=True))
    linear_terms, width = terms.linear_terms, fixed.extrapolated.shape[1]
    if linear_terms.dtype != np.float32 or linear_terms.shape[1] % GATHER_WIDTH:
        linear_terms = to_padded_array(linear_terms)
    loss_terms = linear_terms, terms.term_indices.astype(np.int32, copy=False), *terms[2:5]
    cost = (
        (rows.estimated_nnz + 30 * len(rows.order)) * (width + _count_statistics(options) / 4) / 16
    )
    n_chunks = min(rows.n_row_groups, max(_MIN_CHUNKS, min(int(cost / _NS_PER_CHUNK), _MAX_CHUNKS)))
    summaries = np.zeros((n_chunks, _COLUMN_SUMS + options.rank))
    basis_rank = options.rank * options.compute_basis_terms
    padded_rank = -(-options.rank // LANES) * LANES
    basis_terms = np.zeros((n_chunks, basis_rank, 2 * padded_rank), np.float32)
    penalties = pack_penalties(terms.penalties)
    run_parallel(
        _update_rows_kernel, n_chunks, cost, rows.kernel_arguments, fixed.extrapolated, state,
        loss_terms, penalties, options, statistics, output, summaries, basis_terms,
    )  # fmt: skip
    sums = np.ones(n_chunks) @ summaries
    basis_sums = basis_terms.sum(axis=0).reshape(-1, 2, padded_rank)
    return UpdateSummary(
        divergence=sums[_DIVERGENCE],
        penalty=sums[_PENALTY],
        totals_half_deviance=sums[_TOTALS_DEVIANCE],
        kkt_residual=float(summaries[:, _RESIDUAL].max(initial=0)),
        nonzero_count=sums[_NONZERO],
        max_change=float(summaries[:, _CHANGE].max(initial=0)),
        column_sums=sums[_COLUMN_SUMS:],
        basis_terms=basis_sums[..., :basis_rank].astype(float),
    )


def accumulate(
    rows: SortedRows,
    fixed: PaddedState,
    state: PaddedState,
    options: RowUpdateOptions,
    statistics: Floats | None = None,
) -> Floats:
    """Implement `Backend.accumulate`, in place."""
    if statistics is None:
        statistics = allocate_padded_array(len(state.stepped), _count_statistics(options))
    options = options._replace(compute_divergence=False, compute_basis_terms=False)
    update_rows(rows, fixed, state, _NO_TERMS, options, state, statistics)
    return statistics


def update_from_statistics(
    order: Integers,
    statistics: Floats | None,
    state: PaddedState,
    terms: RowLossTerms,
    options: RowUpdateOptions,
    output: PaddedState,
) -> UpdateSummary:
    """Implement `Backend.update_from_statistics`, as an update of rows without non-zeros."""
    empty_rows = SortedRows(CsrArrays.from_arrays(np.zeros(len(state.stepped) + 1), [], []), order)
    statistics = _NO_STATISTICS if statistics is None else statistics
    return update_rows(empty_rows, state, state, terms, options, output, statistics)


def compute_expected_topic_counts(
    rows: SortedRows, fixed: PaddedState, state: PaddedState, *, compute_divergence: bool = False
) -> tuple[Floats, float]:
    """Return the E step's rows x topics counts, w * g, and the divergence."""
    options = RowUpdateOptions(state.rank, compute_divergence=compute_divergence)
    data_terms = allocate_padded_array(len(state.stepped), _count_statistics(options))
    summary = update_rows(rows, fixed, state, _NO_TERMS, options, state, data_terms)
    topic_counts = np.multiply(state.values, data_terms[:, : state.rank], dtype=np.float64)
    return topic_counts, summary.divergence
