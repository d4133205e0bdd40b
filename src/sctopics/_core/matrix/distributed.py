"""Counts whose blocks stay on the workers of a Dask cluster.

A task processes a group of consecutive blocks, and there are about as many groups as the cluster
has threads. So an iteration costs few tasks, and sends one set of gene statistics per group.
Every result is a pure function of the array's chunks and of earlier iterations, so the scheduler
can recompute whatever a dead worker held.
"""

import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched, cycle, islice, pairwise
from math import ceil
from operator import getitem, itemgetter
from typing import Any
from uuid import uuid4

import numpy as np

from ..types import Integers
from .block_cache import BlockCache
from .counts import MEMORY_BUDGET, Block, BlockLoader, BlockView, Counts, PackedBlock
from .csr import CsrArrays, hstack_csr, make_read_only, vstack_csr
from .packing import pack_rows_and_columns
from .reading import is_csc, to_csr_arrays
from .validation import InvalidCountsError, Margins, canonicalize_counts, concatenate_margins

#: At 1,000 non-zeros per cell, this is about the size of a local block.
_MAX_BLOCK_CELLS = 2**13
#: The maximum mean group size: a task of seconds, so that little is lost if its worker dies.
_MAX_GROUP_BLOCKS = 16
#: The number of totals that one task of the reduction tree adds.
_FAN_IN = 4


def get_cluster_client(matrix: Any) -> Any:
    """Return the `distributed.Client` that would compute `matrix`; None for CSC or no cluster."""
    if not hasattr(matrix, "dask") or "distributed" not in sys.modules or is_csc(matrix):
        return None
    from dask.base import get_scheduler
    from distributed import Client

    client = getattr(get_scheduler(collections=[matrix]), "__self__", None)
    return client if isinstance(client, Client) else None


class _RemoteStates(list[Any]):
    """For each group of blocks, the future of its `_reduce_block_group` result."""


def _read_block(
    chunks: list[list[Any]], column_offsets: list[int], *args: Any
) -> tuple[CsrArrays | None, Margins | InvalidCountsError]:
    rows = vstack_csr([hstack_csr(list(map(to_csr_arrays, row)), column_offsets) for row in chunks])
    try:
        return canonicalize_counts(rows, *args)
    except InvalidCountsError as error:
        return None, error  # The client raises the first error, and the worker logs no failure.


def _build_blocks(
    results: list[tuple[CsrArrays, Margins]], block_slices: list[slice]
) -> list[Block]:
    pairs = zip(results, block_slices, strict=True)
    return [Block(cells, rows, rows.argsort_by_length()) for (rows, _), cells in pairs]


def _pack_blocks(blocks: list[Block], n_genes: int) -> list[PackedBlock]:
    return [
        PackedBlock(cells, *pack_rows_and_columns(make_read_only(rows), n_genes))
        for cells, rows, _ in blocks
    ]


def _get_block_rows(blocks: list[Block], index: int) -> CsrArrays:
    return blocks[index].by_cell


def _reduce_block_group(
    blocks: list[Any], previous: tuple[list[Any], Any], task: Callable[..., Any], args: Any
) -> tuple[list[Any], Any]:
    """Fold `task` over a group of blocks. `previous` is an earlier result of this function."""
    new_states, total = [], None
    for block, state in zip(blocks, previous[0], strict=True):
        # Deserialised arrays may be writable again.
        new_state, total = task(make_read_only(block), state, total, *args)
        new_states.append(new_state)
    return new_states, total


def _add_totals(*totals: Any) -> Any:
    return None if totals[0] is None else sum(totals[1:], totals[0])


class ClusterCounts(Counts):
    """Map-reduce tasks run on the workers. Other methods fetch one block at a time."""

    is_local = False

    def __init__(
        self, client: Any, matrix: Any, columns: Integers | None, allow_fractional: bool
    ) -> None:
        from distributed import LocalCluster

        self._client = client
        # A LocalCluster's scheduler runs in this process, so the client can reach its workers.
        # A loopback address does not show that: the scheduler may be behind a port forward.
        direct = isinstance(client.cluster, LocalCluster) and client.direct_to_workers is not False
        self._gather = partial(client.gather, direct=direct or None)
        thread_counts = sorted(client.nthreads().items())
        thread_workers = [worker for worker, n in thread_counts for _ in range(n)] or [None]
        block_slices = _compute_block_slices(matrix.shape[0], len(thread_workers))
        results = client.compute(
            _create_read_tasks(matrix, block_slices, columns, allow_fractional)
        )
        margins: Any = None
        block_nnz = []
        for future in client.map(itemgetter(1), results):
            if isinstance(block_margins := future.result(), InvalidCountsError):
                raise block_margins
            margins = concatenate_margins(margins, block_margins) if margins else block_margins
            block_nnz.append(block_margins.nnz_per_gene.sum())
        self._groups = _compute_block_groups(block_nnz, len(thread_workers))
        # Dask runs a task where its inputs are, so the groups must start on different workers.
        self._preferred_workers = list(islice(cycle(thread_workers), len(self._groups)))
        group_cells = [block_slices[group] for group in self._groups]
        group_results = [results[group] for group in self._groups]
        blocks = self._submit_with_affinity(_build_blocks, group_results, group_cells)
        self._views = {"block": blocks, "cells": group_cells}
        loaders = [
            BlockLoader(cells, partial(self._fetch_rows, future, index), None, rereads_source=True)
            for future, slices in zip(blocks, group_cells, strict=True)
            for index, cells in enumerate(slices)
        ]
        super().__init__(margins, loaders, BlockCache(MEMORY_BUDGET))

    def _submit_with_affinity(self, function: Any, *args_by_group: Sequence[Any]) -> list[Any]:
        """Submit `function` for each group, on its preferred worker while that is alive."""
        return [
            self._client.submit(function, *args, workers=worker, allow_other_workers=bool(worker))
            for worker, *args in zip(self._preferred_workers, *args_by_group, strict=True)
        ]

    def _fetch_rows(self, blocks: Any, index: int) -> CsrArrays:
        return CsrArrays.from_arrays(
            *self._gather(self._client.submit(_get_block_rows, blocks, index))
        )

    def map_reduce_blocks(
        self, task: Callable[..., Any], states: Sequence[Any], *args: Any, view: BlockView = "block"
    ) -> tuple[Sequence[Any], Any]:
        """Run `task` on the workers, leave the states there, and add the totals in a tree."""
        import dask
        from dask.task_spec import DataNode, Task, TaskRef

        if view not in self._views:
            pack_blocks = partial(_pack_blocks, n_genes=self.shape[1])
            self._views[view] = self._submit_with_affinity(pack_blocks, self._views["block"])
        token = uuid4().hex
        graph: dict[Any, Any] = {}

        def add_task(name: str, function: Callable[..., Any], *inputs: Any) -> TaskRef:
            key = (f"sctopics-{name}-{token}", len(graph))
            graph[key] = Task(key, function, *inputs)
            return TaskRef(key)

        if not isinstance(states, _RemoteStates):
            states = [DataNode(None, (states[group], None)) for group in self._groups]
        results = [
            add_task("map", _reduce_block_group, blocks, previous, task, DataNode(None, args))
            for blocks, previous in zip(self._views[view], states, strict=True)
        ]
        totals = [add_task("total", getitem, result, 1) for result in results]
        while len(totals) > _FAN_IN:
            batches = batched(totals, _FAN_IN, strict=False)
            totals = [add_task("sum", _add_totals, *batch) for batch in batches]
        # `args` are embedded in the graph, since scattered data could not be recomputed.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
            futures = self._client.get(graph, [ref.key for ref in results + totals], sync=False)
        total = _add_totals(*self._gather(futures[len(results) :]))
        return _RemoteStates(futures[: len(results)]), total

    def gather_states(self, states: Sequence[Any]) -> Sequence[Any]:
        """Fetch the states of a map-reduce from the workers."""
        if not isinstance(states, _RemoteStates):
            return states
        by_group = self._gather([self._client.submit(getitem, future, 0) for future in states])
        return [state for group_states in by_group for state in group_states]


def _compute_block_slices(n_cells: int, n_threads: int) -> list[slice]:
    """Split the cells into equal blocks, with the same number of blocks for each thread."""
    n_blocks = min(n_cells, n_threads * ceil(n_cells / (n_threads * _MAX_BLOCK_CELLS)))
    bounds = (n_cells * index // n_blocks for index in range(n_blocks + 1))
    return [slice(*pair) for pair in pairwise(bounds)]


def _compute_block_groups(block_nnz: Sequence[int], n_threads: int) -> list[slice]:
    """Split the blocks into consecutive groups with about equal numbers of non-zeros."""
    n_groups = n_threads * ceil(len(block_nnz) / (n_threads * _MAX_GROUP_BLOCKS))
    costs = np.add(block_nnz, 1)
    midpoints = (costs.cumsum() - costs / 2) / costs.sum()
    bounds = np.unique(np.searchsorted(midpoints, np.linspace(0, 1, n_groups + 1)))
    return [slice(*pair) for pair in pairwise(bounds.tolist())]


def _create_read_tasks(
    matrix: Any, block_slices: list[slice], columns: Integers | None, allow_fractional: bool
) -> list[Any]:
    """Return a delayed `_read_block` for each slice of cells."""
    from dask import delayed

    # Only split chunks here, since Dask cannot concatenate every type of sparse chunk.
    starts = np.union1d(np.cumsum(matrix.chunks[0]), [cells.start for cells in block_slices])
    grid = matrix.rechunk({0: tuple(np.diff(starts).tolist())}).to_delayed()
    column_offsets = np.cumsum([0, *matrix.chunks[1][:-1]]).tolist()
    return [
        delayed(_read_block)(
            grid[bisect_left(starts, cells.start) : bisect_left(starts, cells.stop)].tolist(),
            column_offsets, matrix.shape[1], columns, cells.start, allow_fractional,
        )
        for cells in block_slices
    ]  # fmt: skip
