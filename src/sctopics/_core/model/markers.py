"""Marker scores, which rank each topic's genes from the factors alone, without a test."""

import numpy as np
from scipy.special import entr

from ..types import Floats

#: The pseudocount, as a fraction of a typical gene's probability. In blood and tumour data, genes
#: detected in few cells rank first at 0.1, and actin and ferritin at 1.
_RELATIVE_PSEUDOCOUNT = 0.25
#: Counts added to each gene as well, so that a few counts do not rank first in a small topic.
_ABSOLUTE_PSEUDOCOUNT = 3.0


def compute_marker_scores(
    probabilities: Floats, exposures: Floats, offset_factors: Floats | None = None
) -> Floats:
    """Return genes x topics: each topic's log fold change against all other topics' counts.

    `exposures` holds the batches x topics total counts. With `offset_factors` (genes x batches),
    the score is the lower of those with and without them.
    """
    if probabilities.shape[1] == 1:
        return probabilities
    exposures = exposures + 1e-9 * (exposures.mean() or 1)
    topic_totals = exposures.sum(axis=0)
    marginal = probabilities @ topic_totals / topic_totals.sum()
    # The count-weighted geometric mean, which does not depend on the number of undetected genes.
    typical_probability = marginal.sum() * np.exp(-entr(marginal / marginal.sum()).sum())
    pseudocounts = (
        _RELATIVE_PSEUDOCOUNT * typical_probability + _ABSOLUTE_PSEUDOCOUNT / topic_totals
    )

    def compute_log_ratios(counts: Floats) -> Floats:
        other_counts = np.maximum(counts.sum(axis=1, keepdims=True) - counts, 0)
        other_rates = other_counts / (topic_totals.sum() - topic_totals)
        return np.log((counts / topic_totals + pseudocounts) / (other_rates + pseudocounts))

    scores = compute_log_ratios(probabilities * topic_totals)
    if offset_factors is None:
        return scores
    return np.minimum(scores, compute_log_ratios(probabilities * (offset_factors @ exposures)))
