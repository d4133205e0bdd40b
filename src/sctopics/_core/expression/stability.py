"""Additional errors of the rates, for held-out topics that differ from the fit's."""

import numpy as np

from ..types import Floats

#: A topic whose held-out and stored proportions correlate less than this is lost (not recovered).
#: Both values are set by judgement. Distinct cell types reach 0.9 and more.
_MIN_AGREEMENT = 0.5
#: A fold whose correlation is within this of the maximum has recovered the same topic.
_AGREEMENT_TOLERANCE = 0.2


def estimate_rate_shifts(rates: Floats, null_rates: Floats, agreement: Floats) -> Floats:
    """Return the log2 ratio of the sum of each topic's held-out rates to that of the null rates.

    A topic that is only the noise of a few abundant genes increases its cells' totals, so all other
    genes appear lower. Its rates then sum to too little, because those genes are not higher when
    held out. Their fold, which has a lower `agreement`, is omitted from both sums.
    """
    is_included = agreement >= agreement.max(axis=0) - _AGREEMENT_TOLERANCE
    return np.log2(
        ((rates * is_included).sum(axis=0) + 1e-300) / (null_rates @ is_included + 1e-300)
    )


def estimate_drift_errors(
    rates: Floats, null_rates: Floats, agreement: Floats, exposures: Floats
) -> Floats:
    """Return each rate's log2 error due to the difference of the held-out and stored topics.

    The fraction 1 - `agreement` of a topic may come from the others, weighted by `exposures`. The
    error is infinite where the topic is lost, and for all genes if it is lost for most.
    """
    weights = (exposures[:, None] + 1) * (1 - np.eye(len(exposures)))
    weights /= weights.sum(axis=0)
    sd = np.sqrt(np.maximum(rates**2 @ weights - (rates @ weights) ** 2, 0))
    scale = np.maximum(rates, null_rates[:, None]) + 1e-300
    errors = (1 - agreement) * np.minimum(sd / scale, 1) / np.log(2)
    is_lost = agreement < _MIN_AGREEMENT
    return np.where(is_lost | (is_lost.mean(axis=0) > 0.5), np.inf, errors)
