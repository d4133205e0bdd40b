"""The argument `init`: a method, a clustering, tables of values, or a stored fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import format_names
from .._core.fit.initialization import METHODS, estimate_missing_factor
from .._core.matrix.counts import Counts
from .._core.model.factorization import Factorization
from .._core.types import Floats, Mask
from .._store import (
    Fit,
    create_labelled_topics,
    create_topics_table,
    list_fit_keys,
    read_fit,
    read_obs_groups,
)
from ._fit_input import check_n_topics
from ._table_alignment import align_rows, align_topic_columns, has_custom_labels, to_float_table

#: The fraction of each cell that is spread over all clusters' topics, so that none starts at 0.
_CLUSTER_SMOOTHING = 0.05


@dataclass(frozen=True)
class InitialValues:
    """Initial loadings, factors or both, for all cells and genes of the AnnData."""

    loadings: Floats | None
    factors: Floats | None
    topics: pd.DataFrame
    #: The stored fit that they come from, if any.
    fit: Fit | None = None

    def complete(
        self, counts: Counts, gene_mask: Mask, rng: np.random.Generator
    ) -> tuple[Factorization, Floats]:
        """Return `estimate_missing_factor` for the genes in `gene_mask`."""
        factors = None if self.factors is None else self.factors[gene_mask]
        if factors is not None:
            _check_no_empty_topic(factors, self.topics, "factors of the genes to fit")
        return estimate_missing_factor(counts, self.loadings, factors, rng)


def resolve_init(
    adata: AnnData, init: Any, loadings: Any = None, factors: Any = None
) -> str | InitialValues:
    """Return a key of `METHODS`, or the initial values."""
    if loadings is not None or factors is not None:
        if not isinstance(init, str) or init != "spectral":
            raise ValueError("Pass either init, or loadings and factors, not both.")
        return _read_tables(adata, loadings, factors, "loadings")
    if not isinstance(init, str):
        return _read_tables(adata, init, None, "init")
    if init in METHODS:
        return init
    if init in list_fit_keys(adata):
        fit = read_fit(adata, init)
        scales = 1 if fit.topic_scales is None else fit.topic_scales
        factors = None if fit.gene_probabilities is None else fit.gene_probabilities * scales
        topics = fit.topics.assign(stability=np.nan)
        _check_no_empty_topic(fit.loadings, topics, "stored proportions of these cells")
        return InitialValues(fit.loadings / scales, factors, topics, fit)
    if init in adata.obs.columns:
        clusters = read_obs_groups(adata, init)
        rank = check_n_topics(len(clusters.categories), 1)
        loadings = (
            np.eye(rank)[clusters.codes] * (1 - _CLUSTER_SMOOTHING) + _CLUSTER_SMOOTHING / rank
        )
        return InitialValues(loadings, None, create_labelled_topics(clusters.categories))
    raise ValueError(
        f"init={init!r} is not known. Choose a method ({format_names(METHODS)}), a stored fit "
        f"({format_names(list_fit_keys(adata))}) or a column of obs "
        f"({format_names(adata.obs.columns)})."
    )


def resolve_rank(init: str | InitialValues, n_topics: int | None, minimum: int) -> int:
    """Return the number of topics, on which `init` and `n_topics` must agree."""
    if isinstance(init, str):
        return check_n_topics(n_topics, minimum)
    rank = check_n_topics(len(init.topics), minimum)
    if n_topics not in (None, rank):
        raise ValueError(
            f"n_topics={n_topics!r}, but the initial values have {rank} topics. Omit n_topics."
        )
    return rank


def _read_tables(adata: AnnData, loadings: Any, factors: Any, parameter: str) -> InitialValues:
    """Align the tables to `adata`. `parameter` is the name under which `loadings` was passed."""
    loadings = None if loadings is None else to_float_table(loadings, parameter, "cells")
    factors = None if factors is None else to_float_table(factors, "factors", "genes")
    columns = (factors if loadings is None else loadings).columns
    topics = (
        create_labelled_topics(columns)
        if has_custom_labels(columns)
        else create_topics_table(len(columns))
    )
    if loadings is not None:
        loadings = align_rows(loadings, adata.obs_names, parameter, "cells")
        # A stored fit has NaN for a cell with no counts.
        loadings = np.where(np.isnan(loadings).all(axis=1, keepdims=True), 0, loadings)
        _check_values(loadings, parameter, adata.obs_names, topics)
    if factors is not None:
        factors = align_topic_columns(factors, "factors", columns, parameter)
        factors = align_rows(factors, adata.var, "factors", "genes")
        _check_values(factors, "factors", adata.var_names, topics)
    return InitialValues(loadings, factors, topics)


def _check_values(values: Floats, parameter: str, names: pd.Index, topics: pd.DataFrame) -> None:
    is_invalid = ~(np.isfinite(values) & (values >= 0)).all(axis=1)
    if is_invalid.any():
        raise ValueError(
            f"{parameter} has negative, NaN or infinite values in the rows "
            f"{format_names(names[is_invalid])}. Initial values must be finite and non-negative."
        )
    _check_no_empty_topic(values, topics, parameter)


def _check_no_empty_topic(values: Floats, topics: pd.DataFrame, description: str) -> None:
    if (is_empty := ~values.any(axis=0)).any():
        raise ValueError(
            f"The {description} are all 0 for the topics "
            f"{format_names(topics['label'][is_empty])}. Give each topic a positive value, or "
            "remove those topics."
        )
