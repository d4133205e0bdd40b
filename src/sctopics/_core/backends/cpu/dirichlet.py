"""The expectations under Dirichlet posteriors that variational inference requires."""

from math import exp
from typing import NamedTuple

import numpy as np

from ...simd.jit import kernel
from ...simd.lanes import allocate_padded_array
from ...simd.special import digamma_and_lgamma
from ...simd.threads import run_parallel
from ...simd.work_counter import fetch_next_task
from ...types import Floats, Integers
from .state import PaddedState

#: No weight is below this fraction of its row's largest, so that no rate underflows in float32.
_MIN_WEIGHT = 1e-15
_ROWS_PER_TASK = 256


class Expectations(NamedTuple):
    """For parameters p = prior + n, where n holds each row's expected counts per topic."""

    #: w = exp(E log), where E log = digamma(p) - offset. Each row's largest is set to 1.
    weights: PaddedState
    #: The sum of lgamma(p) - n E log, plus the correction of sum(x log(rate)) for that scaling.
    bound: float


@kernel
def _compute_expectations_kernel(
    work_counter: Integers,
    topic_counts: Floats,
    priors: Floats,
    offsets: Floats,
    weights: Floats,
    bounds: Floats,
) -> None:
    n_rows, rank = topic_counts.shape
    expected_logs = np.empty(rank)
    while True:
        task = fetch_next_task(work_counter)
        if task < 0:
            return
        bound = 0.0
        for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, n_rows)):
            largest = -np.inf
            for k in range(rank):
                digamma, lgamma = digamma_and_lgamma(topic_counts[row, k] + priors[row, k])
                expected_logs[k] = digamma - offsets[row, k]
                largest = max(largest, expected_logs[k])
                bound += lgamma
            for k in range(rank):
                weights[row, k] = max(exp(expected_logs[k] - largest), _MIN_WEIGHT)
                bound -= topic_counts[row, k] * (expected_logs[k] - largest)
        bounds[task] = bound


def compute_expectations(
    topic_counts: Floats, prior: Floats | float, offset: Floats | float = 0.0
) -> Expectations:
    """Evaluate rows x topics of counts. `prior` and `offset` are broadcast to that shape."""
    topic_counts = np.require(topic_counts, np.float64, ["C", "W"])
    broadcast = (
        np.broadcast_to(np.asarray(parameter, np.float64), topic_counts.shape)
        for parameter in (prior, offset)
    )
    weights, bounds = (
        allocate_padded_array(*topic_counts.shape),
        np.zeros(-(-len(topic_counts) // _ROWS_PER_TASK)),
    )
    run_parallel(
        _compute_expectations_kernel,
        len(bounds),
        20 * topic_counts.size,
        topic_counts,
        *broadcast,
        weights,
        bounds,
    )
    return Expectations(PaddedState(weights, weights, topic_counts.shape[1]), float(bounds.sum()))
