import anndata as ad
import numpy as np

import sctopics as st

COUNTS = np.array([[0, 2, 1, 0], [0, 0, 0, 0], [0, 0, 3, 0]])


def test_empty_cells_and_genes_are_removed_in_place():
    adata = ad.AnnData(np.ones((3, 4)), layers={"counts": COUNTS})
    assert st.pp.filter_empty(adata, layer="counts", copy=True).shape == (2, 2)
    assert adata.shape == (3, 4)
    st.pp.filter_empty(adata, layer="counts")
    assert (list(adata.obs_names), list(adata.var_names)) == (["0", "2"], ["1", "2"])
    assert not adata.is_view


def test_mask_var_defines_empty_cells_and_keeps_unselected_genes():
    adata = ad.AnnData(COUNTS)
    st.pp.filter_empty(adata, mask_var=[True, True, False, False])
    assert (list(adata.obs_names), list(adata.var_names)) == (["0"], ["1", "2", "3"])


def test_other_fields_are_subset_too():
    adata = ad.AnnData(COUNTS, obsm={"xy": np.eye(3)}, obsp={"near": np.eye(3)}, uns={"note": "a"})
    adata.raw = adata.copy()
    adata = adata[:]
    st.pp.filter_empty(adata)
    assert (adata.raw.shape, adata.obsp["near"].shape, adata.uns["note"]) == ((2, 4), (2, 2), "a")
    np.testing.assert_array_equal(adata.obsm["xy"], np.eye(3)[[0, 2]])
    assert not adata.is_view
