"""The operations on the non-zeros, behind one protocol."""

from functools import singledispatch

from ..matrix.counts import Counts
from .cpu import CpuBackend
from .protocol import Backend


@singledispatch
def get_backend(counts: Counts) -> Backend:
    """Return the back end for `counts`. Another back end registers its subclass of `Counts`."""
    return CpuBackend()
