"""Sample a sparse count matrix from known topics, one block of cells at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy import sparse

from .._arguments import check_integer, check_positive_values
from .._core.types import Floats, Integers
from .._store import Fit, create_topics_table, write_fit

#: The number of counts sampled per block: small enough to sort in the CPU cache.
_BLOCK_SIZE = 2**19
#: Above this mean count per entry, multinomial sampling is faster than sampling each count's gene.
_MIN_DENSE_MEAN = 8


def check_shape(n_cells: int, n_genes: int, n_topics: int) -> None:
    """Raise ValueError unless all sizes are positive integers and `n_genes` is at least 2."""
    check_integer("n_cells", n_cells)
    check_integer("n_genes", n_genes, minimum=2)
    check_integer("n_topics", n_topics)


def draw_poisson(loadings: Floats, factors: Floats, rng: Generator) -> AnnData:
    """Draw Poisson counts with the rates ``loadings @ factors.T``."""
    scales = factors.sum(axis=0)
    means = loadings * scales
    size_factors = means.sum(axis=1)
    truth = create_truth(means / size_factors[:, None], factors / scales, size_factors, scales)
    return _draw_dataset(truth, rng.poisson(means), rng, by_topic=False)


def draw_multinomial(
    proportions: Floats,
    gene_probabilities: Floats,
    size: ArrayLike,
    rng: Generator,
    *,
    by_topic: bool = False,
) -> AnnData:
    """Draw `size` counts in each cell, and keep each topic's as a layer if `by_topic`."""
    totals = check_positive_values("size", size, len(proportions), "cell")
    if (totals % 1).any():
        raise ValueError(f"size must be an integer, got {totals[totals % 1 > 0][0]}. Round it.")
    allocation = rng.multinomial(totals.astype(np.int64), proportions)
    truth = create_truth(proportions, gene_probabilities, totals)
    return _draw_dataset(truth, allocation, rng, by_topic=by_topic)


def create_truth(
    proportions: Floats, genes: Floats, size_factors: Floats, scales: Floats | None = None
) -> Fit:
    """Return the simulation's parameters as a fit. `genes` holds the gene probabilities."""
    return Fit(
        proportions=proportions,
        gene_probabilities=genes,
        size_factors=size_factors,
        gene_mask=np.ones(len(genes), dtype=bool),
        topics=create_topics_table(genes.shape[1]),
        origin="given",
        topic_scales=scales,
    )


def _draw_dataset(truth: Fit, allocation: Integers, rng: Generator, *, by_topic: bool) -> AnnData:
    """Sample genes for the counts that `allocation` (cells x topics) assigns to each topic."""
    genes = truth.require_gene_probabilities()
    layers, empty = {}, sparse.csr_matrix((len(allocation), len(genes)), dtype=np.float32)
    if by_topic:
        for topic, name in enumerate(truth.ids):
            layers[f"truth_{name}"] = _draw_matrix(allocation[:, [topic]], genes[:, [topic]], rng)
    counts = sum(layers.values(), empty) if by_topic else _draw_matrix(allocation, genes, rng)
    return create_adata(counts, truth, layers)


def create_adata(counts: Any, truth: Fit, layers: dict[str, Any] | None = None) -> AnnData:
    """Return `counts` with numbered cells and genes, and `truth` stored under the key "truth"."""
    obs, var = (
        pd.DataFrame(index=pd.Index([f"{prefix}{index}" for index in range(length)], dtype=object))
        for prefix, length in zip(("cell", "gene"), counts.shape, strict=True)
    )
    adata = AnnData(counts, obs=obs, var=var, layers=layers)
    write_fit(adata, "truth", truth)
    return adata


def _draw_matrix(allocation: Integers, genes: Floats, rng: Generator) -> sparse.csr_matrix:
    from scipy.stats.sampling import DiscreteGuideTable

    shape = len(allocation), len(genes)
    totals = allocation.sum(axis=1)
    # Unwritten pages are not committed, so allocating an upper bound on nnz costs no memory.
    max_nnz = int(np.minimum(totals, shape[1]).sum())
    try:
        indices, data = np.empty(max_nnz, np.int32), np.empty(max_nnz, np.float32)
    except MemoryError:
        raise ValueError(
            f"The counts need up to {max_nnz * 8 / 2**30:,.0f} GiB, which could not be allocated. "
            "Lower n_cells, n_genes or the counts per cell."
        ) from None
    indptr = np.zeros(shape[0] + 1, np.int64)
    samplers = [DiscreteGuideTable(column, random_state=rng) for column in genes.T]
    for start, stop in _iterate_blocks(totals, shape[1]):
        block = allocation[start:stop]
        if block.sum() > _MIN_DENSE_MEAN * len(block) * shape[1]:
            positions, values = _draw_by_gene(block, genes, rng)
        else:
            positions, values = _draw_by_count(block, samplers, shape[1])
        row_starts = np.arange(len(block) + 1, dtype=positions.dtype) * shape[1]
        offsets = np.searchsorted(positions, row_starts)
        indptr[start : stop + 1] = indptr[start] + offsets
        nnz_slice = slice(indptr[start], indptr[stop])
        indices[nnz_slice] = positions - np.repeat(row_starts[:-1], np.diff(offsets))
        data[nnz_slice] = values
    for array in (indices, data):
        array.resize(indptr[-1], refcheck=False)
    return sparse.csr_matrix((data, indices, indptr), shape=shape)


def _iterate_blocks(totals: Integers, n_genes: int) -> Iterator[tuple[int, int]]:
    """Yield (start, stop) of cell blocks with bounded cost, whose flat indices fit in int32."""
    costs = np.clip(totals, _BLOCK_SIZE * n_genes / 2**30, _MIN_DENSE_MEAN * n_genes)
    boundaries = np.flatnonzero(np.diff(costs.cumsum() // _BLOCK_SIZE)) + 1
    return pairwise([0, *boundaries.tolist(), len(totals)])


def _draw_by_count(block: Integers, samplers: list[Any], n_genes: int) -> tuple[Integers, Integers]:
    """Sample each count's gene. Return the sorted flat indices and values of the non-zeros."""
    row_starts = np.arange(len(block), dtype=np.int32) * n_genes
    positions = [
        np.repeat(row_starts, topic_counts) + sampler.rvs(topic_counts.sum())
        for topic_counts, sampler in zip(block.T, samplers, strict=True)
    ]
    return np.unique(np.concatenate(positions), return_counts=True)


def _draw_by_gene(block: Integers, genes: Floats, rng: Generator) -> tuple[Integers, Integers]:
    """Sample a multinomial per cell and topic. Return the non-zeros' flat indices and values."""
    by_topic = map(rng.multinomial, block.T, genes.T, strict=True)
    counts = sum(by_topic, np.zeros((), np.int64)).ravel()
    positions = np.flatnonzero(counts)
    return positions, counts[positions]
