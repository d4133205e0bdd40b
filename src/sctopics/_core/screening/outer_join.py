"""Detecting, before a fit, the genes that an outer join filled with zeros in some cells.

An outer join leaves a block of exact zeros: a group of cells x a set of genes. The markers of a
cell type form a block too, but a graded one: beside the genes that no cell of the group detects,
there are about as many that a few cells detect. So a block is attributed to a join only if its
exact zeros outweigh its near-zeros.

Groups are screened on a sample, and confirmed on all counts. They are the given annotations, runs
of consecutive cells, and blocks grown from those and from the extremes of principal components.
So neither labels nor the order of the cells are required.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ..matrix.counts import Block, Counts
from ..matrix.csr import add_rows_by_group
from ..types import Floats, Integers, Mask
from .sketch import (
    compute_pearson_residuals,
    compute_principal_axes,
    sample_indices,
    select_top_genes,
)

#: The sample has a tenth of the cells, within these bounds, and the top genes by two rankings.
_MIN_SAMPLE_CELLS, _MAX_SAMPLE_CELLS, _GENES_PER_RANKING = 800, 8000, 384
#: The numbers of runs into which the cells are cut, and of components that seed blocks.
_RUN_COUNTS, _N_COMPONENTS = (3, 12), 8
#: No further grouping is screened once there are this many groups.
_MAX_GIVEN_GROUPS = 80
#: The fewest sampled cells inside and outside a block.
_MIN_CELLS = 12
#: The fewest genes of a block, and their least fraction of the other cells' counts. The expressed
#: genes of the sex chromosomes, and rare genes that were filtered per sample, stay below this.
_MIN_GENES, _MIN_COUNT_FRACTION = 5, 0.004
#: A zero is informative if this many detections are expected, and conclusive if this many are.
_INFORMATIVE_DETECTIONS, _CONCLUSIVE_DETECTIONS = 3.0, 6.0
#: The least ratio of zeros to near-zeros in a given group, and in one that was grown for its zeros.
#: Real populations reached 6 and 9, the highest for sorted cells, which share no ambient RNA.
_MIN_GIVEN_ZERO_RATIO, _MIN_GROWN_ZERO_RATIO = 8, 24
#: That ratio in the sample, where rare measured genes are near-zeros too.
_MIN_SAMPLE_ZERO_RATIO = 2
#: A gene is depleted up to this ratio of observed to expected detections. A block of few genes
#: needs this fraction of the depleted genes' expected detections.
_DEPLETED_RATIO, _MIN_DEPLETED_FRACTION = 1 / 3, 0.85
#: Blocks are grown only if this fraction of the sample's top genes is non-zero. In sparser data,
#: such as peaks, a single cell has too few counts to show that it lacks genes.
_MIN_GROWTH_DENSITY = 0.1
#: Observed over expected detections: up to these, a gene or a cell is a near-zero during growth.
_NEAR_ZERO_GENE_RATIO, _NEAR_ZERO_CELL_RATIO = 0.05, 0.3
#: The most near-zero cells per cell of a grown block.
_MAX_NEAR_ZERO_CELLS = 0.1
#: The cell ratio up to which a cell joins a block, in each iteration of its growth.
_GROWTH_RATIOS = (0.3, 0.3, 0.1)
#: A leading eigenvalue of this multiple of the Marchenko-Pastur edge is not noise.
_STRUCTURE_EIGENVALUE_RATIO = 1.3
#: The least 5% quantile, over the median, of the absent genes' fraction in the other cells.
_MIN_LOW_QUANTILE_RATIO = 0.1
#: The least probability mass that two studies' mean profiles have in common.
_MIN_PROFILE_OVERLAP = 0.3
#: Groups that have no gene in common are separate studies if the block has this many genes.
_MIN_DISJOINT_GENES = 1000


def find_unmeasured_genes(counts: Counts, groupings: Sequence[Integers] = ()) -> Mask:
    """Return the mask of genes that are unmeasured in some group of cells.

    `groupings` holds, for each annotation that may name the studies, one code per cell.
    """
    is_measured = np.ones(counts.shape[1], bool)
    nonempty_cells = np.flatnonzero(counts.cell_totals)
    if len(nonempty_cells) < 2 * _MIN_CELLS:
        return ~is_measured
    sample_size = min(max(len(nonempty_cells) // 10, _MIN_SAMPLE_CELLS), _MAX_SAMPLE_CELLS)
    cells = sample_indices(nonempty_cells, sample_size)
    sample = counts if len(cells) == counts.shape[0] else counts.take(cells)
    # `concat` keeps each study's cells together, so runs of consecutive cells are groupings too.
    ranks = np.searchsorted(cells, np.arange(counts.shape[0]))
    groupings = [*(ranks * n_runs // (len(cells) + 1) for n_runs in _RUN_COUNTS), *groupings]
    groups = _list_given_groups(sample, cells, groupings)
    genes = np.flatnonzero(sample.margins.nnz_per_gene >= _CONCLUSIVE_DETECTIONS)
    gene_detections = sample.margins.nnz_per_gene[genes]
    for codes, code, size, detections in groups:
        observed = detections[genes]
        expected = _estimate_detections(observed, gene_detections, size / len(cells))
        if find_join_zeros(observed, expected * is_measured[genes], _MIN_SAMPLE_ZERO_RATIO).any():
            is_inside = codes == code
            is_measured &= ~_confirm_block(
                counts, cells, is_inside, is_measured, _MIN_GIVEN_ZERO_RATIO
            )

    seeds = np.reshape([codes[cells] == code for codes, code, *_ in groups], (-1, len(cells)))
    # Each round can reveal studies whose blocks were hidden by larger ones.
    n_measured = None
    while n_measured != (n_measured := is_measured.sum()):
        for absent_genes in _iterate_grown_blocks(sample, is_measured, seeds.astype(bool)):
            # Many seeds grow into the same block.
            if is_measured[absent_genes].sum() >= _MIN_GENES:
                is_inside = _find_lacking_cells(counts, absent_genes)
                is_measured &= ~_confirm_block(
                    counts, cells, is_inside, is_measured, _MIN_GROWN_ZERO_RATIO
                )
    return ~is_measured


def _list_given_groups(
    sample: Counts, cells: Integers, groupings: Sequence[Integers]
) -> list[tuple[Integers, int, int, Floats]]:
    """Return each group's grouping, code, and cells and detections in the sample.

    The largest come first, because a part of a study also lacks the markers of its other parts.
    """
    groups: list[tuple[Integers, int, int, Floats]] = []
    for codes in groupings:
        if len(groups) < _MAX_GIVEN_GROUPS:
            labels, _, sample_codes, sizes = np.unique_all(codes[cells])
            detections = _count_group_detections(sample, sample_codes)
            rows = zip(labels.tolist(), sizes.tolist(), detections, strict=True)
            groups += [(codes, *row) for row in rows if row[1] >= _MIN_CELLS]
    return sorted(groups, key=lambda group: -group[2])


def _count_group_detections(counts: Counts, codes: Integers) -> Floats:
    """Return groups x genes: the number of cells with a count."""
    block_codes = [codes[cells].astype(np.int32) for cells in counts.block_slices]
    shape = int(codes.max()) + 1, counts.shape[1]
    return counts.map_reduce_blocks(_add_block_detections, block_codes, shape)[1]


def _add_block_detections(
    block: Block, codes: Integers, total: Floats | None, shape: tuple[int, int]
) -> tuple[None, Floats]:
    total = np.zeros(shape) if total is None else total
    indptr, indices, data = block.by_cell
    add_rows_by_group(indptr, indices, data[:0], codes, total)
    return None, total


def _estimate_detections(
    observed: Floats, totals: Integers | Floats, fraction: Floats | float
) -> Floats:
    """Return the detections that are expected in a group from those in the other cells.

    The group has `fraction` of the cells, and `observed` of each gene's `totals` (the last axis).
    The estimate is scaled to its depth, but is at most proportional to its number of cells.
    """
    outside = totals - observed
    depth_ratio = observed.sum(-1, keepdims=True) / np.maximum(outside.sum(-1, keepdims=True), 1)
    return outside * np.minimum(depth_ratio, fraction / (1 - fraction + 1e-30))


def find_join_zeros(
    observed: Floats | Integers, expected: Floats, min_zero_ratio: float = _MIN_GIVEN_ZERO_RATIO
) -> Mask:
    """Return the conclusive zeros of a group, or none if they do not outweigh its near-zeros.

    Many zeros are compared with the genes that have 1 or 2 detections, above the best cutoff of
    `expected`. That holds at any depth and under any batch effect. A few, as in a small panel, must
    be nearly all the depleted genes. The constants added to both denominators allow for noise.
    """
    is_depleted = (expected >= _CONCLUSIVE_DETECTIONS) & (observed <= _DEPLETED_RATIO * expected)
    is_zero = is_depleted & (observed == 0)
    if np.count_nonzero(is_zero) < _MIN_GENES:
        return np.zeros_like(is_zero)
    if expected @ is_zero >= _MIN_DEPLETED_FRACTION * (expected @ is_depleted + 30):
        return is_zero
    genes = np.flatnonzero(is_depleted & (observed <= 2))
    is_zero_by_rank = is_zero[genes[np.argsort(-expected[genes])]]
    ratios = is_zero_by_rank.cumsum() / ((~is_zero_by_rank).cumsum() + 3)
    return is_zero & (ratios.max() >= min_zero_ratio)


def extend_join_zeros(is_zero: Mask, observed: Floats | Integers, expected: Floats) -> Mask:
    """Return all zeros that are probably unmeasured, given the conclusive ones `is_zero`."""
    prior = is_zero.sum() / max(int((expected >= _CONCLUSIVE_DETECTIONS).sum()), 1)
    # A measured gene is zero with probability exp(-expected), or more if it is overdispersed.
    return (observed == 0) & (expected > 0) & (2 * (1 - prior) * np.exp(-expected) < prior)


def _select_genes(counts: Counts, is_candidate: Mask) -> Integers:
    """Return the most detected genes, and those most abundant where they are detected."""
    detections = counts.margins.nnz_per_gene * is_candidate
    # The second ranking finds genes that only a small study measured.
    abundances = counts.gene_totals * is_candidate / (detections + 0.02 * counts.shape[0])
    return np.union1d(*(select_top_genes(x, _GENES_PER_RANKING) for x in (detections, abundances)))


def _iterate_grown_blocks(sample: Counts, is_measured: Mask, seeds: Mask) -> Iterator[Integers]:
    """Yield the absent genes of each block that grows from `seeds` or a principal component."""
    n_cells, genes = sample.shape[0], _select_genes(sample, is_measured)
    if sample.margins.nnz_per_gene[genes].sum() <= _MIN_GROWTH_DENSITY * n_cells * len(genes):
        return
    detected = (sample.take_dense(np.arange(n_cells), genes) > 0).astype(np.float32)
    residuals = compute_pearson_residuals(detected)
    scores = (residuals @ compute_principal_axes(residuals, _N_COMPONENTS)).T
    scores, size = np.vstack([scores, -scores]), max(_MIN_CELLS, n_cells // 25)
    extremes = scores >= np.partition(scores, -size, axis=1)[:, [-size]]
    halves = scores > np.median(scores, axis=1, keepdims=True)
    groups = _grow_groups(detected, np.vstack([seeds, extremes, halves]))
    for observed, expected in zip(*_count_detections(detected, groups), strict=True):
        yield genes[find_join_zeros(observed, expected)]


def _count_detections(detected: Floats, groups: Mask) -> tuple[Floats, Floats]:
    """Return groups x genes: the observed and the expected detections."""
    observed = groups.astype(np.float32) @ detected
    fractions = groups.mean(axis=1, keepdims=True)
    return observed, _estimate_detections(observed, detected.sum(axis=0), fractions)


def _grow_groups(detected: Floats, groups: Mask) -> Mask:
    """Alternate between each group's depleted genes and the cells that lack those genes.

    Selecting cells for their zeros creates exact zeros, so a group is kept only if it is well
    separated: few other cells are near zero in its genes.
    """
    depths = detected.sum(axis=1)
    for cell_ratio in _GROWTH_RATIOS:
        observed, expected = _count_detections(detected, groups)
        is_depleted = observed <= _NEAR_ZERO_GENE_RATIO * expected
        is_depleted &= expected >= _INFORMATIVE_DETECTIONS
        is_viable = is_depleted.sum(axis=1) >= _MIN_GENES
        rates = (expected * is_depleted).sum(axis=1)[is_viable] / (groups[is_viable] @ depths)
        cell_observed = is_depleted[is_viable].astype(np.float32) @ detected.T
        ratios = cell_observed / (np.outer(rates, depths) + 1e-30)
        groups = ratios <= cell_ratio
    groups &= np.outer(rates, depths) >= _INFORMATIVE_DETECTIONS
    n_near_zero = ((ratios > _GROWTH_RATIOS[-1]) & (ratios <= _NEAR_ZERO_CELL_RATIO)).sum(axis=1)
    sizes = groups.sum(axis=1)
    is_kept = (n_near_zero <= _MAX_NEAR_ZERO_CELLS * sizes) & (sizes >= _MIN_CELLS)
    return groups[is_kept]


def _find_lacking_cells(counts: Counts, genes: Integers) -> Mask:
    """Return the cells with no count in `genes`, but for the shallowest, which may be by chance."""
    gene_totals = counts.compute_weighted_totals(
        np.isin(np.arange(counts.shape[1]), genes).astype(float)
    )
    is_lacking = (gene_totals == 0) & (counts.cell_totals > 0)
    if not is_lacking.any():
        return is_lacking
    fraction = gene_totals.sum() / counts.cell_totals[gene_totals > 0].sum()
    min_depth = min(_CONCLUSIVE_DETECTIONS / fraction, np.median(counts.cell_totals[is_lacking]))
    return is_lacking & (counts.cell_totals >= min_depth)


def _compare_sides(counts: Counts, is_inside: Mask) -> tuple[Floats, Floats]:
    """Return each gene's observed and expected detections in a group."""
    observed = _count_group_detections(counts, 1 - is_inside)[0]
    fraction = is_inside[counts.cell_totals > 0].mean()
    return observed, _estimate_detections(observed, counts.margins.nnz_per_gene, fraction)


def _confirm_block(
    counts: Counts, cells: Integers, is_inside: Mask, is_measured: Mask, min_zero_ratio: float
) -> Mask:
    """Return the unmeasured genes of the study that contains a group. There may be none."""
    observed, expected = _compare_sides(counts, is_inside)
    is_zero = find_join_zeros(observed, expected * is_measured, min_zero_ratio)
    if not is_zero.any():
        return is_zero
    is_inside = _find_lacking_cells(counts, np.flatnonzero(is_zero))
    observed, expected = _compare_sides(counts, is_inside)
    is_absent = extend_join_zeros(is_zero, observed, expected * is_measured)
    absent_total = counts.gene_totals[is_absent].sum()
    if absent_total <= _MIN_COUNT_FRACTION * counts.cell_totals[~is_inside].sum():
        return np.zeros_like(is_absent)
    sample = counts.take_dense(cells, _select_genes(counts, is_measured))
    return is_absent & _are_studies(counts, is_inside, is_absent, sample, cells)


def _are_studies(
    counts: Counts, is_inside: Mask, is_absent: Mask, sample: Floats, cells: Integers
) -> bool:
    """Test whether the cells on the two sides of a block resemble two studies of real cells.

    All cells outside must have a similar fraction of their counts in the absent genes. The two
    sides must have similar profiles, and each must vary in the genes that both have. Simulated
    topics with exclusive genes fail one of these.
    """
    absent_totals = counts.compute_weighted_totals(is_absent.astype(float))
    is_outside = absent_totals > 0
    low, median = np.quantile(
        absent_totals[is_outside] / counts.cell_totals[is_outside], [0.05, 0.5]
    )
    if low < _MIN_LOW_QUANTILE_RATIO * median:
        return False
    totals = counts.compute_group_totals(is_inside + 2 * is_outside, 3)[:, 1:]
    if totals.all(axis=1).sum() < _MIN_GENES:
        return bool(is_absent.sum() >= _MIN_DISJOINT_GENES)
    if (totals / totals.sum(axis=0)).min(axis=1).sum() < _MIN_PROFILE_OVERLAP:
        return False
    sides = sample[is_inside[cells]], sample[is_outside[cells]]
    is_shared = sides[0].any(axis=0) & sides[1].any(axis=0)
    return int(is_shared.sum()) >= _MIN_GENES and all(
        _has_structure(x[:, is_shared]) for x in sides
    )


def _has_structure(matrix: Floats) -> bool:
    """Test whether the genes correlate more than independent noise would."""
    residuals = compute_pearson_residuals(matrix)
    for axis in (1, 0):
        residuals /= np.sqrt(np.square(residuals).mean(axis=axis, keepdims=True)) + 1e-30
    eigenvalue = np.square(residuals @ compute_principal_axes(residuals, 4)[:, 0]).sum()
    return bool(eigenvalue > _STRUCTURE_EIGENVALUE_RATIO * np.sqrt(matrix.shape).sum() ** 2)
