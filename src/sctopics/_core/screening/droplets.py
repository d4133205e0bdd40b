"""Detecting the empty droplets of an unfiltered matrix.

Empty droplets are numerous, an order of magnitude shallower than the cells, and all drawn from one
ambient profile. Shallow cells differ from each other as deep ones do. To compare the two groups
whatever their depth, each molecule gets its gene's score on the cells' principal axes. The
covariance of two molecules of one barcode then estimates the variance between the barcodes.
"""

import numpy as np

from ..matrix.counts import Counts
from ..types import Floats
from .sketch import (
    compute_pearson_residuals,
    compute_principal_axes,
    sample_indices,
    select_top_genes,
)

#: As in Cell Ranger, the threshold is a tenth of the depth of the deepest cells: here, of those
#: that hold this fraction of the counts.
_THRESHOLD_FRACTION, _TOP_COUNT_FRACTION = 0.1, 0.05
#: The least ratio of the median depths above and below the threshold.
_MIN_DEPTH_RATIO = 6
#: Fewer droplets per cell than this change neither the fit nor the number of topics.
_MIN_DROPLETS_PER_CELL = 0.5
_MIN_CELLS, _MAX_SAMPLE_CELLS, _MAX_SAMPLE_DROPLETS, _N_GENES, _N_AXES = 20, 2000, 8000, 1000, 3
#: Droplets vary by less than this fraction of the variance between cells.
_MAX_VARIANCE_RATIO, _STANDARD_ERRORS = 0.3, 3
#: At this ratio of median depths, barcodes are droplets unless they are shown to vary.
_EXTREME_DEPTH_RATIO = 100
#: Above this median depth, a uniform group with a profile of its own is a cell type of low RNA
#: content, such as neutrophils. EmptyDrops uses the same bound for its ambient profile.
_MAX_AMBIENT_DEPTH = 100


def find_droplet_threshold(counts: Counts) -> float | None:
    """Return the total below which barcodes are empty droplets, or None if few or none are."""
    totals = counts.cell_totals
    depths = np.sort(totals[totals > 0])
    top_index = np.searchsorted(depths.cumsum(), (1 - _TOP_COUNT_FRACTION) * counts.total)
    # A few outliers may hold the top counts by themselves.
    threshold = depths[max(0, min(int(top_index), len(depths) - _MIN_CELLS))] * _THRESHOLD_FRACTION
    shallow, deep = np.split(depths, [np.searchsorted(depths, threshold)])
    if len(shallow) < _MIN_DROPLETS_PER_CELL * len(deep):
        return None
    depth_ratio = np.median(deep) / np.median(shallow)
    if depth_ratio < _MIN_DEPTH_RATIO:
        return None

    genes = select_top_genes(counts.gene_totals, _N_GENES)
    cells = counts.take_dense(
        sample_indices(np.flatnonzero(totals >= threshold), _MAX_SAMPLE_CELLS), genes
    )
    is_shallow = (totals > 0) & (totals < threshold)
    # Only barcodes with a pair of molecules are informative.
    droplet_indices = sample_indices(
        np.flatnonzero(is_shallow & (totals >= 2)), _MAX_SAMPLE_DROPLETS
    )
    droplets = counts.take_dense(droplet_indices, genes)
    # The axes come from half of the cells, so that their noise does not count in the other half.
    axes = compute_principal_axes(compute_pearson_residuals(cells[::2]), _N_AXES)
    gene_scores = axes / np.sqrt(cells[::2].sum(axis=0) + 1)[:, None]
    cell_variance, cell_error = _estimate_variance(cells[1::2], gene_scores, cells[1::2])
    center = droplets if np.median(shallow) <= _MAX_AMBIENT_DEPTH else cells
    variance, error = _estimate_variance(droplets, gene_scores, center)
    margin = _STANDARD_ERRORS * error * (-1 if depth_ratio >= _EXTREME_DEPTH_RATIO else 1)
    is_ambient = variance + margin < _MAX_VARIANCE_RATIO * cell_variance
    return (
        float(threshold) if is_ambient and cell_variance > _STANDARD_ERRORS * cell_error else None
    )


def _estimate_variance(matrix: Floats, gene_scores: Floats, center: Floats) -> tuple[float, float]:
    """Return the variance of the rows' true mean scores about `center`, and its standard error."""
    matrix = matrix[matrix.sum(axis=1) >= 2]
    if len(matrix) < _MIN_CELLS // 2:
        return 0.0, np.inf
    scores = gene_scores - center.sum(axis=0) @ gene_scores / center.sum()
    depths = matrix.sum(axis=1)
    pair_products = np.square(matrix @ scores).sum(axis=1) - matrix @ np.square(scores).sum(axis=1)
    covariances = pair_products / (depths * (depths - 1))
    # The weights saturate, so that a few damaged cells do not outweigh many droplets.
    weights = np.minimum(depths - 1, 20)
    mean = np.average(covariances, weights=weights)
    return float(mean), float(np.linalg.norm(weights * (covariances - mean)) / weights.sum())
