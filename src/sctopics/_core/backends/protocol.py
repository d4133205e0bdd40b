"""What the solvers require of a back end.

With one factor B fixed, each row w >= 0 of the other has its own loss,
``c @ w - sum(x * log(B @ w))`` plus its penalties, for its counts x and its linear term c.

A back end owns its `FactorState` objects and statistics. All other arrays are NumPy's.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from ..matrix.counts import Counts
from ..matrix.packing import SortedRows
from ..model.factorization import Factorization
from ..model.penalties import PenaltyParameters
from ..types import Floats, Integers

#: Each topic explains at least this fraction of a row's counts, so that every rate is positive.
MIN_FRACTION = 1e-9
#: A value counts as non-zero if it explains more than this fraction of its row's counts.
NONZERO_FRACTION = np.float32(1e-6)


class RowUpdateOptions(NamedTuple):
    """The options of one update of the rows."""

    rank: int
    #: Coordinate-descent sweeps on the quadratic model of the loss, or 0 for an EM step.
    n_sweeps: int = 0
    #: The coefficient of the change since the previous step, in the extrapolation.
    momentum: float = 0.0
    #: The coefficient of this step, in the extrapolation.
    relaxation: float = 0.0
    #: Whether to compute `UpdateSummary.divergence`, which costs a logarithm per non-zero.
    compute_divergence: bool = False
    #: Whether a Newton step computes `UpdateSummary.basis_terms`.
    compute_basis_terms: bool = False
    #: The number of leading topics that are not updated.
    n_fixed: int = 0


class RowLossTerms(NamedTuple):
    """The rows' losses, except their counts. Row i has ``c = linear_terms[term_indices[i]]``."""

    linear_terms: Floats
    term_indices: Integers
    #: Each row's total count, weighted by `column_weights`.
    totals: Floats
    #: In float32, the multipliers of each column's counts and of each row's loss. Empty means 1.
    column_weights: Floats = np.empty(0, np.float32)
    row_weights: Floats = np.empty(0, np.float32)
    penalties: tuple[PenaltyParameters, ...] = ()

    def slice_penalties(self, rows: slice) -> tuple[PenaltyParameters, ...]:
        """Return the penalties of a range of rows."""
        return tuple(
            penalty._replace(row_parameters=penalty.row_parameters[rows])
            for penalty in self.penalties
        )

    def slice_rows(self, rows: slice) -> RowLossTerms:
        """Return the terms of a range of rows."""
        return self._replace(
            term_indices=self.term_indices[rows],
            totals=self.totals[rows],
            row_weights=self.row_weights[rows],
            penalties=self.slice_penalties(rows),
        )


@dataclass(frozen=True)
class UpdateSummary:
    """Sums and maxima over the updated rows. The first four refer to the values before the step."""

    #: The sum of x log(x / rate) over the non-zeros.
    divergence: float
    penalty: float
    #: The Poisson half-deviance of the rows' totals.
    totals_half_deviance: float
    kkt_residual: float
    nonzero_count: float
    #: The largest absolute change from the previous step.
    max_change: float
    #: The column sums of the extrapolated values.
    column_sums: Floats
    #: Topics x 2 x topics: the gradient and curvature of the change-of-basis step, or empty.
    basis_terms: Floats

    def __add__(self, other: UpdateSummary) -> UpdateSummary:
        return UpdateSummary(
            self.divergence + other.divergence,
            self.penalty + other.penalty,
            self.totals_half_deviance + other.totals_half_deviance,
            max(self.kkt_residual, other.kkt_residual),
            self.nonzero_count + other.nonzero_count,
            max(self.max_change, other.max_change),
            self.column_sums + other.column_sums,
            self.basis_terms + other.basis_terms,
        )


class FactorState(Protocol):
    """One factor: its last step, and the extrapolated values from which the next step starts."""

    @property
    def values(self) -> Floats:
        """The extrapolated values, rows x topics."""

    def reset_extrapolation(self) -> Self:
        """Return the state whose next step starts from the last step."""

    def with_values_of(self, other: Self) -> Self:
        """Return the state with this last step and the extrapolated values of `other`."""

    def allocate_output(self, order: Integers | None = None) -> Self:
        """Allocate for an update of the rows in `order`, or of all. The other rows are 0."""

    def copy(self) -> Self:
        """Return a deep copy."""

    def slice_rows(self, rows: slice) -> Self:
        """Return a view of a range of rows."""


class Backend[State: FactorState = Any](Protocol):
    """It must be picklable, since Dask's tasks take it as an argument."""

    def create_state(self, values: Floats) -> State:
        """Copy the rows x topics `values` into a state that has no extrapolation."""

    def update_rows(
        self,
        rows: SortedRows,
        fixed: State,
        state: State,
        terms: RowLossTerms,
        options: RowUpdateOptions,
        output: State,
    ) -> UpdateSummary:
        """Take a step in each of `rows`, and write those rows of `output` (may be `state`)."""

    def accumulate(
        self,
        rows: SortedRows,
        fixed: State,
        state: State,
        options: RowUpdateOptions,
        statistics: Any,
    ) -> Any:
        """Return `statistics` (None at first) plus those of a block of columns. They support +."""

    def update_from_statistics(
        self,
        order: Integers,
        statistics: Any,
        state: State,
        terms: RowLossTerms,
        options: RowUpdateOptions,
        output: State,
    ) -> UpdateSummary:
        """Do `update_rows` for the rows in `order`, from the `statistics` of all their columns."""

    def solve_rows(
        self,
        rows: SortedRows,
        fixed: State,
        terms: RowLossTerms,
        initial: Floats | None,
        tol: float,
        max_steps: int,
    ) -> Floats:
        """Minimise each row's loss, until each topic's fraction of its counts is within `tol`.

        The linear terms must be positive, and the totals must exclude columns in which B is 0.
        """

    def change_basis(self, state: State, matrix: Floats) -> tuple[State, Floats]:
        """Return the values times `matrix`, clipped to stay positive, and their column sums."""

    def matmat(self, counts: Counts, dense: Floats) -> Floats:
        """Return ``counts @ dense``."""

    def rmatmat(self, counts: Counts, dense: Floats) -> Floats:
        """Return ``counts.T @ dense``."""

    def sum_log_rates(
        self, counts: Counts, factorization: Factorization, min_rates: Floats
    ) -> Floats:
        """Return each cell's sum of ``x * log(max(rate, min_rates[cell]))``, in float64."""
