"""Real counts that need no download."""

import warnings

import numpy as np
from anndata import AnnData
from scipy import sparse

from .._docstrings import fill_docstring


@fill_docstring
def pbmc68k_counts() -> AnnData:
    """Return UMI counts of 765 genes in 700 blood cells (Zheng et al. 2017).

    The data ship with scanpy, so nothing is downloaded.

    $returns.adata
        ``X``
            The counts, as a float32 CSR matrix. Genes are named by their symbols.
        ``obs["bulk_labels"]``
            The study's cell types.
        ``obs["louvain"]``, ``obs["phase"]``, ``obsm["X_umap"]``
            scanpy's clusters, cell-cycle phases and UMAP.

    $examples.import
    >>> st.datasets.pbmc68k_counts().shape
    (700, 765)
    """
    # Some versions of anndata warn about the layout of scanpy's file.
    with warnings.catch_warnings(action="ignore"):
        import scanpy as sc

        reduced = sc.datasets.pbmc68k_reduced()
    counts = sparse.csr_matrix(reduced.layers["counts"], dtype=np.float32)
    counts.sort_indices()
    return AnnData(
        counts,
        obs=reduced.obs[["bulk_labels", "louvain", "phase"]].rename_axis(None),
        var=reduced.var[[]].rename_axis(None),
        # The ScanpyV2Preview preset omits the prefix "X_".
        obsm={"X_umap": reduced.obsm["X_umap" if "X_umap" in reduced.obsm else "umap"]},
    )
