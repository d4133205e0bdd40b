"""Sufficient statistics of the cells' topic proportions in each sample."""

from typing import NamedTuple, Self

import numpy as np

from ..matrix.counts import build_indicator_matrix
from ..types import Floats, Integers, Mask

# Noise gives every sample a small proportion of every topic, spread over all its cells. In sections
# of eight tumours, a patient-specific topic had a mean under 6% in the other patients, typically at
# under a tenth of its overall intensity. Both thresholds were set by inspection of those values.
_MIN_MEAN_PROPORTION = 0.05
_MIN_RELATIVE_INTENSITY = 0.2


class SampleSummary(NamedTuple):
    """Sums over each sample's cells. All fields but `n_cells` are samples x topics."""

    n_cells: Integers
    sums: Floats
    sums_of_squares: Floats
    #: Whether the sample has more of the topic than estimation noise explains.
    is_present: Mask

    @classmethod
    def from_cells(cls, proportions: Floats, sample_codes: Integers) -> Self:
        """Summarise the samples 0, 1 and so on, of which none may be empty.

        A topic's intensity is sum(p^2) / sum(p) over the cells' proportions p. It is high for a
        rare cell type, and low for noise.
        """
        n_cells = np.bincount(sample_codes)
        indicators = build_indicator_matrix(sample_codes, len(n_cells))
        sums, squares = indicators @ proportions, indicators @ proportions**2
        overall_intensity = squares.sum(axis=0) / np.maximum(sums.sum(axis=0), 1e-300)
        is_intense = squares > _MIN_RELATIVE_INTENSITY * overall_intensity * sums
        is_abundant = sums >= _MIN_MEAN_PROPORTION * n_cells[:, None]
        return cls(n_cells, sums, squares, is_intense | is_abundant)

    @property
    def means(self) -> Floats:
        """The mean proportion of each topic in each sample."""
        return self.sums / self.n_cells[:, None]

    @property
    def dispersions(self) -> Floats:
        """Each topic's variance between the cells of a sample, divided by its mean."""
        within_squares = np.maximum(self.sums_of_squares - self.sums * self.means, 0).sum(axis=0)
        return within_squares / np.maximum((self.n_cells - 1) @ self.means, 1e-300)

    def select_samples(self, samples: Integers | Mask) -> Self:
        """Return the rows `samples`."""
        return type(self)._make(field[samples] for field in self)

    def pool_samples(self, replicate_codes: Integers) -> Self:
        """Pool the cells of the samples that have the same code."""
        indicators = build_indicator_matrix(replicate_codes, replicate_codes.max() + 1)
        n_cells, sums, squares, present_counts = (indicators @ field for field in self)
        return type(self)(n_cells.astype(np.intp), sums, squares, present_counts > 0)
