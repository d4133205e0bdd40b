"""Limiting BLAS to one thread, so that its thread count changes no result.

threadpoolctl's limits are thread-local for some libraries and process-wide for others. Only the
thread that set a process-wide OpenBLAS limit can restore it, and concurrent calls may end in any
order. So a dedicated thread holds that limit from the first call's start to the last call's end.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import Event, Lock, Thread

from threadpoolctl import get_cached_controller

_lock = Lock()
_shared_limit = ExitStack()
_active_calls: set[object] = set()


def _limit_in_current_thread() -> AbstractContextManager[object]:
    return get_cached_controller().select(user_api="blas").limit(limits=1)


@contextmanager
def _limit_in_dedicated_thread() -> Iterator[None]:
    applied, released = Event(), Event()

    def hold_limit() -> None:
        try:
            with _limit_in_current_thread():
                applied.set()
                released.wait()
        finally:
            applied.set()

    thread = Thread(target=hold_limit, name="sctopics-blas-limit", daemon=True)
    thread.start()
    try:
        applied.wait()
        yield
    finally:
        released.set()
        thread.join()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS on one thread inside the block. Calls may be nested or concurrent."""
    call = object()
    try:
        with _lock:
            if not _active_calls:
                _shared_limit.enter_context(_limit_in_dedicated_thread())
            _active_calls.add(call)
        with _limit_in_current_thread():
            yield
    finally:
        with _lock:
            _active_calls.discard(call)
            if not _active_calls:
                _shared_limit.close()
