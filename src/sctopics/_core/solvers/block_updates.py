"""The alternating solver's tasks on one block of cells. They may run on Dask's workers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..backends.protocol import Backend, FactorState, RowLossTerms, RowUpdateOptions, UpdateSummary
from ..matrix.counts import PackedBlock, build_indicator_matrix
from ..types import Floats, Integers, Mask


class CellBlock(NamedTuple):
    """The loadings of one block's cells, with their weighted totals and their levels."""

    state: FactorState
    totals: Floats
    codes: Integers
    is_free: Mask | None

    def sum_loadings(self, n_levels: int) -> Floats:
        """Return levels x topics: the sums of the extrapolated loadings."""
        return build_indicator_matrix(self.codes, n_levels) @ self.state.values


@dataclass
class BlockSums:
    """The sums over blocks that `update_block` returns."""

    summary: UpdateSummary
    loading_sums: Floats
    #: The back end's statistics for one chunk of genes.
    gene_statistics: Any = None

    def __add__(self, other: BlockSums) -> BlockSums:
        left, right = self.gene_statistics, other.gene_statistics
        statistics = None if left is None or right is None else left + right
        loading_sums = self.loading_sums + other.loading_sums
        return BlockSums(self.summary + other.summary, loading_sums, statistics)


def repeat_update(
    update: Callable[[FactorState, RowUpdateOptions], UpdateSummary],
    state: FactorState,
    output: FactorState,
    options: RowUpdateOptions,
    n_updates: int,
) -> UpdateSummary:
    """Call `update`, which writes `output`, `n_updates` times. Only the last applies momentum."""
    if n_updates == 1:
        return update(state, options)
    summaries = []
    for step_options in [options._replace(momentum=0)] * (n_updates - 1) + [options]:
        summaries.append(update(state, step_options))
        state = state.with_values_of(output)
    last = summaries[-1]
    return replace(summaries[0], column_sums=last.column_sums, max_change=last.max_change)


def update_block(
    block: PackedBlock,
    cells: CellBlock,
    total: BlockSums | None,
    backend: Backend,
    genes: FactorState,
    terms: RowLossTerms,
    options: RowUpdateOptions,
    n_inner: int,
    gene_chunk: slice | None,
) -> tuple[CellBlock, BlockSums]:
    """Update the block's loadings and, while it is loaded, add its statistics for `gene_chunk`."""
    penalties = terms.slice_penalties(block.cells)
    terms = terms._replace(term_indices=cells.codes, totals=cells.totals, penalties=penalties)
    rows, state, cell_options = block.by_cell, cells.state, options._replace(n_fixed=0)
    output = state.allocate_output(rows.order)
    if cells.is_free is not None:
        # Fixed cells count in the loss, which an update computes. Its output is discarded.
        fixed_rows, rows = rows.select_rows(~cells.is_free), rows.select_rows(cells.is_free)
        fixed_summary = backend.update_rows(fixed_rows, genes, state, terms, cell_options, output)
        output = state.copy()

    def update(start: FactorState, step_options: RowUpdateOptions) -> UpdateSummary:
        return backend.update_rows(rows, genes, start, terms, step_options, output)

    summary = repeat_update(update, state, output, cell_options, n_inner)
    cells, n_levels = cells._replace(state=output), len(terms.linear_terms)
    if cells.is_free is not None:
        summary += replace(fixed_summary, kkt_residual=0, max_change=0)
    if cells.is_free is None and n_levels == 1:
        sums = BlockSums(summary, summary.column_sums[None])
    else:
        sums = BlockSums(summary, cells.sum_loadings(n_levels))
    statistics = None if total is None else total.gene_statistics
    if gene_chunk is not None:
        arguments = backend, genes, gene_chunk, options
        _, statistics = add_gene_statistics(block, cells, statistics, *arguments)
    return cells, replace(sums if total is None else sums + total, gene_statistics=statistics)


def add_gene_statistics(
    block: PackedBlock,
    cells: CellBlock,
    total: Any,
    backend: Backend,
    genes: FactorState,
    gene_chunk: slice,
    options: RowUpdateOptions,
) -> tuple[None, Any]:
    """Add the block's statistics for the genes in `gene_chunk` to `total`."""
    rows, state = block.by_gene.slice_rows(gene_chunk), genes.slice_rows(gene_chunk)
    return None, backend.accumulate(rows, cells.state, state, options, total)


def change_block_basis(
    span: slice,
    cells: CellBlock,
    total: Floats | None,
    backend: Backend,
    matrix: Floats,
    n_levels: int,
) -> tuple[CellBlock, Floats]:
    """Multiply the loadings by `matrix`, and add their sums by level to `total`."""
    state, column_sums = backend.change_basis(cells.state, matrix)
    cells = cells._replace(state=state)
    sums = column_sums[None] if n_levels == 1 else cells.sum_loadings(n_levels)
    return cells, sums if total is None else total + sums


def reset_block_extrapolation(
    span: slice, cells: CellBlock, total: Floats | None, n_levels: int
) -> tuple[CellBlock, Floats]:
    """Discard the loadings' extrapolation, and add their sums by level to `total`."""
    cells = cells._replace(state=cells.state.reset_extrapolation())
    sums = cells.sum_loadings(n_levels)
    return cells, sums if total is None else total + sums
