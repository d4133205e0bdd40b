"""Latent Dirichlet allocation by mean-field variational inference (Blei, Ng and Jordan 2003).

A cell's posterior is Dirichlet(alpha + n) and a topic's is Dirichlet(eta + n), where n holds the
expected counts per topic. An iteration is the row solver's E step, with exp(E log) of those
posteriors in place of the two factors. The loss is minus the evidence lower bound.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

import numpy as np
from scipy.special import digamma, gammaln

from ..backends.cpu.dirichlet import Expectations, compute_expectations
from ..backends.cpu.state import PaddedState
from ..backends.cpu.update import compute_expected_topic_counts
from ..matrix.counts import Counts, PackedBlock
from ..model.model import DirichletPriors
from ..types import Floats
from .solver import ROUNDING_ERROR, Solver, SolverOptions

#: An extrapolation keeps this fraction of each value.
_MIN_EXTRAPOLATION_RATIO = 0.5


class VariationalProgress(NamedTuple):
    """A row of the stored progress table: the highest bound after `iteration` iterations."""

    iteration: int
    bound: float
    seconds: float


class _TopicCounts(NamedTuple):
    """Rows x topics n: the last step, and the extrapolation from which the next step starts."""

    stepped: Floats
    extrapolated: Floats
    expectations: Expectations


class _VariationalState(NamedTuple):
    #: For each block, with its cells' totals.
    cells: Sequence[tuple[_TopicCounts, Floats]]
    genes: _TopicCounts


@dataclass(frozen=True)
class _VariationalSums:
    """Sums over blocks: the cells' terms of the bound, and the genes x topics counts."""

    bound: float
    gene_counts: Floats

    def __add__(self, other: _VariationalSums) -> _VariationalSums:
        return _VariationalSums(self.bound + other.bound, self.gene_counts + other.gene_counts)


def extrapolate_counts(
    stepped: Floats, previous: Floats, momentum: Floats | float, totals: Floats
) -> Floats:
    """Extrapolate from `previous` through `stepped`, and scale the rows to sum to `totals`."""
    extrapolated = stepped + momentum * (stepped - previous)
    extrapolated = np.maximum(extrapolated, _MIN_EXTRAPOLATION_RATIO * stepped)
    row_sums = extrapolated @ np.ones(extrapolated.shape[1])
    return extrapolated * (totals / np.maximum(row_sums, 1e-300))[:, None]


def _initialize_block(
    span: slice, topic_counts: Floats, total: None, alpha: Floats
) -> tuple[tuple[_TopicCounts, Floats], None]:
    cells = _TopicCounts(topic_counts, topic_counts, compute_expectations(topic_counts, alpha))
    return (cells, topic_counts.sum(axis=1)), None


def _update_block(
    block: PackedBlock,
    state: tuple[_TopicCounts, Floats],
    total: _VariationalSums | None,
    gene_weights: PaddedState,
    alpha: Floats,
    momentum: float,
) -> tuple[tuple[_TopicCounts, Floats], _VariationalSums]:
    """Evaluate and update the block's cells, and then add their counts to the genes'."""
    previous, totals = state
    stepped, divergence = compute_expected_topic_counts(
        block.by_cell, gene_weights, previous.expectations.weights, compute_divergence=True
    )
    extrapolated = extrapolate_counts(stepped, previous.stepped, momentum, totals)
    cells = _TopicCounts(stepped, extrapolated, compute_expectations(extrapolated, alpha))
    cell_weights = cells.expectations.weights
    gene_counts, _ = compute_expected_topic_counts(block.by_gene, cell_weights, gene_weights)
    sums = _VariationalSums(previous.expectations.bound - divergence, gene_counts)
    return (cells, totals), sums if total is None else total + sums


class VariationalSolver(Solver):
    """Coordinate ascent with Nesterov's momentum, which restarts from 0 when the bound falls."""

    progress_type = VariationalProgress

    def __init__(
        self,
        counts: Counts,
        priors: DirichletPriors,
        cell_counts: Floats,
        gene_counts: Floats,
        options: SolverOptions,
    ) -> None:
        """Start from the cells' and the genes' counts per topic, each up to a factor per row."""
        super().__init__(options)
        self._counts, self._priors, self._start_time = counts, priors, perf_counter()
        (alpha, eta, _), margins, totals = priors, counts.margins, counts.cell_totals
        by_cell = margins.xlogx_sums + gammaln(totals + 1) - margins.log_factorial_sums
        by_cell += gammaln(alpha.sum()) - gammaln(alpha).sum() - gammaln(alpha.sum() + totals)
        self._constant = by_cell.sum() + len(alpha) * (gammaln(eta.sum()) - gammaln(eta).sum())

        cell_counts, gene_counts = np.maximum(cell_counts, 1e-30), np.maximum(gene_counts, 1e-30)
        cell_counts = extrapolate_counts(cell_counts, cell_counts, 0, totals)
        blocks = [cell_counts[span] for span in counts.block_slices]
        cells, _ = counts.map_reduce_blocks(_initialize_block, blocks, alpha, view="cells")
        genes = self._extrapolate_genes(gene_counts, gene_counts, 0)
        self._best_state = self._next_state = _VariationalState(cells, genes)
        self._n_consecutive_accepts = 0

    @property
    def loglik_magnitude(self) -> float:
        """The absolute value of the bound."""
        return max(abs(self.loss), 1)

    def run_iteration(self) -> None:
        """Evaluate and update the next state. If its bound is below the best, backtrack."""
        state, n_accepts = self._next_state, self._n_consecutive_accepts
        momentum, genes = n_accepts / (n_accepts + 3), state.genes
        cells, sums = self._counts.map_reduce_blocks(
            _update_block, state.cells, genes.expectations.weights, self._priors.alpha, momentum,
            view="packed",
        )  # fmt: skip
        loss = -float(self._constant + sums.bound + genes.expectations.bound)
        best_loss = min([loss, *self.losses[-1:]])
        if loss == best_loss:
            self._best_state = state
        # A step without momentum can lower the bound only by rounding.
        if loss <= best_loss + ROUNDING_ERROR * self._counts.total or n_accepts <= 1:
            genes = self._extrapolate_genes(sums.gene_counts, genes.stepped, momentum)
            self._next_state = _VariationalState(cells, genes)
            self._n_consecutive_accepts += 1
        else:
            self._next_state, self._n_consecutive_accepts = self._best_state, 0
        self.losses.append(best_loss)
        seconds = perf_counter() - self._start_time
        self.progress.append(VariationalProgress(len(self.losses), -best_loss, seconds))

    def get_posterior_parameters(self) -> tuple[Floats, Floats]:
        """Return the best state's Dirichlet parameters: cells x topics, and genes x topics."""
        blocks = [
            cells.extrapolated for cells, _ in self._counts.gather_states(self._best_state.cells)
        ]
        gene_parameters = self._best_state.genes.extrapolated + self._priors.eta[:, None]
        return np.concatenate(blocks) + self._priors.alpha, gene_parameters

    def _extrapolate_genes(
        self, stepped: Floats, previous: Floats, momentum: float
    ) -> _TopicCounts:
        eta = self._priors.eta
        extrapolated = extrapolate_counts(stepped, previous, momentum, self._counts.gene_totals)
        topic_totals = np.ones(len(extrapolated)) @ extrapolated + eta.sum()
        weights, bound = compute_expectations(extrapolated, eta[:, None], digamma(topic_totals))
        expectations = Expectations(weights, bound - gammaln(topic_totals).sum())
        return _TopicCounts(stepped, extrapolated, expectations)
