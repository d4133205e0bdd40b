"""Conversions between stored programs or fits and the arrays of the core's projection."""

from dataclasses import replace

import numpy as np
import pandas as pd

from .._core.fit.projection import Projection, Reference
from .._core.matrix.counts import Counts
from .._core.model.factorization import Factorization
from .._core.model.offsets import Offset
from .._core.solvers.likelihood import compute_likelihoods
from .._store import (
    Batches,
    CountsDigest,
    Fit,
    Posterior,
    Programs,
    UnmergedTopics,
    append_topics,
    build_merge_matrix,
)
from ._gene_overlap import GeneOverlap
from ._model import restore_model


def build_reference(
    programs: Programs, batches: pd.Categorical | None, *, match_batch_names: bool
) -> Reference:
    """Return the topics before any merge, with the factors of any batches of the same name."""
    (model, factors, *_), offset = restore_model(programs.fit), None
    if batches is not None:
        offset = Offset(batches.codes, np.full((len(factors), len(batches.categories)), np.nan))
        if match_batch_names and (stored := programs.fit.batches) is not None:
            columns = pd.Index(stored.names).get_indexer(batches.categories)
            offset.factors[:, columns >= 0] = stored.factors[:, columns[columns >= 0]]
    model = replace(model, offset=offset, free_cells=None)
    return Reference(model, factors, programs.is_observed, programs.raw_values)


def build_fit(
    projection: Projection,
    counts: Counts,
    overlap: GeneOverlap,
    reference: Fit,
    batches: pd.Categorical | None,
) -> Fit:
    """Return a complete fit, merged and labelled like `reference`. `overlap` is the used genes."""
    loadings, factors, offset = projection.factorization
    weights, topics, scales = (
        projection.model.gene_weights,
        reference.topics,
        reference.topic_scales,
    )
    # In this overlap, the rows are those of the projection's arrays.
    used = overlap._replace(reference_indices=np.arange(len(factors)))
    unmerged_ids = reference.ids if reference.unmerged is None else reference.unmerged.ids
    if n_new_topics := factors.shape[1] - len(unmerged_ids):
        topics = append_topics(topics, n_new_topics)
        unmerged_ids = [*unmerged_ids, *topics["id"].iloc[-n_new_topics:]]
        scales = None if scales is None else np.append(scales, np.ones(n_new_topics))

    posterior = None
    if reference.posterior is not None:
        alpha, eta, _, genes, _ = reference.posterior
        posterior = Posterior(
            alpha, overlap.align_to_query(eta), loadings, overlap.align_to_query(genes), np.nan
        )
        loadings = loadings * (counts.cell_totals > 0)[:, None]
    with np.errstate(invalid="ignore"):
        proportions = loadings / loadings.sum(axis=1, keepdims=True)
    unmerged = None
    if reference.unmerged is not None:
        unmerged = UnmergedTopics(unmerged_ids, proportions, used.align_to_query(factors))
        proportions = proportions @ build_merge_matrix(unmerged_ids, topics["id"].tolist())
        new_factors = factors[:, len(reference.unmerged.ids) :]
        factors = np.hstack(
            [reference.require_gene_probabilities()[overlap.reference_indices], new_factors]
        )

    merged = Factorization(np.nan_to_num(proportions), factors, offset)
    fit = Fit(
        proportions=proportions,
        gene_probabilities=used.align_to_query(factors),
        size_factors=counts.cell_totals / np.maximum(merged.compute_expected_totals(), 1e-300),
        gene_mask=overlap.query_mask,
        topics=topics,
        origin="projected",
        loglik=float(compute_likelihoods(counts, merged).multinomial.sum()),
        converged=projection.converged,
        topic_scales=scales,
        posterior=posterior,
        unmerged=unmerged,
        counts_digest=CountsDigest.from_counts(counts, overlap.query_mask),
        cell_fields={"misfit": projection.misfit},
        gene_fields={} if weights is None else {"weight": used.align_to_query(weights, 1)},
    )
    if batches is not None and offset is not None:
        stored_factors = used.align_to_query(offset.factors.astype(np.float64), 1)
        fit = replace(fit, batches=Batches(batches.codes, list(batches.categories), stored_factors))
    return fit
