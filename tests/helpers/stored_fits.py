"""Small fits with known values, for the tests of operations on fits."""

import warnings
from dataclasses import replace

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import sctopics as st
from sctopics._store import Batches, read_fit, write_fit


def create_fasttopics_fit(small):
    """Return the simulated counts with fastTopics' converged fit."""
    adata = ad.AnnData(sparse.csr_matrix(small["counts"], dtype=np.float32))
    fit = small["converged"]
    st.tl.add_fit(
        adata,
        fit["proportions"],
        gene_probabilities=fit["gene_probabilities"],
        size_factors=fit["size_factors"],
    )
    return adata


def simulate_fitted_adata(n_cells=40, n_genes=30, n_topics=4, **options):
    """Return simulated counts with their true parameters as the default fit."""
    adata = st.datasets.simulate_lda(n_cells, n_genes, n_topics, **options)
    st.tl.add_fit(adata, adata.obsm["truth"], gene_probabilities=adata.varm["truth"])
    return adata


def add_batches(adata, n_batches=3):
    """Add batch factors to the fit, and return them as cells x genes."""
    rng = np.random.default_rng(1)
    codes = rng.integers(n_batches, size=adata.n_obs)
    factors = rng.lognormal(0, 0.5, (adata.n_vars, n_batches))
    batches = Batches(codes, [f"b{index}" for index in range(n_batches)], factors)
    write_fit(adata, "topics", replace(read_fit(adata, "topics"), batches=batches, loglik=np.nan))
    return factors.T[codes]


def multiply_factors(adata, key="topics"):
    return adata.obsm[key].to_numpy() @ adata.varm[key].to_numpy().T


def write_and_read(adata, directory, file_format):
    path = directory / f"saved.{file_format}"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*[Zz]arr")
        getattr(adata, f"write_{file_format}")(path)
    return getattr(ad, f"read_{file_format}")(path)


STORAGES = ["dense", "csc", "backed", "lazy", "dask"]


def convert_storage(adata, directory, storage):
    """Return `adata` with its counts in one of the `STORAGES`."""
    if storage in ("lazy", "dask"):
        dask_array = pytest.importorskip("dask.array")
    if storage in ("backed", "lazy"):
        adata.write_h5ad(path := directory / "counts.h5ad")
        return ad.read_h5ad(path, "r") if storage == "backed" else ad.experimental.read_lazy(path)
    adata = adata.copy()
    if storage == "dask":
        adata.X = dask_array.from_array(adata.X, chunks=(25, -1), asarray=False)
    else:
        adata.X = adata.X.toarray() if storage == "dense" else adata.X.tocsc()
    return adata


def assert_raises_without_writing(adata, call, match):
    """Assert that `call` raises a ValueError matching `match`, and leaves `adata` unchanged."""
    original = adata.copy()
    with pytest.raises(ValueError, match=match):
        call(adata)
    assert repr(adata) == repr(original)
    pd.testing.assert_frame_equal(adata.obs, original.obs)
    for key in original.obsm:
        np.testing.assert_array_equal(adata.obsm[key], original.obsm[key])
    for key in st._store.list_fit_keys(original):
        pd.testing.assert_frame_equal(adata.uns[key]["topics"], original.uns[key]["topics"])
