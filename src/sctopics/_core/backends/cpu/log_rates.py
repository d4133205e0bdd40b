"""The part of the likelihood that reads the non-zeros, in float64."""

import numpy as np

from ...matrix.counts import Block, Counts
from ...model.factorization import Factorization
from ...simd.jit import kernel
from ...simd.threads import run_parallel
from ...simd.vector import dot_float64, log_float64
from ...simd.work_counter import fetch_next_task
from ...types import Floats, Integers

_CELLS_PER_TASK = 4
#: The rates of this many non-zeros are buffered, so that their logarithms vectorise.
_BUFFER_SIZE = 128


@kernel
def _sum_log_rates_kernel(
    work_counter: Integers,
    indptr: Integers,
    indices: Integers,
    data: Floats,
    loadings: Floats,
    min_rates: Floats,
    codes: Integers,
    factors: Floats,
    offset_factors: Floats,
    out: Floats,
) -> None:
    rates, sums, width = np.empty(_BUFFER_SIZE), np.empty(_BUFFER_SIZE), factors.shape[1]
    while True:
        task = fetch_next_task(work_counter)
        if task < 0:
            return
        for cell in range(task * _CELLS_PER_TASK, min((task + 1) * _CELLS_PER_TASK, len(out))):
            n_sums = min(_BUFFER_SIZE, indptr[cell + 1] - indptr[cell])
            sums[:n_sums] = 0
            for first in range(indptr[cell], indptr[cell + 1], _BUFFER_SIZE):
                start = np.uint64(first)
                length = np.uint64(min(_BUFFER_SIZE, indptr[cell + 1] - first))
                for index in range(length):
                    gene = np.uint32(indices[start + index])
                    rate = dot_float64(loadings, cell * width, factors, gene * width, width)
                    if len(offset_factors):
                        rate *= offset_factors[gene, codes[cell]]
                    rates[index] = max(rate, min_rates[cell])
                for index in range(length):
                    sums[index] += data[start + index] * log_float64(rates[index])
            out[cell] = sums[:n_sums].sum()


def _sum_block(
    block: Block, cell_arrays: tuple[Floats, Floats, Integers], total: None, *gene_arrays: Floats
) -> tuple[Floats, None]:
    out = np.empty(len(cell_arrays[0]))
    n_tasks = -(-len(out) // _CELLS_PER_TASK)
    cost = len(block.by_cell.data) * (3 + gene_arrays[0].shape[1] / 8)
    arrays = *block.by_cell, *cell_arrays, *gene_arrays
    run_parallel(_sum_log_rates_kernel, n_tasks, cost, *arrays, out)
    return out, None


def _pad_rows(values: Floats) -> Floats:
    """Copy into float64 rows whose width is a multiple of 4, as `dot_float64` requires."""
    padded = np.zeros((len(values), -(-values.shape[1] // 4) * 4))
    padded[:, : values.shape[1]] = values
    return padded


def sum_log_rates(counts: Counts, factorization: Factorization, min_rates: Floats) -> Floats:
    """Implement `Backend.sum_log_rates`."""
    loadings, factors, offset = factorization
    codes = np.zeros(len(loadings)) if offset is None else offset.codes
    offset_factors = np.empty((0, 0)) if offset is None else offset.factors
    cell_arrays = _pad_rows(loadings), min_rates, codes.astype(np.int32)
    states = [tuple(array[span] for array in cell_arrays) for span in counts.block_slices]
    gene_arrays = _pad_rows(factors), np.require(offset_factors, np.float64, ["C", "W"])
    return np.concatenate(
        counts.gather_states(counts.map_reduce_blocks(_sum_block, states, *gene_arrays)[0])
    )
