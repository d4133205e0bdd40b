"""Thread counts, the thread pool, read-ahead and the BLAS limit."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context

import joblib
import pytest
from threadpoolctl import ThreadpoolController

from sctopics._core.matrix.block_cache import run_loaders
from sctopics._core.simd.threads import get_thread_count, resolve_n_jobs, run_parallel, use_threads


@pytest.mark.parametrize(
    ("slurm", "numba", "expected"),
    [("", "", 8), ("3", "", 3), ("", "2", 2), ("3", "5", 3), ("64", "", 8), ("0", "many", 8)],
)
def test_default_thread_count_is_the_lowest_limit(monkeypatch, slurm, numba, expected):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 8)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm)
    monkeypatch.setenv("NUMBA_NUM_THREADS", numba)
    assert [resolve_n_jobs(n) for n in (None, -1, -2, 12)] == [expected, expected, expected - 1, 12]


def test_read_ahead_starts_a_thread_only_if_allowed(monkeypatch):
    def get_loader_thread_ids():
        return set(run_loaders([threading.get_ident] * 3, read_ahead=True))

    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert get_loader_thread_ids() == {threading.get_ident()}
    with use_threads(2):
        assert threading.get_ident() not in get_loader_thread_ids()


def test_read_ahead_loaders_see_the_callers_thread_limit():
    with use_threads(37):
        assert list(run_loaders([get_thread_count] * 3, read_ahead=True)) == [37] * 3


def test_thread_with_inherited_context_does_not_use_the_pool():
    def count_kernel_threads(barrier):
        thread_ids = set()

        def record_thread(_):
            thread_ids.add(threading.get_ident())
            barrier.wait(60)

        run_parallel(record_thread, 2, 1e6)
        return len(thread_ids)

    with use_threads(2), ThreadPoolExecutor(1) as executor:
        assert count_kernel_threads(threading.Barrier(2)) == 2
        future = executor.submit(copy_context().run, count_kernel_threads, threading.Barrier(1))
        assert future.result() == 1


@pytest.fixture
def blas():
    """The BLAS libraries, set to two threads with no limiter open."""
    controller = ThreadpoolController().select(user_api="blas")
    if not len(controller):
        pytest.skip("threadpoolctl does not control this BLAS")
    limiter = controller.limit(limits=2)
    with controller.limit():  # Exiting a limiter releases this thread's control of OpenBLAS.
        pass
    yield controller
    with limiter:
        pass


def get_thread_counts(controller):
    return {library["num_threads"] for library in controller.info()}


@pytest.mark.parametrize("exit_order", [(0, 1), (1, 0)])
def test_blas_limit_lasts_until_the_last_concurrent_call_exits(blas, exit_order):
    def enter_nested_calls(stack):
        stack.enter_context(use_threads(1))
        with use_threads(1):
            pass

    def count_under_limit():
        with blas.limit(limits=1):
            return get_thread_counts(blas)

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        threads = [(first, ExitStack()), (second, ExitStack())]
        for executor, stack in threads:
            executor.submit(enter_nested_calls, stack).result()
        counts_before_exit = []
        for executor, stack in (threads[index] for index in exit_order):
            counts_before_exit.append(executor.submit(get_thread_counts, blas).result())
            executor.submit(stack.close).result()
        assert counts_before_exit == [{1}, {1}]
        assert get_thread_counts(blas) == {2}
        assert count_under_limit() == {1}


def test_blas_limit_is_restored_inside_the_callers_limiter_after_an_error(blas):
    with blas.limit(limits=2):
        with pytest.raises(ValueError, match=r"\{1\}"), use_threads(1):
            raise ValueError(get_thread_counts(blas))
        assert get_thread_counts(blas) == {2}


def test_thread_pool_propagates_worker_exception_and_remains_usable():
    caller_id, barrier, initial_thread_count = (
        threading.get_ident(),
        threading.Barrier(3),
        threading.active_count(),
    )
    thread_ids = set()

    def raise_in_workers(work_counter):
        barrier.wait(60)
        if threading.get_ident() != caller_id:
            raise MemoryError

    def record_thread(work_counter):
        barrier.wait(60)
        thread_ids.add(threading.get_ident())

    with use_threads(3):
        with pytest.raises(MemoryError):
            run_parallel(raise_in_workers, 3, 1e6)
        run_parallel(record_thread, 3, 1e6)
    assert len(thread_ids) == 3
    assert threading.active_count() <= initial_thread_count
