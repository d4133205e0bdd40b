"""Reading and validating an AnnData's counts, and resolving masks of its genes."""

from collections.abc import Collection
from contextlib import suppress
from types import EllipsisType
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import format_names, warn_user
from .._core.matrix.counts import Counts, build_counts
from .._core.matrix.distributed import ClusterCounts, get_cluster_client
from .._core.matrix.reading import is_csc, is_in_memory
from .._core.matrix.validation import InvalidCountsError
from .._core.model.factorization import Factorization
from .._core.model.offsets import Offset
from .._core.progress import logger
from .._core.types import Mask
from .._store import CountsSource, Fit, check_anndata, read_var_column
from ._diagnosis import describe_invalid_values, infer_transformation
from ._names import check_orientation, detect_feature_types
from ._sources import (
    NO_COUNTS_HINT,
    SOURCE_OPTIONS,
    detect_transformation,
    format_source,
    format_source_hint,
    list_other_sources,
    locate_matrix,
    suggest_count_sources,
)

#: Kernels index a genes x topics array with 32 bits.
_MAX_GENES = 5_000_000


def find_gene_features(adata: AnnData) -> Mask:
    """Return the mask of genes, as opposed to antibodies, sample tags, guides or peaks."""
    feature_types = detect_feature_types(adata)
    return np.ones(adata.n_vars, dtype=bool) if feature_types is None else feature_types[1]


def resolve_mask(adata: AnnData, mask_var: Any) -> Mask:
    """Convert `mask_var` (a column of var, a boolean mask or None) to a mask.

    Features other than genes are excluded, unless `mask_var` selects all genes or none, and so is
    itself a choice of feature types.
    """
    check_anndata(adata)
    mask = np.ones(adata.n_vars, dtype=bool)
    if mask_var is not None:
        name = f"adata.var[{mask_var!r}]" if isinstance(mask_var, str) else "mask_var"
        values = read_var_column(adata, mask_var) if isinstance(mask_var, str) else mask_var
        mask = check_mask(values, adata.var_names, name, "gene")
        if not mask.any():
            raise ValueError(f"{name} is False for every gene. Select some genes.")
    if (feature_types := detect_feature_types(adata)) is None:
        return mask
    types, is_gene = feature_types
    is_excluded = mask & ~is_gene
    if not is_excluded.any() or (mask_var is not None and len(np.unique(mask[is_gene])) == 1):
        return mask
    logger.info(
        f"Excluding {is_excluded.sum():,} features of type "
        f"{format_names(types[is_excluded].unique())}: "
        f"{format_names(adata.var_names[is_excluded], 3)}. To include them, pass a mask_var that "
        "is True for them and for every gene."
    )
    return mask & is_gene


def check_mask(mask: Any, names: pd.Index, name: str, unit: str) -> Mask:
    """Validate that `mask` has one boolean per `unit` (cell or gene). Align a Series by name."""
    has_names = isinstance(mask, pd.Series) and mask.index.dtype.kind != "i"
    if has_names and not mask.index.equals(names):
        mask = mask[~mask.index.duplicated(keep=False)]
        if (is_unmatched := ~names.isin(mask.index)).any():
            raise ValueError(
                f"{name} is aligned by name, but lacks or repeats the {unit}s "
                f"{format_names(names[is_unmatched], 3)}. Pass an array in adata's order."
            )
        mask = mask.loc[names]
    values = np.asarray(mask)
    if values.shape != (len(names),):
        raise ValueError(f"{name} has shape {values.shape}, but adata has {len(names):,} {unit}s.")
    if pd.api.types.infer_dtype(values, skipna=False) != "boolean":
        raise ValueError(f"{name} must be True or False for every {unit}, with none missing.")
    return values.astype(bool)


def read_counts(
    adata: AnnData,
    source: CountsSource,
    *,
    gene_mask: Mask | None = None,
    require_nonzero: bool = False,
    options: Collection[str] = SOURCE_OPTIONS,
) -> Counts:
    """Return the counts of the masked genes, or raise a `ValueError` that names the cause.

    With `require_nonzero`, an all-zero matrix is rejected too. An error's hints use only `options`:
    those of ``layer``, ``use_raw`` and ``allow_fractional`` that the user's call accepts.
    """
    check_orientation(adata)
    name = format_source(source)
    matrix, columns = locate_matrix(adata, source, options)
    genes = np.arange(adata.n_vars) if gene_mask is None else np.flatnonzero(gene_mask)
    if adata.n_obs == 0 or len(genes) == 0:
        raise ValueError(
            f"{name} is empty: {adata.n_obs:,} cells and {len(genes):,} genes of the model. "
            "Check the filters that were applied."
        )
    if matrix.shape[1] > _MAX_GENES:
        raise ValueError(f"{name} has {matrix.shape[1]:,} genes; keep at most {_MAX_GENES:,}.")
    if matrix.dtype.kind not in "biuf":
        raise ValueError(f"{name} has dtype {matrix.dtype}. Counts must be integers or floats.")
    if len(genes) < adata.n_vars:
        columns = genes if columns is None else columns[genes]
    try:
        if (client := get_cluster_client(matrix)) is None:
            counts = build_counts(matrix, columns, allow_fractional=source.allow_fractional)
        else:
            counts = ClusterCounts(client, matrix, columns, source.allow_fractional)
    except InvalidCountsError as error:
        problem, is_fractional = describe_invalid_values(
            error, adata.obs_names, adata.var_names[genes]
        )
        hint = suggest_count_sources(adata, source, options)
        if is_fractional and (
            transformation := infer_transformation(error.rows)
            or detect_transformation(adata, source)
        ):
            problem += f" It looks {transformation}, and a topic model needs raw counts."
        elif is_fractional and "allow_fractional" in options:
            raise ValueError(
                f"{name} {problem} If they are fractional counts, as from alevin, kallisto or "
                "SoupX, pass allow_fractional=True. If they were normalised or log-transformed, do "
                f"not: a topic model needs raw counts. {hint}".strip()
            ) from None
        raise ValueError(f"{name} {problem} {hint or NO_COUNTS_HINT}") from None

    problem = "is empty: it holds only zeros." if require_nonzero and counts.nnz == 0 else ""
    if source.allow_fractional and not problem:
        transformation = infer_transformation(next(counts.iterate_blocks()).by_cell)
        # Reading the first rows of a column-major file would load all of it.
        if not transformation and (is_in_memory(matrix) or not is_csc(matrix)):
            transformation = detect_transformation(adata, source)
        if transformation:
            problem = f"looks {transformation}, and allow_fractional=True is only for counts."
    if problem:
        hint = suggest_count_sources(adata, source, options)
        raise ValueError(f"{name} {problem} {hint or NO_COUNTS_HINT}")
    return counts


def check_counts_unchanged(
    adata: AnnData, fit: Fit, counts: Counts | None = None, options: Collection[str] = ()
) -> None:
    """Raise if the counts have changed since the fit. Passing `counts` avoids rereading them."""
    digest, mask = fit.counts_digest, fit.gene_mask
    if digest is None:
        return
    if counts is None or counts.shape[1] != mask.sum():
        counts = read_counts(adata, fit.source, gene_mask=mask, options=options)
    if digest.matches_counts(counts, mask):
        return
    hint = "Restore them, or fit again."
    for source in list_other_sources(adata, fit.source):
        with suppress(ValueError):
            candidate = source._replace(allow_fractional=fit.source.allow_fractional)
            if digest.matches_counts(read_counts(adata, candidate, gene_mask=mask), mask):
                remedy = format_source_hint(fit.source, source, options)
                hint = f"{format_source(source)} does: {remedy}."
                break
    raise ValueError(
        f"{format_source(fit.source)} no longer holds the counts that were fitted, as after "
        f"normalising, downsampling or correcting them in place. {hint}"
    )


def read_counts_and_factorization(
    adata: AnnData, fit: Fit, *, layer: str | EllipsisType | None = ...
) -> tuple[Counts, Factorization]:
    """Return the counts that were fitted (or those in `layer`) and the rates, for the fit's genes.

    For a layer other than the fitted one, each cell's rates are scaled to its total in that layer.
    A caller that has no `layer` parameter omits the argument, so that no error suggests one.
    """
    layer, options = (None, ()) if layer is ... else (layer, ("layer",))
    source = fit.source if layer is None else fit.source._replace(layer=layer, use_raw=False)
    offset = fit.batches and Offset(fit.batches.codes, fit.batches.factors[fit.gene_mask])
    factorization = Factorization(
        fit.loadings, fit.require_gene_probabilities()[fit.gene_mask], offset
    )
    counts = read_counts(adata, source, gene_mask=fit.gene_mask, options=options)
    if source != fit.source:
        return counts, factorization.scale_to_totals(counts.cell_totals)
    check_counts_unchanged(adata, fit, counts, options)
    return counts, factorization


def warn_empty_cells(adata: AnnData, is_empty: Mask) -> None:
    """Warn that the cells in the mask have no counts, and so get NaN proportions."""
    if is_empty.any():
        warn_user(
            f"{is_empty.sum():,} of {len(is_empty):,} cells have no counts in the model's genes, "
            f"so their topic proportions are NaN: {format_names(adata.obs_names[is_empty], 5)}. "
            "pp.filter_empty removes such cells."
        )
