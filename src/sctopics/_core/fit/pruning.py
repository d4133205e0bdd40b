"""Greedy backward elimination of the topics that the others replace best.

To eliminate topic k, write its gene probabilities as a mixture b of the other topics' plus a
residual r, and add its loadings to those topics in the ratios b. Then regress its loadings on
theirs, and add r to their factors by the coefficients. The rates lose the outer product of the two
residuals, so to second order the cost is half the product of their squared chi-squared norms.
Merging two topics is the special case in which b has one entry. It cannot remove a topic of noise
that is spread over all cells, and would remove a weak program instead.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from ..arrays import normalize_rows
from ..model.factorization import Factorization
from ..model.model import Model
from ..model.penalties import SMALL_PROPORTION
from ..types import Floats
from .options import Estimator

#: The norm of r. "likelihood" scales a gene by its rate in the topic's cells. "distinct" scales it
#: by its rate in all cells, which favours topics with specific genes over gradients in a large
#: population. "merging" only merges pairs, which loses less likelihood where r is mostly noise.
type Criterion = Literal["likelihood", "distinct", "merging"]
CRITERIA: dict[Estimator, Criterion] = {"mle": "likelihood", "robust": "distinct"}

#: The change of the sparsity penalty is estimated from about this many cells.
_N_PENALTY_CELLS = 1000
#: Its multiplier, since a topic of noise gains likelihood in every cell that has it. On labelled
#: blood and worm cells, 2 kept more cell types than 0.
_PENALTY_MULTIPLIER = 2
#: Above this sparsity the counts are far noisier than their weights imply, and a cell may replace
#: the topic by those that it already has. That keeps rare types in noisy simulations, but on UMI
#: counts it loses gradients among T cells.
_NOISY_SPARSITY = 1.5
#: The exact cost of a merge is computed for this many partners, selected by an approximate one.
_N_MERGE_CANDIDATES = 3
#: Adding r keeps at least this fraction of each gene probability, as a Newton step does.
_MIN_FACTOR_RATIO = 0.2


class _Elimination(NamedTuple):
    cost: float
    #: b and the regression coefficients, for all topics, with 0 for the eliminated one.
    mixture: Floats
    coefficients: Floats
    residual: Floats


class _EliminationState:
    """A factorization, with the Gram matrices from which eliminations are computed."""

    def __init__(
        self,
        factorization: Factorization,
        split_half_loadings: Floats | None,
        model: Model,
        criterion: Criterion,
    ) -> None:
        self.factorization, self.split_half_loadings = factorization, split_half_loadings
        self.model, self.criterion = model, criterion
        loadings, self.factors = factorization[0], np.asfortranarray(factorization[1], np.float32)
        self.weights = np.ones(len(self.factors), np.float32)
        if model.gene_weights is not None:
            self.weights = model.float32_weights
        normalized = loadings / np.maximum(loadings @ (self.weights @ self.factors), 1e-30)[:, None]
        self.topic_totals = np.ones(len(loadings)) @ loadings + 1e-30
        self.loading_gram = self.cross_gram = loadings.T @ normalized
        if (other := split_half_loadings) is not None:
            self.cross_gram = (other.T @ normalized + normalized.T @ other) / 2
        self.marginal_metric = self._compute_metric(self.topic_totals)
        weighted_factors = self.factors * self.marginal_metric[:, None]
        self.factor_gram = (self.factors.T @ weighted_factors).astype(float)
        self.sampled_proportions = normalize_rows(
            loadings[:: -(-len(loadings) // _N_PENALTY_CELLS)]
        )

    def _compute_metric(self, mixtures: Floats) -> Floats:
        """Return each gene's weight in the chi-squared norm around these mixtures of the topics."""
        mixtures = mixtures + 1e-30
        mixtures = (mixtures / mixtures.sum(axis=-1, keepdims=True)).astype(np.float32)
        rates = mixtures @ self.factors.T
        return self.weights * (rates @ self.weights)[..., None] / (rates + 1e-12)

    def compute_elimination(self, topic: int) -> _Elimination:
        from scipy.optimize import nnls

        if self.criterion == "merging":
            return self._compute_merge(topic)
        rank, is_distinct = len(self.factor_gram), self.criterion == "distinct"
        is_other, (mixture, coefficients) = np.arange(rank) != topic, np.zeros((2, rank))
        norms = np.sqrt(self.factor_gram.diagonal()[is_other]) + 1e-30
        correlations = self.factor_gram[is_other][:, is_other] / norms / norms[:, None]
        cholesky = np.linalg.cholesky(correlations + 1e-4 * np.eye(rank - 1))
        target = np.linalg.solve(cholesky, self.factor_gram[is_other, topic] / norms)
        mixture[is_other] = nnls(cholesky.T, target, maxiter=30 * rank)[0] / norms
        residual = self.factors[:, topic] - self.factors @ mixture.astype(np.float32)

        transfer = _create_transfer_matrix(topic, mixture)
        gram = transfer.T @ self.loading_gram @ transfer
        gram += np.diag(1e-9 * gram.diagonal() + 1e-30)
        coefficients[is_other] = np.linalg.solve(gram, transfer.T @ self.loading_gram[topic])
        loading_residual = ~is_other - transfer @ coefficients[is_other]
        loading_norm = max(loading_residual @ self.cross_gram @ loading_residual, 0)
        metric = (
            self.marginal_metric if is_distinct else self._compute_metric(self.loading_gram[topic])
        )
        cost = loading_norm * float(residual**2 @ metric) / 2
        if not is_distinct:
            # This cost ignores the bounds at 0, and a merge's ignores that the topics adapt. On
            # real data, their geometric mean was closest to the loss after a refit.
            cost = np.sqrt(cost * self._compute_merge(topic).cost)
        cost += self._estimate_penalty_change(topic, mixture)
        return _Elimination(cost, mixture, coefficients, residual)

    def _compute_merge(self, topic: int) -> _Elimination:
        cross_gram, factor_gram = self.cross_gram, self.factor_gram
        fractions = self.topic_totals[topic] / (self.topic_totals[topic] + self.topic_totals)
        loading_norms = (1 - fractions) ** 2 * cross_gram[topic, topic]
        loading_norms += fractions**2 * cross_gram.diagonal()
        loading_norms -= 2 * fractions * (1 - fractions) * cross_gram[topic]
        loading_norms = np.maximum(loading_norms, 0)
        distances = factor_gram[topic, topic] + factor_gram.diagonal() - 2 * factor_gram[topic]
        order = np.argsort(loading_norms * distances)
        partners = order[order != topic][:_N_MERGE_CANDIDATES]
        residuals = self.factors[:, topic] - self.factors.T[partners]
        metrics = self._compute_metric(self.loading_gram[topic] + self.loading_gram[partners])
        costs = loading_norms[partners] * np.vecdot(residuals * metrics, residuals) / 2
        best = costs.argmin()
        mixture = (np.arange(len(fractions)) == partners[best]).astype(float)
        return _Elimination(costs[best], mixture, fractions * mixture, residuals[best])

    def _estimate_penalty_change(self, topic: int, mixture: Floats) -> float:
        if not (sparsity := self.model.hyperparameters["sparsity"]):
            return 0.0
        removed = self.sampled_proportions[:, [topic]]
        shifted = self.sampled_proportions + SMALL_PROPORTION
        increases = np.log1p(removed * mixture[mixture > 0] / shifted[:, mixture > 0]).sum(axis=1)
        if noise_level := np.clip(2 * (sparsity - _NOISY_SPARSITY), 0, 1):
            # The increases if the cell's other proportions were rescaled instead.
            odds = removed / np.maximum(1 - removed, 1e-6)
            rescaled = np.log1p(odds * (1 - SMALL_PROPORTION / shifted))
            savings = increases - rescaled.sum(axis=1) + rescaled[:, topic]
            increases -= noise_level * np.maximum(savings, 0)
        mean_change = np.mean(increases - np.log1p(removed[:, 0] / SMALL_PROPORTION))
        return _PENALTY_MULTIPLIER * sparsity * mean_change * len(self.factorization.loadings)

    def get_mean_factorization(self) -> Factorization:
        """Return the factorization, with its loadings averaged with any split-half loadings."""
        (loadings, factors, _), other = self.factorization, self.split_half_loadings
        return Factorization(loadings if other is None else (loadings + other) / 2, factors)

    def apply_elimination(self, topic: int, elimination: _Elimination) -> _EliminationState:
        is_kept = np.arange(len(self.topic_totals)) != topic
        coefficients = elimination.coefficients[is_kept].astype(np.float32)
        coefficients[: self.model.n_fixed_topics] = 0
        factors, change = self.factors[:, is_kept], np.outer(coefficients, elimination.residual).T
        factors = np.maximum(factors + change, _MIN_FACTOR_RATIO * factors)
        column_sums = factors.sum(axis=0) + np.float32(1e-30)
        transfer = _create_transfer_matrix(topic, elimination.mixture)
        transfer *= column_sums
        pruned = Factorization(self.factorization.loadings @ transfer, factors / column_sums)
        other = None if self.split_half_loadings is None else self.split_half_loadings @ transfer
        return _EliminationState(pruned, other, self.model, self.criterion)


def _create_transfer_matrix(topic: int, mixture: Floats) -> Floats:
    """Return the matrix that adds the loadings of `topic` to the other topics, by `mixture`."""
    is_kept = np.arange(len(mixture)) != topic
    transfer = np.eye(len(mixture))[:, is_kept]
    transfer[topic] = mixture[is_kept]
    return transfer


def compute_elimination_costs(factorization: Factorization, model: Model) -> Floats:
    """Return the estimated increase of the loss from eliminating each topic."""
    state = _EliminationState(factorization, None, model, "likelihood")
    return np.array([state.compute_elimination(topic).cost for topic in range(factorization.rank)])


def iterate_backward_elimination(
    factorization: Factorization,
    model: Model,
    criterion: Criterion,
    split_half_loadings: Floats | None = None,
) -> Iterator[tuple[Factorization, float]]:
    """Yield the factorization at each lower rank, with the cost of its next elimination.

    Fixed and seeded topics are kept. With `split_half_loadings`, which come from other genes than
    those of `factorization`, only their common variation has a cost, so noise has none.
    """
    state = _EliminationState(factorization, split_half_loadings, model, criterion)
    costs = np.full(factorization.rank, -np.inf)
    costs[: model.n_protected_topics] = np.inf
    while len(costs) > 1 and costs.min() < np.inf:
        # An elimination seldom lowers another's cost, so only the lowest costs are recomputed.
        current: dict[int, _Elimination] = {}
        while (topic := int(costs.argmin())) not in current:
            current[topic] = state.compute_elimination(topic)
            costs[topic] = current[topic].cost
        yield state.get_mean_factorization(), costs[topic]
        state, costs = state.apply_elimination(topic, current[topic]), np.delete(costs, topic)
    yield state.get_mean_factorization(), np.inf


def eliminate_topics(
    factorization: Factorization,
    model: Model,
    rank: int,
    criterion: Criterion,
    split_half_loadings: Floats | None = None,
) -> Factorization:
    """Return the stage of `iterate_backward_elimination` that has `rank` topics."""
    stages = iterate_backward_elimination(factorization, model, criterion, split_half_loadings)
    return next(islice(stages, factorization.rank - rank, None))[0]
