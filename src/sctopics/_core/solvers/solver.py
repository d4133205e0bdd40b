"""The interface of a solver, and the convergence loop that all solvers share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from ..progress import update_progress

#: Convergence is tested over this many iterations, since shorter windows stop on plateaus.
CONVERGENCE_WINDOW = 10
#: The error of a loss in single precision, per count.
ROUNDING_ERROR = 2e-7


@dataclass(frozen=True, kw_only=True)
class SolverOptions:
    """The defaults minimise the time to fastTopics' likelihood on the data of benchmarks.fit."""

    max_iter: int = 1000
    #: Stop when the loss falls by less than this fraction of `Solver.loglik_magnitude` over the
    #: window. At 1e-6, fits with many weak topics can stop on a saddle.
    tol: float = 3e-7
    #: Stop when the largest KKT residual is below this.
    kkt_tol: float = 0.0
    #: Coordinate-descent sweeps on each row's quadratic model, or 0 for EM steps.
    n_sweeps: int = 8
    #: Updates of each factor per iteration.
    n_inner: int = 1
    extrapolate: bool = True
    #: The initial and the largest extrapolation coefficient. Above 0.5 the steps oscillate, since
    #: both factors are extrapolated.
    beta: float = 0.45
    beta_max: float = 0.5


class Solver(ABC):
    """A resumable minimisation."""

    #: The named tuple of which `progress` is a list.
    progress_type: ClassVar[type]

    def __init__(self, options: SolverOptions) -> None:
        self.options = options
        #: The lowest loss so far, after each iteration.
        self.losses: list[float] = []
        self.progress: list[Any] = []

    @abstractmethod
    def run_iteration(self) -> None:
        """Update both factors, and append to `losses` and `progress`."""

    @property
    @abstractmethod
    def loglik_magnitude(self) -> float:
        """The scale against which changes of the loss are measured."""

    @property
    def loss(self) -> float:
        """The lowest loss so far."""
        return self.losses[-1]

    def has_converged(self) -> bool:
        """Return whether the loss has stopped falling."""
        if len(self.losses) <= CONVERGENCE_WINDOW:
            return False
        decrease = self.losses[-1 - CONVERGENCE_WINDOW] - self.loss
        return decrease < self.options.tol * self.loglik_magnitude

    @property
    def is_finished(self) -> bool:
        """Whether the solver has converged or reached `max_iter`."""
        has_budget = not self.losses or len(self.progress) < self.options.max_iter
        return not has_budget or self.has_converged()

    def run(self, max_iterations: float = float("inf")) -> Self:
        """Iterate until `is_finished`, but at most `max_iterations` more times."""
        limit = len(self.losses) + max_iterations
        while len(self.losses) < limit and not self.is_finished:
            self.run_iteration()
            update_progress()
        return self

    def get_progress_table(self) -> np.ndarray:
        """Return `progress` as a structured array."""
        return np.array(self.progress, list(self.progress_type.__annotations__.items()))
