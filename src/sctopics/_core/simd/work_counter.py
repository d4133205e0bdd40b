"""The atomic counter from which threads fetch the task indices of a parallel job."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..types import Integers
from .jit import inlined
from .vector import emit_pointer

#: The entries of a work counter. The last is the number of workers that have finished.
NEXT, STOP, STRIDE, N_FINISHED = range(4)


def create_work_counter(start: int, stop: int, stride: int) -> Integers:
    """Return a counter over the tasks ``range(start, stop, stride)``, with start < stride."""
    return np.array([start, stop, stride, 0], np.int64)


@intrinsic
def fetch_and_add(typing_context: Any, array: Any, index: Any, increment: Any) -> Any:
    """Add `increment` to ``array[index]`` atomically, and return the previous value."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = emit_pointer(context, builder, array, args[0], args[1], ir.IntType(64))
        return builder.atomic_rmw("add", pointer, args[2], "monotonic")

    return types.int64(array, types.intp, types.int64), codegen


@inlined
def fetch_next_task(work_counter: Integers) -> int:
    """Return the next task index, or -1 if none is left. numba cannot type this in a walrus."""
    task_index = fetch_and_add(work_counter, NEXT, work_counter[STRIDE])
    return task_index if task_index < work_counter[STOP] else -1
