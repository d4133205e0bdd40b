"""Detecting cells that are copies of other cells."""

import numpy as np
from scipy.special import gammaln, xlogy

from ..matrix.counts import Counts
from ..types import Mask

#: A row is a copy only if some other cell would equal it by chance with less than this probability.
_MAX_CHANCE_PROBABILITY = 0.01


def find_duplicate_cells(counts: Counts) -> Mask:
    """Return the mask of rows that repeat an earlier row, except where chance explains that.

    No multinomial gives a row a higher probability than the one with the row's own frequencies.
    That bound is high for shallow cells, which are therefore kept.
    """
    totals, margins = counts.cell_totals, counts.margins
    log_bounds = gammaln(totals + 1) - margins.log_factorial_sums + margins.xlogx_sums
    log_bounds -= xlogy(totals, totals)
    # Two random projections and the margins serve as a hash of the row.
    projections = np.random.default_rng(0).standard_normal((2, counts.shape[1]))
    hashes = np.column_stack(
        [totals, margins.xlogx_sums, *map(counts.compute_weighted_totals, projections)]
    )
    is_duplicate = log_bounds < np.log(_MAX_CHANCE_PROBABILITY / len(totals))
    is_duplicate[np.unique(hashes, axis=0, return_index=True)[1]] = False
    return is_duplicate
