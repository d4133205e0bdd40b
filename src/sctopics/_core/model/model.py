"""Everything that defines a fit's loss, apart from the counts and the two factors."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..types import Floats, Integers, Mask
from .offsets import Offset
from .penalties import PENALTY_TYPES, Penalty, PenaltyParameters

#: Single precision sums this many genes at a time; the partial sums are added in double precision.
_GENES_PER_PARTIAL_SUM = 1024


class DirichletPriors(NamedTuple):
    """The priors of latent Dirichlet allocation."""

    #: One per topic, for the cells' proportions.
    alpha: Floats
    #: One per gene, for the topics' gene probabilities.
    eta: Floats
    #: Empty until fitted: each topic's sum of posterior parameters. The factors are their means.
    topic_totals: Floats = np.empty(0)


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """The Poisson loss with an offset, gene weights and penalties. By default it has none."""

    offset: Offset | None = None
    #: Multiplies each gene's terms of the loss.
    gene_weights: Floats | None = None
    penalties: tuple[Penalty, ...] = field(
        default_factory=lambda: tuple(penalty_type() for penalty_type in PENALTY_TYPES)
    )
    #: The rows that may change, or None for all.
    free_cells: Mask | None = None
    free_genes: Mask | None = None
    #: The factors of the first topics, if those are fixed. Columns sum to 1.
    fixed_factors: Floats | None = None
    #: If set, the fit is a variational posterior under these priors.
    dirichlet_priors: DirichletPriors | None = None

    @cached_property
    def hyperparameters(self) -> dict[str, Any]:
        """By name, all values that a fit may estimate and a solver keeps constant."""
        values = {
            "batch_factors": None if self.offset is None else self.offset.factors,
            "gene_weights": self.gene_weights,
        }
        return values | {
            name: value for penalty in self.penalties for name, value in vars(penalty).items()
        }

    def with_hyperparameters(self, values: Mapping[str, Any]) -> Model:
        """Return the model with the `hyperparameters` that `values` names. Ignore other keys."""
        offset = self.offset
        if offset is not None and "batch_factors" in values:
            offset = replace(offset, factors=values["batch_factors"])
        penalties: list[Any] = list(self.penalties)
        for index, penalty in enumerate(penalties):
            changes = {name: values[name] for name in vars(penalty) if name in values}
            penalties[index] = replace(penalty, **changes)
        gene_weights = values.get("gene_weights", self.gene_weights)
        return replace(self, offset=offset, gene_weights=gene_weights, penalties=tuple(penalties))

    def take(self, cells: Any = slice(None), genes: Any = slice(None)) -> Model:
        """Restrict the model to these cells and genes."""

        def take_rows(values: Any, rows: Any) -> Any:
            return None if values is None else values[rows]

        priors, rows_by_axis = self.dirichlet_priors, {"cells": cells, "genes": genes}
        return Model(
            offset=self.offset and self.offset.take(cells, genes),
            gene_weights=take_rows(self.gene_weights, genes),
            penalties=tuple(penalty.take(rows_by_axis[penalty.axis]) for penalty in self.penalties),
            free_cells=take_rows(self.free_cells, cells),
            free_genes=take_rows(self.free_genes, genes),
            fixed_factors=take_rows(self.fixed_factors, genes),
            dirichlet_priors=priors and priors._replace(eta=priors.eta[genes]),
        )

    @property
    def n_fixed_topics(self) -> int:
        """The number of leading topics whose factors are fixed."""
        return 0 if self.fixed_factors is None else self.fixed_factors.shape[1]

    @property
    def n_protected_topics(self) -> int:
        """The number of leading topics, fixed or seeded by a gene set, that are never pruned."""
        guides = self.hyperparameters["guides"]
        return max(self.n_fixed_topics, 0 if guides is None else guides.shape[1])

    @property
    def n_levels(self) -> int:
        """The number of levels of the offset, or 1."""
        return 1 if self.offset is None else self.offset.n_levels

    def get_level_codes(self, n_cells: int) -> Integers:
        """Return each cell's level, as int32."""
        return (np.zeros(n_cells) if self.offset is None else self.offset.codes).astype(np.int32)

    @cached_property
    def float32_weights(self) -> Floats:
        """`gene_weights` as the back ends take them: empty if all are 1."""
        return np.array([] if self.gene_weights is None else self.gene_weights, np.float32)

    @cached_property
    def rate_multipliers(self) -> Floats | None:
        """Genes x levels: the coefficients of the rates in the loss, or None if all are 1."""
        weights = None if self.gene_weights is None else self.float32_weights[:, None]
        if self.offset is None:
            return weights
        return np.multiply(
            self.offset.factors, 1 if weights is None else weights, dtype=np.float32, order="C"
        )

    def compute_cell_linear_terms(self, factors: Floats) -> Floats:
        """Return levels x topics: the coefficients of a cell's loadings in its expected total."""
        if (multipliers := self.rate_multipliers) is None:
            return np.ones((1, len(factors))) @ factors
        starts = range(0, len(factors), _GENES_PER_PARTIAL_SUM)
        chunks = (slice(start, start + _GENES_PER_PARTIAL_SUM) for start in starts)
        partial_sums = [multipliers[chunk].T @ factors[chunk] for chunk in chunks]
        return np.sum(partial_sums, axis=0, dtype=np.float64)

    def compute_penalty_parameters(
        self, axis: str, factors: Floats, previous: tuple[PenaltyParameters, ...] = ()
    ) -> tuple[PenaltyParameters, ...]:
        """Return the parameters of the active penalties on `axis`, "cells" or "genes"."""
        active = (item for item in self.penalties if item.axis == axis and item.is_active)
        return tuple(
            penalty.compute_parameters(
                factors, self.float32_weights, previous[index] if previous else None
            )
            for index, penalty in enumerate(active)
        )
