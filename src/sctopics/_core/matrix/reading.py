"""Reading any matrix, in memory or on disk, as consecutive chunks of rows."""

from collections.abc import Callable
from functools import partial
from itertools import batched, pairwise
from os import fstat
from typing import Any

import numpy as np
from scipy import sparse

from ..simd.threads import get_thread_count
from ..types import Integers
from .block_cache import BlockCache, Loader
from .csr import CsrArrays, hstack_csr, slice_csr, transpose_csr
from .validation import compute_margins

#: The entries of a dense matrix that are read at once: 64 MiB of float32.
_DENSE_CHUNK_SIZE = 2**24
#: The column blocks that are loaded at once. Each may hold a file descriptor; macOS allows 256.
_MAX_OPEN_BLOCKS = 32


def compute_chunk_bounds(indptr: Integers, max_nnz: int, max_rows: int = 2**62) -> list[int]:
    """Return row boundaries such that each chunk ends with the row that reaches a limit."""
    bounds = [0]
    while bounds[-1] < len(indptr) - 1:
        stop = int(np.searchsorted(indptr, int(indptr[bounds[-1]]) + max_nnz))
        bounds.append(min(stop, bounds[-1] + max_rows, len(indptr) - 1))
    return bounds


def is_in_memory(matrix: Any) -> bool:
    """Return whether `matrix` is a NumPy array or a SciPy sparse matrix."""
    return isinstance(matrix, np.ndarray) or sparse.issparse(matrix)


def is_csc(matrix: Any) -> bool:
    """Return whether `matrix`, or each of its Dask chunks, is CSC."""
    return getattr(getattr(matrix, "_meta", matrix), "format", None) == "csc"


def to_csr_arrays(chunk: Any) -> CsrArrays:
    """Convert a small dense, sparse or Dask matrix to CSR arrays."""
    chunk = chunk.compute(num_workers=get_thread_count()) if hasattr(chunk, "compute") else chunk
    if sparse.issparse(chunk):
        return slice_csr(chunk.tocsr(), 0, chunk.shape[0])
    chunk = np.asarray(chunk)
    flat_indices = np.flatnonzero(chunk != 0)
    indptr = np.searchsorted(flat_indices, np.arange(len(chunk) + 1) * chunk.shape[1])
    rows = np.repeat(np.arange(len(chunk)), np.diff(indptr))
    columns = flat_indices - rows * chunk.shape[1]
    return CsrArrays.from_arrays(indptr, columns, chunk[rows, columns])


def create_chunk_loaders(
    matrix: Any, max_nnz: int, max_rows: int, cache: BlockCache
) -> list[Loader]:
    """Return a loader for each chunk of rows. CSC input is first transposed into `cache`."""
    if not is_csc(matrix):
        return _create_checked_loaders(matrix, max_nnz, max_rows)
    n_rows = matrix.shape[0]
    column_blocks, offsets, indptr = [], [0], np.zeros(n_rows + 1, np.int64)
    # Each column block has its own pointers, so it should hold many more non-zeros than rows.
    for load_columns in _create_checked_loaders(matrix, max(max_nnz, 32 * n_rows), 2**62):
        columns = load_columns()
        compute_margins(columns, n_rows)  # Raises on indices out of bounds.
        rows = transpose_csr(columns, n_rows)
        column_blocks.append(cache.store_block(rows))
        offsets.append(offsets[-1] + columns.n_rows)
        indptr += rows.indptr
    ranges = pairwise(compute_chunk_bounds(indptr, max_nnz, max_rows))
    return [partial(load_row_range, column_blocks, offsets[:-1], *bounds) for bounds in ranges]


def load_row_range(
    column_blocks: list[Loader], offsets: list[int], start: int, stop: int
) -> CsrArrays:
    """Load the rows ``start:stop`` of a matrix stored as column blocks that start at `offsets`."""
    batches = []
    for batch in batched(zip(column_blocks, offsets, strict=True), _MAX_OPEN_BLOCKS, strict=False):
        loaders, batch_offsets = zip(*batch, strict=True)
        batches.append(
            hstack_csr([load().slice_rows(start, stop) for load in loaders], batch_offsets)
        )
    return hstack_csr(batches, [0] * len(batches))


def _create_checked_loaders(matrix: Any, max_nnz: int, max_rows: int) -> list[Loader]:
    """Return loaders of chunks along the major axis, which report storage errors as OSError."""
    if is_in_memory(matrix):
        return _create_loaders(matrix, max_nnz, max_rows)
    loaders = _read_from_storage(matrix, partial(_create_loaders, matrix, max_nnz, max_rows))
    return [partial(_read_from_storage, matrix, load) for load in loaders]


def _read_from_storage(matrix: Any, load: Callable[[], Any]) -> Any:
    remedy = "If they are in a file, it may be truncated or damaged: copy or write it again."
    try:
        result = load()
    except (KeyError, OSError, RuntimeError, ValueError) as error:
        raise OSError(f"The counts could not be read ({error}). {remedy}") from error
    # If a file is truncated after it was opened, HDF5 reads zeros past its end.
    file = getattr(getattr(matrix, "group", matrix), "file", None)
    if (
        file is not None
        and (file.driver, file.mode) == ("sec2", "r")
        and fstat(file.id.get_vfd_handle()).st_size < file.id.get_filesize()
    ):
        raise OSError(f"The counts could not be read ({file.filename} has shrunk). {remedy}")
    return result


def _create_loaders(matrix: Any, max_nnz: int, max_rows: int) -> list[Loader]:
    if getattr(matrix, "format", None) in ("csr", "csc"):
        if not sparse.issparse(matrix):  # Read a backed matrix through its lazy datasets.
            matrix = CsrArrays(*(matrix.group[name] for name in CsrArrays._fields))
        bounds = compute_chunk_bounds(np.asarray(matrix.indptr[:], np.int64), max_nnz, max_rows)
        return [partial(slice_csr, matrix, start, stop) for start, stop in pairwise(bounds)]
    matrix = matrix.tocsr() if sparse.issparse(matrix) else matrix
    matrix = matrix.T if is_csc(matrix) else matrix
    if hasattr(matrix, "dask"):
        bounds = np.unique(np.cumsum([0, *matrix.chunks[0]])).tolist()
    else:
        step = max(1, _DENSE_CHUNK_SIZE // matrix.shape[1])
        bounds = [*range(0, matrix.shape[0], step), matrix.shape[0]]
    return [partial(_load_slice, matrix, start, stop) for start, stop in pairwise(bounds)]


def _load_slice(matrix: Any, start: int, stop: int) -> CsrArrays:
    return to_csr_arrays(matrix[start:stop])
