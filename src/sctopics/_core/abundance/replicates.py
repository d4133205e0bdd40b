"""Detection of samples that are not independent replicates, such as those of one donor."""

import numpy as np
from scipy import special

from ..types import Floats, Integers
from .design import SampleDesign
from .moderation import MIN_VARIANCE

#: A covariate with fewer labels than this in both conditions, such as sex, is a fixed effect.
_MIN_RANDOM_LABELS = 3
#: The level of the test of interaction. It is above the usual 0.05 because an undetected
#: interaction causes false positives, whereas needless pooling only loses degrees of freedom.
_INTERACTION_LEVEL = 0.15


def encode_combinations(first: Integers | Floats, second: Integers | Floats) -> Integers:
    """Return a code, from 0, for each distinct pair of values."""
    codes = [np.unique_inverse(values).inverse_indices for values in (first, second)]
    return np.unique_inverse(codes[0] * len(first) + codes[1]).inverse_indices


def is_nested(inner: Integers | Floats, outer: Integers | Floats) -> bool:
    """Return whether each value of `inner` occurs with only one value of `outer`."""
    return bool(encode_combinations(inner, outer).max() + 1 == len(np.unique(inner)))


def has_interaction(
    design: SampleDesign, labels: Integers, combinations: Integers, log_means: Floats
) -> bool:
    """Test whether the condition's effect differs between `labels`, as it does between donors.

    `combinations` are the codes of label and condition. Each topic (column of `log_means`) gets an
    F test against the samples that share a combination, and Fisher's method combines the topics.
    """
    has_repeats = combinations.max() + 1 < len(combinations)
    if not has_repeats or len(np.unique(labels[design.is_informative])) < _MIN_RANDOM_LABELS:
        return False
    saturated = SampleDesign(design.predictor, [*design.covariates, combinations])
    error_df = saturated.degrees_of_freedom
    interaction_df = design.degrees_of_freedom - error_df
    if min(error_df, interaction_df) < 1:
        return False
    total_squares, error_squares = (
        np.maximum(model.sum_squared_residuals(log_means), MIN_VARIANCE)
        for model in (design, saturated)
    )
    ratios = np.maximum(total_squares / error_squares - 1, 0) * error_df / interaction_df
    pvalues = special.fdtrc(interaction_df, error_df, ratios[total_squares > MIN_VARIANCE])
    statistic = -2 * np.log(np.maximum(pvalues, 1e-300)).sum()
    return len(pvalues) > 0 and special.chdtrc(2 * len(pvalues), statistic) < _INTERACTION_LEVEL
