"""Storage for prepared blocks: in memory up to a budget, and beyond it in a temporary file."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cached_property
from itertools import islice
from threading import Lock
from typing import IO

import numpy as np

from ..simd.threads import get_thread_count
from .csr import CsrArrays

type Loader = Callable[[], CsrArrays]


class BlockCache:
    """A store of CSR arrays. Its file is unlinked, so a killed process leaves nothing behind."""

    def __init__(self, budget_bytes: float) -> None:
        self.remaining_bytes = budget_bytes
        self.has_spilled = False
        # On Windows, mapping the file moves its position, so mapping must not overlap a write.
        self._position_lock = Lock()

    def store_block(self, rows: CsrArrays) -> Loader:
        """Store `rows`, in memory if they fit `remaining_bytes`, and return their loader."""
        if rows.nbytes <= self.remaining_bytes or len(rows.indices) == 0:
            self.remaining_bytes -= rows.nbytes
            return lambda: rows
        self.has_spilled = True
        try:
            offset = self._append_arrays(rows.indices, rows.data)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Could not write the prepared counts to {tempfile.gettempdir()} "
                f"({error.strerror}). They need 9 to 25 bytes per non-zero count: free disk "
                "space, or set TMPDIR to another disk.",
            ) from error
        indptr, n_indices = rows.indptr, len(rows.indices)
        size = rows.indices.nbytes + rows.data.nbytes

        def load_block() -> CsrArrays:
            # Map on each use, so that only the blocks in use count as resident memory.
            with self._position_lock:
                pages = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ, offset=offset)
            words = np.frombuffer(pages, np.int32)
            return CsrArrays.from_arrays(
                indptr, words[:n_indices], words[n_indices:].view(np.float32)
            )

        return load_block

    def _append_arrays(self, *arrays: np.ndarray) -> int:
        """Write at the first mappable offset after the end of the file, and return that offset."""
        with self._position_lock:
            end = self._file.seek(0, os.SEEK_END)
            offset = end + self._file.write(bytes(-end % mmap.ALLOCATIONGRANULARITY))
            self._file.writelines(array.data for array in arrays)
            self._file.flush()
        return offset

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the cache)
        # Closing the raw file skips a final flush, which would fail again on a full disk.
        weakref.finalize(self, lambda: getattr(file, "raw", file).close())
        return file


def prefault_pages(rows: CsrArrays) -> None:
    """Load memory-mapped arrays from disk now, by reading one value every few pages."""
    for array in (rows.indices, rows.data):
        array[:: 4 * mmap.PAGESIZE].sum()


def run_loaders[T](loaders: Sequence[Callable[[], T]], *, read_ahead: bool) -> Iterator[T]:
    """Yield each loader's result. With `read_ahead`, a thread runs the next loader meanwhile."""
    if not read_ahead or get_thread_count() == 1:
        yield from (load() for load in loaders)
        return
    # Loaders see the caller's thread limit, whatever `sys.flags.thread_inherit_context` is.
    context = copy_context()
    with ThreadPoolExecutor(1) as executor:
        futures = (executor.submit(context.run, load) for load in loaders)
        pending = list(islice(futures, 1))
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.pop(0).result()
