"""LDA's posterior of each cell while the topics are fixed, given the counts of some genes only.

With S the probability that each topic gives those genes, conditioning on them divides the
likelihood by (proportions @ S)^N. Write the proportions as normalised Gamma(alpha, 1) variables
l, and (l @ S)^-N as an integral over u. Then l is Gamma(alpha + n, 1 + u S), given u and the
counts per topic n. With all genes, S is 1 and this is the usual Dirichlet(alpha + n).
"""

import numpy as np
from scipy.special import digamma

from ..backends.cpu.converge import iterate_until_converged
from ..backends.cpu.dirichlet import compute_expectations
from ..backends.cpu.state import PaddedState
from ..backends.cpu.update import compute_expected_topic_counts
from ..matrix.counts import Block, Counts
from ..matrix.packing import SortedRows
from ..model.model import DirichletPriors
from ..types import Floats, Integers, Mask
from .variational import extrapolate_counts

_MAX_NEWTON_STEPS = 30


def infer_cell_posteriors(
    counts: Counts,
    priors: DirichletPriors,
    factors: Floats,
    initial_counts: Floats,
    tol: float,
    max_steps: int,
) -> Floats:
    """Return the cells' Dirichlet parameters, from an estimate of their counts per topic.

    Genes whose factors are all 0 are excluded. The Dirichlet then has the posterior's mean and its
    number of counts. A cell has converged when no topic's fraction of it changes by `tol`.
    """
    parameters = factors * priors.topic_totals
    is_included = parameters.sum(axis=1) > 0
    expectations = compute_expectations(parameters[is_included], 0, digamma(priors.topic_totals))
    gene_weights = PaddedState.from_values(np.zeros(factors.shape))
    gene_weights.values[is_included] = expectations.weights.values
    coverage = is_included @ parameters / priors.topic_totals
    states = [initial_counts[span] for span in counts.block_slices]
    arguments = priors.alpha, gene_weights, coverage, tol, max_steps
    return np.concatenate(
        counts.gather_states(counts.map_reduce_blocks(_infer_block, states, *arguments)[0])
    )


def _solve_gamma_rates(topic_counts: Floats, alpha: Floats, coverage: Floats) -> Floats:
    """Return 1 + u S, for the u at which (alpha + n) / (1 + u S) sums to the sum of alpha."""
    shapes, alpha_sum, ones = topic_counts + alpha, alpha.sum(), np.ones(len(alpha))
    u = topic_counts @ ones / (alpha_sum * coverage.max())
    for _ in range(_MAX_NEWTON_STEPS):
        rates = 1 + np.outer(u, coverage)
        means = shapes / rates
        ratio = means @ ones / alpha_sum
        if ratio.max(initial=0) < 1 + 1e-6:
            break
        # Newton's method on 1 / ratio, which is concave and nearly linear, never overshoots.
        u += alpha_sum * ratio * (ratio - 1) / (means / rates @ coverage)
    return rates


def _infer_block(
    block: Block,
    initial_counts: Floats,
    total: None,
    alpha: Floats,
    gene_weights: PaddedState,
    coverage: Floats,
    tol: float,
    max_steps: int,
) -> tuple[Floats, None]:
    """Infer one block's posteriors. `coverage` is S."""
    cell_weights, ones = PaddedState.from_values(initial_counts), np.ones(len(alpha))
    is_conditioned = np.ptp(coverage) > 1e-9 * coverage.max()
    topic_counts, extrapolated = np.zeros(initial_counts.shape), initial_counts.copy()
    momentum_steps = np.zeros((len(initial_counts), 1))

    def take_step(order: Integers) -> Mask:
        start, previous = extrapolated[order], topic_counts[order]
        offsets = np.log(_solve_gamma_rates(start, alpha, coverage)) if is_conditioned else 0.0
        cell_weights.values[order] = compute_expectations(start, alpha, offsets).weights.values
        rows = SortedRows(block.by_cell, order)
        stepped = compute_expected_topic_counts(rows, gene_weights, cell_weights)[0][order]
        # Each cell's momentum restarts from 0 when the step opposes it.
        alignment = np.einsum("ck,ck->c", stepped - start, (stepped - previous) / (stepped + alpha))
        n_steps, totals = momentum_steps[order] * (alignment > 0)[:, None], stepped @ ones
        target = extrapolate_counts(stepped, previous, n_steps / (n_steps + 3), totals)
        topic_counts[order], extrapolated[order], momentum_steps[order] = (
            stepped,
            target,
            n_steps + 1,
        )
        change = np.maximum(np.abs(stepped - start), np.abs(target - stepped))
        return change.max(axis=1) > tol * totals

    iterate_until_converged(block.cell_order, take_step, max_steps)
    shapes = topic_counts + alpha
    means = shapes / _solve_gamma_rates(topic_counts, alpha, coverage)
    return means * (shapes.sum(axis=1) / means.sum(axis=1))[:, None], None
