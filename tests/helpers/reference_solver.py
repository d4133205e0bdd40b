"""The row solver in plain NumPy, on dense matrices. The kernels are tested against it.

Counts X (rows x columns) are Poisson with the rates W B'. With B fixed, each row w of W has its own
convex loss, c @ w - sum(x log(B w)), where the linear term c holds the column sums of B. A fit
alternates between the cells as rows and the genes as rows.
"""

import numpy as np

#: The quadratic model is poor far below a value, so a Newton step keeps this fraction of it.
MIN_STEP_RATIO = 0.2
MIN_EXTRAPOLATION_RATIO = 0.1


def compute_statistics(counts, values, fixed):
    """Return the non-zeros' terms of each row's loss: the data term g, the Hessian, a constant."""
    rates = values @ fixed.T
    data_terms = counts / rates @ fixed
    hessians = np.einsum("rc,cj,ck->rjk", counts / rates**2, fixed, fixed)
    divergence = (counts * np.log(np.where(counts > 0, counts / rates, 1))).sum()
    return data_terms, hessians, divergence


def rescale_rows(values, linear, totals):
    """Return the optimal multiple of each row, at which its expected total is the observed one."""
    return values * (totals / (values * linear).sum(axis=1))[:, None]


def take_em_step(counts, values, fixed, linear):
    """Divide each row's expected counts per topic by the topics' linear terms."""
    return values * compute_statistics(counts, values, fixed)[0] / linear


def take_newton_step(counts, values, fixed, linear, n_sweeps, penalty_gradient=0, curvature=0):
    """Minimise the quadratic model of the penalised loss by bounded coordinate descent."""
    data_terms, hessians, _ = compute_statistics(counts, values, fixed)
    hessians += np.eye(values.shape[1]) * np.broadcast_to(curvature, values.shape)[:, None]
    gradients, stepped = linear - data_terms + penalty_gradient, values.copy()
    for _ in range(n_sweeps):
        for k in range(values.shape[1]):
            minimum = stepped[:, k] - gradients[:, k] / hessians[:, k, k]
            change = np.maximum(minimum, MIN_STEP_RATIO * values[:, k]) - stepped[:, k]
            stepped[:, k] += change
            gradients += hessians[:, :, k] * change[:, None]
    return rescale_rows(stepped, linear, counts.sum(axis=1))


def extrapolate_step(stepped, start, previous_step, linear, momentum, relaxation):
    """Extrapolate along this step (over-relaxation) and the change since the last (momentum)."""
    extrapolated = stepped + relaxation * (stepped - start) + momentum * (stepped - previous_step)
    extrapolated = np.maximum(extrapolated, MIN_EXTRAPOLATION_RATIO * stepped)
    return rescale_rows(extrapolated, linear, (stepped * linear).sum(axis=1))


def alternate_steps(counts, loadings, factors, n_iterations, n_sweeps=8):
    """Fit both factors, without the extrapolation and basis steps that accelerate the solver."""
    for _ in range(n_iterations):
        loadings = take_newton_step(counts, loadings, factors, factors.sum(axis=0), n_sweeps)
        factors = take_newton_step(counts.T, factors, loadings, loadings.sum(axis=0), n_sweeps)
    return loadings, factors
