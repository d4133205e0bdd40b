"""The entry point of differential expression: from counts and proportions to each contrast."""

from typing import NamedTuple

import numpy as np

from ..matrix.counts import Counts
from ..progress import show_progress, update_progress
from ..types import Floats, Integers
from .contrasts import LEAST_EXTREME, NULL
from .design import LoadingsDesign
from .folds import CrossFittingInput, assign_folds, iterate_held_out_proportions
from .gene_estimates import DEOptions, GeneEstimates, estimate_calibrated, estimate_conditional
from .groups import GroupDesign
from .result_columns import ContrastColumns, build_columns, shrink_columns


class DEInput(NamedTuple):
    """The counts, proportions and offsets of the genes' regressions."""

    counts: Counts
    proportions: Floats
    #: Indices of the topics with counts. `DEOptions` and the results index into these.
    topics: Integers
    #: 0 for a cell that is excluded.
    size_factors: Floats
    has_custom_size_factors: bool
    batches: Integers
    #: Genes x batches, NaN where unknown.
    batch_factors: Floats
    #: The fit to repeat without each fold of genes, or None to take `proportions` as given.
    fitted: CrossFittingInput | None


class DEResult(NamedTuple):
    """The results, and the lowest correlation of each topic's held-out and stored proportions."""

    estimates: GeneEstimates
    contrasts: dict[int, ContrastColumns]
    agreement: Floats


def analyze_genes(de_input: DEInput, options: DEOptions, rng: np.random.Generator) -> DEResult:
    """Test every gene in every topic."""
    counts, proportions, topics, size_factors, is_custom, batches, factors, fitted = de_input
    folds: Integers = np.zeros(counts.shape[1], np.intp)
    scale, is_used = 1.0, size_factors > 0
    design: LoadingsDesign | GroupDesign
    if not options.calibrated:
        design = _build_given_design(de_input)
        estimates = estimate_conditional(counts, design, factors, options, rng)
    else:
        _check_replicates(int(is_used.sum()), len(topics), factors.shape[1])
        # The pseudocells have size factor 1, which is negligible only in units of counts.
        scale = float(size_factors.sum()) / counts.total if is_custom else 1.0
        size_factors = size_factors / scale
        de_input = de_input._replace(size_factors=size_factors)
        if fitted is not None:
            design, folds = _build_held_out_design(de_input, fitted, rng)
        elif not batches.any() and (proportions.max(axis=1)[is_used] == 1).all():
            codes = np.nan_to_num(proportions).argmax(axis=1)
            design = GroupDesign(topics, size_factors, codes)
        else:
            design = _build_given_design(de_input)
        # Re-estimate the batch factors: the fit's depend on its proportions and stronger prior.
        factors = np.full(factors.shape, np.nan if batches.any() else 1.0)
        is_total = not is_custom or np.allclose(size_factors[is_used], counts.cell_totals[is_used])
        estimates = estimate_calibrated(counts, design, folds, factors, options, is_total)

    rates, null_rates = estimates.rates, estimates.null_rates
    contrasts: dict[int, ContrastColumns] = {}
    # NULL comes first, as LEAST_EXTREME needs it. `pop` frees each large array early.
    for contrast in list(estimates.changes):
        changes = estimates.changes.pop(contrast)
        columns = build_columns(changes, rates, null_rates, contrast)
        if options.shrink:
            null = contrasts[NULL] if contrast == LEAST_EXTREME else None
            columns = shrink_columns(columns, changes.errors, null, calibrated=options.calibrated)
        contrasts[contrast] = columns
    estimates = estimates._replace(rates=rates / scale, null_rates=null_rates / scale)
    return DEResult(estimates, contrasts, design.agreement[np.unique(folds)].min(axis=0))


def _check_replicates(n_cells: int, n_topics: int, n_batches: int) -> None:
    if n_cells < n_topics + n_batches:
        batches = f" and {n_batches} batches" if n_batches > 1 else ""
        raise ValueError(
            f"{n_cells} cells or samples leave no replicates beside {n_topics} topics{batches}, so "
            "the dispersion cannot be estimated. Use fewer topics, or more samples."
        )


def _build_given_design(de_input: DEInput) -> LoadingsDesign:
    design = LoadingsDesign(1, de_input.topics, de_input.size_factors, de_input.batches)
    design.set_fold(0, de_input.proportions, de_input.proportions)
    return design


def _build_held_out_design(
    de_input: DEInput, fitted: CrossFittingInput, rng: np.random.Generator
) -> tuple[LoadingsDesign, Integers]:
    """Return the design, and the fold of each tested gene."""
    is_modeled = np.asarray(fitted.factors.any(axis=1))
    model_folds = assign_folds(fitted.counts.gene_totals, is_modeled)
    n_folds = model_folds[is_modeled].max() + 1
    folds = np.append(model_folds, n_folds)[fitted.columns]
    n_designs = max(n_folds, folds.max() + 1)
    design = LoadingsDesign(n_designs, de_input.topics, de_input.size_factors, de_input.batches)
    if folds.max() == n_folds:
        # Genes outside the model did not affect the fit, so they use its proportions.
        design.set_fold(n_folds, de_input.proportions, de_input.proportions)
    with show_progress("Holding out genes", total=n_folds, unit="fold"):
        for fold, proportions in enumerate(iterate_held_out_proportions(fitted, model_folds, rng)):
            design.set_fold(fold, proportions @ fitted.merge_matrix, de_input.proportions)
            update_progress()
    return design, folds
