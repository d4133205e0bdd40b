"""Results do not depend on scanpy.settings.preset."""

import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import sctopics as st
from sctopics.pl._basis import find_default_basis
from tests.helpers.plotting import close_figures, create_fitted_adata  # noqa: F401


@pytest.fixture
def enable_v2_preset():
    previous = sc.settings.preset
    # Assignment would require scanpy's optional plotting and clustering dependencies.
    yield lambda: vars(sc.settings).update(preset=sc.Preset.ScanpyV2Preview)
    # Assigning any setting replaces that dict, so monkeypatch would restore a stale one.
    vars(sc.settings).update(preset=previous)


def test_pbmc68k_counts_is_independent_of_preset(enable_v2_preset):
    expected = st.datasets.pbmc68k_counts()
    enable_v2_preset()
    actual = st.datasets.pbmc68k_counts()
    assert (actual.X != expected.X).nnz == 0
    pd.testing.assert_frame_equal(actual.obs, expected.obs)
    np.testing.assert_array_equal(actual.obsm["X_umap"], expected.obsm["X_umap"])


@pytest.mark.parametrize("method", ["pca", "tsne"])
def test_embed_is_independent_of_preset(enable_v2_preset, method):
    adata = create_fitted_adata(30)
    st.tl.embed(adata, method, key_added="X_expected")
    enable_v2_preset()
    st.tl.embed(adata, method)
    np.testing.assert_array_equal(adata.obsm[f"X_topics_{method}"], adata.obsm["X_expected"])


@pytest.mark.parametrize("options", [{}, {"marker": "s"}], ids=["native", "scanpy"])
def test_embedding_plot_is_independent_of_preset(enable_v2_preset, options):
    adata = create_fitted_adata(n_groups=15)

    def render_embedding():
        figure = st.pl.embedding(adata, "X_umap", topics="k1", color="group", show=False, **options)
        figure.canvas.draw()
        return np.array(figure.canvas.buffer_rgba())

    expected = render_embedding()
    enable_v2_preset()
    adata.obsm["umap"] = adata.obsm.pop("X_umap")
    np.testing.assert_array_equal(render_embedding(), expected)
    assert find_default_basis(adata, "topics") == "umap"
