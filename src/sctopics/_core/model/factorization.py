"""The representation of a fit outside the solvers."""

from typing import NamedTuple

import numpy as np

from ..types import Floats, Integers
from .offsets import Offset


class Factorization(NamedTuple):
    """The Poisson rates ``loadings @ factors.T``, multiplied by the factors of `offset`."""

    #: Cells x topics.
    loadings: Floats
    #: Genes x topics.
    factors: Floats
    offset: Offset | None = None

    @property
    def rank(self) -> int:
        """The number of topics."""
        return self.factors.shape[1]

    def take_topics(self, topics: Integers) -> Factorization:
        """Return the factorization with these topics, in this order."""
        return Factorization(self.loadings[:, topics], self.factors[:, topics], self.offset)

    def compute_expected_totals(self) -> Floats:
        """Return each cell's rates, summed over the genes."""
        if self.offset is None:
            return self.loadings @ self.factors.sum(axis=0)
        factor_sums = self.offset.factors.T @ self.factors
        return np.einsum("ck,ck->c", self.loadings, factor_sums[self.offset.codes])

    def scale_to_totals(self, cell_totals: Floats) -> Factorization:
        """Return the factorization with loadings whose expected totals are `cell_totals`."""
        scales = cell_totals / np.maximum(self.compute_expected_totals(), 1e-100)
        return self._replace(loadings=self.loadings * scales[:, None])

    def get_offset_or_identity(self) -> Offset:
        """Return `offset`, or one with a single level whose multipliers are 1."""
        codes, factors = np.zeros(len(self.loadings), np.int32), np.ones((len(self.factors), 1))
        return self.offset or Offset(codes, factors)
