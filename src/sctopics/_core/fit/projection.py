"""Projection: the loadings of query cells for the fixed topics of a reference.

A cell's loadings should not depend on the other cells of the query. A gene's total in a sorted
population confounds the protocol with the cell type, so everything that is estimated per gene is
anchored to the reference: weights by its mean topic, batch factors by a projection without them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..arrays import normalize_rows
from ..evaluate.agreement import (
    compute_expected_gene_totals,
    estimate_study_dispersion,
    find_zero_filled_genes,
    fits_every_topic,
    has_standardized_units,
    validate_batch_factors,
)
from ..evaluate.misfit import compute_misfit, sample_cells_by_depth
from ..evaluate.program_tables import impute_unknown_values, is_mostly_known, is_truncated
from ..matrix.counts import Counts
from ..model.factorization import Factorization
from ..model.model import Model
from ..model.offsets import Offset, compute_shrunk_ratio
from ..progress import logger
from ..solvers.loadings import solve_loadings
from ..types import Floats, Integers, Mask
from .hyperparameters import INITIAL_DISPERSION, estimate_overdispersion, estimate_sparsity
from .offset_estimation import fit_new_levels
from .options import FitOptions, FitResult
from .pipeline import fit_model

#: The number of cells from which a table's gene scales are estimated.
_N_SCALE_CELLS = 2000
#: Fewer cells than this cannot show that the zeros of a table of top genes are real.
_MIN_TEST_CELLS = 10
#: The dispersion of an imputed value. A gene gets it times its fraction of unknown values.
_IMPUTATION_DISPERSION = 3.0
#: Batch factors are iterated to convergence only if each batch's effective number of topics, the
#: inverse Simpson index of its mean proportions, is at least this fraction of all topics.
_MIN_TOPIC_COVERAGE = 0.5


class Reference(NamedTuple):
    """Fixed topics and their model, with one row for each gene of the reference."""

    #: Its offset has the query's batches, with NaN for multipliers that are unknown.
    model: Model
    factors: Floats
    #: The genes in which the reference's cells had counts.
    is_observed: Mask
    #: The values of a table that came without a model, in any units, with NaN where unknown.
    table: Floats | None = None


class Query(NamedTuple):
    """The cells to project, in the genes that they share with the reference."""

    #: Returns the counts of the shared genes that a mask selects.
    load_counts: Callable[[Mask], Counts]
    #: Each shared gene's row in the reference.
    gene_indices: Integers
    #: One code per cell, for each annotation that may name the studies of an outer join.
    groupings: Sequence[Integers] = ()


class Projection(NamedTuple):
    """The result. `factorization` and `model` have one row for each used gene."""

    factorization: Factorization
    model: Model
    misfit: Floats
    #: Masks of the shared genes.
    is_used: Mask
    is_zero_filled: Mask
    converged: bool


def project_counts(
    query: Query, reference: Reference, extension: FitOptions | None = None
) -> Projection:
    """Estimate the query's loadings, and any topics that the rank of `extension` adds."""
    # Project once without batches, in the genes that both sides have measured.
    is_observed = reference.is_observed[query.gene_indices]
    is_zero_filled, offset = np.zeros_like(is_observed), reference.model.offset
    while True:
        is_used = is_observed & ~is_zero_filled
        counts, genes = query.load_counts(is_used), query.gene_indices[is_used]
        if reference.table is None:
            model = replace(reference.model, offset=None).take(genes=genes)
            factors, is_known = reference.factors[genes], np.ones((1, 1), bool)
        else:
            model, factors = _convert_table(counts, reference.table, genes)
            # An imputed value is no evidence that a gene must have counts.
            is_known = reference.table[genes] > 0
        loadings = solve_loadings(counts, model, factors)
        pilot = Factorization(loadings, factors).scale_to_totals(counts.cell_totals)
        known_part = pilot._replace(factors=factors * is_known)
        is_absent = find_zero_filled_genes(counts, known_part, query.groupings)
        if is_absent.all() or not is_absent.any():
            break
        is_zero_filled[is_used] = is_absent

    # Project again if the query has another protocol or has batches.
    study_dispersion = estimate_study_dispersion(counts, pilot)
    model = _add_dispersion(model, counts, factors, study_dispersion)
    if extension is None and offset is not None:
        model = _estimate_batch_factors(counts, model, factors, offset.take(genes=genes))
    if extension is None and (offset or (study_dispersion and model.gene_weights is not None)):
        loadings = solve_loadings(counts, model, factors)

    # Counts in genes that the reference never observed are evidence of a missing topic.
    is_measured = ~is_zero_filled
    measured_counts, is_present = query.load_counts(is_measured), is_used[is_measured]
    measured = Factorization(loadings, _insert_rows(factors, is_present, 0))
    if model.offset is not None:
        multipliers = _insert_rows(model.offset.factors, is_present, 1)
        measured = measured._replace(offset=replace(model.offset, factors=multipliers))
    misfit = compute_misfit(measured_counts, measured.scale_to_totals(counts.cell_totals))

    converged = True
    if extension is not None:
        is_used, counts = is_measured, measured_counts
        offset = offset and Offset.from_codes(offset.codes, counts.shape[1])
        factors, result = _fit_new_topics(counts, measured.factors, offset, extension)
        study_dispersion = estimate_study_dispersion(counts, result.factorization)
        model = _add_dispersion(result.model, counts, factors, study_dispersion)
        if offset is not None:
            unknown = replace(offset, factors=offset.factors * np.nan)
            model = _estimate_batch_factors(counts, model, factors, unknown)
        loadings, converged = solve_loadings(counts, model, factors), result.converged
    factorization = Factorization(loadings, factors, model.offset)
    return Projection(factorization, model, misfit, is_used, is_zero_filled, converged)


def _insert_rows(values: Floats, is_present: Mask, fill_value: float) -> Floats:
    """Return an array with `values` in the rows `is_present`, and `fill_value` in the others."""
    result = np.full((len(is_present), values.shape[1]), fill_value, np.float64)
    result[is_present] = values
    return result


def _add_dispersion(
    model: Model, counts: Counts, factors: Floats, dispersion: Floats | float
) -> Model:
    """Add `dispersion` to d in the gene weights 1 / (1 + d * mean), if the model has weights.

    The query's own means would give full weight to the markers of every absent cell type. So the
    mean is the geometric mean of the query's and the mean topic's, and at least half of the latter.
    """
    if (weights := model.gene_weights) is None:
        return model
    topic_totals = normalize_rows(factors.T).mean(axis=0) * counts.total
    # A gene that no topic has is left to new topics, and keeps the query's mean.
    topic_totals = np.where(topic_totals > 0, topic_totals, counts.gene_totals)
    totals = np.maximum(np.sqrt(counts.gene_totals * topic_totals), topic_totals / 2)
    weights = weights / (1 + weights * dispersion * totals / np.count_nonzero(counts.cell_totals))
    return replace(model, gene_weights=weights)


def _estimate_batch_factors(counts: Counts, model: Model, factors: Floats, offset: Offset) -> Model:
    """Return `model` with `offset`, after estimating multipliers that are NaN or contradicted.

    The estimate is the ratio of observed to expected totals under a projection with factors of 1,
    which leaves each batch's mean proportions about as they were. Iterating moves those as well,
    and is identifiable only if a batch has many topics and one factor per gene fits all of them.
    """

    def fill_unknown(multipliers: Floats | float) -> Model:
        filled = np.where(is_known, offset.factors, multipliers)
        return replace(model, offset=replace(offset, factors=filled))

    is_known = ~np.isnan(offset.factors).any(axis=0)
    observed = counts.compute_group_totals(offset.codes, offset.n_levels)
    if is_known.any():
        pilot = _project_coarsely(counts, fill_unknown(1), factors)
        is_known &= validate_batch_factors(observed, pilot)
    if is_known.all():
        return fill_unknown(1)
    pilot = _project_coarsely(counts, fill_unknown(1), factors)
    mean_proportions = normalize_rows(
        offset.sum_by_level(normalize_rows(pilot.loadings))[~is_known]
    )
    if np.square(mean_proportions).sum(axis=1).max() * _MIN_TOPIC_COVERAGE * pilot.rank < 1:
        iterated = fit_new_levels(counts, fill_unknown(1), factors, ~is_known)
        is_new_cell = ~is_known[offset.codes]
        if fits_every_topic(counts, _project_coarsely(counts, iterated, factors), is_new_cell):
            return iterated
    return fill_unknown(compute_shrunk_ratio(observed, compute_expected_gene_totals(pilot)))


def _project_coarsely(counts: Counts, model: Model, factors: Floats) -> Factorization:
    loadings = solve_loadings(counts, model, factors, tol=1e-3)
    return Factorization(loadings, factors, model.offset).scale_to_totals(counts.cell_totals)


def _convert_table(counts: Counts, table: Floats, gene_indices: Integers) -> tuple[Model, Floats]:
    """Return a robust model and gene probabilities, for the rows `gene_indices` of a table."""
    factors = impute_unknown_values(table)
    if is_truncated(table):
        _, pilot = _estimate_robust_model(counts, factors[gene_indices])
        all_cells = np.ones(counts.shape[0], bool)
        if len(all_cells) < _MIN_TEST_CELLS or not fits_every_topic(counts, pilot, all_cells):
            logger.warning(
                "The reference looks truncated to each program's top genes, and the counts do "
                "not confirm its zeros. They are treated as unknown values, like NaN."
            )
            table = np.where(table > 0, table, np.nan)
            factors = impute_unknown_values(table)
    # Top genes are selected for high values, which makes them as uniform as standardized ones.
    if is_mostly_known(table) and has_standardized_units(counts.gene_totals, factors[gene_indices]):
        logger.info("The programs are in units of each gene's standard deviation: rescaling them.")
        factors = _restore_count_units(counts, factors, gene_indices)
    factors, unknown_fractions = factors[gene_indices], np.isnan(table[gene_indices]).mean(axis=1)
    model, _ = _estimate_robust_model(counts, factors)
    dispersions = _IMPUTATION_DISPERSION * unknown_fractions
    return _add_dispersion(model, counts, factors, dispersions), factors


def _restore_count_units(counts: Counts, factors: Floats, gene_indices: Integers) -> Floats:
    """Multiply each row of `factors` by its gene's standard deviation in the reference's cells.

    Under Poisson noise that is sqrt(mean), and so is mean / sqrt(mean), the row's own mean. The
    error of this estimate, largest for abundant genes, is then corrected like a batch effect.
    """
    factors = normalize_rows(factors.T * factors.mean(axis=1)).T
    sample = counts.take(sample_cells_by_depth(counts.cell_totals, _N_SCALE_CELLS))
    model, pilot = _estimate_robust_model(sample, factors[gene_indices])
    model = _add_dispersion(model, sample, pilot.factors, estimate_study_dispersion(sample, pilot))
    unknown = Offset(np.zeros(sample.shape[0], np.int32), np.full((len(gene_indices), 1), np.nan))
    model = _estimate_batch_factors(sample, model, pilot.factors, unknown)
    factors[gene_indices] *= model.hyperparameters["batch_factors"]
    return normalize_rows(factors.T).T


def _estimate_robust_model(counts: Counts, factors: Floats) -> tuple[Model, Factorization]:
    """Estimate gene weights and a sparsity from a pilot projection, which is also returned."""
    model = Model(gene_weights=np.ones(len(factors))).with_hyperparameters({"sparsity": 1})
    pilot_model = _add_dispersion(model, counts, factors, INITIAL_DISPERSION)
    pilot = _project_coarsely(counts, pilot_model, factors)
    weights, _, inflation = estimate_overdispersion(counts, pilot)
    # Only the typical dispersion is used: a single gene's depends on the cell types present.
    means = counts.gene_totals / np.count_nonzero(counts.cell_totals)
    dispersion = float(np.median((1 / weights - 1)[means > 0] / means[means > 0]))
    sparsity = estimate_sparsity(pilot.loadings) * inflation if pilot.rank > 1 else 0.0
    model = model.with_hyperparameters({"sparsity": sparsity})
    return _add_dispersion(model, counts, factors, dispersion), pilot


def _fit_new_topics(
    counts: Counts, fixed_factors: Floats, offset: Offset | None, options: FitOptions
) -> tuple[Floats, FitResult]:
    """Return the fixed factors followed by the new ones in descending size, and their fit.

    The fixed topics may have probability in genes that `counts` lacks. The new topics are scaled
    to the same mean column sum, so that the proportions of both are comparable.
    """
    column_sums = fixed_factors.sum(axis=0)
    # The prior of the genes has no minimum at exact zeros, so those get a small lower bound.
    lower_bounds = 1e-3 / counts.total * counts.gene_totals
    positive_factors = normalize_rows(np.maximum(normalize_rows(fixed_factors.T), lower_bounds)).T
    result = fit_model(counts, Model(offset=offset, fixed_factors=positive_factors), options)
    loadings, factors, _ = result.factorization
    order = len(column_sums) + np.argsort(-loadings.sum(axis=0)[len(column_sums) :], kind="stable")
    new_factors = factors[:, order] * min(float(column_sums.mean()), 1)
    return np.hstack([fixed_factors, new_factors]), result
