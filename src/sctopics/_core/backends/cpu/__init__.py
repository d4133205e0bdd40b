"""The back end of numba kernels, in which each SIMD lane works on one row."""

from .basis_change import change_basis
from .converge import solve_rows
from .log_rates import sum_log_rates
from .matmul import matmat, rmatmat
from .state import PaddedState
from .update import accumulate, update_from_statistics, update_rows


class CpuBackend:
    """Implements `protocol.Backend`."""

    create_state = staticmethod(PaddedState.from_values)
    update_rows = staticmethod(update_rows)
    accumulate = staticmethod(accumulate)
    update_from_statistics = staticmethod(update_from_statistics)
    solve_rows = staticmethod(solve_rows)
    change_basis = staticmethod(change_basis)
    matmat = staticmethod(matmat)
    rmatmat = staticmethod(rmatmat)
    sum_log_rates = staticmethod(sum_log_rates)
