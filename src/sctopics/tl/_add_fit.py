"""Import of a fit from another tool."""

from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from .._arguments import format_names
from .._core.types import Floats, Mask
from .._docstrings import fill_docstring
from .._input import find_gene_features, locate_matrix, read_counts
from .._input._gene_names import explain_name_mismatch
from .._store import (
    CountsDigest,
    CountsSource,
    Fit,
    check_writable,
    create_labelled_topics,
    create_topics_table,
    write_fit,
)
from ._scoring import add_loglik
from ._table_alignment import (
    align_rows,
    align_topic_columns,
    find_row_indices,
    has_custom_labels,
    to_float_table,
)

#: Tolerance of a sum of probabilities, which text files round.
_SUM_TOLERANCE = 0.0101


@fill_docstring
def add_fit(
    adata: AnnData,
    proportions: ArrayLike | pd.DataFrame,
    *,
    gene_probabilities: ArrayLike | pd.DataFrame | None = None,
    size_factors: ArrayLike | pd.Series | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    allow_fractional: bool = False,
    n_jobs: int | None = None,
    key_added: str = "topics",
    copy: bool = False,
) -> AnnData | None:
    """Store topic proportions from another tool, so that the other functions work on them.

    Arrays must be in the order of `adata`. DataFrames are aligned by their index and columns,
    unless those are the defaults, and the column names become the topics' labels.

    Parameters
    ----------
    adata
        The cells and genes that the fit describes.
    proportions
        Cells x topics. Each row sums to 1, or is all NaN for a cell with no counts.
    gene_probabilities
        Genes x topics. Each column sums to 1. Genes that a DataFrame lacks are excluded from the
        model. Plots of the proportions, differential expression and differential abundance
        work without gene probabilities; likelihoods and projection need them.
    size_factors
        Each cell's expected total, or one number for all. By default, taken from the counts.
        With proportions only, `adata` need not hold counts, and the size factors are then 1.
    $layer, $use_raw, $allow_fractional, $n_jobs, $key_added, $copy

    $returns.copy
        Sets:

        ``obsm[key_added]``
            The topic proportions, with the topics in the given order.
        ``varm[key_added]``
            The gene probabilities, if given.
        ``obs[f"{key_added}_size_factor"]``, ``obs[f"{key_added}_fit"]``
            The size factors, and the id of the fit.
        ``var[f"{key_added}_genes"]``
            The genes that the model covers.
        ``uns[key_added]``
            The table of topics and, with gene probabilities, the log-likelihood.

    $examples.counts
    >>> import pandas as pd
    >>> st.tl.add_fit(adata, pd.get_dummies(adata.obs["phase"]))
    >>> adata.uns["topics"]["topics"]["label"].tolist()
    ['G1', 'G2M', 'S']
    """
    check_writable(adata, key_added, "fit", copy=copy)
    cell_table = to_float_table(proportions, "proportions", "cells")
    labels = cell_table.columns
    cell_table = _normalize_probabilities(cell_table, "proportions", axis=1)
    cell_values = align_rows(cell_table, adata.obs_names, "proportions", "cells")
    gene_values, gene_mask = None, find_gene_features(adata)
    if gene_probabilities is not None:
        gene_values, gene_mask = _align_probabilities(adata, gene_probabilities, labels)
        if not has_custom_labels(labels):
            labels = getattr(gene_probabilities, "columns", labels)
    has_labels = has_custom_labels(labels)
    topics = create_labelled_topics(labels) if has_labels else create_topics_table(len(labels))

    source = CountsSource(layer, use_raw, allow_fractional)
    if layer is not None or use_raw:
        locate_matrix(adata, source)
    if size_factors is None:
        size_values = _estimate_size_factors(adata, source, cell_values, gene_values, gene_mask)
    else:
        size_values = _read_size_factors(adata, size_factors)
    fit = Fit(
        proportions=cell_values,
        gene_probabilities=gene_values,
        size_factors=size_values,
        gene_mask=gene_mask,
        topics=topics,
        origin="given",
        source=source,
    )
    fit = add_loglik(adata, fit, n_jobs)
    if allow_fractional and not np.isnan(fit.loglik):
        # Later normalisation of fractional counts can be detected only through a digest.
        counts = read_counts(adata, source, gene_mask=gene_mask)
        fit = replace(fit, counts_digest=CountsDigest.from_counts(counts, gene_mask))
    adata = adata.copy() if copy else adata
    write_fit(adata, key_added, fit)
    return adata if copy else None


def _normalize_probabilities(table: pd.DataFrame, name: str, *, axis: int) -> pd.DataFrame:
    """Validate that rows (axis 1) or columns (axis 0) sum to about 1, and rescale them to 1."""
    values, kind = table.to_numpy(), "row" if axis else "column"
    names = table.axes[1 - axis]
    is_empty_cell = np.isnan(values).all(axis=axis) & (axis == 1)
    is_invalid = ~(np.isfinite(values) & (values >= 0)).all(axis=axis) & ~is_empty_cell
    if is_invalid.any():
        invalid_names = format_names(names[is_invalid])
        raise ValueError(f"{name} has negative, NaN or infinite values in {kind}s {invalid_names}.")
    sums = values.sum(axis=axis)
    if len(invalid := np.flatnonzero(np.abs(sums - 1) > _SUM_TOLERANCE)):
        raise ValueError(
            f"Each {kind} of {name} must sum to 1, but {len(invalid):,} do not ({kind} "
            f"{str(names[invalid[0]])!r} sums to {sums[invalid[0]]:.4g}). Check that the "
            f"topics are in the columns, and divide each {kind} by its sum."
        )
    return table / np.expand_dims(sums, axis)


def _align_probabilities(
    adata: AnnData, probabilities: object, topics: pd.Index
) -> tuple[Floats, Mask]:
    name = "gene_probabilities"
    table = to_float_table(probabilities, name, "genes")
    table = align_topic_columns(table, name, topics, "proportions")
    table = _normalize_probabilities(table, name, axis=0)
    rows = find_row_indices(table, adata.var, name, "genes")
    gene_mask = rows >= 0
    if not gene_mask.any():
        cause = explain_name_mismatch(table.index, adata.var, name, "adata")
        raise ValueError(f"{name} has none of adata's genes. {cause}")
    return table.to_numpy()[rows] * gene_mask[:, None], gene_mask


def _read_size_factors(adata: AnnData, size_factors: ArrayLike | pd.Series) -> Floats:
    if np.ndim(size_factors) == 0:
        size_factors = np.full(adata.n_obs, size_factors)
    table = pd.DataFrame(size_factors).astype(np.float64)
    values = align_rows(table, adata.obs_names, "size_factors", "cells")
    if values.shape[1] != 1 or not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError("size_factors must be one finite, non-negative number per cell.")
    return values[:, 0]


def _estimate_size_factors(
    adata: AnnData,
    source: CountsSource,
    proportions: Floats,
    probabilities: Floats | None,
    gene_mask: Mask,
) -> Floats:
    try:
        totals = read_counts(adata, source, gene_mask=gene_mask).cell_totals
    except ValueError as error:
        if source.layer is not None or source.use_raw:
            raise
        if probabilities is None:
            return np.ones(adata.n_obs)
        raise ValueError(f"{error} To store the fit without counts, pass size_factors.") from error
    if probabilities is None:
        return totals
    # If adata lacks some of the model's genes, `totals` are only a fraction of the size factors.
    coverage = proportions @ probabilities.sum(axis=0)
    return np.divide(totals, coverage, out=np.zeros(adata.n_obs), where=coverage > 0)
