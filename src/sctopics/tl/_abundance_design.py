"""The replicates and the regression design of one comparison of differential abundance."""

from typing import NamedTuple

import numpy as np

from .._arguments import format_names
from .._core.abundance.design import SampleDesign
from .._core.abundance.quasi_likelihood import floor_means
from .._core.abundance.replicates import encode_combinations, has_interaction, is_nested
from .._core.abundance.sample_summary import SampleSummary
from .._core.types import Integers, Mask
from ._sample_table import SampleTable

_NO_REPLICATES = (
    "There are no replicates: {}. Cells of one sample are not independent, so they cannot be "
    "used as replicates. Add samples."
)


class UntestableDesignError(ValueError):
    """The samples of one comparison do not determine the effect and its standard error."""


class Comparison(NamedTuple):
    """The input of one test, with one row per replicate."""

    summary: SampleSummary
    design: SampleDesign
    #: The informative replicates of the condition and of the reference, or of a trend's halves.
    sides: tuple[Mask, Mask]
    #: The covariates by which samples were pooled into replicates.
    replicate_keys: list[str]


def build_comparison(table: SampleTable, summary: SampleSummary, code: int) -> Comparison:
    """Compare the condition `code` with the reference. A trend ignores `code`."""
    if table.is_trend:
        if len(table.conditions) < 3 or np.ptp(table.conditions) == 0:
            cause = "a trend needs three samples, and two values"
            raise UntestableDesignError(_NO_REPLICATES.format(cause))
    else:
        if lacking := [side for side in (0, code) if (table.conditions == side).sum() < 2]:
            names = format_names(table.condition_names[side] for side in lacking)
            cause = f"fewer than two samples have the condition {names}"
            raise UntestableDesignError(_NO_REPLICATES.format(cause))
        # Other conditions would contribute their variance, and topics that these two lack. They
        # are kept only if they make the comparison testable, by linking the covariates' labels.
        is_compared = np.isin(table.conditions, (0, code))
        subset = table.select_samples(is_compared)
        if _build_design(subset, code).is_testable or not _build_design(table, code).is_testable:
            table, summary = subset, summary.select_samples(is_compared)

    design, replicate_keys = _build_design(table, code), []
    while (replicates := _find_replicates(table, summary, design)) is not None:
        name, replicate_codes = replicates
        table = table.pool_samples(replicate_codes, summary.n_cells)
        summary = summary.pool_samples(replicate_codes)
        if design.is_confounded:
            del table.covariates[name]
        design = _build_design(table, code)
        replicate_keys.append(name)
    if not design.is_testable:
        raise UntestableDesignError(_describe_untestable(table, design))

    informative = design.is_informative
    if table.is_trend:
        is_high = table.conditions > table.conditions[informative].mean()
        sides = informative & is_high, informative & ~is_high
    else:
        sides = informative & (table.conditions == code), informative & (table.conditions == 0)
        if min(side.sum() for side in sides) < 2:
            names = format_names([*replicate_keys, *table.covariates])
            cause = f"the covariates {names} leave one side a single sample or donor"
            raise UntestableDesignError(_NO_REPLICATES.format(cause))
    return Comparison(summary, design, sides, replicate_keys)


def _build_design(table: SampleTable, code: int) -> SampleDesign:
    covariates = list(table.covariates.values())
    if table.is_trend:
        return SampleDesign(table.conditions.astype(np.float64), covariates)
    is_condition = table.conditions == code
    other_conditions = np.where(is_condition, 0, table.conditions)
    return SampleDesign(is_condition.astype(np.float64), [*covariates, other_conditions])


def _find_replicates(
    table: SampleTable, summary: SampleSummary, design: SampleDesign
) -> tuple[str, Integers] | None:
    """Return a covariate whose samples in a condition are one replicate, and the replicate codes.

    That is a covariate nested in the condition, or one whose labels differ in their response.
    """
    covariates = table.categorical_covariates
    for name, labels in covariates.items():
        combinations = encode_combinations(labels, table.conditions)
        if not design.is_confounded:
            if has_interaction(design, labels, combinations, np.log(floor_means(summary))):
                return name, combinations
        elif is_nested(labels, table.conditions) and combinations.max() > 1:
            for other_name, other in covariates.items():
                is_crossed = not (is_nested(labels, other) or is_nested(other, labels))
                if is_crossed and len(np.unique(other)) > combinations.max():
                    raise UntestableDesignError(
                        f"The covariate {name!r} is confounded with the condition, and crossed "
                        f"with {other_name!r}, so either could be the replicate. Keep the "
                        "biological replicate (the donor) in covariates, and omit the other."
                    )
            return name, combinations
    return None


def _describe_untestable(table: SampleTable, design: SampleDesign) -> str:
    names, values = list(table.covariates), list(table.covariates.values())
    if not design.is_confounded:
        return (
            f"The condition and the covariates {format_names(names)} use up all "
            f"{len(table.conditions)} samples or donors, which leaves no degrees of freedom to "
            "estimate the variance. Use fewer covariates."
        )
    designs = (SampleDesign(design.predictor, values[: index + 1]) for index in range(len(names)))
    name = next((n for n, d in zip(names, designs, strict=True) if d.is_confounded), names[-1])
    return (
        f"The covariate {name!r} is confounded with the condition: it (with any covariates before "
        "it) determines each sample's condition, so their effects cannot be separated. If it is "
        "the donor, there are no replicates: add donors. Otherwise omit it from covariates."
    )
