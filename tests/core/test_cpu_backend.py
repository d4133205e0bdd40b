"""Each kernel against the reference solver, a closed form, or SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special

from sctopics._core.backends.cpu.state import PaddedState
from sctopics._core.backends.cpu.update import (
    accumulate,
    compute_expected_topic_counts,
    update_rows,
)
from sctopics._core.backends.protocol import RowLossTerms, RowUpdateOptions
from sctopics._core.matrix.counts import build_counts
from sctopics._core.matrix.csr import slice_csr
from sctopics._core.matrix.packing import SortedRows, pack_rows_and_columns
from sctopics._core.model.factorization import Factorization
from sctopics._core.model.penalties import PSEUDOCOUNTS, SPARSITY, PenaltyParameters
from sctopics._core.solvers.iteration import update_factors
from sctopics._core.solvers.likelihood import compute_likelihoods
from sctopics._core.solvers.problem import Problem
from sctopics._core.solvers.state import SolverState
from tests.helpers import reference_solver as reference

# On each side of the ranks at which the kernels change their loops.
RANKS = [1, 2, 3, 4, 6, 7, 9, 16, 17]
N_ROWS, N_COLUMNS = 37, 90


def simulate_rows(rank):
    """Return counts with uneven row lengths, their CSR and packed layouts, and both factors."""
    rng = np.random.default_rng(rank)
    counts = rng.poisson(0.3 + rng.gamma(0.5, 2, (N_ROWS, 1)), (N_ROWS, N_COLUMNS)).astype(float)
    rows = slice_csr(sparse.csr_array(counts), 0, N_ROWS)
    layouts = SortedRows(rows, rows.argsort_by_length()), pack_rows_and_columns(rows, N_COLUMNS)[0]
    fixed, values = rng.random((N_COLUMNS, rank)) + 0.1, rng.random((N_ROWS, rank)) + 0.1
    values = reference.rescale_rows(values, fixed.sum(axis=0), counts.sum(axis=1))
    return counts, layouts, values, fixed


def create_loss_terms(counts, fixed, penalties=()):
    linear_terms, totals = fixed.sum(axis=0, keepdims=True), counts.sum(axis=1)
    return RowLossTerms(linear_terms, np.zeros(N_ROWS, int), totals, penalties=penalties)


@pytest.mark.parametrize("rank", RANKS)
def test_statistics_match_reference(rank):
    counts, layouts, values, fixed = simulate_rows(rank)
    data_terms, hessians, divergence = reference.compute_statistics(counts, values, fixed)
    states = PaddedState.from_values(fixed), PaddedState.from_values(values)
    triangles = hessians[:, *np.tril_indices(rank)]
    for rows in layouts:
        actual = compute_expected_topic_counts(rows, *states, compute_divergence=True)
        assert_allclose(actual[0], values * data_terms, rtol=1e-5)
        assert actual[1] == pytest.approx(divergence, rel=1e-5)
        statistics = accumulate(rows, *states, RowUpdateOptions(rank, n_sweeps=1))
        assert_allclose(statistics[:, : triangles.shape[1]], triangles, rtol=1e-5)


@pytest.mark.parametrize("n_sweeps", [0, 1, 8])
@pytest.mark.parametrize("rank", RANKS)
def test_step_and_extrapolation_match_reference(rank, n_sweeps):
    counts, layouts, values, fixed = simulate_rows(rank)
    linear, previous_step = fixed.sum(axis=0), values[::-1]
    if n_sweeps:
        stepped = reference.take_newton_step(counts, values, fixed, linear, n_sweeps)
    else:
        stepped = reference.take_em_step(counts, values, fixed, linear)
    extrapolated = reference.extrapolate_step(stepped, values, previous_step, linear, 0.3, 0.2)
    state = PaddedState.from_values(previous_step).with_values_of(PaddedState.from_values(values))
    options = RowUpdateOptions(rank, n_sweeps, momentum=0.3, relaxation=0.2)
    for rows in layouts:
        output, terms = state.allocate_output(), create_loss_terms(counts, fixed)
        summary = update_rows(rows, PaddedState.from_values(fixed), state, terms, options, output)
        assert_allclose(output.reset_extrapolation().values, stepped, rtol=1e-3, atol=1e-5)
        assert_allclose(output.values, extrapolated, rtol=1e-3, atol=1e-5)
        assert_allclose(summary.column_sums, extrapolated.sum(axis=0), rtol=1e-4)


@pytest.mark.parametrize(
    "kinds", [[SPARSITY], [PSEUDOCOUNTS], [PSEUDOCOUNTS, SPARSITY, PSEUDOCOUNTS]], ids=str
)
@pytest.mark.parametrize("rank", [2, 7])
def test_penalty_list_adds_values_and_derivatives(rank, kinds):
    counts, (rows, _), values, fixed = simulate_rows(rank)
    rng, linear, penalties, curvature = np.random.default_rng(0), fixed.sum(axis=0), [], 0
    for kind in kinds:
        if kind == SPARSITY:
            penalties.append(PenaltyParameters(kind, np.float32([0.7])))
        else:
            scales, pseudocounts = rng.uniform(1, 2, rank), rng.uniform(0.5, 3, values.shape)
            penalties.append(PenaltyParameters(kind, np.float32(scales), np.float32(pseudocounts)))
            curvature += pseudocounts / values**2

    def evaluate_penalties(values):
        total = 0
        for kind, constants, a in penalties:
            scaled = values * (linear if kind == SPARSITY else constants)
            q = scaled / scaled.sum(axis=1, keepdims=True)
            if kind == SPARSITY:
                total += constants[0] * np.log(1 + q / 0.01).sum(axis=1)
            else:
                total -= (a * np.log(q * a.sum(axis=1, keepdims=True) / a)).sum(axis=1)
        return total

    # Complex-step differentiation is exact to rounding.
    gradient = np.column_stack([evaluate_penalties(values + 1e-20j * e).imag for e in np.eye(rank)])
    expected = reference.take_newton_step(
        counts, values, fixed, linear, 8, 1e20 * gradient, curvature
    )
    state, terms = PaddedState.from_values(values), create_loss_terms(counts, fixed, (*penalties,))
    options = RowUpdateOptions(rank, n_sweeps=8)
    summary = update_rows(rows, PaddedState.from_values(fixed), state, terms, options, state)
    assert summary.penalty == pytest.approx(evaluate_penalties(values).sum(), rel=1e-4)
    assert_allclose(state.values, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("rank", [2, 7])
def test_iterations_match_reference(rank):
    counts, _, loadings, factors = simulate_rows(rank)
    state = SolverState.from_values(Problem(build_counts(counts)), loadings, factors)
    for _ in range(3):
        state, _ = update_factors(state, RowUpdateOptions(rank, n_sweeps=8))
    actual, expected = state.get_values(), reference.alternate_steps(counts, loadings, factors, 3)
    assert_allclose(actual[0] @ actual[1].T, expected[0] @ expected[1].T, rtol=1e-3)


def test_likelihood_has_double_precision():
    counts, _, loadings, factors = simulate_rows(5)
    factors *= np.logspace(-12, 3, N_COLUMNS)[:, None]
    rates = loadings @ factors.T
    expected = (special.xlogy(counts, rates) - rates - special.gammaln(counts + 1)).sum(axis=1)
    actual = compute_likelihoods(build_counts(counts), Factorization(loadings, factors)).poisson
    assert_allclose(actual, expected, rtol=1e-12)
