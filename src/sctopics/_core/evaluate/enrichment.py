"""Over-representation of gene sets among each topic's top genes.

A regression of marker scores on a set ranks sets well, but its p-values assume normal scores, and
marker scores are heavy-tailed. The hypergeometric test of the top genes is exact for any scores.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..types import Floats, Integers, Mask

#: Lengths of the tested lists of top genes: short for markers, long for pathways.
_LIST_LENGTHS = (10, 25, 50, 100)
#: The family-wise error rate per topic, over all lists and sets.
_MAX_PADJ = 0.005
#: Minimum effect size: hits in the list of each length, or else the fraction of the set. With
#: lower values, B cells were labelled with allograft rejection, MYC targets or interferon.
_MIN_HITS = (5, 10, 20, 40)
_MIN_SET_FRACTION = 0.4


class Enrichment(NamedTuple):
    """Test results. All fields except `top_genes` are topics x sets."""

    pvalue: Floats
    #: Bonferroni-adjusted over the sets.
    padj: Floats
    #: The number of the topic's `top_genes` in the set.
    n_top: Integers
    #: Whether the set is significant and has the minimum effect size.
    is_clear: Mask
    #: Per topic, the gene indices of its longest list, by descending score.
    top_genes: list[Integers]


def compute_enrichment(scores: Floats, expression: Floats, members: sparse.csr_array) -> Enrichment:
    """Test genes x sets `members`, given genes x topics `scores` and each gene's `expression`."""
    from scipy.stats import hypergeom

    order = np.argsort(-scores, axis=0, kind="stable")[: _LIST_LENGTHS[-1]].T
    top_genes = [genes[scores[genes, topic] > 0] for topic, genes in enumerate(order)]
    # Curated sets and the lists both favour expressed genes, which alone would look like
    # enrichment. So the background excludes genes expressed less than every listed gene.
    is_background = expression >= expression[np.concatenate(top_genes)].min(initial=np.inf)
    set_sizes, n_genes = is_background.astype(np.int64) @ members, max(is_background.sum(), 1)
    min_hits = np.minimum(np.array(_MIN_HITS)[:, None], _MIN_SET_FRACTION * members.sum(axis=0))

    shape = len(top_genes), members.shape[1]
    pvalue, n_top, has_min_hits = np.ones(shape), np.zeros(shape, np.int64), np.zeros(shape, bool)
    for topic, genes in enumerate(top_genes):
        for length, threshold in zip(_LIST_LENGTHS, min_hits, strict=True):
            hits = n_top[topic] = members[genes[:length]].sum(axis=0)
            # hypergeom.sf is slow, so it is evaluated once per distinct (hits, set size).
            cases, inverse = np.unique([hits, set_sizes], axis=1, return_inverse=True)
            tails = hypergeom.sf(cases[0] - 1, n_genes, cases[1], len(genes[:length]))
            pvalue[topic] = np.minimum(pvalue[topic], len(_LIST_LENGTHS) * tails[inverse.ravel()])
            has_min_hits[topic] |= hits >= threshold
    padj = np.minimum(pvalue * members.shape[1], 1)
    return Enrichment(pvalue, padj, n_top, has_min_hits & (padj < _MAX_PADJ), top_genes)
