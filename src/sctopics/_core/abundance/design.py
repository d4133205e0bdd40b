"""Weighted least squares of samples on one predictor, adjusted for covariates.

By the Frisch-Waugh-Lovell theorem, the predictor's coefficient is that of a simple regression,
once the covariates are regressed out of both sides. For the covariate with the most labels, such
as the donor, that only means subtracting each label's mean, so pairing takes linear time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..matrix.counts import build_indicator_matrix
from ..types import Floats, Integers, Mask

#: A column of unit scale whose residual is below this is taken as linearly dependent.
_RANK_TOLERANCE = 1e-8


class LeastSquaresFit(NamedTuple):
    """One regression per column of the responses."""

    #: Samples x responses.
    fitted_values: Floats
    leverages: Floats
    #: Each sample's fraction of the coefficient's variance.
    variance_fractions: Floats
    #: The predictor's coefficient, and the reciprocal of its variance at unit residual variance.
    coefficients: Floats
    information: Floats


class SampleDesign:
    """One predictor and the covariates, which are categorical if integer and numeric if float."""

    def __init__(self, predictor: Floats, covariates: Sequence[Integers | Floats]) -> None:
        n_samples = len(predictor)
        factors = [np.zeros(n_samples, np.intp)]
        factors += [np.unique_inverse(x).inverse_indices for x in covariates if x.dtype.kind != "f"]
        self._block_codes, *other_factors = sorted(factors, key=np.max, reverse=True)
        n_blocks = int(self._block_codes.max()) + 1
        self._block_indicators = build_indicator_matrix(self._block_codes, n_blocks)

        columns: list[Floats | Mask] = [
            x[:, None] == np.arange(1, x.max() + 1) for x in other_factors
        ]
        columns += [_standardize_columns(x) for x in covariates if x.dtype.kind == "f"]
        standardized = (predictor - np.median(predictor)) / predictor.std()
        matrix = np.column_stack([*columns, standardized]).astype(np.float64)
        centered = matrix - self._compute_block_means(matrix, np.ones((n_samples, 1)))
        basis, singular_values, _ = np.linalg.svd(centered[:, :-1], full_matrices=False)
        basis = basis[:, singular_values > _RANK_TOLERANCE]
        adjusted_predictor = centered[:, -1] - basis @ (basis.T @ centered[:, -1])
        self._columns = np.column_stack([basis, adjusted_predictor * predictor.std()])

        self.predictor, self.covariates = predictor, covariates
        #: The samples that affect the coefficient. A donor with only one condition does not.
        self.is_informative = np.abs(adjusted_predictor) > _RANK_TOLERANCE
        self.is_confounded = not self.is_informative.any()
        self.degrees_of_freedom = n_samples - n_blocks - basis.shape[1] - (not self.is_confounded)
        #: Whether both the coefficient and its standard error can be estimated.
        self.is_testable = not self.is_confounded and self.degrees_of_freedom > 0

    def fit(self, responses: Floats, weights: Floats) -> tuple[LeastSquaresFit, Floats]:
        """Return the full model's fit, and the fitted values of the model without the predictor.

        `responses` and `weights` are samples x responses.
        """
        n_samples, n_responses = responses.shape
        stacked = np.empty((n_samples, n_responses, self._columns.shape[1] + 1))
        stacked[..., :-1], stacked[..., -1] = self._columns[:, None], responses
        block_means = self._compute_block_means(stacked, weights[..., None])
        root_weights = np.sqrt(weights)
        scaled = ((stacked - block_means) * root_weights[..., None]).transpose(1, 0, 2)
        q, r = np.linalg.qr(scaled[..., :-1])
        projections = np.einsum("rsc,rs->rc", q, scaled[..., -1])
        fitted_values = (
            block_means[..., -1] + np.einsum("rsc,rc->sr", q, projections) / root_weights
        )
        null_fitted_values = fitted_values - q[..., -1].T * projections[:, -1] / root_weights
        block_weights = (self._block_indicators @ weights)[self._block_codes]
        leverages = weights / block_weights + np.einsum("rsc,rsc->sr", q, q)
        pivots = r[:, -1, -1]
        full_fit = LeastSquaresFit(
            fitted_values, leverages, q[..., -1].T ** 2, projections[:, -1] / pivots, pivots**2
        )
        return full_fit, null_fitted_values

    def sum_squared_residuals(self, responses: Floats) -> Floats:
        """Return each response's residual sum of squares in the unweighted regression."""
        centered = responses - self._compute_block_means(responses, np.ones((len(responses), 1)))
        columns = self._columns[:, :-1] if self.is_confounded else self._columns
        return ((centered - columns @ np.linalg.lstsq(columns, centered)[0]) ** 2).sum(axis=0)

    def _compute_block_means(self, values: Floats, weights: Floats) -> Floats:
        """Return, for each sample, the weighted mean over the samples in its block."""
        sums, total_weights = (
            (self._block_indicators @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])
            for x in (values * weights, weights)
        )
        return (sums / total_weights)[self._block_codes]


def _standardize_columns(values: Integers | Floats) -> Floats:
    columns = values.reshape(len(values), -1)
    centered = columns - np.median(columns, axis=0)
    # The bound keeps the rounding errors of a constant column below `_RANK_TOLERANCE`.
    return centered / np.maximum(centered.std(axis=0), 1e-6 * np.abs(columns).max(axis=0) + 1e-300)
