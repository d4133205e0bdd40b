"""The likelihood of each cell's counts, without gene weights or penalties, in float64."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, xlogy

from ..backends import get_backend
from ..matrix.counts import Counts
from ..model.factorization import Factorization
from ..types import Floats

#: Probabilities are raised to this bound, so that every log-likelihood is finite.
MIN_PROBABILITY = 1e-30


class Likelihoods(NamedTuple):
    """Per cell: the log-likelihoods, with all their constants, and the Poisson deviance."""

    poisson: Floats
    multinomial: Floats
    deviance: Floats


def compute_likelihoods(counts: Counts, factorization: Factorization) -> Likelihoods:
    """Score `counts`. The multinomial likelihood conditions on each cell's total."""
    margins, observed = counts.margins, counts.cell_totals
    expected = np.maximum(factorization.compute_expected_totals(), 1e-100)
    log_rates = get_backend(counts).sum_log_rates(counts, factorization, expected * MIN_PROBABILITY)
    common_terms = log_rates - margins.log_factorial_sums
    return Likelihoods(
        poisson=common_terms - expected,
        multinomial=common_terms + gammaln(observed + 1) - xlogy(observed, expected),
        deviance=2 * (margins.xlogx_sums - log_rates - observed + expected),
    )
