import numpy as np
import pytest
from numpy.testing import assert_allclose

from sctopics._core.backends.protocol import RowUpdateOptions
from sctopics._core.matrix.counts import build_counts
from sctopics._core.solvers.basis_step import BasisStepSolver
from sctopics._core.solvers.iteration import update_factors
from sctopics._core.solvers.problem import Problem
from sctopics._core.solvers.state import SolverState


@pytest.mark.parametrize("rank", [2, 5, 17])
def test_basis_change_preserves_product_and_updates_column_sums(rank):
    rng = np.random.default_rng(rank)
    loadings, factors = rng.uniform(1, 2, (300, rank)), rng.uniform(1, 2, (41, rank))
    problem = Problem(build_counts(1 + rng.poisson(loadings @ factors.T)))
    matrix = np.eye(rank) + rng.normal(0, 0.1 / rank, (rank, rank))
    state = SolverState.from_values(problem, loadings, factors).change_basis(matrix)
    new_loadings, new_factors = state.get_values()
    assert_allclose(new_loadings, loadings @ matrix, rtol=1e-5)
    assert_allclose(new_loadings @ new_factors.T, loadings @ factors.T, rtol=1e-5)
    assert_allclose(state.loading_sums[0], new_loadings.sum(axis=0), rtol=1e-5)
    assert_allclose(state.factor_sums[0], new_factors.sum(axis=0), rtol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_basis_step_unmixes_topics_that_are_too_similar(seed):
    """Pure cells lie outside the simplex of mixed topics, so the step must enlarge it."""
    rng, rank = np.random.default_rng(seed), 3
    factors = rng.dirichlet(np.ones(200), rank).T
    loadings = 5000 * np.eye(rank)[np.arange(300) % rank]
    problem = Problem(build_counts(rng.poisson(loadings @ factors.T)))
    mixed_factors = factors @ (0.85 * np.eye(rank) + 0.05)
    state = SolverState.from_values(problem, loadings + 1e-3, mixed_factors)
    options = RowUpdateOptions(rank, n_sweeps=8, compute_basis_terms=True)
    _, result = update_factors(state, options)
    # The genes' terms are left out, since their update has already unmixed the topics.
    matrix = BasisStepSolver().compute_matrix(
        result.cells.basis_terms,
        np.zeros_like(result.genes.basis_terms),
        state.loading_sums[0],
        state.factor_sums[0],
    )
    new_factors = state.change_basis(matrix).to_factorization().factors
    assert np.abs(new_factors - factors).sum() < 0.95 * np.abs(mixed_factors - factors).sum()
