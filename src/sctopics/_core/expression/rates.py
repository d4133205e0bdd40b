"""Each gene's Poisson regression on the cells' loadings."""

from typing import NamedTuple

import numpy as np

from ..backends.cpu.converge import iterate_until_converged
from ..backends.cpu.state import PaddedState
from ..backends.cpu.update import accumulate, update_rows
from ..backends.protocol import RowLossTerms, RowUpdateOptions
from ..matrix.csr import CsrArrays
from ..matrix.packing import SortedRows
from ..simd.lanes import to_padded_array
from ..types import Floats, Integers, Mask

_MAX_STEPS, _SWEEPS = 100, 8


class RateRegression(NamedTuple):
    """For each row, the log-likelihood ``sum x log(loadings[cell] @ f) - exposure @ f``.

    Each row ends with one count for each topic, in a pseudocell that has only that topic.
    """

    rows: CsrArrays
    loadings: PaddedState
    #: Genes x topics.
    exposures: Floats

    def add_prior(self, counts: Floats | float, exposures: Floats | float = 0.0) -> RateRegression:
        """Add to the counts and the exposures of the pseudocells, which are genes x topics."""
        rows, data = self.rows, self.rows.data.copy()
        data[rows.indptr[1:, None] - np.arange(self.exposures.shape[1], 0, -1)] += counts
        rows = CsrArrays.from_arrays(rows.indptr, rows.indices, data)
        return RateRegression(rows, self.loadings, self.exposures + exposures)


def compute_packed_hessians(regression: RateRegression, rates: Floats) -> Floats:
    """Return each gene's negative Hessian in the rates, as a row-major lower triangle."""
    rows = SortedRows(regression.rows, regression.rows.argsort_by_length())
    state = PaddedState.from_values(rates)
    return accumulate(rows, regression.loadings, state, RowUpdateOptions(state.rank, n_sweeps=1))


def compute_log_rate_hessians(regression: RateRegression, rates: Floats) -> Floats:
    """Return genes x topics x topics: at the maximum, the negative Hessian in the log rates."""
    (n_genes, rank), triangles = rates.shape, compute_packed_hessians(regression, rates)
    indices = np.zeros((rank, rank), np.intp)
    indices[np.tril_indices(rank)] = np.arange(rank * (rank + 1) // 2)
    matrices = triangles.take(np.maximum(indices, indices.T), axis=1) * rates[:, :, None]
    matrices *= rates[:, None, :]
    # Rounding can make the matrix singular when two topics are nearly collinear.
    matrices.reshape(n_genes, -1)[:, :: rank + 1] *= 1 + 1e-6
    return matrices


def solve_rates(regression: RateRegression, start: Floats, tolerance: float) -> Floats:
    """Return the maximum, to `tolerance` times each rate and times its standard error."""
    rows, loadings, exposures = regression
    n_genes, rank = exposures.shape
    terms = RowLossTerms(
        to_padded_array(exposures), np.arange(n_genes, dtype=np.int32), rows.sum_rows()
    )
    rates, options = PaddedState.from_values(start), RowUpdateOptions(rank, _SWEEPS)

    def update_unconverged(order: Integers) -> Mask:
        previous = rates.stepped.take(order, axis=0)
        update_rows(SortedRows(rows, order), loadings, rates, terms, options, rates)
        change = np.abs(rates.stepped.take(order, axis=0) - previous)
        counts = previous * terms.linear_terms.take(order, axis=0)
        # 1e-5 is the resolution of float32 here.
        max_change = previous * np.maximum(tolerance / np.sqrt(1 + counts), 1e-5)
        return (change > max_change) @ np.ones(change.shape[1], np.float32) > 0

    iterate_until_converged(rows.argsort_by_length(), update_unconverged, _MAX_STEPS)
    return rates.values.astype(np.float64)
