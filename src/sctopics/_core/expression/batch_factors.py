"""Each gene's batch factors, and the variance that their estimation adds to the rates."""

import numpy as np

from ..matrix.counts import build_indicator_matrix
from ..matrix.csr import CsrArrays
from ..model.offsets import compute_shrunk_ratio
from ..types import Floats, Integers
from .design import LoadingsDesign, sum_per_gene
from .rates import solve_rates

#: The prior counts of a factor in a calibrated test, which only keep it positive. The fit's
#: stronger prior leaves part of a batch effect in the topics, where it would be significant.
WEAK_PRIOR_COUNTS = 1.0
_N_ITERATIONS = 8


def estimate_batch_factors(
    design: LoadingsDesign,
    rows: CsrArrays,
    folds: Integers,
    pseudocount: float,
    prior_counts: float,
) -> Floats:
    """Return genes x batches factors, given the loadings of each gene's fold.

    The rates start equal, so stopping early overestimates the batch effects, which is conservative.
    """
    indicators = build_indicator_matrix(design.batches, len(design.batch_totals))
    observed = (rows.to_scipy(design.n_cells) @ indicators.T).toarray()
    rates = np.outer(observed.sum(axis=1) / design.batch_totals.sum(), np.ones(design.rank))
    regression = design.build_regression(rows, folds, np.ones(observed.shape), pseudocount)
    for remaining in range(_N_ITERATIONS, -1, -1):
        expected = sum_per_gene(design.exposure.swapaxes(1, 2), folds, rates)
        factors = compute_shrunk_ratio(observed, expected, prior_counts)
        mean_factors = factors.mean(axis=1, keepdims=True)
        factors, rates = factors / mean_factors, rates * mean_factors
        if remaining:
            regression = regression._replace(exposures=design.compute_exposures(folds, factors))
            rates = solve_rates(regression, rates, 0.3)
    return factors


def compute_error_inflation(
    design: LoadingsDesign, folds: Integers, factors: Floats, null_rates: Floats
) -> Floats:
    """Return the genes x topics ratios of standard errors with estimated and with known factors.

    Under the null, the information on the rates is proportional to the sum of s p p'. Estimating
    the factors removes its between-batch part, in proportion to how well they are determined.
    """
    expected = null_rates[:, None] * factors * design.batch_totals
    weights = factors * expected / (expected + WEAK_PRIOR_COUNTS)
    batch_means = design.exposure / np.maximum(design.batch_totals, 1e-300)[:, None]
    overall_means = sum_per_gene(design.exposure, folds, factors)
    overall_means /= (factors @ design.batch_totals)[:, None]
    between = sum_per_gene(batch_means[..., None] * design.exposure[..., None, :], folds, weights)
    cross = sum_per_gene(design.exposure, folds, weights)
    cross -= overall_means * (weights @ design.batch_totals)[:, None] / 2
    cross = cross[:, :, None] * overall_means[:, None, :]
    between -= cross + cross.swapaxes(1, 2)

    identity = np.eye(design.rank)
    information = sum_per_gene(design.information, folds, factors) + identity
    contrasts = identity - overall_means[:, :, None]
    known_variances, estimated_variances = (
        (contrasts * np.linalg.solve(matrix, contrasts)).sum(axis=1)
        for matrix in (information, information - between)
    )
    return np.sqrt(np.maximum(estimated_variances / known_variances, 1))
