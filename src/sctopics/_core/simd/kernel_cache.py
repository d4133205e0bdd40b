"""An on-disk cache of compiled kernels, in which any failure costs only a recompilation.

numba's own cache misses changes outside a kernel's file, raises on a full disk or a corrupt file,
and numbers its files through an index, so two processes that save at once can swap their code.
Here a file is named by a hash of the source, the argument types, the processor and the compiler.
It never goes stale, so different installations and machines can share one directory.
"""

import pickle
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import llvmlite
import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from platformdirs import user_cache_path

from ..progress import logger
from .source_hash import compute_cache_key, hash_source_files

_PACKAGE_CACHE_DIRECTORY = Path(__file__).with_name("__pycache__")
_NUMBA_SETTINGS = "BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT"
_log_once = cache(logger.info)


def _get_cache_directories() -> list[Path]:
    """Return the directories to search. A new kernel is saved in the first writable one."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "sctopics")]
    return [_PACKAGE_CACHE_DIRECTORY, user_cache_path("sctopics", appauthor=False)]


class KernelCache(NullCache):
    """The saved specialisations of one kernel, behind numba's cache interface."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # Read the files on import, since an upgrade may replace them while this process runs.
        self._file_hashes = hash_source_files(sys.modules[function.__module__])

    def _get_file_name(self, argument_types: Any, codegen: Any) -> str:
        key = compute_cache_key(
            self._file_hashes,
            (self._function.__module__, self._function.__qualname__, argument_types),
            (sys.implementation.cache_tag, getattr(sys, "abiflags", ""), codegen.magic_tuple()),
            (numba.__version__, llvmlite.__version__, np.__version__),
            *(repr(getattr(numba.config, name)) for name in _NUMBA_SETTINGS),
        )
        return f"{self._function.__name__}-{key[:32]}.nbc"

    def load_overload(self, argument_types: Any, context: Any) -> CompileResult | None:
        """Return the saved kernel for `argument_types`, or None if it must be compiled."""
        context.refresh()
        file_name = self._get_file_name(argument_types, context.codegen())
        for directory in _get_cache_directories():
            # zlib's checksum prevents a corrupt file from being executed.
            with suppress(OSError, zlib.error):
                state = pickle.loads(zlib.decompress((directory / file_name).read_bytes()))
                return CompileResult._rebuild(context, *state)
        _log_once("compiling kernels for this processor; later runs load them from the cache.")
        return None

    def save_overload(self, argument_types: Any, compiled: CompileResult) -> None:
        """Save a newly compiled kernel, if any cache directory is writable."""
        # Neither the addresses of this process nor the values in a closure are part of the key.
        if compiled.library.has_dynamic_globals or self._function.__closure__:
            return
        file_name = self._get_file_name(argument_types, compiled.codegen)
        content = zlib.compress(dumps(compiled._reduce()), 1)
        for directory in _get_cache_directories():
            with suppress(OSError):
                return _write_atomically(directory / file_name, content)
        _log_once(
            f"could not save compiled kernels in {directory}, so the next run will compile them "
            "again. Set NUMBA_CACHE_DIR to a writable directory with free space."
        )


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{uuid4().hex}.tmp")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
