"""Alternating minimisation with extrapolation and change-of-basis steps.

The extrapolation follows Ang and Gillis (2019), Neural Computation 31, 417-439. An iteration
evaluates the loss of the state from which it starts, so the best state is one iteration behind.
"""

from time import perf_counter
from typing import NamedTuple

from scipy.special import gammaln, xlogy

from ..backends.protocol import RowUpdateOptions
from .basis_step import BasisStepSolver
from .iteration import IterationResult, update_factors
from .solver import ROUNDING_ERROR, Solver, SolverOptions
from .state import SolverState

#: Convergence may be tested over this shorter window if every iteration in it lowered the loss,
#: and together by at most `_MAX_DECREASE_RATIO` times the decrease in the window before.
_SHORT_WINDOW, _MAX_DECREASE_RATIO = 3, 0.3
#: The short window applies up to this iteration. Later, a falling decrease often rises again.
_LAST_SHORT_WINDOW_ITERATION = 30
#: The multipliers of beta after an accepted and a rejected step, and of its bound after the former.
_BETA_GROWTH, _BETA_DECAY, _BETA_MAX_GROWTH = 1.003, 0.9, 1.05
#: A Newton step's momentum and over-relaxation, as multiples of beta.
_MOMENTUM_PER_BETA, _RELAXATION_PER_BETA = 0.5, 0.8


class Progress(NamedTuple):
    """A row of the stored progress table: the best state after `iteration` iterations."""

    iteration: int
    loglik_poisson: float
    loglik_multinomial: float
    deviance: float
    kkt_residual: float
    delta_loadings: float
    delta_factors: float
    nonzero_loadings: float
    nonzero_factors: float
    extrapolate: bool
    beta: float
    beta_max: float
    seconds: float
    #: Minus the loss: the weighted log-likelihood relative to a saturated fit, minus the penalties.
    objective: float


class AlternatingSolver(Solver):
    """`best_state` has the lowest loss so far, and the next iteration starts from `next_state`."""

    progress_type = Progress

    def __init__(self, state: SolverState, options: SolverOptions) -> None:
        super().__init__(options)
        self.problem, self.seconds = state.problem, 0.0
        self.best_state = self.next_state = self._successor_of_best = state
        self._best_result: IterationResult | None = None
        self._beta = self._last_accepted_beta = options.beta
        self._beta_max, self._basis_solver = options.beta_max, BasisStepSolver()
        self._n_consecutive_rejects = self._n_consecutive_accepts = 0
        margins, totals = self.problem.counts.margins, self.problem.counts.cell_totals
        self._rounding_error = ROUNDING_ERROR * float(self.problem.cell_totals.sum())
        self._saturated_loglik = float(
            (margins.xlogx_sums - margins.log_factorial_sums - totals).sum()
        )
        #: The multinomial minus the Poisson log-likelihood, when the cells' totals are matched.
        self._conditioning = float((gammaln(totals + 1) - xlogy(totals, totals) + totals).sum())

    @property
    def loglik_magnitude(self) -> float:
        """The absolute value of the multinomial log-likelihood."""
        return max(abs(self._saturated_loglik + self._conditioning - self.loss), 1.0)

    def restore_history(self, losses: list[float], progress: list[Progress]) -> None:
        """Continue the history of the solver whose best state this one starts from."""
        self.losses, self.progress = losses[:-1], progress[:-1]
        self.seconds = progress[-1].seconds if progress else 0.0
        self.run_iteration()

    def has_converged(self) -> bool:
        """Test the KKT residual and the short window too."""
        if self.progress and self.progress[-1].kkt_residual < self.options.kkt_tol:
            return True
        if super().has_converged():
            return True
        if self._n_consecutive_accepts < _SHORT_WINDOW:
            return False
        if not 2 * _SHORT_WINDOW < len(self.losses) <= _LAST_SHORT_WINDOW_ITERATION:
            return False
        first, middle, last = self.losses[-1 - 2 * _SHORT_WINDOW :: _SHORT_WINDOW]
        threshold = self.options.tol * self.loglik_magnitude
        return middle - last < min(threshold, _MAX_DECREASE_RATIO * (first - middle))

    def run_iteration(self) -> None:
        """Evaluate and update `next_state`. If its loss is above the best, backtrack."""
        start_time, row_options = perf_counter(), self._select_row_options()
        updated, result = update_factors(self.next_state, row_options, self.options.n_inner)
        if self.losses:
            self._basis_solver.update_step_scale(self.loss - result.loss)
        is_accepted = (
            self._best_result is None or result.loss <= self.loss or self._n_consecutive_rejects > 1
        )
        if is_accepted:
            self._accept_step(updated, result)
        elif result.loss <= self.loss + self._rounding_error:
            # Backtracking to a state that is better only by rounding would stall the solver.
            self.next_state = updated
        else:
            self._reject_step()
        is_newton_accept = is_accepted and row_options.n_sweeps
        self._n_consecutive_accepts = self._n_consecutive_accepts + 1 if is_newton_accept else 0
        if row_options.compute_basis_terms and self.next_state is updated:
            matrix = self._basis_solver.compute_matrix(
                result.cells.basis_terms, result.genes.basis_terms,
                updated.loading_sums.sum(axis=0), updated.factor_sums.mean(axis=0),
            )  # fmt: skip
            self.next_state = updated.change_basis(matrix)
        self.seconds += perf_counter() - start_time
        self._record_progress()

    def _select_row_options(self) -> RowUpdateOptions:
        options, model = self.options, self.problem.model
        row_options = RowUpdateOptions(self.next_state.rank, compute_divergence=True)
        if self._n_consecutive_rejects > 1:
            return row_options  # An EM step cannot raise the loss.
        momentum = self._beta * options.extrapolate
        row_options = row_options._replace(n_sweeps=options.n_sweeps, momentum=momentum)
        is_free = model.free_cells is None and model.free_genes is None and not model.n_fixed_topics
        if not (options.extrapolate and options.n_sweeps and is_free and options.n_inner == 1):
            return row_options
        # Alternating exact minimisations converge fastest with over-relaxation.
        return row_options._replace(
            momentum=_MOMENTUM_PER_BETA * self._beta,
            relaxation=_RELAXATION_PER_BETA * self._beta,
            compute_basis_terms=bool(self.losses),
        )

    def _accept_step(self, updated: SolverState, result: IterationResult) -> None:
        self.best_state, self._best_result = self.next_state, result
        self.next_state = self._successor_of_best = updated
        self._n_consecutive_rejects, self._last_accepted_beta = 0, self._beta
        self._beta = min(self._beta_max, self._beta * _BETA_GROWTH)
        self._beta_max = min(self.options.beta_max, self._beta_max * _BETA_MAX_GROWTH)

    def _reject_step(self) -> None:
        """Retry without the extrapolation, or if there was none with an EM step from the best."""
        if self._n_consecutive_rejects == 0 and self.options.extrapolate:
            self.next_state = self._successor_of_best.reset_extrapolation()
            self._n_consecutive_rejects = 1
            self._beta, self._beta_max = self._beta * _BETA_DECAY, self._last_accepted_beta
        else:
            self.next_state, self._n_consecutive_rejects = self.best_state, 2

    def _record_progress(self) -> None:
        assert self._best_result is not None
        half_deviance, loss, cells, genes = self._best_result
        (n_cells, n_genes), rank = self.problem.counts.shape, self.best_state.rank
        poisson, extrapolate = self._saturated_loglik - half_deviance, self.options.extrapolate
        # The first iteration evaluates only the initial state.
        if self.losses:
            self.progress.append(
                Progress(
                    iteration=len(self.losses),
                    loglik_poisson=poisson,
                    loglik_multinomial=poisson + self._conditioning + cells.totals_half_deviance,
                    deviance=2 * half_deviance,
                    kkt_residual=max(cells.kkt_residual, genes.kkt_residual),
                    delta_loadings=cells.max_change,
                    delta_factors=genes.max_change,
                    nonzero_loadings=cells.nonzero_count / (n_cells * rank),
                    nonzero_factors=genes.nonzero_count / (n_genes * rank),
                    extrapolate=extrapolate,
                    beta=self._beta * extrapolate,
                    beta_max=self._beta_max * extrapolate,
                    seconds=self.seconds,
                    objective=-loss,
                )
            )
        self.losses.append(loss)
