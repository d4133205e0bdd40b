"""One alternating update: the cells, block by block, and then the genes."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..backends.protocol import FactorState, RowLossTerms, RowUpdateOptions, UpdateSummary
from .block_updates import BlockSums, add_gene_statistics, repeat_update, update_block
from .state import SolverState

#: The genes' statistics are accumulated in chunks of about this many float32 values (256 MiB).
MAX_STATISTICS = 2**26


class IterationResult(NamedTuple):
    """The loss of the state from which an iteration started, and the summaries of its updates."""

    half_deviance: float
    #: `half_deviance` plus the penalties.
    loss: float
    cells: UpdateSummary
    genes: UpdateSummary


def update_factors(
    state: SolverState, options: RowUpdateOptions, n_inner: int = 1
) -> tuple[SolverState, IterationResult]:
    """Update the loadings `n_inner` times, and then the factors `n_inner` times."""
    problem, genes = state.problem, state.genes
    counts, model, order = problem.counts, problem.model, problem.updated_genes
    options, weights = options._replace(n_fixed=model.n_fixed_topics), model.float32_weights

    # Each block supplies its own `term_indices` and `totals`.
    cell_terms = RowLossTerms(
        state.factor_sums, order[:0], np.empty(0), column_weights=weights,
        penalties=model.compute_penalty_parameters("cells", genes.values),
    )  # fmt: skip
    needs_statistics = problem.gene_rows is None and len(order)
    first_chunk = _split_genes(counts.shape[1], options)[0] if needs_statistics else None
    cells, sums = counts.map_reduce_blocks(
        update_block, state.cells, problem.backend, genes, cell_terms, options, n_inner,
        first_chunk, view="packed",
    )  # fmt: skip

    linear_terms, term_indices = sums.loading_sums, np.zeros(counts.shape[1], np.int32)
    if model.offset is not None:
        linear_terms = model.offset.factors @ linear_terms.astype(model.offset.factors.dtype)
        term_indices = np.arange(counts.shape[1], dtype=np.int32)
    gene_terms = RowLossTerms(
        linear_terms, term_indices, counts.gene_totals, row_weights=weights,
        penalties=state.gene_penalties,
    )  # fmt: skip
    updates_all_factors = model.free_genes is None and not model.n_fixed_topics
    output = genes.allocate_output(order) if updates_all_factors else genes.copy()
    updated = replace(state, cells=cells, genes=output, loading_sums=sums.loading_sums)
    gene_summary = repeat_update(
        partial(_update_genes, updated, gene_terms, sums), genes, output,
        options._replace(compute_divergence=False), n_inner,
    )  # fmt: skip
    penalties = model.compute_penalty_parameters("genes", output.values, state.gene_penalties)
    updated = replace(updated, factor_sums=gene_summary.column_sums[None], gene_penalties=penalties)
    if not updates_all_factors or model.offset is not None:
        updated = updated.with_factor_sums()

    expected_total = float(np.vdot(state.loading_sums, state.factor_sums))
    half_deviance = sums.summary.divergence + expected_total + problem.loss_constant
    loss = half_deviance + sums.summary.penalty + gene_summary.penalty
    return updated, IterationResult(half_deviance, loss, sums.summary, gene_summary)


def _split_genes(n_genes: int, options: RowUpdateOptions) -> list[slice]:
    """Return the ranges of genes whose statistics fit in `MAX_STATISTICS`."""
    per_gene = options.rank * (options.rank + 1) // 2 if options.n_sweeps else options.rank
    size = max(1, MAX_STATISTICS // per_gene)
    return [slice(start, min(start + size, n_genes)) for start in range(0, n_genes, size)]


def _update_genes(
    updated: SolverState,
    terms: RowLossTerms,
    sums: BlockSums,
    genes: FactorState,
    options: RowUpdateOptions,
) -> UpdateSummary:
    """Write `updated.genes`: from the counts of a single block, or from all blocks' statistics."""
    problem, output = updated.problem, updated.genes
    backend, indices = problem.backend, problem.updated_genes
    if problem.gene_rows is not None:
        loadings = updated.cells[0].state
        return backend.update_rows(problem.gene_rows, loadings, genes, terms, options, output)
    summaries = []
    for chunk in _split_genes(problem.counts.shape[1], options):
        order = indices[(chunk.start <= indices) & (indices < chunk.stop)] - np.int32(chunk.start)
        # The cells' update accumulated the first chunk's statistics, which are valid only once.
        statistics, sums.gene_statistics = sums.gene_statistics, None
        if statistics is None and len(order):
            _, statistics = problem.counts.map_reduce_blocks(
                add_gene_statistics, updated.cells, backend, genes, chunk, options, view="packed"
            )
        summaries.append(
            backend.update_from_statistics(
                order, statistics, genes.slice_rows(chunk), terms.slice_rows(chunk), options,
                output.slice_rows(chunk),
            )
        )  # fmt: skip
    return sum(summaries[1:], summaries[0])
