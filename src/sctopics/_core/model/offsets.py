"""Offsets: per-gene multipliers of the rates that depend on a cell's level, such as its batch.

The maximum-likelihood multiplier is the ratio of a gene's observed to its expected counts in a
level. Unconstrained, it could suppress a topic's markers in one level and reuse the topic for other
cells. So the median multiplier of a topic's markers is bounded, and any excess is attributed to
that topic's abundance in the level.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..matrix.counts import Counts, build_indicator_matrix
from ..types import Floats, Integers
from .markers import compute_marker_scores

#: The weight, in counts, of each multiplier's Gamma prior, whose mode is 1.
PRIOR_COUNTS = 10.0
# The bounds were chosen on simulated batches and on tumour, worm and blood data. With tighter ones
# batch effects enter the proportions; with looser ones topics diverge from their markers.
_N_MARKERS = 15
#: The markers' median multiplier may differ from 1 by this many standard errors, or this factor.
_MAX_MEDIAN_ERRORS, _MIN_MEDIAN_BOUND = 3.5, 1.15
#: In a small level, each marker's log multiplier is within this many standard deviations of 0.
_MAX_MARKER_DEVIATIONS = 2
#: The standard deviation is estimated from this many abundant genes.
_N_ABUNDANT_GENES = 500
_N_ABUNDANCE_UPDATES = 6
_MAD_TO_STANDARD_DEVIATION = 1.48


def compute_shrunk_ratio(
    observed: Floats, expected: Floats, prior_counts: Floats | float = PRIOR_COUNTS
) -> Floats:
    """Return the posterior mode of the multipliers, given the counts expected without them."""
    return (observed + prior_counts) / (expected + prior_counts)


@dataclass(frozen=True, eq=False)
class Offset:
    """Multiplies the rate of cell c and gene g by ``factors[g, codes[c]]``.

    Each level has free multipliers. A subclass constrains them by overriding `initialize` and
    `estimate`; the solvers and back ends read only `codes` and `factors`.
    """

    #: Each cell's level.
    codes: Integers
    #: Genes x levels.
    factors: Floats

    @classmethod
    def from_codes(cls, codes: Integers, n_genes: int) -> Self:
        """Return the offset whose multipliers are all 1."""
        return cls(codes.astype(np.int32), np.broadcast_to(1.0, (n_genes, int(codes.max()) + 1)))

    @property
    def n_levels(self) -> int:
        """The number of levels."""
        return self.factors.shape[1]

    def take(self, cells: Any = slice(None), genes: Any = slice(None)) -> Self:
        """Restrict the offset to these cells and genes."""
        return replace(self, codes=self.codes[cells], factors=self.factors[genes])

    def sum_by_level(self, values: Floats) -> Floats:
        """Sum `values`, which has a row for each cell, over the cells of each level."""
        return build_indicator_matrix(self.codes, self.n_levels) @ values

    def initialize(self, counts: Counts) -> Self:
        """Estimate the multipliers, assuming equal topic proportions in all levels."""
        observed = counts.compute_group_totals(self.codes, self.n_levels)
        level_fractions = observed.sum(axis=0) / observed.sum()
        expected = np.outer(level_fractions, observed.sum(axis=1)).T
        factors = compute_shrunk_ratio(observed, expected).astype(np.float32, order="C")
        return replace(self, factors=factors)

    def estimate(self, counts: Counts, observed: Floats, loadings: Floats, factors: Floats) -> Self:
        """Estimate the multipliers, given the genes x levels counts `observed` and both factors."""
        exposures = self.sum_by_level(loadings)
        scores = compute_marker_scores(factors, exposures.sum(axis=0, keepdims=True))
        n_markers = min(_N_MARKERS, max(1, len(scores) // (4 * scores.shape[1])))
        markers = np.argpartition(-scores, n_markers - 1, axis=0)[:n_markers]
        factors, exposures = factors.astype(np.float32), exposures.astype(np.float32)

        def compute_log_ratios(genes: Integers, prior_counts: float) -> Floats:
            expected = factors[genes] @ exposures.T
            return np.log(compute_shrunk_ratio(observed[genes], expected, prior_counts))

        abundant_genes = np.argsort(-counts.gene_totals)[:_N_ABUNDANT_GENES]
        log_ratios = compute_log_ratios(abundant_genes, PRIOR_COUNTS)
        absolute_deviations = np.abs(log_ratios - np.median(log_ratios, axis=0))
        deviations = _MAD_TO_STANDARD_DEVIATION * np.median(absolute_deviations, axis=0)
        max_shift = _MAX_MEDIAN_ERRORS * deviations / np.sqrt(n_markers)
        max_shift = np.maximum(max_shift, np.log(_MIN_MEDIAN_BOUND))
        for _ in range(_N_ABUNDANCE_UPDATES):
            shift = np.median(compute_log_ratios(markers, 3), axis=0)
            excess = np.exp(shift - shift.clip(-max_shift, max_shift))
            exposures = exposures * excess.T.astype(np.float32)
        multipliers = compute_shrunk_ratio(observed, factors @ exposures.T)
        # A level with a large fraction of the counts dominates `factors`, so its bounds are wider.
        strength = np.maximum(1 - 2.5 * self.sum_by_level(counts.cell_totals) / counts.total, 0.1)
        bound = np.exp(_MAX_MARKER_DEVIATIONS * deviations.clip(0.1, 3) / strength)
        multipliers[markers] = multipliers[markers].clip(1 / bound, bound)
        return replace(self, factors=multipliers)
