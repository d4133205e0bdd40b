"""Running serial kernels on several threads.

numba's `parallel=True` aborts after a fork and is not thread-safe. Here each thread runs the same
kernel, and fetches one task at a time. A task writes only its own output, so the result does not
depend on the number of threads.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from math import ceil
from numbers import Integral
from threading import current_thread
from typing import Any

from .blas import limit_blas_threads
from .thread_pool import SpinThreadPool
from .work_counter import create_work_counter

#: The least work that pays for another thread, which must first unbox the kernel's arguments.
_MIN_NS_PER_THREAD = 3e4
#: The longest time in a kernel, during which Ctrl-C is not handled.
_INTERRUPT_INTERVAL_NS = 1.5e8
_THREAD_LIMIT_VARIABLES = ("SLURM_CPUS_PER_TASK", "NUMBA_NUM_THREADS")

_active_pool: ContextVar[SpinThreadPool | None] = ContextVar("active_pool", default=None)


def resolve_n_jobs(n_jobs: int | None) -> int:
    """Resolve `n_jobs`: None and -1 mean all cores that the process may use, -2 all but one."""
    n_jobs = -1 if n_jobs is None else n_jobs
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(
            f"n_jobs must be a non-zero integer, or None for all cores, not {n_jobs!r}."
        )
    if n_jobs > 0:
        return int(n_jobs)
    from joblib import cpu_count  # It respects affinity masks and container quotas.

    values = (os.environ.get(name, "").strip() for name in _THREAD_LIMIT_VARIABLES)
    limits = [int(value) for value in values if value.isdecimal() and int(value) > 0]
    return max(1, min([cpu_count(), *limits]) + 1 + int(n_jobs))


def get_thread_count() -> int:
    """Return the thread count of the enclosing `use_threads`, or else the default count."""
    return pool.n_threads if (pool := _active_pool.get()) else resolve_n_jobs(None)


@contextmanager
def use_threads(n_jobs: int | None = None) -> Iterator[None]:
    """Let `run_parallel` use `n_jobs` threads. Outside such a block it uses one."""
    pool = SpinThreadPool(resolve_n_jobs(n_jobs))
    with closing(pool), limit_blas_threads(), _active_pool.set(pool):
        yield


def run_parallel(kernel: Callable[..., None], n_tasks: int, cost_ns: float, *args: Any) -> None:
    """Call ``kernel(work_counter, *args)`` on each thread until all `n_tasks` tasks are done.

    `cost_ns` estimates the total serial time. Long jobs run in rounds, so that Ctrl-C is handled.
    """
    pool = _active_pool.get()
    # Other threads can inherit the context, but a pool runs one job at a time.
    max_threads = pool.n_threads if pool and pool.owner is current_thread() else 1
    n_threads = max(1, min(max_threads, n_tasks, int(cost_ns / _MIN_NS_PER_THREAD)))
    n_rounds = max(1, min(ceil(cost_ns / _INTERRUPT_INTERVAL_NS / n_threads), n_tasks // n_threads))
    if not getattr(kernel, "signatures", True):
        kernel(create_work_counter(0, 0, 1), *args)  # Compile where Ctrl-C can interrupt.
    for round_index in range(n_rounds):
        work_counter = create_work_counter(round_index, n_tasks, n_rounds)
        if pool and n_threads > 1:
            pool.run_job(lambda counter: kernel(counter, *args), work_counter, n_threads - 1)
        else:
            kernel(work_counter, *args)
