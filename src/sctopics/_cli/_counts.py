"""Selecting the matrix that has the counts, and the cells and genes to fit."""

import re
from argparse import Namespace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import pp
from .._arguments import format_names, warn_user
from .._core.screening.droplets import find_droplet_threshold
from .._core.types import Mask
from .._input import find_gene_features, read_counts, resolve_mask
from .._input._sources import format_source, list_other_sources
from .._store import CountsSource
from ._terminal import print_escaped


def select_genes(adata: AnnData, labels: pd.Index, patterns: list[re.Pattern[str]]) -> Mask | None:
    """Return the mask of genes whose name and label match no pattern, or None for all features."""
    mask = find_gene_features(adata)
    if len(non_genes := labels[~mask]):
        print_escaped(f"Excluding {len(non_genes):,} non-gene features: {format_names(non_genes)}.")
    for pattern in patterns:
        name_pairs = zip(adata.var_names, labels, strict=True)
        is_match = np.array([any(map(pattern.match, pair)) for pair in name_pairs], bool)
        if is_match[mask].all():
            raise ValueError(f"--exclude-genes {pattern.pattern!r} matches every gene. Narrow it.")
        if is_match.any():
            print_escaped(f"Excluding {is_match.sum():,} genes: {format_names(labels[is_match])}.")
        else:
            warn_user(
                f"--exclude-genes {pattern.pattern!r} matches none of {format_names(labels, 3)}."
            )
        mask &= ~is_match
    return None if mask.all() else mask


def find_counts(
    adata: AnnData, options: Namespace, gene_mask: Mask | None
) -> tuple[AnnData, dict[str, Any]]:
    """Return the cells and the arguments that select their counts, and print a summary.

    Without --layer or --use-raw, try X, then the layer "counts", then the only valid other matrix.
    """
    source = CountsSource(options.layer, options.use_raw, options.allow_fractional)
    gene_mask = find_gene_features(adata) if options.keep_all else gene_mask
    cells, report = _check_source(adata, source, gene_mask)
    if not report.ok and options.layer is None and not options.use_raw:
        sources = list_other_sources(adata, source)
        sources = [other for other in sources if other.layer == "counts"] or sources
        sources = [other._replace(allow_fractional=source.allow_fractional) for other in sources]
        checks = {other: _check_source(adata, other, gene_mask) for other in sources}
        if len(valid_sources := [other for other in sources if checks[other][1].ok]) == 1:
            (source,) = valid_sources
            cells, report = checks[source]
            name = format_source(source).removeprefix("adata.")
            print_escaped(f"X does not hold counts, so they are read from {name}.")
    if not report.ok:
        raise ValueError(report.problem)
    print_escaped(report)
    return cells, source._asdict() | {"mask_var": gene_mask}


def _check_source(adata: AnnData, source: CountsSource, mask: Mask | None) -> tuple[AnnData, Any]:
    """Return the cells, without empty droplets, and the report of `pp.check_counts` on them."""
    report = pp.check_counts(adata, **source._asdict(), mask_var=mask)
    if report.ok:
        return adata, report
    try:
        counts = read_counts(
            adata, source, gene_mask=resolve_mask(adata, mask), require_nonzero=True
        )
    except ValueError:  # The report has this error.
        return adata, report
    if (threshold := find_droplet_threshold(counts)) is None:
        return adata, report
    is_cell = counts.cell_totals >= threshold
    warn_user(
        f"{(~is_cell).sum():,} of {adata.n_obs:,} barcodes look like empty droplets, with under "
        f"{np.ceil(threshold):,.0f} counts, and are excluded. To fit them, pass --keep-all."
    )
    cells = adata[is_cell].to_memory(copy=True)
    return cells, pp.check_counts(cells, **source._asdict(), mask_var=mask)
