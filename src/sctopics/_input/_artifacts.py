"""Artifacts of preprocessing that a fit would model as topics: outer joins and empty droplets."""

from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import format_names
from .._core.matrix.counts import Counts
from .._core.screening.droplets import find_droplet_threshold
from .._core.screening.outer_join import find_unmeasured_genes
from .._core.types import Integers, Mask
from .._store import CountsSource
from ._counts import find_gene_features, read_counts, resolve_mask

#: An annotation with more values than this is unlikely to name studies.
_MAX_STUDIES = 64
#: After an outer join, the genes that all cells measured must hold this fraction of the counts.
_MIN_SHARED_COUNT_FRACTION = 0.02
_OVERRIDE = "pass a mask_var that is True for every gene"


class ScreenedCounts(NamedTuple):
    """The counts to fit, the mask of their genes, and warnings about genes that were excluded."""

    counts: Counts
    gene_mask: Mask
    warnings: list[str]


def read_screened_counts(
    adata: AnnData, source: CountsSource, mask_var: Any, *, allow_droplets: bool = False
) -> ScreenedCounts:
    """Read the counts, reject empty droplets, and exclude genes that an outer join zero-filled.

    A `mask_var` that is True for every gene skips both checks.
    """
    gene_mask = resolve_mask(adata, mask_var)
    counts = read_counts(adata, source, gene_mask=gene_mask, require_nonzero=True)
    if mask_var is not None and gene_mask[find_gene_features(adata)].all():
        return ScreenedCounts(counts, gene_mask, [])
    if not allow_droplets:
        _check_no_droplets(counts, is_whole_x=source[:2] == (None, False) and bool(gene_mask.all()))
    is_unmeasured = find_unmeasured_genes(counts, read_groupings(adata))
    if not is_unmeasured.any():
        return ScreenedCounts(counts, gene_mask, [])

    indices = np.flatnonzero(gene_mask)[is_unmeasured]
    totals = counts.gene_totals[is_unmeasured]
    finding = (
        f"{len(indices):,} genes are zero in a whole group of cells that should express them, as "
        f"after an outer join: {format_names(adata.var_names[indices[np.argsort(-totals)]], 5)}."
    )
    override = f"If the zeros are real, {_OVERRIDE}."
    if (shared_fraction := 1 - totals.sum() / counts.total) < _MIN_SHARED_COUNT_FRACTION:
        raise ValueError(
            f"{finding} The other genes hold only {shared_fraction:.1%} of the counts. Give the "
            f"data sets the same gene identifiers before joining, or fit each alone. {override}"
        )
    gene_mask = gene_mask.copy()
    gene_mask[indices] = False
    counts = read_counts(adata, source, gene_mask=gene_mask)
    return ScreenedCounts(
        counts, gene_mask, [f"{finding} They are excluded as unmeasured. {override}"]
    )


def _check_no_droplets(counts: Counts, *, is_whole_x: bool) -> None:
    if (threshold := find_droplet_threshold(counts)) is None:
        return
    totals, min_counts = counts.cell_totals, ceil(threshold)
    example = f", as with scanpy.pp.filter_cells(adata, min_counts={min_counts})"
    raise ValueError(
        f"{(totals < min_counts).sum():,} of {len(totals):,} barcodes look like empty droplets: "
        f"they have under {min_counts:,} counts in the genes to fit, all from one ambient profile, "
        "and would distort the topics and their number. Use the filtered matrix, or remove them "
        f"first{example if is_whole_x else ''}. If they are cells or bins, {_OVERRIDE}."
    )


def read_groupings(adata: AnnData) -> list[Integers]:
    """Return the codes of each column of obs that may name studies, fewest values first."""
    # A lazy table stays on disk: the detector needs no labels.
    columns = adata.obs.items() if isinstance(adata.obs, pd.DataFrame) else ()
    groupings = [
        pd.Categorical(column).codes
        for _, column in columns
        if pd.api.types.infer_dtype(column) in ("categorical", "string", "integer", "boolean")
        and column.iloc[:: 1 + len(column) // 1000].nunique() <= _MAX_STUDIES
    ]
    return sorted((codes for codes in groupings if codes.any()), key=np.max)
