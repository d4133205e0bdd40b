"""Reading a matrix once, to validate it, sum its margins and split it into blocks of cells."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from ..types import Integers
from .block_cache import BlockCache, Loader, run_loaders
from .csr import CsrArrays, vstack_csr
from .reading import compute_chunk_bounds, create_chunk_loaders, is_in_memory
from .validation import Margins, canonicalize_counts, concatenate_margins


class Checker:
    """A source of validated blocks. `margins` is complete once `iterate_blocks` is exhausted."""

    margins: Margins

    def __init__(
        self,
        matrix: Any,
        columns: Integers | None,
        allow_fractional: bool,
        block_limits: tuple[int, int],
        cache: BlockCache,
    ) -> None:
        self._matrix, self._columns, self._allow_fractional = matrix, columns, allow_fractional
        self._max_nnz, self._max_rows = block_limits
        self._cache, self._chunk_bounds = cache, [0]
        self._loaders = create_chunk_loaders(matrix, *block_limits, cache)

    def iterate_blocks(self) -> Iterator[CsrArrays]:
        """Yield blocks whose boundaries do not depend on the input's chunks. Call this once."""
        pending: list[CsrArrays] = []
        for chunk in self._iterate_chunks():
            pending.append(chunk)
            if not self._fills_block(*pending):
                continue
            rows, pending = vstack_csr(pending), []
            bounds = compute_chunk_bounds(rows.indptr, self._max_nnz, self._max_rows)
            for start, stop in pairwise(bounds):
                if self._fills_block(block := rows.slice_rows(start, stop)):
                    yield block
                else:
                    pending = [block]
        if pending:
            yield vstack_csr(pending)

    def _fills_block(self, *chunks: CsrArrays) -> bool:
        n_rows, nnz = sum(rows.n_rows for rows in chunks), sum(len(rows.data) for rows in chunks)
        return n_rows >= self._max_rows or nnz >= self._max_nnz

    def _iterate_chunks(self) -> Iterator[CsrArrays]:
        for chunk in run_loaders(self._loaders, read_ahead=not is_in_memory(self._matrix)):
            first_row = self._chunk_bounds[-1]
            rows, margins = self._validate_chunk(chunk, first_row)
            # Accumulate now, since a wide matrix has many chunks, each with margins per gene.
            self.margins = concatenate_margins(self.margins, margins) if first_row else margins
            self._chunk_bounds.append(first_row + rows.n_rows)
            yield rows

    def _validate_chunk(self, rows: CsrArrays, first_row: int) -> tuple[CsrArrays, Margins]:
        n_columns, columns = self._matrix.shape[1], self._columns
        return canonicalize_counts(rows, n_columns, columns, first_row, self._allow_fractional)

    def reread_block(self, cells: slice) -> CsrArrays:
        """Read and validate these cells of the input matrix again."""
        chunks = []
        for load, (start, stop) in zip(self._loaders, pairwise(self._chunk_bounds), strict=True):
            if start < cells.stop and cells.start < stop:
                overlap = load().slice_rows(
                    max(cells.start - start, 0), min(cells.stop, stop) - start
                )
                chunks.append(self._validate_chunk(overlap, start)[0])
        return vstack_csr(chunks)

    def keep_in_memory(self, rows: CsrArrays) -> Loader | None:
        """Return a loader for a block that is a view of the input or fits the cache, else None."""
        if sparse.issparse(self._matrix) and all(
            np.may_share_memory(getattr(rows, name), getattr(self._matrix, name, 0))
            for name in ("indices", "data")
        ):
            return lambda: rows
        return self._cache.store_block(rows) if rows.nbytes <= self._cache.remaining_bytes else None
