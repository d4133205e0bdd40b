"""Warnings for tests whose effect the fit's batch factors can have absorbed."""

import numpy as np

from .._arguments import format_names
from .._core.matrix.counts import build_indicator_matrix
from .._core.types import Floats, Integers
from .._store import Batches, Fit
from ._sample_table import SampleTable

#: A variable is confounded if the batches explain this fraction of its variance between cells.
_MIN_EXPLAINED_VARIANCE = 0.75


def describe_confounded_conditions(
    fit: Fit, table: SampleTable, sample_codes: Integers, condition: str
) -> str | None:
    """Return a warning if the fit's batches determine a tested condition or trend."""
    if fit.batches is None:
        return None
    values = table.conditions[sample_codes]
    if table.is_trend:
        fractions = _compute_explained_variance(values[:, None].astype(np.float64), fit.batches)
        comparisons = ""
    else:
        indicators = build_indicator_matrix(values.astype(np.intp), len(table.condition_names))
        cell_counts = (
            indicators @ build_indicator_matrix(fit.batches.codes, len(fit.batches.names)).T
        ).toarray()
        reference, others = cell_counts[0], cell_counts[1:]
        within_squares = (others * reference / np.maximum(others + reference, 1)).sum(axis=1)
        fractions = 1 - within_squares * (1 / others.sum(axis=1) + 1 / reference.sum())
        names = np.array(table.condition_names[1:])[fractions >= _MIN_EXPLAINED_VARIANCE]
        comparisons = f" ({format_names(names)} against {table.condition_names[0]!r})"
    if fractions.max() < _MIN_EXPLAINED_VARIANCE:
        return None
    return (
        f"The fit's batch_key={fit.params.get('batch_key')!r} explains {fractions.max():.0%} of "
        f"the variance of condition={condition!r}{comparisons}. A response that all cells share is "
        "then absorbed by the batch factors, and is missing from this test. To test it, refit "
        "without batch_key, or with a batch_key whose batches each contain several conditions."
    )


def describe_confounded_topics(fit: Fit) -> str | None:
    """Return a warning if the fit's batches determine the proportions of a topic."""
    if fit.batches is None:
        return None
    has_counts = ~np.isnan(fit.proportions[:, 0])
    batches = fit.batches._replace(codes=fit.batches.codes[has_counts])
    fractions = _compute_explained_variance(fit.proportions[has_counts], batches)
    if fractions.max() < _MIN_EXPLAINED_VARIANCE:
        return None
    names = np.array(fit.labels)[fractions >= _MIN_EXPLAINED_VARIANCE]
    return (
        f"The fit's batch_key={fit.params.get('batch_key')!r} explains up to {fractions.max():.0%} "
        f"of the variance of the topics {format_names(names)}. Their log-fold changes cannot be "
        "separated from the batch factors. If the batches differ biologically, refit without "
        "batch_key."
    )


def _compute_explained_variance(columns: Floats, batches: Batches) -> Floats:
    """Return each column's R^2 in the regression on the batches."""
    centered = columns - columns.mean(axis=0)
    indicators = build_indicator_matrix(batches.codes, len(batches.names))
    between_squares = (1 / np.maximum(indicators.sum(axis=1), 1)) @ (indicators @ centered) ** 2
    return between_squares / np.maximum((centered**2).sum(axis=0), 1e-20)
