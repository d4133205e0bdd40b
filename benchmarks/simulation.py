"""Counts with the sparsity and skew of real ones, at any size."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
from scipy import sparse

import sctopics as st

_CHUNK_CELLS, _N_MARKERS = 25_000, 20
Chunk = tuple[sparse.csr_matrix, np.ndarray]


def simulate_gene_probabilities(n_genes: int = 20_000, n_topics: int = 20) -> np.ndarray:
    """Return genes x topics. A topic changes 15% of the genes, and markers get 5% of its counts."""
    rng = np.random.default_rng(0)
    changed = rng.random((n_genes, n_topics)) < 0.15
    genes = rng.lognormal(0, 1.9, (n_genes, 1)) * rng.lognormal(0, 1.3, changed.shape) ** changed
    genes /= genes.sum(axis=0)
    for topic, markers in enumerate(rng.choice(n_genes, (n_topics, _N_MARKERS))):
        genes[markers, topic] += 0.05 * rng.dirichlet(np.ones(_N_MARKERS))
    return genes / genes.sum(axis=0)


def iterate_chunks(
    n_cells: int, n_genes: int = 20_000, n_topics: int = 20, depth: float = 1400
) -> Iterator[Chunk]:
    """Yield counts and true proportions, one chunk of cells at a time.

    Each cell has one main topic. Topic frequencies decrease geometrically, and the last three
    have 1%, 0.5% and 0.2% of the cells. The defaults give about 1,000 non-zeros per cell.
    """
    rng = np.random.default_rng(1)
    genes = simulate_gene_probabilities(n_genes, n_topics)
    rare_frequencies = np.array([0.01, 0.005, 0.002])[: max(0, n_topics - 3)]
    common_weights = np.geomspace(8, 1, n_topics - len(rare_frequencies))
    common_frequencies = common_weights / common_weights.sum() * (1 - rare_frequencies.sum())
    frequencies = np.append(common_frequencies, rare_frequencies)
    for start in range(0, n_cells, _CHUNK_CELLS):
        size = min(_CHUNK_CELLS, n_cells - start)
        main_fraction = rng.beta(5, 2, (size, 1))
        proportions = main_fraction * rng.multinomial(1, frequencies, size)
        proportions += (1 - main_fraction) * rng.dirichlet(2 * frequencies, size)
        adata = st.datasets.simulate_lda(
            size, n_genes, n_topics, proportions=proportions, gene_probabilities=genes,
            size=np.ceil(rng.lognormal(np.log(depth), 0.4, size)).astype(int), rng=rng,
        )  # fmt: skip
        yield adata.X, proportions


def simulate_adata(*shape: int, **options: float) -> ad.AnnData:
    """Return the counts, with the truth in ``obsm["truth"]``."""
    counts, proportions = zip(*iterate_chunks(*shape, **options), strict=True)
    return ad.AnnData(sparse.vstack(counts, "csr"), obsm={"truth": np.vstack(proportions)})


def write_h5ad(path: Path, n_cells: int, chunks: Iterable[Chunk]) -> None:
    """Write an uncompressed .h5ad of 20,000 genes, one chunk at a time."""
    ad.AnnData(shape=(n_cells, 20_000)).write_h5ad(path)
    truth = []
    with h5py.File(path, "r+") as file:
        for counts, proportions in chunks:
            if truth:
                ad.io.sparse_dataset(file["X"]).append(counts)
            else:
                ad.io.write_elem(file, "X", counts, dataset_kwargs={"indptr_dtype": np.int64})
            truth.append(proportions.astype(np.float32))
        ad.io.write_elem(file["obsm"], "truth", np.vstack(truth))


def compute_min_correlation(truth: np.ndarray, estimate: np.ndarray) -> float:
    """Return the minimum, over true topics, of the correlation with the best matching estimate."""
    size = truth.shape[1]
    return np.corrcoef(truth.T, np.transpose(estimate))[:size, size:].max(axis=1).min()
