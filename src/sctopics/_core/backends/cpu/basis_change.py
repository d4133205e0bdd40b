"""Multiplying a factor by a small matrix that is close to the identity."""

import numpy as np

from ...simd.jit import inlined, kernel
from ...simd.lanes import gather_rows, scatter_rows
from ...simd.threads import run_parallel
from ...simd.vector import (
    LANES,
    allocate_scratch,
    fma,
    lane_sum,
    load,
    maximum,
    minimum,
    splat,
    store,
)
from ...simd.work_counter import fetch_next_task
from ...types import Floats, Integers
from .derivatives import add_vector
from .state import PaddedState

_ROWS_PER_TASK = 16 * LANES
#: No value changes by more than this factor, as in a Newton step, so zeros stay zero.
_MAX_CHANGE_FACTOR = np.float32(5)


@inlined
def _shift_within_bounds(value: Floats, shift: Floats) -> Floats:
    lower, upper = value * splat(1 / _MAX_CHANGE_FACTOR), value * splat(_MAX_CHANGE_FACTOR)
    return minimum(maximum(value + shift, lower), upper)


@kernel
def _change_basis_kernel(
    work_counter: Integers,
    stepped: Floats,
    extrapolated: Floats,
    change: Floats,
    new_stepped: Floats,
    new_extrapolated: Floats,
    column_sums: Floats,
) -> None:
    rank, size, n_rows = len(change), extrapolated.shape[1] * LANES, len(extrapolated)
    memory = allocate_scratch(4 * size + LANES)
    last_step, values, shifted = memory, memory[size:], memory[2 * size :]
    lane_sums, is_row = memory[3 * size :], memory[4 * size :]
    rows, gather_offsets = np.empty(LANES, np.int64), np.empty(LANES, np.int32)
    while True:
        task = fetch_next_task(work_counter)
        if task < 0:
            return
        lane_sums[:size] = 0
        for first in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, n_rows), LANES):
            for lane in range(LANES):
                rows[lane], is_row[lane] = min(first + lane, n_rows - 1), first + lane < n_rows
            gather_rows(stepped, rows, gather_offsets, last_step)
            gather_rows(extrapolated, rows, gather_offsets, values)
            for k in range(rank):
                offset, shift = k * LANES, splat(0)
                for j in range(rank):
                    shift = fma(load(values, j * LANES), splat(change[j, k]), shift)
                # Shift the last step too, or the next extrapolation would repeat this change.
                store(last_step, offset, _shift_within_bounds(load(last_step, offset), shift))
                store(shifted, offset, _shift_within_bounds(load(values, offset), shift))
                add_vector(lane_sums, offset, load(shifted, offset) * load(is_row, 0))
            scatter_rows(new_stepped, rows, gather_offsets, last_step)
            scatter_rows(new_extrapolated, rows, gather_offsets, shifted)
        for k in range(rank):
            column_sums[task, k] = lane_sum(load(lane_sums, k * LANES))


def change_basis(state: PaddedState, matrix: Floats) -> tuple[PaddedState, Floats]:
    """Implement `Backend.change_basis`."""
    rank, n_tasks = len(matrix), -(-len(state.stepped) // _ROWS_PER_TASK)
    output, column_sums = state.allocate_output(), np.empty((n_tasks, rank))
    change = (matrix - np.eye(rank)).astype(np.float32, order="C")
    cost = state.stepped.size * (1 + rank / 32)
    run_parallel(_change_basis_kernel, n_tasks, cost, *state[:2], change, *output[:2], column_sums)
    return output, np.ones(n_tasks) @ column_sums
