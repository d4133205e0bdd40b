"""The probability that a gene is detected in a cell, summed over cells."""

import numpy as np

from ...simd.jit import inlined, kernel
from ...simd.lanes import to_padded_array
from ...simd.special import expm1
from ...simd.threads import run_parallel
from ...simd.vector import LANES, allocate_scratch, fma, load, log, maximum, minimum, splat, store
from ...simd.work_counter import fetch_next_task
from ...types import Floats, Integers


@inlined
def _compute_detection(probability: Floats, total: Floats) -> Floats:
    """Return 1 - (1 - p)^N, without the cancellation that a small p would bring."""
    complement = maximum(splat(1) - probability, splat(2**-24))
    rounding_error = splat(1) - complement - minimum(probability, splat(1 - 2**-24))
    return splat(0) - expm1(total * (log(complement) + rounding_error / complement))


@kernel
def _sum_detection_kernel(
    work_counter: Integers,
    proportions: Floats,
    cell_totals: Floats,
    weights: Floats,
    codes: Integers,
    factors: Floats,
    offset_factors: Floats,
    out: Floats,
) -> None:
    """Add each gene's weighted detection probabilities to `out`. Each lane holds one gene."""
    rank, width = factors.shape
    gene_factors, probabilities = allocate_scratch(rank * LANES), allocate_scratch(LANES)
    while True:
        task = fetch_next_task(work_counter)
        if task < 0:
            return
        first_gene = task * LANES
        for k in range(rank):
            store(gene_factors, k * LANES, load(factors, k * width + first_gene))
        gene_sums = out[first_gene : first_gene + LANES]
        for cell in range(len(cell_totals)):
            rate = splat(0)
            for k in range(rank):
                rate = fma(splat(proportions[cell, k]), load(gene_factors, k * LANES), rate)
            rate *= load(offset_factors, codes[cell] * width + first_gene)
            store(probabilities, 0, _compute_detection(rate, splat(cell_totals[cell])))
            for lane in range(LANES):
                gene_sums[lane] += weights[cell] * probabilities[lane]


def sum_detection_probabilities(
    proportions: Floats,
    cell_totals: Floats,
    weights: Floats,
    codes: Integers,
    factors: Floats,
    offset_factors: Floats,
) -> Floats:
    """Return each gene's weighted sum of 1 - (1 - p)^N, where N is a cell's total."""
    gene_arrays = to_padded_array(factors.T, LANES), to_padded_array(offset_factors.T, LANES)
    out = np.zeros(gene_arrays[0].shape[1])
    cell_arrays = to_padded_array(proportions), cell_totals, weights, codes.astype(np.int32)
    cost = len(out) * len(cell_totals) * (1 + factors.shape[1] / 32)
    run_parallel(_sum_detection_kernel, len(out) // LANES, cost, *cell_arrays, *gene_arrays, out)
    return out[: len(factors)]
