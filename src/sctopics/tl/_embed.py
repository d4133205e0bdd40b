"""Embeddings of the topic proportions."""

from typing import Any, Literal

import numpy as np
from anndata import AnnData
from threadpoolctl import threadpool_limits

from .._arguments import check_choice, check_integer, check_number
from .._core.simd.threads import resolve_n_jobs
from .._core.types import Floats, Seed
from .._docstrings import fill_docstring
from .._store import EMBEDDINGS, check_writable, get_embedding_key, read_fit, write_fields


@fill_docstring
def embed(
    adata: AnnData,
    method: Literal["pca", "tsne", "umap"] = "umap",
    *,
    key: str = "topics",
    n_components: int = 2,
    center: bool = True,
    scale: bool = False,
    perplexity: float = 100,
    n_neighbors: int = 30,
    metric: str = "euclidean",
    rng: Seed = 0,
    n_jobs: int | None = None,
    key_added: str | None = None,
    copy: bool = False,
    **options: Any,
) -> AnnData | None:
    """Embed the cells by their topic proportions, with scanpy's PCA, t-SNE or UMAP.

    Existing embeddings and neighbour graphs are not modified. Distances in a PCA correspond to
    differences in proportions; those in a t-SNE or UMAP do not.

    Parameters
    ----------
    $adata.any_form
    method
        ``"pca"``, ``"tsne"`` or ``"umap"``.
    $key
    n_components
        The number of dimensions. PCA has at most as many as there are topics.
    center
        Whether PCA subtracts each topic's mean.
    scale
        Whether to scale each topic to unit variance first, so that all have equal weight.
    perplexity
        For t-SNE. Capped at a third of the number of cells.
    n_neighbors
        For UMAP. Capped at the number of cells minus 1.
    metric
        The distance for t-SNE and UMAP.
    rng
        Seeds t-SNE and UMAP.
    n_jobs
        The number of threads. By default ``scanpy.settings.n_jobs``, and all cores for a PCA.
    key_added
        The key in ``obsm``. By default ``f"X_{key}_{method}"``.
    $copy
    **options
        Passed to :func:`scanpy.pp.pca`, :func:`scanpy.tl.tsne` or :func:`scanpy.tl.umap`,
        such as ``learning_rate`` or ``min_dist``.

    Returns
    -------
    The copy if `copy`, else None. Sets:

    ``obsm[f"X_{key}_{method}"]``
        An array of cells x `n_components`, with NaN for cells without counts.

    $examples.fit
    >>> st.tl.embed(adata, "pca")
    >>> adata.obsm["X_topics_pca"].shape
    (700, 2)
    """
    check_choice("method", method, EMBEDDINGS)
    obsm_key = get_embedding_key(key, method) if key_added is None else key_added
    check_writable(adata, obsm_key, "tl.embed", copy=copy)
    n_components = check_integer("n_components", n_components)
    perplexity = check_number("perplexity", perplexity)
    n_neighbors = check_integer("n_neighbors", n_neighbors, minimum=2)
    proportions = read_fit(adata, key).proportions
    has_counts = ~np.isnan(proportions[:, 0])
    values = proportions[has_counts]
    _check_embeddable(values, method, n_components)
    if scale:
        std = values.std(axis=0, ddof=1)
        values = values / np.where(std > 0, std, 1)
    seed = int(np.random.default_rng(rng).integers(2**31))

    import scanpy as sc

    # With n_pcs=0, scanpy uses X directly, without a PCA.
    temporary = AnnData(values)
    n_threads = resolve_n_jobs(n_jobs)
    n_jobs = min(n_threads, resolve_n_jobs(sc.settings.n_jobs)) if n_jobs is None else n_threads
    with sc.settings.override(n_jobs=n_jobs), threadpool_limits(n_threads):
        if method == "pca":
            # The default solver, ARPACK, requires n_components < n_topics.
            solver = "full" if center else "randomized"
            options = {"svd_solver": solver, "dtype": "float64"} | options
            sc.pp.pca(temporary, n_components, zero_center=center, **options)
        elif method == "tsne":
            options = {
                "n_components": n_components,
                "learning_rate": 200,
                "perplexity": min(perplexity, (len(values) - 1) / 3),
            } | options
            sc.tl.tsne(temporary, n_pcs=0, metric=metric, rng=seed, **options)
        else:
            n_neighbors = min(n_neighbors, len(values) - 1)
            sc.pp.neighbors(temporary, n_neighbors, n_pcs=0, metric=metric, rng=seed)
            sc.tl.umap(temporary, n_components=n_components, rng=seed, **options)
    coordinates = np.full((adata.n_obs, n_components), np.nan)
    # The key that scanpy writes depends on scanpy.settings.preset.
    (coordinates[has_counts],) = temporary.obsm.values()

    adata = adata.copy() if copy else adata
    write_fields(adata, {("obsm", obsm_key): coordinates})
    return adata if copy else None


def _check_embeddable(values: Floats, method: str, n_components: int) -> None:
    n_cells, n_topics = values.shape
    if n_cells < (minimum := n_components + 2):
        raise ValueError(f"{n_components=} needs {minimum} cells with counts, got {n_cells}.")
    if not np.ptp(values, axis=0).any():
        raise ValueError("All cells have the same proportions. Fit two or more topics to embed.")
    # t-SNE is initialised with a PCA.
    if method != "umap" and n_components > n_topics:
        raise ValueError(f"n_components={n_components} exceeds the {n_topics} topics of the fit.")
