"""Calibrated inference when each cell is in one topic. Time is then linear in their number."""

import numpy as np
from scipy import sparse

from ..matrix.csr import CsrArrays
from ..types import Floats, Integers
from .design import BaseDesign
from .dispersion import ResidualMoments
from .rate_statistics import RateStatistics, pack_records, pool_other_topics, scale_prior


class GroupDesign(BaseDesign):
    """The counterpart of `LoadingsDesign`, whose topics x topics sums are diagonal here."""

    def __init__(self, topics: Integers, size_factors: Floats, codes: Integers) -> None:
        """`codes` are the cells' groups. Cells of groups that are not in `topics` are excluded."""
        size_factors = size_factors * np.isin(codes, topics)
        codes = np.searchsorted(topics[:-1], codes)
        super().__init__(1, topics, size_factors, np.zeros(len(size_factors), np.intp))

        def sum_by_group(values: Floats) -> Floats:
            return np.bincount(codes, values, self.rank).astype(float)

        self.codes, self.exposure[0, 0] = codes, sum_by_group(size_factors)
        cell_df = self.is_used * (1 - size_factors / np.maximum(self.exposure[0, 0], 1e-300)[codes])
        squares = self.weights * size_factors**2
        self.depth, self.gram = sum_by_group(size_factors**2), sum_by_group(squares)
        self.residual_gram = sum_by_group(cell_df * squares)
        self.residual_exposure[0, 0] = sum_by_group(cell_df * self.weights * size_factors)
        self.df[0] = cell_df.sum()
        self.topic_df[0] = self.residual_gram**2 / (sum_by_group(cell_df * squares**2) + 1e-300)

    def _sum_by_group(self, rows: CsrArrays, values: Floats) -> Floats:
        """Sum `values`, one per non-zero of `rows`, into genes x groups."""
        shape = len(rows.indptr) - 1, self.rank
        entries = values.astype(float), self.codes[rows.indices], rows.indptr
        return sparse.csr_array(entries, shape).toarray()

    def estimate_rates(
        self, rows: CsrArrays, null_rates: Floats, pseudocount: float
    ) -> tuple[Floats, RateStatistics]:
        """Return the maximum-likelihood rates, and their statistics in closed form."""
        exposures, null_rates = self.exposure[0, 0] + 1, null_rates[:, None]
        totals = self._sum_by_group(rows, rows.data) + pseudocount
        rates, weighted = totals / exposures, self.weights[rows.indices] * rows.data
        squares = np.add.reduceat(weighted * rows.data, rows.indptr[:-1])
        products = self._sum_by_group(rows, weighted * self.size_factors[rows.indices])
        residuals = ResidualMoments.from_sums(
            squares + (rates * (rates * self.gram - 2 * products)).sum(axis=1),
            rates @ self.residual_exposure[0, 0],
            rates**2 * self.residual_gram,
            self.topic_df,
            self.df,
        )
        null_totals = null_rates[:, 0] * exposures.sum()
        null_means = null_rates[:, 0] * (self.depth.sum() / self.batch_totals[0])
        fraction = scale_prior(residuals, null_totals, null_means, self.rank)
        modes = (rates + fraction * null_rates) / (1 + fraction)
        counts = modes * exposures * (1 + fraction)
        means = modes * self.depth / (self.exposure[0, 0] + 1e-300)
        topics = pack_records(
            rate=modes / null_rates,
            variance=1 / counts,
            counts=counts,
            mean=means,
            topic_mean=means,
            detected=self._sum_by_group(rows, np.minimum(rows.data, 1)) / totals,
            correlation=np.zeros(counts.shape),
        )
        return rates, pool_other_topics(topics, np.ones(counts.shape), residuals)
