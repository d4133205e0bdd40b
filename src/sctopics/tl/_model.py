"""Conversions between the core's model and an AnnData's batches and stored fits."""

from typing import Any, NamedTuple

import numpy as np

from .._core.model.model import DirichletPriors, Model
from .._core.model.offsets import Offset
from .._core.types import Floats, Mask
from .._store import Fit, build_merge_matrix
from ._fit_input import FitInput

ESTIMATORS = ("robust", "mle")


class RestoredModel(NamedTuple):
    """A stored fit before any merge of its topics, over all cells and genes of its AnnData."""

    model: Model
    factors: Floats
    proportions: Floats
    #: These topics x the merged topics.
    merge_matrix: Floats


def create_offset(data: FitInput) -> Offset | None:
    """Return the offset that a fit of `data` is to estimate."""
    if data.batches is None:
        return None
    return Offset.from_codes(data.batches.codes, data.counts.shape[1])


def serialize_penalties(model: Model) -> tuple[dict[str, Any], dict[str, Floats]]:
    """Return the penalties' scalars, for `Fit.params`, and their tables, for `Fit.gene_fields`."""
    fields = [item for penalty in model.penalties for item in vars(penalty).items()]
    scalars = {name: value for name, value in fields if np.isscalar(value)}
    return scalars, {name: value for name, value in fields if np.ndim(value) == 2}


def restore_model(fit: Fit) -> RestoredModel:
    """Return the model under which `fit` was estimated."""
    ids, proportions, factors = fit.unmerged or (
        fit.ids,
        fit.proportions,
        fit.require_gene_probabilities(),
    )
    factors = np.where(fit.gene_mask[:, None], factors, 0)
    n_new_topics, priors = fit.params.get("n_new_topics", 0), None
    if fit.posterior is not None:
        # Genes may have been dropped since, but the ratio to the means still gives each total.
        topic_totals = fit.posterior.gene_concentrations[fit.gene_mask].sum(axis=0) / factors.sum(
            axis=0
        )
        priors = DirichletPriors(fit.posterior.alpha, fit.posterior.eta, topic_totals)
    updates_genes = fit.params.get("update_var", fit.origin == "fitted" or n_new_topics > 0)
    model = Model(
        offset=None if fit.batches is None else Offset(fit.batches.codes, fit.batches.factors),
        gene_weights=fit.gene_fields.get("weight"),
        free_cells=_get_free_rows(fit.cell_fields, fit.params.get("update_obs", True), proportions),
        free_genes=_get_free_rows(fit.gene_fields, updates_genes, factors),
        fixed_factors=factors[:, :-n_new_topics] if n_new_topics else None,
        dirichlet_priors=priors,
    ).with_hyperparameters(fit.params | fit.gene_fields)
    merge = np.eye(len(ids)) if fit.unmerged is None else build_merge_matrix(ids, fit.ids)
    return RestoredModel(model, factors, proportions, merge)


def _get_free_rows(fields: dict[str, np.ndarray], any_free: bool, values: Floats) -> Mask | None:
    if "free" in fields:
        return fields["free"].astype(bool)
    return None if any_free else np.zeros(len(values), bool)
