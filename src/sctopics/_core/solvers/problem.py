"""The counts together with a model, and the sums that all iterations share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..backends import get_backend
from ..backends.protocol import Backend
from ..matrix.counts import Counts
from ..matrix.packing import SortedRows
from ..model.model import Model
from ..types import Floats, Integers


@dataclass(frozen=True, eq=False)
class Problem:
    """The loss of `model` on `counts`."""

    counts: Counts
    model: Model = field(default_factory=Model)

    def with_hyperparameters(self, values: Mapping[str, Any]) -> Problem:
        """Apply `Model.with_hyperparameters`, and keep the cached sums that remain valid."""
        problem = Problem(self.counts, self.model.with_hyperparameters(values))
        valid = {"level_totals", "gene_rows"}
        if problem.model.gene_weights is self.model.gene_weights:
            valid.add("cell_totals")
        vars(problem).update({name: vars(self)[name] for name in valid & vars(self).keys()})
        return problem

    def take_cells(self, cells: Integers | None) -> Problem:
        """Return the problem of these cells, or of all, with its counts in this process."""
        if cells is not None:
            return Problem(self.counts.take(cells), self.model.take(cells))
        return self if self.counts.is_local else Problem(self.counts.take(), self.model)

    @cached_property
    def backend(self) -> Backend:
        """The back end that holds the counts."""
        return get_backend(self.counts)

    @cached_property
    def offset_corrected(self) -> Problem:
        """The problem of the counts divided by the offset's multipliers, with the same weights."""
        if (offset := self.model.offset) is None:
            return Problem(self.counts, self.model)
        counts = self.counts.divide_by_group_factors(offset.factors, offset.codes)
        return Problem(counts, Model(gene_weights=self.model.gene_weights))

    @cached_property
    def level_totals(self) -> Floats:
        """Genes x levels of the offset: the sums of the counts."""
        if (offset := self.model.offset) is None:
            return self.counts.gene_totals[:, None]
        return self.counts.compute_group_totals(offset.codes, offset.n_levels).astype(
            np.float32, order="C"
        )

    @cached_property
    def cell_totals(self) -> Floats:
        """Each cell's weighted sum of counts."""
        weights = self.model.gene_weights
        return (
            self.counts.cell_totals
            if weights is None
            else self.counts.compute_weighted_totals(weights)
        )

    @cached_property
    def loss_constant(self) -> float:
        """The half-deviance minus the row solver's divergence and the expected total."""
        if (multipliers := self.model.rate_multipliers) is None:
            return -self.counts.total
        log_multipliers = np.log(np.maximum(multipliers, np.float32(1e-30)))
        by_gene = self.counts.gene_totals + np.vecdot(self.level_totals, log_multipliers)
        weights = self.model.float32_weights
        return -float(by_gene @ weights if len(weights) else by_gene.sum())

    @cached_property
    def updated_genes(self) -> Integers:
        """The indices of the genes that are free and have counts."""
        is_free, has_counts = self.model.free_genes, self.counts.gene_totals > 0
        is_updated = has_counts if is_free is None else has_counts & is_free
        return np.flatnonzero(is_updated).astype(np.int32)

    @cached_property
    def gene_rows(self) -> SortedRows | None:
        """The counts of `updated_genes`, if a single block holds all cells."""
        if not self.counts.is_single_local_block:
            return None
        rows, is_free = next(self.counts.iterate_packed_blocks()).by_gene, self.model.free_genes
        return rows if is_free is None else rows.select_rows(is_free)
