import anndata as ad
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sctopics as st
from tests.helpers.stored_fits import assert_raises_without_writing


def create_grouped_adata(labels):
    counts = np.array([[1, 3, 5], [3, 1, 0], [0, 2, 2], [0, 0, 0]])
    return ad.AnnData(counts, obs=pd.DataFrame({"group": labels}, index=list("abcd")))


def test_gene_probabilities_equal_fasttopics(small):
    adata = ad.AnnData(small["counts"])
    adata.obs["group"] = small["groups"]["labels"]
    st.tl.fit_groups(adata, "group")
    assert_allclose(
        adata.varm["topics"], small["groups"]["gene_probabilities"], rtol=1e-6, atol=1e-9
    )
    assert_allclose(adata.obsm["topics"], pd.get_dummies(adata.obs["group"]))
    assert adata.uns["topics"]["loglik"] == pytest.approx(st.get.loglik(adata).sum())


def test_mask_layer_labels_and_empty_cell():
    adata = create_grouped_adata(pd.Categorical(["T/NK", "T/NK", "B", "B"], ["T/NK", "B"]))
    adata.layers["counts"], adata.X = adata.X, np.log1p(adata.X)
    with pytest.warns(UserWarning, match="'d'"):
        st.tl.fit_groups(adata, "group", layer="counts", mask_var=np.array([True, True, False]))
    assert_allclose(adata.varm["topics"], [[0.5, 0], [0.5, 1], [0, 0]])
    assert_allclose(adata.obsm["topics"], [[1, 0], [1, 0], [0, 1], [np.nan] * 2])
    assert adata.uns["topics"]["topics"]["label"].tolist() == ["T/NK", "B"]


@pytest.mark.parametrize(
    ("labels", "column", "match"),
    [
        (list("aabb"), "other", "Its columns: 'group'"),
        (["a", None, "b", "b"], "group", "missing for 1 cells"),
        (list("aabc"), "group", "'c'.* no counts"),
        (pd.Categorical(list("aabb"), list("abz")), "group", "'z'.* no cells"),
    ],
)
def test_invalid_groups_raise(labels, column, match):
    assert_raises_without_writing(
        create_grouped_adata(labels), lambda adata: st.tl.fit_groups(adata, column), match
    )
