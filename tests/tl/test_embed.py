import anndata as ad
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import sctopics as st
from tests.helpers.plotting import clear_first_cell, create_fitted_adata


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("scale", [True, False])
def test_pca_is_the_svd_of_the_proportions(center, scale):
    adata = clear_first_cell(create_fitted_adata(n_topics=5))
    st.tl.embed(adata, "pca", n_components=3, center=center, scale=scale)
    values = adata.obsm["topics"].iloc[1:]
    values = (values - center * values.mean()) / (values.std() if scale else 1)
    left, singular_values, _ = np.linalg.svd(values, full_matrices=False)
    stored = adata.obsm["X_topics_pca"]
    assert np.isnan(stored[0]).all()
    np.testing.assert_allclose(abs(stored[1:]), abs(left * singular_values)[:, :3], atol=1e-8)


@pytest.mark.parametrize("method", ["pca", "tsne", "umap"])
def test_embedding_separates_clusters_and_writes_one_array(method):
    adata = create_fitted_adata(60)
    groups = adata.obs["group"].cat.codes.to_numpy()
    st.tl.add_fit(adata, 0.8 * np.eye(3)[groups] + 0.2 * adata.obsm["topics"].to_numpy())
    adata.uns["neighbors"] = {"mine": 1}
    before = adata.copy()
    st.tl.embed(adata, method, n_neighbors=10)
    stored = adata.obsm.pop(f"X_topics_{method}")
    assert type(stored) is np.ndarray
    nearest = cdist(stored, stored).argsort(axis=1)[:, 1:6]
    assert (groups[nearest] == groups[:, None]).all()
    assert repr(adata) == repr(before)
    assert adata.uns["neighbors"] == {"mine": 1}
    np.testing.assert_array_equal(adata.obsm["X_umap"], before.obsm["X_umap"])
    repeated = st.tl.embed(adata, method, n_neighbors=10, key_added="X_mine", copy=True)
    np.testing.assert_array_equal(repeated.obsm["X_mine"], stored)
    assert "X_mine" not in adata.obsm


def test_pca_of_two_topics_round_trips_through_h5ad(tmp_path):
    adata = create_fitted_adata(n_topics=2)
    st.tl.embed(adata, "pca")
    adata.write_h5ad(tmp_path / "cells.h5ad")
    first, second = ad.read_h5ad(tmp_path / "cells.h5ad").obsm["X_topics_pca"].T
    proportion = adata.obsm["topics"]["k1"]
    np.testing.assert_allclose(
        abs(first), np.sqrt(2) * abs(proportion - proportion.mean()), atol=1e-10
    )
    np.testing.assert_allclose(second, 0, atol=1e-10)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((50, 3), {"method": "mds"}, "'pca', 'tsne', 'umap'"),
        ((50, 3), {"method": "pca", "n_components": 4}, "the 3 topics"),
        ((50, 3), {"key_added": "topics"}, "overwrite"),
        ((50, 3), {"key": "other"}, r"Run tl\.fit_topics"),
        ((3, 3), {}, "needs 4 cells"),
        ((50, 1), {}, "two or more topics"),
    ],
)
def test_invalid_arguments_raise_before_writing(shape, options, message):
    adata = create_fitted_adata(*shape)
    before = set(adata.obsm)
    with pytest.raises(ValueError, match=message):
        st.tl.embed(adata, **options)
    assert set(adata.obsm) == before


def test_many_topics_are_embedded_without_pca_warning():
    adata = create_fitted_adata(20, n_topics=60)
    st.tl.embed(adata, "tsne")
    assert np.isfinite(adata.obsm["X_topics_tsne"]).all()
