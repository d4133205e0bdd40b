"""The options and the result of a fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from ..model.factorization import Factorization
from ..model.model import Model
from ..solvers.checkpoint import Checkpoint
from ..solvers.solver import SolverOptions
from ..types import Floats, Integers

#: "robust" estimates the gene weights and the penalties. "mle" keeps those of the given model.
type Estimator = Literal["robust", "mle"]

#: The robust penalties remove the likelihood's flat directions, so a fit can stop sooner. At 2e-5,
#: one fit in ten of interferon-treated blood stopped on a saddle; at 1e-5, none of twenty.
DEFAULT_TOLERANCES: dict[Estimator, float] = {"robust": 5e-6, "mle": SolverOptions.tol}


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """What a fit estimates, from where it starts, and when it stops."""

    #: The result has more topics only if the counts support more of the `gene_sets`.
    rank: int
    estimator: Estimator = "mle"
    #: Whether to estimate the multipliers of the model's offset, if it has one.
    estimate_offset: bool = True
    #: The gene indices of each set that is to seed a topic.
    gene_sets: Sequence[Integers] = ()
    #: A key of `initialization.METHODS`, or initial values whose factors' columns sum to 1.
    init: str | Factorization = "spectral"
    n_init: int = 1
    solver: SolverOptions = field(default_factory=SolverOptions)
    #: For LDA, whose inference starts from the result of `solver`.
    variational_solver: SolverOptions = field(default_factory=SolverOptions)
    checkpoint: Checkpoint | None = None
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))


@dataclass(frozen=True, kw_only=True, eq=False)
class FitResult:
    """A fitted model."""

    #: With the estimated hyperparameters, so that a further fit minimises the same loss.
    model: Model
    #: The factors' columns sum to 1. For LDA, the loadings are the cells' Dirichlet parameters.
    factorization: Factorization
    #: A structured array with a row for each iteration.
    progress: np.ndarray
    converged: bool
    #: For each topic, the final over the initial sum of its factors, after given initial values.
    factor_scale_ratios: Floats
    #: For each topic, its mean correlation with its match in the restarts. NaN if `n_init` is 1.
    stability: Floats

    def take_topics(self, order: Integers) -> FitResult:
        """Return the result with its topics in this order."""
        priors = self.model.dirichlet_priors
        if priors is not None and len(priors.topic_totals):
            priors = priors._replace(topic_totals=priors.topic_totals[order])
        return replace(
            self,
            model=replace(self.model, dirichlet_priors=priors),
            factorization=self.factorization.take_topics(order),
            factor_scale_ratios=self.factor_scale_ratios[order],
            stability=self.stability[order],
        )
