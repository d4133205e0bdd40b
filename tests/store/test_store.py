"""A stored fit keeps all its fields through common operations on an AnnData."""

from dataclasses import replace

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sctopics as st
from sctopics._store import read_fit, write_fit
from tests.helpers.stored_fits import (
    assert_raises_without_writing,
    simulate_fitted_adata,
    write_and_read,
)

CELL_FIELDS = {"score": np.linspace(0, 1, 40), "pair": np.arange(80).reshape(40, 2)}
GENE_FIELDS = {"fixed": np.arange(30) % 2 == 0, "prior": np.eye(30, 4, dtype=bool)}
PARAMS = {"columns": ["donor", "run"], "none": [], "nested": {"names": ["a"], "size": 2}}


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
def test_fields_columns_and_lists_survive_subsetting_and_saving(tmp_path, file_format):
    adata = simulate_fitted_adata()
    fit = read_fit(adata, "topics")
    topics = fit.topics.assign(
        gene_set=["a", None, "b", None], is_matched=[True, None, False, True]
    )
    extras = {"cell_fields": CELL_FIELDS, "gene_fields": GENE_FIELDS, "params": PARAMS}
    write_fit(adata, "topics", replace(fit, topics=topics, **extras))
    restored = read_fit(write_and_read(adata[::-2, 5:].copy(), tmp_path, file_format), "topics")
    for name, values in CELL_FIELDS.items():
        assert_array_equal(restored.cell_fields[name], values[::-2], strict=True)
    for name, values in GENE_FIELDS.items():
        assert_array_equal(restored.gene_fields[name], values[5:], strict=True)
    assert restored.params == PARAMS
    assert restored.topics["gene_set"].dropna().to_dict() == {0: "a", 2: "b"}
    assert restored.topics["is_matched"].dropna().to_dict() == {0: True, 2: False, 3: True}
    write_fit(adata, "topics", fit)
    assert "topics_score" not in adata.obs
    assert "topics_prior" not in adata.varm


def test_fit_is_readable_after_index_assignment(tmp_path):
    adata = simulate_fitted_adata()
    st.tl.check_model(adata)
    top_genes = st.get.top_genes(adata, 2)
    adata.raw = adata.copy()
    for _ in range(2):
        adata.raw.var.index = adata.raw.var.index + "z"
        adata.var.index = adata.var.index + "x"
        adata.obs.index = adata.obs.index + "y"
        assert st.get.topics_adata(adata).obs_names.equals(adata.obs_names)
        adata = write_and_read(adata, tmp_path, "h5ad")
    assert_array_equal(st.get.top_genes(adata, 2), top_genes + "xx")
    assert_array_equal(st.get.top_genes(adata.raw.to_adata(), 2), top_genes + "zz")
    adata.obs.index = range(adata.n_obs)
    with pytest.warns(ad.ImplicitModificationWarning):
        assert st.get.summary(adata.copy()).n_cells == adata.n_obs


def test_proportions_array_does_not_overwrite_user_embedding():
    adata = simulate_fitted_adata()
    st.tl.to_poisson(adata, key_added="nmf")
    assert type(adata.obsm["X_nmf"]) is np.ndarray
    assert_allclose(adata.obsm["X_nmf"], adata.obsm["topics"])
    adata.obsm["X_pca"] = np.zeros((40, 2))
    assert_raises_without_writing(
        adata, lambda adata: st.tl.to_poisson(adata, key_added="pca"), "overwrite.*X_pca"
    )
    assert_raises_without_writing(
        adata, lambda adata: st.tl.embed(adata, "pca", key_added="X_nmf"), "part of the fit"
    )


@pytest.mark.parametrize("attribute", ["obs", "var", "obsm", "varm", "uns", "obsm[]", "varm[]"])
def test_part_of_another_fit_is_rejected(attribute):
    adata, other = simulate_fitted_adata(), simulate_fitted_adata(rng=1)
    if attribute.endswith("[]"):
        getattr(adata, attribute[:4])["topics"] = getattr(other, attribute[:4])["topics"]
    else:
        setattr(adata, attribute, getattr(other, attribute).copy())
    with pytest.raises(ValueError, match=r"Run tl\.fit_topics again"):
        st.get.top_genes(adata)


def test_genes_added_by_outer_join_are_masked():
    adata = simulate_fitted_adata()
    new_genes = ad.AnnData(
        adata.X[:, :3], pd.DataFrame(index=adata.obs_names), pd.DataFrame(index=[*"abc"])
    )
    joined = ad.concat([adata, new_genes], axis=1, join="outer", merge="first", uns_merge="first")
    assert_allclose(st.get.loglik(joined), st.get.loglik(adata))
    assert_array_equal(st.get.top_genes(joined), st.get.top_genes(adata))


def test_renamed_topic_columns_are_rejected():
    adata = simulate_fitted_adata()
    adata.obsm["topics"].columns = [*"abcd"]
    with pytest.raises(ValueError, match=r"must have the topic ids.*tl\.rename_topics"):
        st.get.top_genes(adata)
