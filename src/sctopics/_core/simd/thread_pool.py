"""A thread pool whose threads spin, without the GIL, before they block.

Waking a blocked thread takes about 0.1 ms, and a small fit has hundreds of jobs that are not much
longer.
"""

from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread, current_thread
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..types import Integers
from .jit import kernel
from .vector import emit_llvm_call, emit_pointer
from .work_counter import N_FINISHED, NEXT, STOP, STRIDE, create_work_counter, fetch_and_add

#: Spin iterations before a thread blocks: about half a millisecond on x86.
_MAX_SPIN_COUNT = 30_000


@intrinsic
def _pause_and_load(typing_context: Any, array: Any, index: Any) -> Any:
    """Yield the core to its other hardware thread, then load ``array[index]`` atomically."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if builder.module.triple.startswith("x86"):
            emit_llvm_call(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])
        pointer = emit_pointer(context, builder, array, args[0], args[1], ir.IntType(64))
        return builder.load_atomic(pointer, "monotonic", 8)

    return types.int64(array, types.intp), codegen


@kernel
def _spin_wait(work_counter: Integers, n_workers: int) -> None:
    """Spin until `n_workers` workers have finished, for at most `_MAX_SPIN_COUNT` iterations.

    A worker passes 0, to count itself as finished and spin until a task of the next job is
    fetched. Either event shows that the other thread has released the GIL.
    """
    fetch_and_add(work_counter, N_FINISHED, n_workers == 0)
    for _ in range(_MAX_SPIN_COUNT):
        if n_workers:
            if _pause_and_load(work_counter, N_FINISHED) >= n_workers:
                return
        elif work_counter[STRIDE] <= _pause_and_load(work_counter, NEXT) < work_counter[STOP]:
            return


class SpinThreadPool:
    """The worker threads of one `owner` thread. They start on first use."""

    def __init__(self, n_threads: int) -> None:
        self.n_threads, self.owner = n_threads, current_thread()
        self._work_counter = create_work_counter(0, 0, 1)
        self._workers: list[Thread] = []
        self._jobs: SimpleQueue[Callable[[Integers], None] | None] = SimpleQueue()
        self._errors: SimpleQueue[Exception | None] = SimpleQueue()

    def run_job(self, job: Callable[[Integers], None], counter: Integers, n_workers: int) -> None:
        """Call ``job(counter)`` on this thread and on `n_workers` workers, and wait for them."""
        while len(self._workers) < n_workers:
            _spin_wait(create_work_counter(1, 2, 1), 0)  # Compile where Ctrl-C can interrupt.
            self._workers.append(Thread(target=self._run_worker, daemon=True))
            self._workers[-1].start()
        self._work_counter[:] = counter
        for _ in range(n_workers):
            self._jobs.put(job)
        try:
            job(self._work_counter)
        finally:
            # Cancel the remaining tasks, and the jobs that no worker has started.
            self._work_counter[NEXT] = counter[STOP]
            with suppress(Empty):
                while n_workers and self._jobs.get_nowait():
                    n_workers -= 1
            if n_workers:
                _spin_wait(self._work_counter, n_workers)
            errors = [self._errors.get() for _ in range(n_workers)]
        for error in filter(None, errors):
            raise error

    def _run_worker(self) -> None:
        while job := self._jobs.get():
            try:
                self._errors.put(job(self._work_counter))
            except Exception as error:
                self._errors.put(error)
            _spin_wait(self._work_counter, 0)

    def close(self) -> None:
        """Stop and join the workers."""
        for _ in self._workers:
            self._jobs.put(None)
        for worker in filter(Thread.is_alive, self._workers):
            worker.join()
