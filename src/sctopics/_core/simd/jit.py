"""Compilation decorators: `kernel` for functions that Python calls, the others for their parts."""

from collections.abc import Callable
from typing import Any, NoReturn

from numba import config, njit

from .kernel_cache import KernelCache

# A C wrapper would be a second copy of each function for LLVM to optimise.
_JIT_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, without the GIL or division checks, and cache on disk."""
    if config.DISABLE_JIT:
        return _raise_jit_disabled
    dispatcher = njit(nogil=True, **_JIT_OPTIONS)(function)
    dispatcher._cache = KernelCache(function)
    return dispatcher


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a part of a kernel that borrows arrays, and neither allocates nor returns one.

    Reference counting is disabled, since it would put atomic instructions into the inner loops.
    """
    return inlined_with_allocation(function, _nrt=False)


def inlined_with_allocation(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a part of a kernel that may allocate arrays."""
    return njit(forceinline=True, no_cpython_wrapper=True, **_JIT_OPTIONS, **options)(function)


def _raise_jit_disabled(*_: Any) -> NoReturn:
    raise RuntimeError(
        "NUMBA_DISABLE_JIT is set, but the kernels of sctopics use vector instructions and cannot "
        "run as plain Python. Unset NUMBA_DISABLE_JIT and restart Python."
    )
