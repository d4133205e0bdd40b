"""Simulate cell types and activity programs with negative binomial noise and doublets."""

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike
from scipy import sparse

from .._arguments import check_integer, check_number, check_positive_values
from .._core.types import Floats, Seed
from .._docstrings import fill_docstring
from ._drawing import check_shape, create_adata, create_truth

# The parameters of Kotliar et al. (2019), eLife 8:e43803.
#: Gene means are Gamma(shape, rate). A fraction are outliers: log-normal multiples of the median.
_MEAN_GAMMA, _OUTLIER_FRACTION, _OUTLIER_FACTOR = (0.34, 7.68), 0.00286, (6.15, 0.49)
#: The probability that a type upregulates a gene, and the fraction of genes in each activity.
_MARKER_PROBABILITY, _ACTIVITY_FRACTION = 0.025, 0.04
#: The number of types in which an activity occurs, and the range of its proportion per cell.
_N_ACTIVE_TYPES, _USAGE_RANGE = 4, (0.1, 0.7)
#: The log-normal depth, and the biological coefficient of variation with its degrees of freedom.
_DEPTH_LOGNORMAL, _BCV, _BCV_DEGREES_OF_FREEDOM = (7.64, 0.78), 0.448, 22.087
_ENTRIES_PER_BLOCK = 2**22


@fill_docstring
def simulate_programs(
    n_cells: int = 15_000,
    n_genes: int = 25_000,
    n_types: int = 13,
    *,
    n_activities: int = 1,
    strength: float = 1.0,
    frequencies: ArrayLike = 1,
    active_share: float = 0.3,
    doublet_share: float = 0.06,
    rng: Seed = 0,
) -> AnnData:
    """Simulate cell types, and activity programs that run in some cells of several types.

    The defaults are the benchmark of cNMF (Kotliar et al. 2019). Counts are negative binomial.
    Each gene of each cell is drawn, so time is proportional to cells x genes: about half a minute
    for the defaults. Memory is proportional to the non-zeros.

    Parameters
    ----------
    n_cells, n_genes, n_types
        The size of the data, and the number of cell types.
    n_activities
        The number of activity programs, up to 20. Each upregulates a separate 4% of the genes, and
        occurs in four types, of which it shares two with the next.
    strength
        The mean natural logarithm of an upregulated gene's fold change.
    frequencies
        The relative frequency of each type. By default all are equal.
    active_share
        The fraction of those four types' cells in which an activity occurs.
    doublet_share
        The fraction of the cells that are doublets.
    $rng

    $returns.adata
        Sparse counts in ``X``, and the truth as a fit under the key ``"truth"``, with the types
        first and the activities last. ``obs`` has each cell's ``cell_type`` and ``doublet``, and
        ``varm["fold_changes"]`` the fold change of each gene in each program.

    $examples.import
    >>> st.datasets.simulate_programs(200, 500, 4).obsm["truth"].shape
    (200, 5)
    """
    check_shape(n_cells, n_genes, n_types)
    if check_integer("n_activities", n_activities, minimum=0) > 20:
        raise ValueError(f"n_activities must be at most 20, got {n_activities}.")
    strength = check_number("strength", strength, high=10, closed=True)
    active_share = check_number("active_share", active_share, high=1, closed=True)
    doublet_share = check_number("doublet_share", doublet_share, high=1, closed=True)
    weights = check_positive_values("frequencies", frequencies, n_types, "type")
    rng = np.random.default_rng(rng)

    fold_changes = _draw_fold_changes(n_genes, n_types, n_activities, strength, rng)
    genes = _draw_gene_means(n_genes, rng)[:, None] * fold_changes
    genes /= genes.sum(axis=0)
    types = rng.choice(n_types, n_cells, p=weights / weights.sum())
    proportions = np.eye(n_types + n_activities)[types]
    for activity in range(n_activities):
        is_eligible = np.isin(types, (2 * activity + np.arange(_N_ACTIVE_TYPES)) % n_types)
        usage = rng.uniform(*_USAGE_RANGE, n_cells) * is_eligible
        usage *= rng.random(n_cells) < active_share
        proportions *= 1 - usage[:, None]
        proportions[:, n_types + activity] = usage

    depths = rng.lognormal(*_DEPTH_LOGNORMAL, n_cells)
    is_doublet, partners = rng.random(n_cells) < doublet_share, rng.integers(n_cells, size=n_cells)
    added_depths = depths[partners] * is_doublet
    proportions = proportions * depths[:, None] + proportions[partners] * added_depths[:, None]
    proportions /= (depths + added_depths)[:, None]
    depths = np.maximum(depths, added_depths)

    counts = _draw_counts(proportions * depths[:, None], genes, rng)
    adata = create_adata(counts, create_truth(proportions, genes, depths))
    adata.obs["cell_type"] = pd.Categorical.from_codes(types, adata.obsm["truth"].columns[:n_types])
    adata.obs["doublet"], adata.varm["fold_changes"] = is_doublet, fold_changes
    return adata


def _draw_gene_means(n_genes: int, rng: np.random.Generator) -> Floats:
    means = rng.gamma(_MEAN_GAMMA[0], 1 / _MEAN_GAMMA[1], n_genes)
    outliers = np.median(means) * rng.lognormal(*_OUTLIER_FACTOR, n_genes)
    return np.where(rng.random(n_genes) < _OUTLIER_FRACTION, outliers, means)


def _draw_fold_changes(
    n_genes: int, n_types: int, n_activities: int, strength: float, rng: np.random.Generator
) -> Floats:
    """Sample genes x programs fold changes. Types do not upregulate the genes of an activity."""
    gene_activity = np.arange(n_genes)[::-1] // max(1, round(_ACTIVITY_FRACTION * n_genes))
    is_available = (gene_activity >= n_activities)[:, None]
    is_type_marker = (rng.random((n_genes, n_types)) < _MARKER_PROBABILITY) & is_available
    is_upregulated = np.c_[is_type_marker, gene_activity[:, None] == np.arange(n_activities)]
    log_fold_changes = np.abs(rng.normal(strength, 1, is_upregulated.shape))
    return np.where(is_upregulated, np.exp(log_fold_changes), 1)


def _draw_counts(loadings: Floats, genes: Floats, rng: np.random.Generator) -> sparse.csr_matrix:
    scales = _BCV_DEGREES_OF_FREEDOM / rng.chisquare(_BCV_DEGREES_OF_FREEDOM, len(genes))
    step, blocks = max(1, _ENTRIES_PER_BLOCK // len(genes)), []
    for start in range(0, len(loadings), step):
        means = loadings[start : start + step] @ genes.T + 1e-12
        shapes = 1 / (scales * (_BCV + 1 / np.sqrt(means)) ** 2)
        counts = rng.poisson(rng.standard_gamma(shapes) * means / shapes)
        blocks.append(sparse.csr_matrix(counts, dtype=np.float32))
    return sparse.vstack(blocks, format="csr")
