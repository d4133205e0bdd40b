"""Both factors inside the alternating solver, and their conversion from and to a factorization."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..backends.protocol import MIN_FRACTION, FactorState
from ..model.factorization import Factorization
from ..model.penalties import PenaltyParameters
from ..types import Floats, Mask
from .block_updates import CellBlock, change_block_basis, reset_block_extrapolation
from .problem import Problem


@dataclass(frozen=True, eq=False)
class SolverState:
    """The loadings, block by block, and the factors."""

    problem: Problem
    cells: Sequence[CellBlock]
    genes: FactorState
    #: Levels x topics: the sums of the extrapolated loadings.
    loading_sums: Floats
    #: Levels x topics: `Model.compute_cell_linear_terms` of the extrapolated factors.
    factor_sums: Floats
    gene_penalties: tuple[PenaltyParameters, ...]

    @classmethod
    def from_values(cls, problem: Problem, loadings: Floats, factors: Floats) -> SolverState:
        """Start from these values, raised to the lower bound so that no count has a rate of 0."""
        counts, model, create_state = problem.counts, problem.model, problem.backend.create_state
        loadings = _apply_lower_bound(loadings, factors, counts.cell_totals, model.free_cells)
        bounded = _apply_lower_bound(factors, loadings, counts.gene_totals, model.free_genes)
        bounded[:, : model.n_fixed_topics] = factors[:, : model.n_fixed_topics]
        codes, is_free = model.get_level_codes(len(loadings)), model.free_cells
        cells = [
            CellBlock(
                create_state(loadings[span]), problem.cell_totals[span], codes[span],
                None if is_free is None else is_free[span],
            )
            for span in counts.block_slices
        ]  # fmt: skip
        genes, sums = create_state(bounded), np.empty((model.n_levels, factors.shape[1]))
        penalties = model.compute_penalty_parameters("genes", genes.values)
        return cls(problem, cells, genes, sums, sums, penalties).reset_extrapolation()

    @classmethod
    def from_factorization(cls, problem: Problem, factorization: Factorization) -> SolverState:
        """Start from factors whose columns sum to 1, rescaled for single precision."""
        scale = _compute_balancing_scale(problem, factorization.rank)
        factors = factorization.factors * scale
        if (fixed_factors := problem.model.fixed_factors) is not None:
            factors[:, : fixed_factors.shape[1]] = fixed_factors * scale
        return cls.from_values(problem, factorization.loadings / scale, factors)

    @property
    def rank(self) -> int:
        """The number of topics."""
        return self.factor_sums.shape[1]

    def get_values(self) -> tuple[Floats, Floats]:
        """Return the extrapolated loadings and factors, whose loss an iteration evaluates."""
        blocks = [block.state.values for block in self.problem.counts.gather_states(self.cells)]
        return np.concatenate(blocks, dtype=np.float64), self.genes.values.astype(float)

    def to_factorization(self) -> Factorization:
        """Return `get_values`, scaled so that the columns of the factors sum to 1."""
        loadings, factors = self.get_values()
        scales = np.maximum(np.ones(len(factors)) @ factors, 1e-300)
        loadings *= scales
        factors /= scales
        return Factorization(loadings, factors, self.problem.model.offset)

    def compute_factor_scale_ratios(self) -> Floats:
        """Return the column sums of the factors over those at `from_factorization`."""
        scale = _compute_balancing_scale(self.problem, self.rank)
        return self.genes.values.sum(axis=0, dtype=np.float64) / scale

    def reset_extrapolation(self) -> SolverState:
        """Return the state at the last step, without its extrapolation."""
        cells, loading_sums = self.problem.counts.map_reduce_blocks(
            reset_block_extrapolation, self.cells, len(self.loading_sums), view="cells"
        )
        genes = self.genes.reset_extrapolation()
        return replace(self, cells=cells, genes=genes, loading_sums=loading_sums).with_factor_sums()

    def change_basis(self, matrix: Floats) -> SolverState:
        """Multiply the loadings by `matrix` and the factors by its inverse transpose."""
        backend, n_levels = self.problem.backend, len(self.loading_sums)
        cells, loading_sums = self.problem.counts.map_reduce_blocks(
            change_block_basis, self.cells, backend, matrix, n_levels, view="cells"
        )
        genes, column_sums = backend.change_basis(self.genes, np.linalg.inv(matrix).T)
        state = replace(
            self, cells=cells, genes=genes, loading_sums=loading_sums, factor_sums=column_sums[None]
        )
        return state if self.problem.model.rate_multipliers is None else state.with_factor_sums()

    def with_factor_sums(self) -> SolverState:
        """Return the state with `factor_sums` recomputed."""
        factor_sums = self.problem.model.compute_cell_linear_terms(self.genes.values)
        return replace(self, factor_sums=factor_sums)


def _compute_balancing_scale(problem: Problem, rank: int) -> float:
    """Return the column sum of the factors at which it equals that of an average loading."""
    return np.sqrt(problem.counts.total / rank)


def _apply_lower_bound(
    values: Floats, other_factor: Floats, totals: Floats, is_free: Mask | None
) -> Floats:
    """Raise the free rows to `MIN_FRACTION` of their `totals`, and zero those without counts."""
    column_sums = np.maximum(np.ones(len(other_factor)) @ other_factor, 1e-10)
    bounded = totals[:, None] @ (MIN_FRACTION / column_sums[None])
    np.maximum(bounded, values, out=bounded)
    bounded[np.flatnonzero(totals == 0)] = 0
    return bounded if is_free is None else np.where(is_free[:, None], bounded, values)
