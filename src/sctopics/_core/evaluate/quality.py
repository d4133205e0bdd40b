"""How concentrated each topic is in genes, samples and groups of cells."""

import numpy as np
from scipy.special import kl_div

from ..matrix.counts import build_indicator_matrix
from ..types import Floats, Integers

#: A group expresses a topic if its mean proportion is at least this fraction of the highest.
_MIN_RELATIVE_MEAN = 0.4
#: The means of smaller groups are too noisy, and are ignored unless no group is larger.
_MIN_GROUP_SIZE = 5


def count_dominant_genes(probabilities: Floats, mean_proportions: Floats) -> Floats:
    """Return, per topic, the number of genes that account for two thirds of its upregulation.

    A gene contributes its term of the Kullback-Leibler divergence from the other topics' mixture.
    """
    if probabilities.shape[1] == 1:
        return np.full(1, np.nan)
    weights = (mean_proportions + 1e-9)[:, None] * (1 - np.eye(len(mean_proportions)))
    # Fold changes are capped at 100: larger ones only reflect how close to 0 the background is.
    background = np.maximum(probabilities @ (weights / weights.sum(axis=0)), probabilities / 100)
    divergences = np.where(probabilities > background, kl_div(probabilities, background), 0)
    cumulative = np.sort(divergences, axis=0)[::-1].cumsum(axis=0)
    n_genes = (cumulative < cumulative[-1] * 2 / 3).sum(axis=0) + 1
    return np.where(cumulative[-1] > 1e-12, n_genes, 0).astype(np.float64)


def find_dominant_samples(proportions: Floats, codes: Integers) -> tuple[Integers, Floats, Floats]:
    """Return, per topic, the code of the sample with the largest sum of proportions.

    Also return that sample's fraction of the sum, and its mean over the mean of all other cells.
    """
    sample_sizes = np.bincount(codes)
    sums = build_indicator_matrix(codes, len(sample_sizes)) @ proportions
    samples, sample_sums, totals = sums.argmax(axis=0), sums.max(axis=0), sums.sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        other_means = (totals - sample_sums) / (len(codes) - sample_sizes[samples])
        return samples, sample_sums / totals, sample_sums / sample_sizes[samples] / other_means


def classify_topic_roles(proportions: Floats, codes: Integers) -> list[tuple[str, Integers]]:
    """Return each topic's role, and the codes of the groups that express it, highest first."""
    group_sizes = np.bincount(codes)
    indicators = build_indicator_matrix(codes, len(group_sizes))
    means = indicators @ proportions / np.maximum(group_sizes, 1)[:, None]
    n_above_half_mean = indicators @ (proportions >= means[codes] / 2).astype(np.float32)
    is_in_most_cells = n_above_half_mean > group_sizes[:, None] / 2
    means[group_sizes < min(_MIN_GROUP_SIZE, float(group_sizes.max()))] = 0
    is_expressed = (means >= _MIN_RELATIVE_MEAN * means.max(axis=0)) & (means > 0)
    is_largest = means == means.max(axis=1, keepdims=True)
    roles: list[tuple[str, Integers]] = []
    for topic, n_groups in enumerate(is_expressed.sum(axis=0)):
        groups = np.argsort(-means[:, topic], kind="stable")[:n_groups]
        if n_groups == 1:
            role = "identity" if is_in_most_cells[groups, topic].all() else "state"
        else:
            role = "shared identity" if is_largest[groups, topic].all() else "activity"
        roles.append((role if n_groups else "", groups))
    return roles
