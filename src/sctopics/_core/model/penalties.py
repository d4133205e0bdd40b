"""Penalties on the rows of the loadings or of the factors.

Each depends only on the ratios within a row w, so the solvers may rescale rows freely. A penalty's
field names are the keys under which checkpoints and fits store it.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np

from ..types import Floats, Integers

#: The values of `PenaltyParameters.kind`.
SPARSITY, PSEUDOCOUNTS = range(2)
#: The sparsity penalty is flat far below this proportion, so that it is finite at 0.
SMALL_PROPORTION = 0.01
#: Updates of `PseudocountPenalty`'s scales when a solver starts. Each iteration makes one more.
_N_INITIAL_SCALE_UPDATES = 6


class PenaltyParameters(NamedTuple):
    """A penalty as a back end evaluates it, for one rank and one iteration. Arrays are float32."""

    kind: int
    #: The parameters that all rows share.
    constants: Floats
    #: Rows x topics, or empty.
    row_parameters: Floats = np.empty((0, 0), np.float32)


class Penalty(Protocol):
    """A dataclass whose defaults are the inactive penalty."""

    axis: ClassVar[Literal["cells", "genes"]]

    @property
    def is_active(self) -> bool:
        """Whether the penalty changes the loss."""

    def take(self, rows: Any) -> Self:
        """Restrict the penalty to these rows of its axis."""

    def compute_parameters(
        self, factors: Floats, gene_weights: Floats, previous: PenaltyParameters | None
    ) -> PenaltyParameters:
        """Return the parameters at `factors`, given those of the `previous` iteration."""


@dataclass(frozen=True, eq=False)
class SparsityPenalty:
    """``sparsity * sum(log(1 + p / SMALL_PROPORTION))``, for a cell's topic proportions p."""

    axis: ClassVar[Literal["cells", "genes"]] = "cells"
    sparsity: float = 0.0

    @property
    def is_active(self) -> bool:
        """Whether `sparsity` is non-zero."""
        return bool(self.sparsity)

    def take(self, rows: Any) -> Self:
        """Return the penalty, which has no parameter per cell."""
        return self

    def compute_parameters(self, *_: Any) -> PenaltyParameters:
        """Return `sparsity` as the only constant."""
        return PenaltyParameters(SPARSITY, np.array([self.sparsity], np.float32))


@dataclass(frozen=True, eq=False)
class PseudocountPenalty:
    """``-sum(a * log(q * sum(a) / a))``, for a gene's pseudocounts a and ``q = s * w / (s @ w)``.

    It shrinks a gene's rates towards the ratios of a. The topic scales s minimise it.
    """

    axis: ClassVar[Literal["cells", "genes"]] = "genes"
    #: The pseudocount of every gene in every topic.
    shrinkage: float = 0.0
    #: Genes x seeded topics, which come first: additional pseudocounts on each topic's gene set.
    guides: Floats | None = None
    #: The index of each seeded topic's gene set, or -1 if the topic has diverged from it.
    guide_ids: Integers | None = None

    @property
    def is_active(self) -> bool:
        """Whether there are any pseudocounts."""
        return bool(self.shrinkage) or self.guides is not None

    def take(self, rows: Any) -> Self:
        """Restrict `guides` to these genes."""
        return self if self.guides is None else replace(self, guides=self.guides[rows])

    def compute_parameters(
        self, factors: Floats, gene_weights: Floats, previous: PenaltyParameters | None
    ) -> PenaltyParameters:
        """Return s and a, after a fixed-point update of s."""
        if previous is None:
            pseudocounts = np.full(factors.shape, self.shrinkage, np.float32)
            if self.guides is not None:
                pseudocounts[:, : self.guides.shape[1]] += self.guides
            pseudocounts *= factors[:, -1:] > 0
            scales = (1 / factors.sum(axis=0).clip(1e-30)).astype(np.float32)
        else:
            _, scales, pseudocounts = previous
        weights = gene_weights if len(gene_weights) else np.ones(len(factors), np.float32)
        gene_sums = pseudocounts @ np.ones(len(scales), np.float32)
        topic_sums = weights @ pseudocounts + 1e-10
        for _ in range(_N_INITIAL_SCALE_UPDATES if previous is None else 1):
            ratios = gene_sums / (factors @ scales + 1e-30)
            scales = (topic_sums / ((weights * ratios) @ factors + 1e-10)).astype(np.float32)
        return PenaltyParameters(PSEUDOCOUNTS, scales, pseudocounts)


#: A model has one penalty of each type.
PENALTY_TYPES: tuple[type[Penalty], ...] = (SparsityPenalty, PseudocountPenalty)
