"""A validated count matrix, which is always traversed in blocks of cells."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

from ..types import Floats, Integers
from .block_cache import BlockCache, Loader, prefault_pages, run_loaders
from .checker import Checker
from .csr import CsrArrays, add_rows_by_group, copy_rows_to_dense, transpose_csr
from .packing import SortedRows, pack_rows_and_columns
from .reading import compute_chunk_bounds, is_in_memory, load_row_range
from .validation import Margins

#: A block's loadings should fit the CPU cache, and its non-zeros outweigh its gene statistics.
MAX_BLOCK_CELLS = 2**14
MIN_BLOCK_NONZEROS, MAX_BLOCK_NONZEROS = 2**23, 2**25
#: Bytes of prepared blocks kept in memory, plus a multiple of an in-memory input's size as CSR.
MEMORY_BUDGET, _INPUT_SIZE_MULTIPLE = 2**28, 1.45
#: What a map-reduce task receives: a `Block`, a `PackedBlock`, or only the slice of cells.
type BlockView = Literal["block", "packed", "cells"]


class Block(NamedTuple):
    """Consecutive cells as CSR, and the indices of the non-empty ones by decreasing length."""

    cells: slice
    by_cell: CsrArrays
    cell_order: Integers


class PackedBlock(NamedTuple):
    """A block and its transpose in the packed layout. Cell indices are relative to the block."""

    cells: slice
    by_cell: SortedRows
    by_gene: SortedRows


class BlockLoader(NamedTuple):
    """The source of one `Block`."""

    cells: slice
    load_rows: Loader
    #: None if it is computed on each load.
    cell_order: Integers | None
    rereads_source: bool

    def load(self) -> Block:
        """Load the block."""
        rows = self.load_rows()
        order = rows.argsort_by_length() if self.cell_order is None else self.cell_order
        return Block(self.cells, rows, order)


class Counts:
    """A cells x genes matrix. Its blocks depend on the values only, not on the input's format."""

    #: Whether map-reduce tasks run in this process.
    is_local = True

    def __init__(self, margins: Margins, loaders: list[BlockLoader], cache: BlockCache) -> None:
        self.margins, self._loaders, self._cache = margins, loaders, cache
        self.cell_totals, self.gene_totals = margins.cell_totals, margins.gene_totals
        self.shape = (len(self.cell_totals), len(self.gene_totals))
        self.nnz = int(margins.nnz_per_gene.sum())
        self.total = float(self.gene_totals.sum())
        self.block_slices = [loader.cells for loader in loaders]
        self.is_single_local_block = self.is_local and len(loaders) == 1

    def iterate_blocks(self) -> Iterator[Block]:
        """Yield each block."""
        rereads_source = any(loader.rereads_source for loader in self._loaders)
        return run_loaders([loader.load for loader in self._loaders], read_ahead=rereads_source)

    def iterate_packed_blocks(self) -> Iterator[PackedBlock]:
        """Yield each block in the packed layout. The first call packs and caches all of them."""
        return run_loaders(self._packed_loaders, read_ahead=self._cache.has_spilled)

    @cached_property
    def _packed_loaders(self) -> Sequence[Callable[[], PackedBlock]]:
        cache, loaders = self._cache, []
        for block in self.iterate_blocks():
            layouts = pack_rows_and_columns(block.by_cell, self.shape[1])
            stored = [(cache.store_block(rows), fields) for rows, *fields in layouts]
            loaders.append(partial(_load_packed_block, cache, block.cells, stored))
        return loaders

    def map_reduce_blocks(
        self, task: Callable[..., Any], states: Sequence[Any], *args: Any, view: BlockView = "block"
    ) -> tuple[Sequence[Any], Any]:
        """Fold ``state, total = task(block, state, total, *args)`` over the blocks.

        `states` has one entry per block. The total starts as None, and the totals of different
        blocks must support ``+``. Returns the new states and the total.
        """
        new_states, total = [], None
        iterators = {
            "block": self.iterate_blocks,
            "packed": self.iterate_packed_blocks,
            "cells": self.block_slices.copy,
        }
        for block, state in zip(iterators[view](), states, strict=True):
            new_state, total = task(block, state, total, *args)
            new_states.append(new_state)
        return new_states, total

    def gather_states(self, states: Sequence[Any]) -> Sequence[Any]:
        """Return the states of a map-reduce as objects in this process."""
        return states

    def iterate_gene_chunks(self) -> Iterator[tuple[slice, CsrArrays]]:
        """Yield ranges of genes with a bounded number of non-zeros, as genes x cells CSR."""
        transposes = (
            transpose_csr(block.by_cell, self.shape[1]) for block in self.iterate_blocks()
        )
        loaders = list(map(self._cache.store_block, transposes))
        offsets = [cells.start for cells in self.block_slices]
        indptr = np.append(0, self.margins.nnz_per_gene.cumsum())
        for start, stop in pairwise(compute_chunk_bounds(indptr, 2 * MIN_BLOCK_NONZEROS)):
            yield slice(start, stop), load_row_range(loaders, offsets, start, stop)

    def take(
        self,
        cells: Integers | None = None,
        genes: Integers | None = None,
        weights: Floats | None = None,
    ) -> Counts:
        """Copy the sorted `cells` and the `genes`, and multiply those genes by `weights`."""
        cells = np.arange(self.shape[0]) if cells is None else cells
        chunks = self._map_cells(_take_block_cells, cells, self.shape[1])
        chunks = chunks if genes is None else [chunk[:, genes] for chunk in chunks]
        if weights is not None:
            for chunk in chunks:
                chunk.data = chunk.data * weights.astype(np.float32)[chunk.indices]
        return _concatenate_chunks(chunks)

    def take_dense(self, cells: Integers, genes: Integers) -> Floats:
        """Copy the sorted `cells` and the distinct `genes` into a dense float64 array."""
        # Other genes go to one more column, which avoids a branch per non-zero.
        columns = np.full(self.shape[1], len(genes), np.int32)
        columns[genes] = np.arange(len(genes))
        chunks = self._map_cells(_take_block_dense, cells, columns, len(genes))
        return np.vstack(chunks, dtype=float)

    def _map_cells(self, task: Callable[..., Any], cells: Integers, *args: Any) -> Sequence[Any]:
        """Return the results of `task` on each block, with its part of the sorted `cells`."""
        split_indices = np.searchsorted(cells, [block.start for block in self.block_slices[1:]])
        return self.gather_states(
            self.map_reduce_blocks(task, np.split(cells, split_indices), *args)[0]
        )

    def divide_by_group_factors(self, divisors: Floats, codes: Integers) -> Counts:
        """Copy the counts, each divided by ``divisors[gene, codes[cell]]``."""
        chunks, divisors_by_code = [], divisors.T.astype(np.float32, order="C")
        for block in self.iterate_blocks():
            chunk = block.by_cell.to_scipy(self.shape[1])
            entry_codes = np.repeat(codes[block.cells], np.diff(chunk.indptr))
            chunk.data = chunk.data / divisors_by_code[entry_codes, chunk.indices]
            chunks.append(chunk)
        return _concatenate_chunks(chunks)

    def compute_weighted_totals(self, weights: Floats) -> Floats:
        """Return ``counts @ weights``: each cell's total, with one weight per gene."""
        block_totals, _ = self.map_reduce_blocks(
            _multiply_block, self.block_slices, weights.astype(np.float32)
        )
        return np.concatenate(self.gather_states(block_totals), dtype=np.float64)

    def compute_group_totals(self, codes: Integers, n_groups: int) -> Floats:
        """Return the genes x groups totals, where `codes` gives each cell's group."""
        block_codes = [codes[cells] for cells in self.block_slices]
        return self.map_reduce_blocks(_add_group_totals, block_codes, n_groups, self.shape[1])[1].T


def build_indicator_matrix(codes: Integers, n_groups: int) -> sparse.csc_array:
    """Return the float64 groups x cells indicator matrix of `codes`."""
    size = len(codes)
    return sparse.csc_array((np.ones(size), codes, np.arange(size + 1)), shape=(n_groups, size))


def _load_packed_block(cache: BlockCache, cells: slice, stored: list[Any]) -> PackedBlock:
    by_cell, by_gene = (SortedRows(load_rows(), *fields) for load_rows, fields in stored)
    if cache.has_spilled:
        prefault_pages(by_cell.rows)
        prefault_pages(by_gene.rows)
    return PackedBlock(cells, by_cell, by_gene)


def _concatenate_chunks(chunks: Sequence[Any]) -> Counts:
    matrix = chunks[0] if len(chunks) == 1 else sparse.vstack(chunks, format="csr")
    return build_counts(matrix, allow_fractional=True)


def _take_block_cells(block: Block, cells: Integers, total: None, n_genes: int) -> tuple[Any, None]:
    matrix = block.by_cell.to_scipy(n_genes)
    return matrix if len(cells) == matrix.shape[0] else matrix[cells - block.cells.start], None


def _take_block_dense(
    block: Block, cells: Integers, total: None, columns: Integers, n_columns: int
) -> tuple[Floats, None]:
    dense = np.zeros((len(cells), n_columns + 1), np.float32)
    copy_rows_to_dense(*block.by_cell, cells.astype(np.int64) - block.cells.start, columns, dense)
    return dense[:, :-1], None


def _multiply_block(block: Block, _: slice, total: None, weights: Floats) -> tuple[Floats, None]:
    return block.by_cell.to_scipy(len(weights)) @ weights, None


def _add_group_totals(
    block: Block, codes: Integers, total: Floats | None, n_groups: int, n_genes: int
) -> tuple[None, Floats]:
    total = np.zeros((n_groups, n_genes)) if total is None else total
    add_rows_by_group(*block.by_cell, codes.astype(np.int32), total)
    return None, total


def _compute_memory_budget(matrix: Any) -> float:
    if not is_in_memory(matrix):
        return 3 * MEMORY_BUDGET
    nnz = matrix.nnz if sparse.issparse(matrix) else np.count_nonzero(matrix)
    return MEMORY_BUDGET + _INPUT_SIZE_MULTIPLE * 8 * nnz


def build_counts(
    matrix: Any, columns: Integers | None = None, *, allow_fractional: bool = False
) -> Counts:
    """Validate every value of `matrix`, or of its `columns`, and split it into blocks."""
    n_genes = matrix.shape[1] if columns is None else len(columns)
    max_nnz = int(np.clip(400 * n_genes, MIN_BLOCK_NONZEROS, MAX_BLOCK_NONZEROS))
    cache = BlockCache(_compute_memory_budget(matrix))
    checker = Checker(matrix, columns, allow_fractional, (max_nnz, MAX_BLOCK_CELLS), cache)
    loaders, cells = [], slice(0, 0)
    for rows in checker.iterate_blocks():
        cells = slice(cells.stop, cells.stop + rows.n_rows)
        memory_loader = checker.keep_in_memory(rows)
        load_rows = memory_loader or partial(checker.reread_block, cells)
        loaders.append(
            BlockLoader(cells, load_rows, rows.argsort_by_length(), memory_loader is None)
        )
    return Counts(checker.margins, loaders, cache)
