"""Matching of topics between fits.

Gene probabilities correlate between any two topics, through housekeeping genes, and differ between
platforms. Both effects cancel from a topic's signature: its squared positive log fold changes
against the other topics of the same fit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import entr

from ..types import Floats, Integers

#: The pseudocount, as a fraction of a typical gene's probability. Values from 0.02 to 0.2 best
#: separated corresponding topics of two blood studies from pairs of blood and tumour topics.
_PSEUDOCOUNT_FRACTION = 0.03
#: More than a program's markers, and few enough to keep the signatures sparse. Not tuned.
_N_SIGNATURE_GENES = 200
#: The other fit must have this many of a signature's genes, or half of a shorter signature.
_MIN_SHARED_GENES = 10
#: The correlation of unrelated signatures over n genes is heavy-tailed, with the standard
#: deviation 1 / sqrt(n). At a z-score of 4, 2% of random topics over 30 genes were matched.
_MIN_Z_SCORE = 4.5


class TopicProfiles(NamedTuple):
    """One fit's genes x topics probabilities, and gene ids that are common to all fits."""

    probabilities: Floats
    gene_ids: Integers


class TopicMatches(NamedTuple):
    """Matched topics. The topics of all fits are indexed consecutively."""

    #: Each topic's fit index.
    fit_indices: Integers
    #: Topics x topics.
    similarity: Floats
    #: Matches x 2 topic indices, the smaller first.
    pairs: Integers
    #: Each topic's program index, by descending number of fits; -1 if unmatched.
    program_indices: Integers


def compute_signatures(fit: TopicProfiles, n_genes: int) -> sparse.csr_array:
    """Return topics x genes squared log fold changes, for each topic's most upregulated genes."""
    profiles = fit.probabilities / fit.probabilities.sum(axis=0)
    n_topics = profiles.shape[1]
    # The other topics are weighted by their squared Hellinger distance. Otherwise the markers of
    # a cell type that is split into many topics would cancel, and leave only noise.
    roots = np.sqrt(profiles)
    weights = np.maximum(1 - roots.T @ roots, 1e-9) * (1 - np.eye(n_topics))
    background = profiles @ (weights / weights.sum(axis=0))
    pseudocount = _PSEUDOCOUNT_FRACTION * np.exp(-entr(profiles.mean(axis=1)).sum())
    lfc = np.maximum(np.log((profiles + pseudocount) / (background + pseudocount)), 0).T
    top_genes = np.argsort(-lfc, axis=1, kind="stable")[:, :_N_SIGNATURE_GENES]
    data = np.take_along_axis(lfc, top_genes, axis=1).ravel() ** 2
    indptr = np.arange(n_topics + 1) * top_genes.shape[1]
    return sparse.csr_array((data, fit.gene_ids[top_genes].ravel(), indptr), (n_topics, n_genes))


def match_profiles(fits: Sequence[TopicProfiles], min_similarity: float) -> TopicMatches:
    """Pair topics that are reciprocal best matches, and cluster the pairs into programs."""
    n_genes = 1 + max(int(fit.gene_ids.max()) for fit in fits)
    has_gene = np.zeros((n_genes, len(fits)))
    for index, fit in enumerate(fits):
        has_gene[fit.gene_ids, index] = 1
    n_topics = [fit.probabilities.shape[1] for fit in fits]
    fit_indices, offsets = np.repeat(np.arange(len(fits)), n_topics), np.cumsum([0, *n_topics])
    n_shared = (has_gene.T @ has_gene)[fit_indices][:, fit_indices]
    signatures = sparse.vstack([compute_signatures(fit, n_genes) for fit in fits], format="csr")
    similarity = _correlate_signatures(signatures, has_gene, fit_indices, n_shared)

    blocks = zip(offsets, np.split(similarity, offsets[1:-1], axis=1), strict=False)
    nearest = np.column_stack([offset + block.argmax(axis=1) for offset, block in blocks])
    first, second = np.repeat(np.arange(len(fit_indices)), len(fits)), nearest.ravel()
    # The cap lets near-identical topics match however few genes the fits share.
    null_threshold = np.minimum(_MIN_Z_SCORE / np.sqrt(n_shared[first, second]), 0.9)
    is_match = fit_indices[first] < fit_indices[second]
    is_match &= nearest[second, fit_indices[first]] == first
    is_match &= similarity[first, second] >= np.maximum(min_similarity, null_threshold)
    pairs = np.column_stack([first, second])[is_match]
    programs = _cluster_topics(pairs, similarity, fit_indices, min_similarity)
    is_in_program = (programs[pairs[:, 0]] == programs[pairs[:, 1]]) & (programs[pairs[:, 0]] >= 0)
    return TopicMatches(fit_indices, similarity, pairs[is_in_program], programs)


def _correlate_signatures(
    signatures: sparse.csr_array, has_gene: Floats, fit_indices: Integers, n_shared: Floats
) -> Floats:
    """Return the correlation of each pair of signatures, over the genes that both fits have."""
    sums, squares = ((signatures.power(n) @ has_gene)[:, fit_indices] for n in (1, 2))
    norms = np.sqrt(np.maximum(squares - sums**2 / n_shared, 0))
    nnz = (signatures > 0).astype(np.float64) @ has_gene
    is_comparable = nnz >= np.minimum(_MIN_SHARED_GENES, nnz.max(axis=1, keepdims=True) / 2)
    norms = np.where(is_comparable[:, fit_indices] & (norms > 1e-12), norms, np.inf)
    covariances = (signatures @ signatures.T).toarray() - sums * sums.T / n_shared
    return np.clip(covariances / norms / norms.T, -1, 1)


def _cluster_topics(
    pairs: Integers, similarity: Floats, fit_indices: Integers, min_similarity: float
) -> Integers:
    """Merge clusters along `pairs`, most similar first, with at most one topic per fit in each.

    The average linkage must reach `min_similarity` too, which prevents chaining.
    """
    members = {topic: [topic] for topic in range(len(fit_indices))}
    clusters = np.arange(len(fit_indices))
    for pair in pairs[np.argsort(-similarity[pairs[:, 0], pairs[:, 1]], kind="stable")]:
        first, second = (members[cluster] for cluster in clusters[pair])
        is_disjoint = set(fit_indices[first]).isdisjoint(fit_indices[second])
        if is_disjoint and similarity[np.ix_(first, second)].mean() >= min_similarity:
            first += members.pop(clusters[pair[1]])
            clusters[second] = clusters[pair[0]]
    programs = np.full(len(fit_indices), -1)
    recurring = [topics for topics in members.values() if len(topics) > 1]
    for index, topics in enumerate(sorted(recurring, key=lambda x: (-len(x), min(x)))):
        programs[topics] = index
    return programs
